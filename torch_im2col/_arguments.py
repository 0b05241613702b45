"""Turns the arguments that users write into the ones that the op takes.

Types are checked here. Values are checked once, in C++.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _activations

type Sizes = int | Sequence[int]

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_ALGORITHMS = ("auto", "im2col")
LAYOUTS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC")}


class Settings(NamedTuple):
    """The op's arguments between `bias` and `snapshot`."""

    stride: Sequence[int]
    padding: Sequence[int]  # before and after, for each dimension
    dilation: Sequence[int]
    groups: int
    padding_mode: int = 0
    channels_last: bool = False
    activation: int = _activations.NONE
    alpha: float = 0.0
    beta: float = 0.0
    algorithm: int = 0
    fast_math: bool = False
    output_padding: Sequence[int] = ()  # empty unless the convolution is transposed

    @property
    def channel_dim(self) -> int:
        """Counted from the end, so that it holds with or without a batch."""
        return -1 if self.channels_last else -1 - len(self.stride)


# `Settings` from `channels_last` to `fast_math`.
type Options = tuple[bool, int, float, float, int, bool]


def choice(name: str, value: str, choices: Sequence[str]) -> int:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
    return choices.index(value)


def encode_algorithm(algorithm: str) -> int:
    return choice("algorithm", algorithm, _ALGORITHMS)


def check_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def encode_options(
    rank: int,
    activation: _activations.Activation = None,
    layout: str | None = None,
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Options:
    channels_last = layout is not None and choice("layout", layout, LAYOUTS[rank]) == 1
    arithmetic = encode_algorithm(algorithm), check_flag("fast_math", fast_math)
    return channels_last, *_activations.encode(activation), *arithmetic


def integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} takes ints, got {value!r}")


def per_dimension(name: str, value: Sizes | str, rank: int) -> list[int]:
    if not isinstance(value, (tuple, list)):
        return [integer(name, value)] * rank
    if len(value) == 1:
        return [integer(name, value[0])] * rank
    if len(value) != rank:
        raise RuntimeError(f"{name} of conv{rank}d must be one int or {rank}, got {value!r}")
    return [integer(name, value[0]), integer(name, value[1])]


def _named_padding(
    name: str, kernel: Sequence[int], stride: list[int], dilation: list[int]
) -> list[int]:
    if name not in ("same", "valid"):
        raise RuntimeError(f"padding must be 'same', 'valid' or ints, got {name!r}")
    if name == "same" and any(step != 1 for step in stride):
        raise RuntimeError(f"padding='same' needs a stride of 1, got stride={stride}")
    sides = [0, 0] * len(stride)
    # A weight of the wrong rank is left for the op to report.
    if name == "same" and len(kernel) == len(stride):
        for dim, (taps, step) in enumerate(zip(kernel, dilation, strict=True)):
            total = step * (taps - 1)
            sides[2 * dim], sides[2 * dim + 1] = total // 2, total - total // 2
    return sides


def make_settings(
    rank: int,
    weight: torch.Tensor | Sequence[int],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    padding_mode: int,
    options: Options,
    output_padding: Sizes | None = None,
) -> Settings:
    strides = per_dimension("stride", stride, rank)
    dilations = per_dimension("dilation", dilation, rank)
    if isinstance(padding, str) and output_padding is None:
        shape = weight.shape if isinstance(weight, torch.Tensor) else weight
        sides = _named_padding(padding, shape[2:], strides, dilations)
    else:
        pads = per_dimension("padding", padding, rank)
        sides = pads * 2 if rank == 1 else [pads[0], pads[0], pads[1], pads[1]]
    extra = [] if output_padding is None else per_dimension("output_padding", output_padding, rank)
    return Settings(
        strides, sides, dilations, integer("groups", groups), padding_mode, *options, extra
    )


def channels_first(x: torch.Tensor, s: Settings) -> torch.Tensor:
    return x.movedim(-1, -1 - len(s.stride)) if s.channels_last else x


def in_layout(x: torch.Tensor, s: Settings) -> torch.Tensor:
    return x.movedim(-1 - len(s.stride), -1) if s.channels_last else x
