"""Fuses each convolution of a functional graph with the steps before and after it.

A step is taken in only if nothing else uses the value between them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from . import _activations as kinds
from ._activations import Encoded
from ._arguments import PADDING_MODES
from ._fused_op import FUSED, emit, value
from ._ops import split_settings

aten = torch.ops.aten
_CONVOLUTIONS = torch.ops.torch_im2col.conv.default, torch.ops.torch_im2col._conv_no_grad.default

# From an op's arguments after its input.
_ACTIVATIONS: dict[Any, Callable[..., Encoded | None]] = {
    aten.relu.default: lambda: (kinds.CLAMP, 0.0, math.inf),
    aten.hardtanh.default: lambda min_val=-1, max_val=1: (kinds.CLAMP, min_val, max_val),
    aten.leaky_relu.default: lambda negative_slope=0.01: (kinds.LEAKY_RELU, negative_slope, 0.0),
    aten.elu.default: lambda alpha=1, scale=1, input_scale=1: (
        (kinds.ELU, alpha, 0.0) if scale == input_scale == 1 else None
    ),
    aten.gelu.default: lambda approximate="none": kinds.encode(
        "gelu_tanh" if approximate == "tanh" else "gelu"
    ),
    aten.silu.default: lambda: kinds.encode("silu"),
    aten.tanh.default: lambda: kinds.encode("tanh"),
    aten.sigmoid.default: lambda: kinds.encode("sigmoid"),
}
_PADS = {
    aten.constant_pad_nd.default: "zeros",
    aten.reflection_pad1d.default: "reflect",
    aten.reflection_pad2d.default: "reflect",
    aten.replication_pad1d.default: "replicate",
    aten.replication_pad2d.default: "replicate",
}
NEIGHBOURS = {*_ACTIVATIONS, *_PADS}
_ADD, _SUB, _MUL = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor


def _activation(node: fx.Node) -> Encoded | None:
    if node.target not in _ACTIVATIONS or len(node.all_input_nodes) > 1:
        return None
    return _ACTIVATIONS[node.target](*node.args[1:], **node.kwargs)


def _keeps_zero(activation: Encoded) -> bool:
    kind, low, high = activation
    return kind != kinds.SIGMOID and (kind != kinds.CLAMP or low <= 0 <= high)


def _has_shape(x: Tensor, shape: Any) -> bool:
    return x.dim() == len(shape) and statically_known_true(sym_eq(tuple(x.shape), tuple(shape)))


def _layout(x: Tensor, channel: int) -> tuple[bool, bool]:
    return x.is_contiguous(), x.movedim(channel, -1).is_contiguous()


class _Fusion:
    """One convolution, and what it has taken in so far."""

    def __init__(self, node: fx.Node) -> None:
        args: Any = node.args
        self.input, self.weight, self.bias = args[:3]
        self.settings, self.snapshot = split_settings(args[3:])
        self.scale: Any = None
        self.residual: Any = None
        self.input_activation: Encoded = kinds.encode(None)
        self.steps = [node]  # the last one's result is the fused op's
        self.output: Tensor = value(node)

    def take_later_steps(self) -> None:
        # In a half type, the scale and the shift would lose bits that eager keeps.
        wide = self.output.element_size() >= 4
        while self.settings.activation == kinds.NONE and len(self.steps[-1].users) == 1:
            (user,) = self.steps[-1].users
            if activation := _activation(user):
                self.settings = self.settings._replace(
                    activation=activation[0], alpha=activation[1], beta=activation[2]
                )
            elif not (wide and self.residual is None and self._take_arithmetic(user)):
                return
            self.steps.append(user)

    def _take_arithmetic(self, user: fx.Node) -> bool:
        if user.target not in (_ADD, _SUB, _MUL) or user.kwargs:
            return False
        first, other = user.args
        if other is self.steps[-1] and user.target != _SUB:
            first, other = other, first
        x = value(other)
        if other is self.steps[-1] or not isinstance(x, Tensor) or x.dtype != self.output.dtype:
            return False
        channel = self.settings.channel_dim
        # The op cannot write a layout that the other operand brings in.
        if _layout(value(user), channel) != _layout(self.output, channel):
            return False
        per_channel = [1] * x.dim()
        if -channel <= x.dim() <= self.output.dim():
            per_channel[channel] = self.output.shape[channel]
            if _has_shape(x, per_channel):
                self._scale_or_shift(user, emit(user, aten.reshape.default, other, [-1]))
                return True
        if (
            user.target == _ADD
            and _has_shape(x, self.output.shape)
            and not self.settings.output_padding
        ):
            self.residual = other
        return self.residual is not None

    def _scale_or_shift(self, user: Any, values: fx.Node) -> None:
        """The graph works these out on each call, so they follow every edit of a BatchNorm."""
        if user.target == _MUL:
            self.scale = values if self.scale is None else emit(user, _MUL, self.scale, values)
        if self.bias is not None:
            self.bias = emit(user, user.target, self.bias, values)
        elif user.target != _MUL:
            self.bias = values if user.target == _ADD else emit(user, aten.neg.default, values)

    def take_earlier_steps(self) -> None:
        while len(self.input.users) == 1 and self.input not in (self.weight, self.residual):
            activation = _activation(self.input)
            if activation and _keeps_zero(activation) and self.input_activation[0] == kinds.NONE:
                self.input_activation = activation
            elif not self._take_padding(self.input):
                return
            self.input = self.input.args[0]

    def _take_padding(self, node: Any) -> bool:
        s = self.settings
        if (
            node.target not in _PADS
            or s.output_padding
            or s.channels_last
            or any(p != 0 for p in s.padding)
        ):
            return False
        _, pads, *fill = node.args
        if (
            len(pads) > len(s.padding)
            or fill not in ([], [0])
            or not all(statically_known_true(value(pad) >= 0) for pad in pads)
        ):
            return False
        if not all(statically_known_true(size > 0) for size in value(node.args[0]).shape):
            return False
        pads = [*pads, 0, 0][: len(s.padding)]
        mode = PADDING_MODES.index(_PADS[node.target]) if any(pad != 0 for pad in pads) else 0
        self.settings = s._replace(padding=[*pads[2:], *pads[:2]], padding_mode=mode)
        return True

    def replace_steps(self) -> None:
        last = self.steps[-1]
        innermost = not value(last).is_contiguous()
        tensors = self.input, self.weight, self.bias, self.scale, self.residual
        fused = emit(
            last, FUSED, *tensors, *self.input_activation, innermost, *self.settings, self.snapshot
        )
        last.replace_all_uses_with(fused)
        for step in reversed(self.steps):
            step.graph.erase_node(step)


def fuse(graph: fx.Graph) -> None:
    graph.eliminate_dead_code()
    # In order, so that an activation between two convolutions goes to the first: that is cheaper.
    for node in [node for node in graph.nodes if node.target in _CONVOLUTIONS and not node.kwargs]:
        fusion = _Fusion(node)
        fusion.take_later_steps()
        fusion.take_earlier_steps()
        fusion.replace_steps()
    graph.eliminate_dead_code()
