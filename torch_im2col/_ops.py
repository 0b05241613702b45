"""The ops' rules (fake, autograd, autocast), and the choice of route for one call."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.jit._trace import is_tracing

from . import _activations, _aten, _fake
from ._arguments import Settings

_conv: Callable[..., Tensor] = torch.ops.torch_im2col.conv.default
_conv_no_grad: Callable[..., Tensor] = torch.ops.torch_im2col._conv_no_grad.default
_conv_eager: Callable[..., Tensor] = torch.ops.torch_im2col._conv_eager.default._op

_READABLE_TYPES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)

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


class _Conv(torch.autograd.Function):
    """For even zero padding and no activation."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        snapshot: Tensor | None,
    ) -> Tensor:
        ctx.settings, ctx.frozen = settings, snapshot is not None
        ctx.save_for_backward(input, weight)
        ctx.save_for_forward(input, weight)
        return _conv_no_grad(input, weight, bias, *settings, snapshot)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:3]
        input, weight = ctx.saved_tensors
        grads = _aten.conv_backward(grad, input, weight, ctx.settings, wanted)
        if ctx.frozen and wanted[1]:
            grads[1] = refuse_gradient(grad, weight.shape, False)
        return *grads, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        input, weight = ctx.saved_tensors
        d_input, d_weight, d_bias = tangents[:3]
        return _conv(d_input, weight, d_bias, *ctx.settings) + _conv(
            input, d_weight, None, *ctx.settings
        )


def _needs_autograd(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return forward_ad._current_level >= 0 or (
        is_grad_enabled()
        and (
            input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        )
    )


def _differentiable_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings, snapshot: Tensor | None
) -> Tensor:
    if not _needs_autograd(input, weight, bias):
        return _conv_no_grad(input, weight, bias, *s, snapshot)
    input, s = _aten.with_even_zero_padding(input, s)
    linear = s._replace(activation=_activations.NONE) if s.activation else s
    output: Tensor = _Conv.apply(input, weight, bias, linear, snapshot)
    return _activations.apply_in_aten(output, s.activation, s.alpha, s.beta)


def _is_readable(x: Tensor) -> bool:
    return (
        type(x) in _READABLE_TYPES
        and x.dtype is torch.float32
        and x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
    )


def _check_types(input: Any, weight: Any, bias: Any) -> None:
    for name, x in (("input", input), ("weight", weight), ("bias", bias)):
        if name == "bias" and x is None:
            return
        if not isinstance(x, Tensor) and not torch.overrides.is_tensor_like(x):
            raise TypeError(f"{name} must be a Tensor, got {type(x).__name__}")
        if (
            {type(x), type(input)} <= set(_READABLE_TYPES)
            and input.dtype != x.dtype
            and input.is_cpu
        ):
            raise RuntimeError(f"{name} must have the input's dtype {input.dtype}, got {x.dtype}")


def runs_here(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _is_readable(input)
        and _is_readable(weight)
        and (bias is None or _is_readable(bias))
        and not is_autocast_enabled("cpu")
        and not _are_functorch_transforms_active()
        # TorchScript has no symbolic ints, so it cannot hold our ops.
        and not is_tracing()
    )


def pack_settings(s: Settings) -> Tensor:
    """`PackedSettings` in C++. Worth making for settings that are used again."""
    spare = [0] * (2 - len(s.stride))
    sizes = *s.stride, *spare, *s.padding, *spare, *spare, *s.dilation, *spare
    data = struct.pack("13q2dq", len(s.stride), *sizes, *s[3:])
    return torch.frombuffer(bytearray(data), dtype=torch.int64)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    s: Settings,
    snapshot: Tensor | None = None,
    packed_settings: Tensor | None = None,
) -> Tensor:
    """Runs on our kernels if they take these tensors, and on aten if not."""
    if not runs_here(input, weight, bias):
        if not is_autocast_enabled("cpu"):
            _check_types(input, weight, bias)
        return _aten.conv(input, weight, bias, s)
    # A saved graph must not refer to this process's packed weights.
    if packed_settings is None and torch.compiler.is_compiling():
        return _conv(input, weight, bias, *s, None if torch.compiler.is_exporting() else snapshot)
    if (
        packed_settings is None
        or _len_torch_dispatch_stack()
        or _needs_autograd(input, weight, bias)
    ):
        return _differentiable_conv(input, weight, bias, s, snapshot)
    return _conv_eager(input, weight, bias, packed_settings, snapshot)


def _as_kernel(rule: Callable[..., Tensor], takes_snapshot: bool = False) -> Callable[..., Tensor]:
    """The dispatcher passes the settings one by one, less the trailing defaults."""
    count = len(Settings._fields)

    def kernel(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        snapshot = [rest[count] if len(rest) > count else None] if takes_snapshot else []
        return rule(input, weight, bias, Settings(*rest[:count]), *snapshot)

    return kernel


_library = torch.library.Library("torch_im2col", "FRAGMENT")
_library.impl("conv", _as_kernel(_differentiable_conv, takes_snapshot=True), "Autograd")
_library.impl("conv", _as_kernel(_aten.conv), "AutocastCPU")
for _name in ("conv", "_conv_no_grad"):
    torch.library.register_fake(f"torch_im2col::{_name}", _as_kernel(_fake.conv), lib=_library)
