"""The convolution and its weight gradient, as autograd and `torch.func` transform them.

Each one's derivatives are made of the two, so any order works.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from . import _activations, _aten, _batching, _extension, _gradients  # noqa: F401 (has the ops)
from ._arguments import Settings

_conv_no_grad: Callable[..., Tensor] = torch.ops.torch_im2col._conv_no_grad.default._op
_weight_gradient: Callable[..., Tensor] = torch.ops.torch_im2col._conv_weight_gradient.default._op

NO_INT8_GRADIENT = "an int8 convolution has no gradient: call torch_im2col.revert(model)"
_NO_FROZEN_GRADIENT = (
    "a frozen convolution has no weight gradient: call torch_im2col.revert(model) to train it, "
    "or weight.requires_grad_(False) to get the other gradients"
)


@torch.library.custom_op("torch_im2col::_refuse_gradient", mutates_args=())
def refuse_gradient(grad: Tensor, shape: Sequence[int], int8: bool) -> Tensor:
    """An op, so that compiled code fails when the backward pass runs and not when it is traced."""
    raise RuntimeError(NO_INT8_GRADIENT if int8 else _NO_FROZEN_GRADIENT)


refuse_gradient.register_fake(lambda grad, shape, int8: grad.new_empty(shape))


def raw_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings, snapshot: Tensor | None = None
) -> Tensor:
    return _conv_no_grad(input, weight, bias, *s, snapshot)


def raw_weight_gradient(input: Tensor, grad: Tensor, shape: Sequence[int], s: Settings) -> Tensor:
    return _weight_gradient(input, grad, shape, *s[:4], s.channels_last, s.algorithm)


def is_needed(first: Tensor, second: Tensor, third: Tensor | None = None) -> bool:
    return forward_ad._current_level >= 0 or (
        is_grad_enabled()
        and (
            first.requires_grad
            or second.requires_grad
            or (third is not None and third.requires_grad)
        )
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.save_for_forward(*inputs[:2])
    ctx.settings, ctx.frozen = inputs[3], inputs[4:] != () and inputs[4] is not None
    ctx.weight_shape = None if inputs[4:] else inputs[2]


class _Conv(torch.autograd.Function):
    forward = staticmethod(raw_conv)
    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        grads = _gradients.of_all(conv, weight_gradient, grad, input, weight, ctx.settings, wanted)
        if ctx.frozen and wanted[1]:
            grads[1] = refuse_gradient(grad, weight.shape, False)
        return *grads, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        input, weight = ctx.saved_tensors
        return conv(tangents[0], weight, tangents[2], ctx.settings) + conv(
            input, tangents[1], None, ctx.settings
        )

    @staticmethod
    def vmap(info: Any, dims: _batching.Dims, *args: Any) -> tuple[Tensor, int]:
        return _batching.conv(conv, info.batch_size, dims, *args[:4])


class _WeightGradient(torch.autograd.Function):
    forward = staticmethod(raw_weight_gradient)
    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        input, grad = ctx.saved_tensors
        wanted, s = ctx.needs_input_grad, ctx.settings
        of_input, *_ = _gradients.of_all(
            conv, weight_gradient, grad, input, outer, s, [wanted[0], False, False]
        )
        return of_input, conv(input, outer, None, s) if wanted[1] else None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        input, grad = ctx.saved_tensors
        rest = ctx.weight_shape, ctx.settings
        return weight_gradient(tangents[0], grad, *rest) + weight_gradient(
            input, tangents[1], *rest
        )

    @staticmethod
    def vmap(info: Any, dims: _batching.Dims, *args: Any) -> tuple[Tensor, int]:
        return _batching.weight_gradient(weight_gradient, info.batch_size, dims, *args)


def _apply(function: Any, *args: Any) -> Tensor:
    # Outside torch.func, skip the Python half of `apply`, which takes longer than a small layer.
    apply = (
        function.apply
        if _are_functorch_transforms_active()
        else super(torch.autograd.Function, function).apply
    )
    result: Tensor = apply(*args)
    return result


def conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings, snapshot: Tensor | None = None
) -> Tensor:
    if not (is_needed(input, weight, bias) or _are_functorch_transforms_active()):
        return _conv_no_grad(input, weight, bias, *s, snapshot)
    if s.padding_mode:
        input, s = _aten.with_even_zero_padding(input, s)
    if not s.activation:
        return _apply(_Conv, input, weight, bias, s, snapshot)
    linear = _apply(_Conv, input, weight, bias, s._replace(activation=_activations.NONE), snapshot)
    return _activations.apply_in_aten(linear, s.activation, s.alpha, s.beta)


def weight_gradient(input: Tensor, grad: Tensor, shape: Sequence[int], s: Settings) -> Tensor:
    if not (is_needed(input, grad) or _are_functorch_transforms_active()):
        return raw_weight_gradient(input, grad, shape, s)
    return _apply(_WeightGradient, input, grad, shape, s)
