"""The op in terms of aten, for the tensors that our kernels do not take."""

import torch.nn.functional as F
from torch import Tensor

from . import _activations
from ._arguments import PADDING_MODES, Settings, channels_first, in_layout


def with_even_zero_padding(input: Tensor, s: Settings) -> tuple[Tensor, Settings]:
    """Applies to the input whatever padding aten's convolution cannot do itself."""
    before, after = s.padding[::2], s.padding[1::2]
    if s.padding_mode == 0 and before == after:
        return input, s
    even = [0 if s.padding_mode else min(pair) for pair in zip(before, after, strict=True)]
    extra = [s.padding[2 * d + side] - even[d] for d in range(len(even))[::-1] for side in (0, 1)]
    mode = PADDING_MODES[s.padding_mode] if s.padding_mode else "constant"
    padded = in_layout(F.pad(channels_first(input, s), extra, mode), s)
    padding = [pad for pad in even for _ in range(2)]
    return padded, Settings(s.stride, padding, s.dilation, s.groups, 0, *s[5:])


def conv(input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings) -> Tensor:
    flat = len(s.stride) == 1
    if s.output_padding:
        sizes = s.stride, s.padding[::2], s.output_padding, s.groups, s.dilation
        output = (F.conv_transpose1d if flat else F.conv_transpose2d)(
            channels_first(input, s), weight, bias, *sizes
        )
    else:
        input, s = with_even_zero_padding(input, s)
        output = (F.conv1d if flat else F.conv2d)(
            channels_first(input, s), weight, bias, s.stride, s.padding[::2], s.dilation, s.groups
        )
    output = _activations.apply_in_aten(output, s.activation, s.alpha, s.beta)
    return in_layout(output, s).contiguous() if s.channels_last else output
