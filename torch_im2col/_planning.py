"""Looks at what the engine would do, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ._activations import Activation
from ._arguments import (
    PADDING_MODES,
    Sizes,
    choice,
    default_layout,
    encode_options,
    integer,
    make_settings,
)
from ._extension import _C


@dataclass(frozen=True)
class Plan:
    """How one float32 convolution runs on this CPU."""

    output_shape: tuple[int, ...]
    algorithm: str
    """`"im2col"`, or the tile along each axis, such as `"winograd F(6, 3)"`."""
    instruction_set: str
    workspace_bytes: int
    """Scratch memory for each thread."""
    packed_bytes: int
    """The packed copy of the weight, if the whole of it is packed."""
    multiplications: int
    multiplications_saved: int
    """Against one dot product for each output."""


def plan(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    activation: Activation = None,
    layout: str | None = None,
    algorithm: str = "auto",
    frozen: bool = False,
) -> Plan:
    """Checks a convolution's arguments as the real call would, and says how it would run.

    The weight's shape tells 1-D from 2-D. `frozen` plans for a layer of a frozen model.

    >>> plan((1, 80, 3000), (384, 80, 3), padding=1).output_shape
    (1, 384, 3000)
    """
    input_shape = [integer("input_shape", size) for size in input_shape]
    weight_shape = [integer("weight_shape", size) for size in weight_shape]
    rank = len(weight_shape) - 2
    if rank not in (1, 2):
        raise RuntimeError(f"weight_shape must have 3 or 4 sizes, got {weight_shape}")
    if layout is None:
        layout = default_layout(rank)
    options = encode_options(rank, activation, layout, algorithm)
    mode = choice("padding_mode", padding_mode, PADDING_MODES)
    s = make_settings(rank, weight_shape, stride, padding, dilation, groups, mode, options)
    return Plan(**_C.plan(input_shape, weight_shape, None, *s[:6], s.algorithm, frozen))


def cpu_capability() -> str:
    """The instruction set in use, which the variable `TORCH_IM2COL_ISA` can cap.

    >>> cpu_capability().partition("_")[0] in ("avx512", "avx2", "neon", "portable")
    True
    """
    return _C.cpu_capability()
