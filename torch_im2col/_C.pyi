from collections.abc import Sequence
from typing import Any

TILE_COUNT: int

class Dtype:
    float32: Dtype
    float64: Dtype
    bfloat16: Dtype
    float16: Dtype

def plan(
    input: Sequence[int],
    weight: Sequence[int],
    bias: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_mode: int,
    channels_last: bool,
    algorithm: int,
    frozen: bool,
    evicted: bool,
    fast_math: bool,
    output_padding: Sequence[int],
    dtype: Dtype,
    /,
) -> dict[str, Any]: ...
def has_matrix_unit() -> bool: ...
def cpu_capability() -> str: ...
def supported_instruction_sets() -> list[str]: ...
def force_tiles(y_tile: int, x_tile: int, /) -> int: ...
def blocked_gemm(a: Any, b: Any, block_rows: int, sum_block: int, /) -> Any: ...
def int8_gain(input: Sequence[int], weight: Sequence[int], /, *settings: Any) -> float: ...
def spin_fmas(rounds: int, int8: bool, /) -> float: ...

class Snapshot:
    @property
    def number(self) -> int: ...
    @property
    def packed_bytes(self) -> int: ...
