"""The op's output shape and strides, for tracing. It never guards on a length."""

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ._arguments import Settings
from ._extension import _C


def _is_channels_last(x: Tensor, rank: int) -> bool:
    if x.dim() == rank + 1:
        x = x.unsqueeze(0)
    return suggest_memory_format(x.unsqueeze(2) if rank == 1 else x) == torch.channels_last


def _output_is_channels_last(input: Tensor, weight: Tensor, rank: int) -> bool:
    """aten's rule, as `output_strides` in C++ has it."""
    if input.numel() == 0:
        return False
    input_counts = rank == 2 or (input.shape[-2] == 1 and input.is_contiguous())
    return (input_counts and _is_channels_last(input, rank)) or _is_channels_last(weight, rank)


def output(input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings) -> Tensor:
    sizes = [*input.shape, *weight.shape, *s.stride, *s.padding, *s.dilation, s.groups]
    bias_shape = None if bias is None else bias.shape
    # With symbolic sizes, the real op reports bad arguments when it runs.
    if all(isinstance(size, int) for size in [*sizes, *(bias_shape or ())]):
        _C.plan(input.shape, weight.shape, bias_shape, *s[:6], s.algorithm, False)
    rank = len(s.stride)
    torch._check(
        weight.dim() == rank + 2 and input.dim() in (rank + 1, rank + 2),
        lambda: f"conv{rank}d got input of shape {input.shape} and weight of shape {weight.shape}",
    )
    batch = input.shape[: -rank - 1]
    lengths = input.shape[-rank - 1 : -1] if s.channels_last else input.shape[-rank:]
    outputs = []
    for dim, length in enumerate(lengths):
        padded = length + s.padding[2 * dim] + s.padding[2 * dim + 1]
        window = (weight.shape[2 + dim] - 1) * s.dilation[dim] + 1
        outputs.append((padded - window) // s.stride[dim] + 1)

    if s.channels_last:
        return input.new_empty((*batch, *outputs, weight.shape[0]))
    shape = (*batch, weight.shape[0], *outputs)
    if not _output_is_channels_last(input, weight, rank):
        return input.new_empty(shape)
    channel = len(batch)
    order = [dim for dim in range(len(shape)) if dim != channel] + [channel]
    return torch.empty_permuted(shape, order, dtype=input.dtype, device=input.device)


def conv(input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings) -> Tensor:
    for name, x in (("weight", weight), ("bias", bias)):
        if x is not None and (x.device, x.dtype) != (input.device, input.dtype):
            raise RuntimeError(
                f"{name} must be {input.dtype} on {input.device}, like the input, "
                f"got {x.dtype} on {x.device}"
            )
    return output(input, weight, bias, s)
