"""Drop-ins for `torch.nn`'s 1-D and 2-D convolution modules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, is_autocast_enabled, nn
from torch.compiler import is_compiling
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

from . import _eager, _ops, _quantized_ops
from ._activations import Activation
from ._arguments import (
    PADDING_MODES,
    Options,
    Settings,
    Sizes,
    choice,
    encode_options,
    make_settings,
)
from ._packing import pack_settings
from ._snapshot import HoldsSnapshot

# The buffers that make a layer run in int8. Saved state_dicts hold these names, though they may
# lack the last.
INT8_BUFFERS = "int8_input_scale", "int8_input_zero_point", "int8_weight_nudges"


def no_nudges(weight: Tensor) -> Tensor:
    return weight.new_zeros(len(weight), weight[0].numel(), dtype=torch.int8)


def _settings(
    rank: int, weight_shape: Sequence[int], sizes: tuple[Any, ...], mode: str, options: Options
) -> Settings:
    stride, padding, dilation, groups, extra = sizes
    if mode == "zeros":
        return make_settings(
            rank, weight_shape, stride, padding, dilation, groups, 0, options, extra
        )
    code = choice("padding_mode", mode, PADDING_MODES)
    s = make_settings(rank, weight_shape, stride, 0, dilation, groups, code, options)
    return Settings(s.stride, [*padding[2:], *padding[:2]], *s[2:])


@functools.lru_cache(maxsize=1024)
def _cached_settings(*attributes: Any) -> tuple[Settings, Tensor | None]:
    settings = _settings(*attributes)
    return settings, pack_settings(settings)


class Routed(HoldsSnapshot, _ConvNd):
    """Sends a module's convolution to our kernels.

    It also goes into the ancestry of users' subclasses, so its own names all have one prefix.
    """

    _im2col_rank: ClassVar[int]
    _im2col_exact_buffers = INT8_BUFFERS
    _im2col_options: Options
    _im2col_observer: Callable[[Tensor, Tensor, Tensor | None, Settings], Tensor] | None = None

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "torch.jit.script cannot compile torch_im2col's convolutions: call "
            "torch_im2col.revert(model) first, or use torch.export or torch.jit.trace"
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        scale, _, nudges = INT8_BUFFERS
        if scale in self._buffers and prefix + scale in state_dict:
            # The layer has nudges if the state_dict does.
            if prefix + nudges not in state_dict:
                self._buffers.pop(nudges, None)
            elif nudges not in self._buffers:
                with torch.inference_mode(False):
                    self.register_buffer(nudges, no_nudges(self.weight))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _conv_forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output_padding: Sizes | None = None,
    ) -> Tensor:
        padding, mode = self.padding, self.padding_mode
        if mode != "zeros":  # nn's modules then follow this list, whatever `padding` says
            padding = tuple(self._reversed_padding_repeated_twice)
        kernel = weight.shape if type(padding) is str else ()
        sizes = self.stride, padding, self.dilation, self.groups, output_padding
        attributes = self._im2col_rank, kernel, sizes, mode, self._im2col_options
        if is_compiling():
            settings, packed = _settings(*attributes), None
        else:
            try:
                settings, packed = _cached_settings(*attributes)
            except TypeError:  # an attribute has been set to a list, which has no hash
                settings, packed = _settings(*attributes), None
        if self._im2col_observer is not None:
            return self._im2col_observer(input, weight, bias, settings)
        snapshot = self._im2col_snapshot
        # A subclass may pass a weight that it has just computed.
        key = None
        if snapshot is not None and weight is self._parameters.get("weight"):
            key = snapshot.key
            if is_autocast_enabled("cpu") and packed is not None:
                weight, key = snapshot.for_autocast(weight)
        if INT8_BUFFERS[0] in self._buffers:
            quantization = [self._buffers.get(name) for name in INT8_BUFFERS]
            return _quantized_ops.conv_in_int8(input, weight, bias, quantization, settings, key)
        if packed is None:
            return _ops.conv(input, weight, bias, settings, key)
        return _eager.conv(input, weight, bias, settings, key, packed)


class Routed1d(Routed, nn.Conv1d):
    _im2col_rank = 1


class Routed2d(Routed, nn.Conv2d):
    _im2col_rank = 2


class RoutedTransposed(Routed, _ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', got {self.padding_mode!r}")
        rank, extra = self._im2col_rank, self.output_padding
        if output_size is not None:
            x = input
            if self._im2col_options[0]:
                x = input.movedim(-1, -1 - rank)
                output_size = (
                    output_size[-1 - rank : -1] if len(output_size) == x.dim() else output_size
                )
            sizes: Any = self.stride, self.padding, self.kernel_size, rank, self.dilation
            extra = tuple(self._output_padding(x, output_size, *sizes))
        # Not through `self`: nn never calls a subclass's method of that name here.
        return Routed._conv_forward(self, input, self.weight, self.bias, extra)


class RoutedTransposed1d(RoutedTransposed, nn.ConvTranspose1d):
    _im2col_rank = 1


class RoutedTransposed2d(RoutedTransposed, nn.ConvTranspose2d):
    _im2col_rank = 2


class _WithOptions(Routed):
    _im2col_repr = ""

    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        layout: str | None = None,
        algorithm: str = "auto",
        fast_math: bool = False,
        device: torch.device | str | None = None,  # named, for `skip_init`
        **kwargs: Any,
    ) -> None:
        options = encode_options(self._im2col_rank, activation, layout, algorithm, fast_math)
        if device is not None:
            kwargs["device"] = device
        super().__init__(*args, **kwargs)
        self._im2col_options = options
        shown = {"activation": activation, "layout": layout}
        self._im2col_repr = "".join(f", {k}={v!r}" for k, v in shown.items() if v is not None)

    def extra_repr(self) -> str:
        fast_math = ", fast_math=True" if self._im2col_options[-1] else ""
        frozen = "" if self._im2col_snapshot is None else ", frozen"
        int8 = ", int8" if INT8_BUFFERS[0] in self._buffers else ""
        return f"{super().extra_repr()}{self._im2col_repr}{fast_math}{frozen}{int8}"


class _Direct(_WithOptions):
    def forward(self, input: Tensor) -> Tensor:
        # As nn's, without `Module.__getattr__`, which takes a tenth of a small layer's time.
        parameters: dict[str, Any] = self._parameters
        if type(self) in (Conv1d, Conv2d) and "weight" in parameters and "bias" in parameters:
            return self._conv_forward(input, parameters["weight"], parameters["bias"])
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Direct, Routed1d):
    """`nn.Conv1d` on our kernels, with the keyword-only options of `conv1d`.

    >>> Conv1d(80, 384, 3, padding=1, activation="gelu")(torch.randn(1, 80, 100)).shape
    torch.Size([1, 384, 100])
    """

    __module__ = "torch_im2col"


class Conv2d(_Direct, Routed2d):
    """`nn.Conv2d` on our kernels, with the keyword-only options of `conv2d`.

    >>> Conv2d(3, 16, 3, layout="NHWC")(torch.randn(1, 8, 8, 3)).shape
    torch.Size([1, 6, 6, 16])
    """

    __module__ = "torch_im2col"


class ConvTranspose1d(_WithOptions, RoutedTransposed1d):
    """`nn.ConvTranspose1d` on our kernels, with the keyword-only options of `conv1d`.

    >>> ConvTranspose1d(512, 256, 8, stride=4, padding=2)(torch.randn(1, 512, 10)).shape
    torch.Size([1, 256, 40])
    """

    __module__ = "torch_im2col"


class ConvTranspose2d(_WithOptions, RoutedTransposed2d):
    """`nn.ConvTranspose2d` on our kernels, with the keyword-only options of `conv2d`.

    >>> ConvTranspose2d(8, 3, 3, stride=2)(torch.randn(1, 8, 4, 4), output_size=[10, 10]).shape
    torch.Size([1, 3, 10, 10])
    """

    __module__ = "torch_im2col"
