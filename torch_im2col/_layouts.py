"""Keeps data channels-last between fused convolutions, which spares both a transposition.

Any other reader, and the graph's caller, gets the strides that it had before.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ._fused_op import CHANNELS_INNERMOST, FIRST_SETTING, FUSED, RESIDUAL, emit, evaluate, value
from ._ops import split_settings

aten, prims = torch.ops.aten, torch.ops.prims

# Narrower outputs leave too many lanes empty.
_MIN_CHANNELS = 16

# Besides the pointwise ops, these give the same values at the same speed in either layout.
_ANY_LAYOUT = {
    aten.avg_pool2d.default,
    aten.cat.default,
    aten.constant_pad_nd.default,
    aten.slice.Tensor,
    prims.convert_element_type.default,
    prims._low_memory_max_pool_with_offsets.default,
    operator.getitem,
}


def _passes_layout_on(node: fx.Node) -> bool:
    op: Any = node.target
    return op in _ANY_LAYOUT or (
        torch.Tag.pointwise in getattr(op, "tags", ()) and not op._schema.is_mutable
    )


def _is_contiguous(node: fx.Node) -> bool:
    x = node.meta.get("val")
    return isinstance(x, Tensor) and x.is_contiguous()


def _can_change_layout(node: fx.Node) -> bool:
    settings, _ = split_settings(node.args[FIRST_SETTING:])
    channels = value(node).shape[-1 - len(settings.stride)]
    return not settings.channels_last and _is_contiguous(node) and channels >= _MIN_CHANNELS


def keep_channels_last(graph: fx.Graph) -> None:
    # Nodes whose inputs may change layout, and those of them that lead to a convolution.
    tolerant: set[fx.Node] = set()
    gains: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        # Only a contiguous layout can be restored.
        if node.target is FUSED or (
            _passes_layout_on(node) and (_is_contiguous(node) or tolerant.issuperset(node.users))
        ):
            tolerant.add(node)
            if node.target is FUSED or gains.intersection(node.users):
                gains.add(node)

    changed: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.target is FUSED:
            if not (
                _can_change_layout(node)
                and (gains.intersection(node.users) or node.args[RESIDUAL] in changed)
            ):
                continue
            node.update_arg(CHANNELS_INNERMOST, True)
        elif node not in tolerant or not changed.intersection(node.all_input_nodes):
            continue
        changed.add(evaluate(node))
        others = set(node.users) - tolerant
        if others:
            restored = emit(
                node.next, aten.clone.default, node, memory_format=torch.contiguous_format
            )
            node.replace_all_uses_with(restored, others.__contains__)
