"""Exact int8 convolutions on plain tensors: four functions and two modules."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack

from . import _activations
from ._activations import Activation
from ._arguments import LAYOUTS, Settings, Sizes, encode_options, make_settings
from ._packing import pack_settings
from ._quantized_ops import NAMED_OPS, PARAMETERS, as_tensor, quantized_conv, quantized_conv_eager
from ._snapshot import HoldsSnapshot, Snapshot, give_version_counters

_BUFFERS = "weight", "bias", *PARAMETERS
_TENSORS = operator.itemgetter(*_BUFFERS)


@functools.lru_cache(maxsize=1024)
def _packed(settings: tuple[Any, ...]) -> Tensor:
    return pack_settings(Settings(*settings))


def _settings(
    rank: int,
    layout: str,
    activation: Activation,
    tensors: dict[str, Any],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Settings:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) and not (name == "bias" and x is None):
            raise TypeError(f"{name} must be a Tensor, got {type(x).__name__}")
    options = encode_options(rank, activation, layout, "auto")
    if options[1] not in (_activations.NONE, _activations.CLAMP):
        raise ValueError(f"activation must be ReLU, ReLU6 or Hardtanh, got {activation!r}")
    if options[1] == _activations.NONE:
        options = options[0], _activations.CLAMP, -math.inf, math.inf, *options[4:]
    shape = tensors["weight"].shape
    # Only the kernel's sizes are read.
    shape = (0, *shape[:-1]) if options[0] else shape
    return make_settings(rank, shape, stride, padding, dilation, groups, 0, options)


def _make_function(name: str, weight_shape: str) -> Callable[..., Tensor]:
    rank, channels_last = NAMED_OPS[name]
    layout = name.rpartition("_")[2].upper()

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        groups: int,
        input_zero_point: int,
        weight_zero_point: int | Tensor,
        bias_scale: float | Tensor,
        output_scale: float,
        output_zero_point: int,
        *,
        activation: Activation = None,
    ) -> Tensor:
        tensors = {"input": input, "weight": weight, "bias": bias}
        settings = _settings(rank, layout, activation, tensors, stride, padding, dilation, groups)
        values = input_zero_point, weight_zero_point, bias_scale, output_scale, output_zero_point
        parameters = [as_tensor(key, value) for key, value in zip(PARAMETERS, values, strict=True)]
        return quantized_conv(input, weight, bias, parameters, settings)

    shape = (1, *[1] * rank, 2) if channels_last else (1, 2, *[1] * rank)
    function.__name__ = function.__qualname__ = name
    function.__module__ = "torch_im2col"
    function.__doc__ = f"""Exact int8 convolution: {layout} input, {weight_shape} weight.

    Input and weight are int8 or uint8, the output has the input's dtype, and `bias` is int32 or
    None. `weight_zero_point` and `bias_scale` (input scale times weight scale) are each a number
    or a tensor with one value for each output channel. `activation` is a clamp, in real units.

        acc = bias + sum((input - input_zero_point) * (weight - weight_zero_point))
        scaled = (float32(acc) * bias_scale) * float32(1 / output_scale)
        output = clamp(round(scaled) + output_zero_point)

    >>> x = torch.full({shape}, 10, dtype=torch.int8)
    >>> {name}(x, x, None, 1, 0, 1, 1, 0, 0, 0.5, 4.0, 3).item()
    28
    """
    return function


quantized_conv1d_ncl = _make_function("quantized_conv1d_ncl", "[O, C/groups, K]")
quantized_conv1d_nlc = _make_function("quantized_conv1d_nlc", "[O, K, C/groups]")
quantized_conv2d_nchw = _make_function("quantized_conv2d_nchw", "[O, C/groups, KH, KW]")
quantized_conv2d_nhwc = _make_function("quantized_conv2d_nhwc", "[O, KH, KW, C/groups]")


class _QuantizedConv(HoldsSnapshot):
    _rank: ClassVar[int]
    _im2col_exact_buffers = _BUFFERS
    _im2col_snapshot: Snapshot
    weight: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        groups: int,
        input_zero_point: int,
        weight_zero_point: int | Tensor,
        bias_scale: float | Tensor,
        output_scale: float,
        output_zero_point: int,
        *,
        layout: str | None = None,
        activation: Activation = None,
    ) -> None:
        super().__init__()
        layout = LAYOUTS[self._rank][0] if layout is None else layout
        tensors = {"weight": weight, "bias": bias}
        sizes = stride, padding, dilation, groups
        s = _settings(self._rank, layout, activation, tensors, *sizes)
        # Plain tuples, which can be pickled and hashed.
        self._settings: tuple[Any, ...] = (*map(tuple, s[:3]), *s[3:-1])
        self._description = (
            f"{stride=}, {padding=}, {dilation=}, {groups=}, {layout=}, {activation=}"
        )
        values = input_zero_point, weight_zero_point, bias_scale, output_scale, output_zero_point
        tensors |= {
            key: as_tensor(key, value) for key, value in zip(PARAMETERS, values, strict=True)
        }
        if s.channels_last:  # a permuted view would keep the order that it has in memory
            tensors["weight"] = weight.contiguous()
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().clone())
        self._check_with_an_empty_batch()
        give_version_counters([self])
        self._im2col_snapshot = Snapshot()

    def _check_with_an_empty_batch(self) -> None:
        weight, s = self.weight, Settings(*self._settings)
        if weight.dim() != self._rank + 2:
            raise RuntimeError(f"weight must be {self._rank + 2}D, got shape {list(weight.shape)}")
        _, channels, *kernel = (weight.movedim(-1, 1) if s.channels_last else weight).shape
        lengths = [max(taps * step, 1) for taps, step in zip(kernel, s.dilation, strict=True)]
        # The input's dtype is not known yet, so take the one that holds its zero points.
        signed = any(
            bool((self.get_buffer(f"{x}_zero_point") < 0).any()) for x in ("input", "output")
        )
        dtype = torch.int8 if signed else torch.uint8
        x = weight.new_empty((0, channels * max(s.groups, 1), *lengths), dtype=dtype)
        self._convolve(x.movedim(1, -1) if s.channels_last else x, None)

    def _convolve(self, input: Tensor, snapshot: Tensor | None) -> Tensor:
        buffers: dict[str, Any] = self._buffers
        parameters = [buffers[name] for name in PARAMETERS]
        settings = Settings(*self._settings)
        return quantized_conv(
            input, buffers["weight"], buffers["bias"], parameters, settings, snapshot
        )

    def forward(self, input: Tensor) -> Tensor:
        snapshot = self._im2col_snapshot.key
        if torch.compiler.is_compiling() or _len_torch_dispatch_stack() or not input.is_cpu:
            return self._convolve(input, snapshot)
        return quantized_conv_eager(
            input, *_TENSORS(self._buffers), _packed(self._settings), snapshot
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Integers do not train, so an assigned `Parameter` becomes a buffer."""
        self.register_buffer(name, None if param is None else param.detach())

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Loading casts, which would change what int8 levels mean. So take on the saved dtypes.
        for name, buffer in list(self.named_buffers()):
            saved = state_dict.get(prefix + name)
            if (
                isinstance(saved, Tensor)
                and saved.shape == buffer.shape
                and saved.dtype != buffer.dtype
            ):
                with torch.inference_mode(False):
                    self._buffers[name] = buffer.to(saved.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, {self._description}"


class QuantizedConv1d(_QuantizedConv):
    """`quantized_conv1d_ncl`, or with `layout="NLC"` `quantized_conv1d_nlc`, packing only once.

    It keeps copies of its tensors, as buffers.

    >>> weight = torch.ones(4, 2, 3, dtype=torch.int8)
    >>> conv = QuantizedConv1d(weight, None, 1, 0, 1, 1, 128, 0, 0.01, 0.02, 128)
    >>> conv(torch.full((1, 2, 3), 130, dtype=torch.uint8)).flatten().tolist()
    [134, 134, 134, 134]
    """

    __module__ = "torch_im2col"
    _rank = 1


class QuantizedConv2d(_QuantizedConv):
    """`quantized_conv2d_nchw`, or with `layout="NHWC"` `quantized_conv2d_nhwc`, packing only once.

    >>> weight = torch.ones(4, 3, 3, 2, dtype=torch.int8)
    >>> conv = QuantizedConv2d(weight, None, 1, 1, 1, 1, 0, 0, 0.01, 0.02, 0, layout="NHWC")
    >>> conv(torch.ones(1, 8, 8, 2, dtype=torch.int8)).shape
    torch.Size([1, 8, 8, 4])
    """

    __module__ = "torch_im2col"
    _rank = 2
