"""`aten::convolution` and its backward on our kernels, for `enable` and the compile backend.

Both run below autograd, and return `NotImplemented` for what our kernels do not take.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _gradients, _routing
from ._arguments import Settings, per_dimension
from ._autograd import raw_conv, raw_weight_gradient
from ._fake import output_is_channels_last


def obstacle(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> str | None:
    if weight.dim() not in (3, 4) or input.dim() != weight.dim():
        return "it is not 1-D or 2-D"
    if weight.shape[1] == 0:
        return "it has no channels"
    return _routing.obstacle(input, weight, bias, groups)


def settings(
    rank: int,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Settings:
    return Settings(
        per_dimension("stride", stride, rank),
        [pad for pad in per_dimension("padding", padding, rank) for _ in range(2)],
        per_dimension("dilation", dilation, rank),
        groups,
        output_padding=per_dimension("output_padding", output_padding, rank) if transposed else (),
    )


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *sizes: Any) -> Any:
    if obstacle(input, weight, bias, sizes[-1]):
        return NotImplemented
    return raw_conv(input, weight, bias, settings(weight.dim() - 2, *sizes))


def convolution_backward(
    grad: Tensor, input: Tensor, weight: Tensor, _bias_shape: Any, *rest: Any
) -> Any:
    *sizes, wanted = rest
    if obstacle(input, weight, grad, sizes[-1]):
        return NotImplemented
    rank = weight.dim() - 2
    grads = _gradients.of_all(
        raw_conv, raw_weight_gradient, grad, input, weight, settings(rank, *sizes), wanted
    )
    # Compiled code relies on the memory format that aten's rule promises.
    channels_last = rank == 2 and output_is_channels_last(input, weight, rank)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return *(g if g is None else g.contiguous(memory_format=layout) for g in grads[:2]), grads[2]
