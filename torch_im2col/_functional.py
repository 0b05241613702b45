"""Drop-ins for `torch.nn.functional`'s 1-D and 2-D convolutions."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from . import _eager, _ops
from ._activations import Activation
from ._arguments import Settings, Sizes, encode_options, make_settings, per_dimension
from ._packing import pack_settings

_ORDINARY = ...  # in place of an output padding
_CONSTANT_TYPES = {int, str, bool, type(None), type(_ORDINARY)}


def _settings(
    weight: Tensor | Sequence[int],
    rank: int,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    extra: Any,
    *options: Any,
) -> Settings:
    extra = None if extra is _ORDINARY else per_dimension("output_padding", extra, rank)
    return make_settings(
        rank, weight, stride, padding, dilation, groups, 0, encode_options(rank, *options), extra
    )


@functools.lru_cache(maxsize=1024, typed=True)
def _cached_settings(*arguments: Any) -> tuple[Settings, Tensor]:
    settings = _settings(*arguments)
    return settings, pack_settings(settings)


def _is_constant(value: Any) -> bool:
    """Whether the value can stand for itself in the cache. A tuple of floats equals one of ints."""
    kind = type(value)
    return kind in _CONSTANT_TYPES or (
        kind is tuple and len(value) > 0 and type(value[0]) is type(value[-1]) is int
    )


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    if (
        is_compiling()
        or not isinstance(weight, Tensor)
        or not (
            _CONSTANT_TYPES.issuperset(map(type, arguments)) or all(map(_is_constant, arguments))
        )
    ):
        return _ops.conv(input, weight, bias, _settings(weight, *arguments))
    settings, packed = _cached_settings(weight.shape if arguments[2] == "same" else (), *arguments)
    return _eager.conv(input, weight, bias, settings, None, packed)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
    layout: str = "NCL",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv1d`, on our kernels.

    Args:
        activation: Fused into the output: a name such as `"gelu"`, or a module such as
            `nn.LeakyReLU(0.1)`.
        layout: With `"NLC"`, the input and the output have channels as their last dimension.
        algorithm: `"auto"` may save multiplications. `"im2col"` computes each output as one
            plain dot product.
        fast_math: Lets a float32 layer multiply in bfloat16, where that is faster on this CPU.

    >>> conv1d(torch.ones(1, 2, 4), torch.ones(1, 2, 3), padding="same", activation="relu")
    tensor([[[4., 6., 6., 4.]]])
    """
    return _convolve(
        input,
        weight,
        bias,
        1,
        stride,
        padding,
        dilation,
        groups,
        _ORDINARY,
        activation,
        layout,
        algorithm,
        fast_math,
    )


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
    layout: str = "NCHW",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv2d`, on our kernels.

    The options are those of `conv1d`, with `layout` either `"NCHW"` or `"NHWC"`.

    >>> conv2d(torch.ones(1, 8, 8, 3), torch.ones(16, 3, 3, 3), layout="NHWC").shape
    torch.Size([1, 6, 6, 16])
    """
    return _convolve(
        input,
        weight,
        bias,
        2,
        stride,
        padding,
        dilation,
        groups,
        _ORDINARY,
        activation,
        layout,
        algorithm,
        fast_math,
    )


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: Activation = None,
    layout: str = "NCL",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`, on our kernels, with the options of `conv1d`.

    >>> conv_transpose1d(torch.ones(1, 1, 2), torch.ones(1, 1, 3), stride=2)
    tensor([[[1., 1., 2., 1., 1.]]])
    """
    return _convolve(
        input,
        weight,
        bias,
        1,
        stride,
        padding,
        dilation,
        groups,
        output_padding,
        activation,
        layout,
        algorithm,
        fast_math,
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: Activation = None,
    layout: str = "NCHW",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, on our kernels, with the options of `conv2d`.

    >>> conv_transpose2d(torch.ones(1, 8, 5, 5), torch.ones(8, 3, 4, 4), None, 2, 1).shape
    torch.Size([1, 3, 10, 10])
    """
    return _convolve(
        input,
        weight,
        bias,
        2,
        stride,
        padding,
        dilation,
        groups,
        output_padding,
        activation,
        layout,
        algorithm,
        fast_math,
    )
