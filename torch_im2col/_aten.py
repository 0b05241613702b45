"""The op in terms of aten: for the tensors that our kernels do not take, and for gradients."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _activations
from ._arguments import PADDING_MODES, Settings


def _channels_first(x: Tensor, s: Settings) -> Tensor:
    return x.movedim(-1, -1 - len(s.stride)) if s.channels_last else x


def _in_layout(x: Tensor, s: Settings) -> Tensor:
    return x.movedim(-1 - len(s.stride), -1) if s.channels_last else x


def with_even_zero_padding(input: Tensor, s: Settings) -> tuple[Tensor, Settings]:
    """Applies to the input whatever padding aten's convolution cannot do itself."""
    before, after = s.padding[::2], s.padding[1::2]
    if s.padding_mode == 0 and before == after:
        return input, s
    even = [0 if s.padding_mode else min(pair) for pair in zip(before, after, strict=True)]
    extra = [s.padding[2 * d + side] - even[d] for d in range(len(even))[::-1] for side in (0, 1)]
    mode = PADDING_MODES[s.padding_mode] if s.padding_mode else "constant"
    padded = _in_layout(F.pad(_channels_first(input, s), extra, mode), s)
    padding = [pad for pad in even for _ in range(2)]
    return padded, Settings(s.stride, padding, s.dilation, s.groups, 0, *s[5:])


def conv(input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings) -> Tensor:
    input, s = with_even_zero_padding(input, s)
    function = F.conv1d if len(s.stride) == 1 else F.conv2d
    output = function(
        _channels_first(input, s), weight, bias, s.stride, s.padding[::2], s.dilation, s.groups
    )
    output = _activations.apply_in_aten(output, s.activation, s.alpha, s.beta)
    return _in_layout(output, s).contiguous() if s.channels_last else output


def conv_backward(
    grad: Tensor, input: Tensor, weight: Tensor, s: Settings, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Gradients of input, weight and bias, for even zero padding and no activation."""
    batched = input.dim() == weight.dim()
    grad, input = (_channels_first(x if batched else x.unsqueeze(0), s) for x in (grad, input))
    grads = torch.ops.aten.convolution_backward(
        grad,
        input,
        weight,
        weight.shape[:1],
        s.stride,
        s.padding[::2],
        s.dilation,
        False,
        [0] * len(s.stride),
        s.groups,
        wanted,
    )
    grads = [g if is_wanted else None for g, is_wanted in zip(grads, wanted, strict=True)]
    if grads[0] is not None:
        grads[0] = _in_layout(grads[0] if batched else grads[0].squeeze(0), s)
    return list(grads)
