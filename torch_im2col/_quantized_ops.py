"""The int8 ops' rules, and the four named ops that stand on `quantized_conv`."""

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _autograd, _fake, _ops
from ._activations import CLAMP
from ._arguments import Settings, integer, make_settings
from ._routing import obstacle

_quantized_conv: Callable[..., Tensor] = torch.ops.torch_im2col.quantized_conv.default
_conv_in_int8: Callable[..., Tensor] = torch.ops.torch_im2col.conv_in_int8.default
quantized_conv_eager: Callable[..., Tensor] = (
    torch.ops.torch_im2col._quantized_conv_eager.default._op
)

# Each name's rank, and whether its channels come last.
NAMED_OPS = {
    "quantized_conv1d_ncl": (1, False),
    "quantized_conv1d_nlc": (1, True),
    "quantized_conv2d_nchw": (2, False),
    "quantized_conv2d_nhwc": (2, True),
}
PARAMETERS = (
    "input_zero_point",
    "weight_zero_point",
    "bias_scale",
    "output_scale",
    "output_zero_point",
)


def as_tensor(name: str, value: Any) -> Tensor:
    """One of `PARAMETERS`. Numbers keep their full precision until the op has checked them."""
    if isinstance(value, Tensor):
        return value
    if name.endswith("scale"):
        if not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number or a Tensor, got {value!r}")
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return torch.full((), integer(name, value), dtype=torch.int64, device="cpu")


def quantized_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parameters: Sequence[Tensor],
    s: Settings,
    snapshot: Tensor | None = None,
) -> Tensor:
    """`s.alpha` and `s.beta` are the output's bounds."""
    snapshot = None if torch.compiler.is_exporting() else snapshot
    return _quantized_conv(
        input, weight, bias, *parameters, *s[:4], s.channels_last, s.alpha, s.beta, snapshot
    )


def _note_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [None if x is None else x.shape for x in inputs[:3]]


def _refuse_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        _autograd.refuse_gradient(grad, ctx.shapes[i], True) if wanted and i < 3 else None
        for i, wanted in enumerate(ctx.needs_input_grad)
    )


def runs_in_int8(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        obstacle(input, weight, bias, 1) is None
        and weight.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and not _ops.needs_aten_graph()
    )


def conv_in_int8(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    int8_buffers: Sequence[Tensor | None],
    s: Settings,
    snapshot: Tensor | None,
) -> Tensor:
    """Float in and out. What the int8 kernels do not take is convolved in float."""
    if not runs_in_int8(input, weight, bias):
        return _ops.conv(input, weight, bias, s)
    if forward_ad._current_level >= 0:
        raise RuntimeError(_autograd.NO_INT8_GRADIENT)
    snapshot = None if torch.compiler.is_exporting() else snapshot
    scale, zero_point, nudges = int8_buffers
    return _conv_in_int8(input, weight, bias, scale, zero_point, *s[:9], snapshot, nudges)


def _fake_quantized_conv(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, groups, channels_last = rest[len(PARAMETERS) :][:5]
    for name, x in (("input", input), ("weight", weight)):
        if x.dtype not in (torch.int8, torch.uint8) or x.device != input.device:
            raise RuntimeError(
                f"{name} must be int8 or uint8 on {input.device}, got {x.dtype} on {x.device}"
            )
    settings = Settings(stride, padding, dilation, groups, 0, channels_last)
    return _fake.output(input, weight.movedim(-1, 1) if channels_last else weight, bias, settings)


def _fake_conv_in_int8(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return _fake.conv(input, weight, bias, Settings(*rest[2:11]))


def _named_op(rank: int, channels_last: bool) -> Callable[..., Tensor]:
    def op(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *rest: Any,
        low: float | None = None,
        high: float | None = None,
    ) -> Tensor:
        stride, padding, dilation, groups, *values = rest
        bounds = -math.inf if low is None else low, math.inf if high is None else high
        options = channels_last, CLAMP, *bounds, 0, False
        settings = make_settings(rank, (), stride, padding, dilation, groups, 0, options)
        return quantized_conv(
            input, weight, bias, list(map(as_tensor, PARAMETERS, values, strict=True)), settings
        )

    return op


_library = torch.library.Library("torch_im2col", "FRAGMENT")
torch.library.register_fake("torch_im2col::quantized_conv", _fake_quantized_conv, lib=_library)
torch.library.register_fake("torch_im2col::conv_in_int8", _fake_conv_in_int8, lib=_library)
torch.library.register_autograd(
    "torch_im2col::conv_in_int8", _refuse_gradients, setup_context=_note_shapes, lib=_library
)

# A schema has no "number or tensor", so each pairing is an overload.
_OVERLOADS = {
    ".per_channel": ("Tensor", "Tensor"),
    ".per_channel_scale": ("int", "Tensor"),
    ".per_channel_zero_point": ("Tensor", "float"),
    "": ("int", "float"),
}
for (_name, (_rank, _channels_last)), (_overload, (_zero_point, _scale)) in itertools.product(
    NAMED_OPS.items(), _OVERLOADS.items()
):
    _sizes = ", ".join(f"int[{_rank}] {size}" for size in ("stride", "padding", "dilation"))
    _library.define(
        f"{_name}{_overload}(Tensor input, Tensor weight, Tensor? bias, {_sizes}, SymInt groups, "
        f"int input_zero_point, {_zero_point} weight_zero_point, {_scale} bias_scale, "
        "float output_scale, int output_zero_point, *, float? low=None, float? high=None) -> Tensor"
    )
    _library.impl(_name + _overload, _named_op(_rank, _channels_last), "CompositeImplicitAutograd")
