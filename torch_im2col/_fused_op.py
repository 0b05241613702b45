"""The op that compiled graphs call: a convolution together with its neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode

from . import _fake
from ._ops import split_settings

_library = torch.library.Library("torch_im2col", "FRAGMENT")
_SETTINGS = str(torch.ops.torch_im2col.conv.default._schema).partition("Tensor? bias, ")[2]
# Defined here for its tag, which lets Inductor pass inputs in whatever layout they have.
_library.define(
    "_conv_fused(Tensor input, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, "
    "int input_activation, float input_alpha, float input_beta, bool channels_innermost, "
    + _SETTINGS,
    tags=[torch.Tag.flexible_layout],
)
FUSED = torch.ops.torch_im2col._conv_fused.default
RESIDUAL, CHANNELS_INNERMOST, FIRST_SETTING = 4, 8, 9  # places among its arguments


def _fake_fused(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    args: tuple[Any, ...] = input, weight, bias, *rest
    return _fake.output(
        input, weight, bias, split_settings(args[FIRST_SETTING:])[0], args[CHANNELS_INNERMOST]
    )


torch.library.register_fake(FUSED, _fake_fused, lib=_library)


def value(arg: Any) -> Any:
    """The fake tensors and symbolic sizes that nodes stand for."""
    return fx.map_arg(arg, lambda node: node.meta["val"])


def evaluate(node: fx.Node) -> fx.Node:
    args, kwargs = value((node.args, node.kwargs))
    mode = detect_fake_mode((args, kwargs))
    assert mode is not None
    with mode:
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    return node


def emit(before: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        return evaluate(before.graph.call_function(op, args, kwargs))
