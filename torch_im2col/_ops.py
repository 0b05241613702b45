"""The choice of route for one call, and the ops' rules (fake, autograd, autocast)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.compiler import is_compiling, is_exporting
from torch.jit._trace import is_tracing

from . import _aten, _autograd, _fake
from ._arguments import Settings
from ._routing import READABLE_TYPES, obstacle

_conv: Callable[..., Tensor] = torch.ops.torch_im2col.conv.default
conv_eager: Callable[..., Tensor] = torch.ops.torch_im2col._conv_eager.default._op


def _check_types(input: Any, weight: Any, bias: Any) -> None:
    for name, x in (("input", input), ("weight", weight), ("bias", bias)):
        if name == "bias" and x is None:
            return
        if not isinstance(x, Tensor) and not torch.overrides.is_tensor_like(x):
            raise TypeError(f"{name} must be a Tensor, got {type(x).__name__}")
        if (
            {type(x), type(input)} <= set(READABLE_TYPES)
            and input.dtype != x.dtype
            and input.is_cpu
        ):
            raise RuntimeError(f"{name} must have the input's dtype {input.dtype}, got {x.dtype}")


def needs_aten_graph() -> bool:
    """TorchScript has no symbolic ints, so it cannot hold our ops, and ONNX does not know them."""
    return is_tracing() or (is_exporting() and torch.onnx.is_in_onnx_export())


def autocast(x: Any) -> Any:
    casts = (
        isinstance(x, Tensor)
        and x.is_cpu
        and x.is_floating_point()
        and x.dtype is not torch.float64
    )
    return x.to(torch.get_autocast_dtype("cpu")) if casts else x


def _transformable_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings, snapshot: Tensor | None
) -> Tensor:
    # `functionalize` has no rule for an autograd function.
    if any(layer.key() == TransformType.Functionalize for layer in get_interpreter_stack() or ()):
        return _aten.conv(input, weight, bias, s)
    return _autograd.conv(input, weight, bias, s, snapshot)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    s: Settings,
    snapshot: Tensor | None = None,
    packed_settings: Tensor | None = None,
) -> Tensor:
    """Runs on our kernels if they take these tensors, and on aten if not."""
    if is_autocast_enabled("cpu"):
        given, (input, weight, bias) = weight, map(autocast, (input, weight, bias))
        snapshot = snapshot if weight is given else None
    if obstacle(input, weight, bias, s.groups) or needs_aten_graph():
        _check_types(input, weight, bias)
        return _aten.conv(input, weight, bias, s)
    # A saved graph must not refer to this process's packed weights.
    if packed_settings is None and is_compiling():
        return _conv(input, weight, bias, *s, None if is_exporting() else snapshot)
    if _are_functorch_transforms_active():
        return _transformable_conv(input, weight, bias, s, snapshot)
    if (
        packed_settings is None
        or _len_torch_dispatch_stack()
        or _autograd.is_needed(input, weight, bias)
    ):
        return _autograd.conv(input, weight, bias, s, snapshot)
    return conv_eager(input, weight, bias, packed_settings, snapshot)


def split_settings(rest: Sequence[Any]) -> tuple[Settings, Any]:
    """The dispatcher passes the settings and the snapshot one by one, less trailing defaults."""
    count = len(Settings._fields)
    return Settings(*rest[:count]), rest[count] if len(rest) > count else None


def _as_kernel(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, weight, bias, *rest: rule(input, weight, bias, *split_settings(rest))


def _autocast_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings, _: Tensor | None
) -> Tensor:
    tensors = [autocast(x) for x in (input, weight, bias)]
    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    ):
        return _conv(*tensors, *s)


_library = torch.library.Library("torch_im2col", "FRAGMENT")
_library.impl("conv", _as_kernel(_autograd.conv), "Autograd")
_library.impl("conv", _as_kernel(_transformable_conv), "FuncTorchDynamicLayerFrontMode")
_library.impl("conv", _as_kernel(_autocast_conv), "AutocastCPU")
for _name in ("conv", "_conv_no_grad"):
    torch.library.register_fake(
        f"torch_im2col::{_name}", _as_kernel(lambda *args: _fake.conv(*args[:4])), lib=_library
    )
torch.library.register_fake(
    "torch_im2col::_conv_weight_gradient",
    lambda input, _, shape, *rest: input.new_empty(shape),
    lib=_library,
)
