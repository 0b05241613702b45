"""Rewrites of a functional graph that change no result, and spare work around the convolutions."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ._fused_op import value

aten = torch.ops.aten


def _drop_copy(node: fx.Node) -> None:
    """Dropout in eval mode leaves one, which would keep a convolution from the residual add."""
    (source,) = node.all_input_nodes
    before, after = value(source), value(node)
    is_only_added = [user.target for user in node.users] == [aten.add.Tensor]
    if is_only_added and statically_known_true(sym_eq(before.stride(), after.stride())):
        node.replace_all_uses_with(source)


def _trim_window(node: fx.Node) -> None:
    """Inductor walks all of a window that overhangs the input. EfficientNet's is 1280 wide."""
    args: Any = node.args
    if node.kwargs or len(args) not in (5, 6) or any(args[3]) or not args[4]:
        return
    windows, sizes = [*args[1], *args[1]][:2], value(args[0]).shape[-2:]
    if all(type(n) is int for n in (*windows, *sizes)):
        node.update_arg(2, args[2] or windows)  # the default stride is the window
        node.update_arg(1, list(map(min, windows, sizes, strict=True)))


def simplify(graph: fx.Graph) -> None:
    for op, rewrite in ((aten.clone.default, _drop_copy), (aten.avg_pool2d.default, _trim_window)):
        for node in graph.find_nodes(op="call_function", target=op):
            rewrite(node)
