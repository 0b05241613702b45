"""A plain eager call, with and without gradients, in the fewest steps.

The general route's checks and arguments take longer than a small layer does. Anything unusual
still goes that way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, is_autocast_enabled, is_grad_enabled, nn
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _autograd, _gradients, _ops
from ._arguments import Settings
from ._autograd import weight_gradient

_backward: Callable[..., Any] = torch.ops.torch_im2col._conv_backward_eager.default._op

_PLAIN_TYPES = (nn.Parameter, Tensor, type(None))


def _is_watched() -> bool:
    return (
        forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


class _EagerConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, settings: Any) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.settings = settings
        return _ops.conv_eager(input, weight, bias, settings[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        s, packed = ctx.settings
        wanted = ctx.needs_input_grad
        if (
            is_compiling()
            or is_grad_enabled()
            or _is_watched()
            or type(grad) is not Tensor
            or is_legacy_batchedtensor(grad)
            or not input.numel()
        ):
            return *_gradients.of_all(
                _autograd.conv, weight_gradient, grad, input, weight, s, wanted
            ), None
        grad = _gradients.dense(grad)
        of_input, of_weight, of_bias = _backward(grad, input, weight, packed, *wanted[:3])
        if of_bias is None and wanted[2]:
            of_bias = _gradients.of_bias(weight_gradient, grad, s)
        return of_input, of_weight, of_bias, None


_apply: Callable[..., Tensor] = super(torch.autograd.Function, _EagerConv).apply


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    s: Settings,
    snapshot: Tensor | None,
    packed_settings: Tensor,
) -> Tensor:
    if (
        type(input) is Tensor
        and type(weight) in _PLAIN_TYPES
        and type(bias) in _PLAIN_TYPES
        and input.is_cpu
        and input.dtype is float32
        and not (is_autocast_enabled("cpu") or _is_watched())
    ):
        try:
            if not _autograd.is_needed(input, weight, bias):
                return _ops.conv_eager(input, weight, bias, packed_settings, snapshot)
            if snapshot is None and not (s.padding_mode or s.activation or s.output_padding):
                return _apply(input, weight, bias, (s, packed_settings))
        except RuntimeError:
            pass  # the checks say whether this is bad input or a job for aten
    return _ops.conv(input, weight, bias, s, snapshot, packed_settings)
