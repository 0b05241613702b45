"""The op's output shape and strides, for tracing. It never guards on a length."""

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ._arguments import Settings
from ._planning import plan_settings


def _is_channels_last(x: Tensor, rank: int) -> bool:
    if x.dim() == rank + 1:
        x = x.unsqueeze(0)
    return suggest_memory_format(x.unsqueeze(2) if rank == 1 else x) == torch.channels_last


def output_is_channels_last(input: Tensor, weight: Tensor, rank: int) -> bool:
    """aten's rule, as `output_strides` in C++ has it."""
    if input.numel() == 0:
        return False
    input_counts = rank == 2 or (input.shape[-2] == 1 and input.is_contiguous())
    return (input_counts and _is_channels_last(input, rank)) or _is_channels_last(weight, rank)


def output(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    s: Settings,
    channels_innermost: bool | None = None,
) -> Tensor:
    sizes = [
        *input.shape,
        *weight.shape,
        *s.stride,
        *s.padding,
        *s.dilation,
        s.groups,
        *s.output_padding,
    ]
    bias_shape = None if bias is None else bias.shape
    # With symbolic sizes, the real op reports bad arguments when it runs.
    if all(isinstance(size, int) for size in [*sizes, *(bias_shape or ())]):
        plan_settings(input.shape, weight.shape, bias_shape, s)
    rank = len(s.stride)
    torch._check(
        weight.dim() == rank + 2 and input.dim() in (rank + 1, rank + 2),
        lambda: f"conv{rank}d got input of shape {input.shape} and weight of shape {weight.shape}",
    )
    batch = input.shape[: -rank - 1]
    lengths = input.shape[-rank - 1 : -1] if s.channels_last else input.shape[-rank:]
    outputs = []
    for dim, length in enumerate(lengths):
        padding = s.padding[2 * dim] + s.padding[2 * dim + 1]
        window = (weight.shape[2 + dim] - 1) * s.dilation[dim] + 1
        if s.output_padding:
            outputs.append((length - 1) * s.stride[dim] + window + s.output_padding[dim] - padding)
        else:
            outputs.append((length + padding - window) // s.stride[dim] + 1)

    channels = weight.shape[1] * s.groups if s.output_padding else weight.shape[0]
    if s.channels_last:
        return input.new_empty((*batch, *outputs, channels))
    shape = (*batch, channels, *outputs)
    if channels_innermost is None:
        channels_innermost = output_is_channels_last(input, weight, rank)
    if not channels_innermost:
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
