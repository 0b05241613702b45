"""Looks at what the engine would do, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ._activations import Activation
from ._arguments import (
    PADDING_MODES,
    Settings,
    Sizes,
    choice,
    encode_options,
    integer,
    make_settings,
)
from ._extension import _C
from ._routing import DTYPES, matrix_unit_wins


@dataclass(frozen=True)
class Plan:
    """How one convolution runs on this CPU."""

    output_shape: tuple[int, ...]
    algorithm: str
    """`"im2col"`, `"im2col bfloat16"`, the tile along each axis, such as `"winograd F(6, 3)"`, or
    `"aten"` for a layer that is left to a matrix unit."""
    instruction_set: str
    workspace_bytes: int
    """Scratch memory for each thread."""
    packed_bytes: int
    """The packed copy of the weight, if the whole of it is packed."""
    multiplications: int
    multiplications_saved: int
    """Against one dot product for each output."""


def plan_settings(
    input: Sequence[int],
    weight: Sequence[int],
    bias: Sequence[int] | None,
    s: Settings,
    dtype: torch.dtype = torch.float32,
    frozen: bool = False,
    evicted: bool = False,
) -> Plan:
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {list(DTYPES)}, got {dtype!r}")
    arithmetic = s.algorithm, frozen, evicted, s.fast_math, s.output_padding, DTYPES[dtype]
    ours = Plan(**_C.plan(input, weight, bias, *s[:6], *arithmetic))
    if not matrix_unit_wins(dtype, weight, s.groups):
        return ours
    plain = ours.multiplications + ours.multiplications_saved
    return Plan(ours.output_shape, "aten", "amx", 0, 0, plain, 0)


def plan(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: Sizes = 0,
    dtype: torch.dtype = torch.float32,
    padding_mode: str = "zeros",
    activation: Activation = None,
    layout: str | None = None,
    algorithm: str = "auto",
    fast_math: bool = False,
    frozen: bool = False,
) -> Plan:
    """Checks a convolution's arguments as the real call would, and says how it would run.

    The weight's shape tells 1-D from 2-D. `frozen` plans for a frozen layer. In a large model it
    may take smaller tiles, which `explain` shows.

    >>> plan((1, 80, 3000), (384, 80, 3), padding=1).output_shape
    (1, 384, 3000)
    """
    input_shape = [integer("input_shape", size) for size in input_shape]
    weight_shape = [integer("weight_shape", size) for size in weight_shape]
    rank = len(weight_shape) - 2
    if rank not in (1, 2):
        raise RuntimeError(f"weight_shape must have 3 or 4 sizes, got {weight_shape}")
    options = encode_options(rank, activation, layout, algorithm, fast_math)
    mode = choice("padding_mode", padding_mode, PADDING_MODES)
    if not transposed and output_padding != 0:
        raise ValueError(f"output_padding needs transposed=True, got {output_padding!r}")
    extra = output_padding if transposed else None
    s = make_settings(rank, weight_shape, stride, padding, dilation, groups, mode, options, extra)
    return plan_settings(input_shape, weight_shape, None, s, dtype, frozen)


def cpu_capability() -> str:
    """The instruction set in use, which the variable `TORCH_IM2COL_ISA` can cap.

    >>> cpu_capability().partition("_")[0] in ("avx512", "avx2", "neon", "portable")
    True
    """
    return _C.cpu_capability()
