"""A convolution's derivatives, as more convolutions. They hold for zero padding and no activation.

Each formula takes the functions that it should call, so that one serves every route.
"""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from ._arguments import Settings

type Conv = Callable[[Tensor, Tensor, Tensor | None, Settings], Tensor]
# From an ordinary convolution's input, its output's gradient, and its weight's shape.
type WeightGradient = Callable[[Tensor, Tensor, Sequence[int], Settings], Tensor]


def _lengths(shape: Sequence[int], s: Settings) -> Sequence[int]:
    rank = len(s.stride)
    return shape[-rank - 1 : -1] if s.channels_last else shape[-rank:]


def _resized(x: Tensor, s: Settings, sign: int) -> Tensor:
    """An output padding of a whole stride or more belongs to no input of a transposed convolution,
    but the ordinary one has outputs there. This drops those (-1), or adds zeros for them (1)."""
    surplus = [extra // stride for stride, extra in zip(s.stride, s.output_padding, strict=True)]
    if all(count == 0 for count in surplus):
        return x
    pads = [pad for count in reversed(surplus) for pad in (0, sign * count)]
    return F.pad(x, [0, 0] * s.channels_last + pads)


def of_input(conv: Conv, grad: Tensor, weight: Tensor, shape: Sequence[int], s: Settings) -> Tensor:
    if s.output_padding:
        return _resized(conv(grad, weight, None, Settings(*s[:-1])), s, -1)
    # The positions after the last window.
    unread = [
        (
            length
            + s.padding[2 * dim]
            + s.padding[2 * dim + 1]
            - (weight.shape[2 + dim] - 1) * s.dilation[dim]
            - 1
        )
        % s.stride[dim]
        for dim, length in enumerate(_lengths(shape, s))
    ]
    return conv(grad, weight, None, Settings(*s[:-1], unread))


def of_weight(
    weight_gradient: WeightGradient, grad: Tensor, input: Tensor, shape: Sequence[int], s: Settings
) -> Tensor:
    if s.output_padding:
        return weight_gradient(grad, _resized(input, s, 1), shape, Settings(*s[:-1]))
    return weight_gradient(input, grad, shape, s)


def of_bias(weight_gradient: WeightGradient, grad: Tensor, s: Settings) -> Tensor:
    """A bias is the weight of a channel of ones."""
    rank = len(s.stride)
    shape = list(grad.shape)
    channels, shape[s.channel_dim] = shape[s.channel_dim], 1
    pointwise = Settings([1] * rank, [0, 0] * rank, [1] * rank, 1, 0, s.channels_last, algorithm=1)
    return weight_gradient(
        grad.new_ones(()).expand(shape), grad, [channels, 1, *[1] * rank], pointwise
    ).view(-1)


def dense(grad: Tensor) -> Tensor:
    """The gradient of a sum is expanded, and would be gathered a float at a time."""
    return grad.contiguous() if grad.stride(-1) == 0 else grad


def of_all(
    conv: Conv,
    weight_gradient: WeightGradient,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    s: Settings,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    grad = dense(grad)
    is_empty = input.numel() == 0
    return [
        None
        if not wanted[0]
        else input.new_zeros(input.shape)
        if is_empty
        else of_input(conv, grad, weight, input.shape, s),
        of_weight(weight_gradient, grad, input, weight.shape, s) if wanted[1] else None,
        of_bias(weight_gradient, grad, s) if wanted[2] else None,
    ]
