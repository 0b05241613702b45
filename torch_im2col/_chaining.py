"""Joins each run of fused convolutions into one op, so that it costs one call from Python."""

import operator
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from . import _fake, _packing
from ._fused_op import CHANNELS_INNERMOST, FIRST_SETTING, FUSED, RESIDUAL, emit
from ._ops import split_settings

# `Step` in C++: six tensors' places, whether it is an output, its layout, the activation before
# it, and its settings.
_STEP = struct.Struct(f"9q2d{_packing.SETTINGS.size}s")
_ABSENT = -1

_library = torch.library.Library("torch_im2col", "FRAGMENT")
_library.define(
    "_conv_chain(Tensor[] tensors, str program) -> Tensor[]", tags=[torch.Tag.flexible_layout]
)
CHAIN = torch.ops.torch_im2col._conv_chain.default


def _fake_chain(tensors: Sequence[Tensor], program: str) -> list[Tensor]:
    values, outputs = list(tensors), []
    for step in _STEP.iter_unpack(array("q", map(int, program.split()))):
        input, weight, bias, _, _, _, is_output, innermost, *_, settings = step
        shift = None if bias == _ABSENT else values[bias]
        s = _packing.from_bytes(settings)
        values.append(_fake.output(values[input], values[weight], shift, s, bool(innermost)))
        outputs += values[-1:] * is_output
    return outputs


torch.library.register_fake(CHAIN, _fake_chain, lib=_library)


def _can_join(node: fx.Node) -> bool:
    """A program holds plain numbers, and no sizes that are worked out on each call."""
    symbols: list[fx.Node] = []
    fx.map_arg(node.args[RESIDUAL + 1 : -1], symbols.append)
    return node.target is FUSED and not symbols


def _runs(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """A run takes the place of its last node, so it ends before anything else reads or writes."""
    run: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if _can_join(node):
            run[node] = None
        elif run and (node.is_impure() or not run.keys().isdisjoint(node.all_input_nodes)):
            yield list(run)
            run = {}


def _tensors(node: fx.Node) -> tuple[Any, ...]:
    return *node.args[: RESIDUAL + 1], node.args[-1]


def _join(run: list[fx.Node]) -> None:
    read = dict.fromkeys(x for node in run for x in _tensors(node))
    inputs = [x for x in read if x is not None and x not in run]
    places = {None: _ABSENT} | {x: place for place, x in enumerate(inputs + run)}
    outputs = [node for node in run if not set(run).issuperset(node.users)]
    steps = b"".join(
        _STEP.pack(
            *(places[x] for x in _tensors(node)),
            node in outputs,
            node.args[CHANNELS_INNERMOST],
            *node.args[RESIDUAL + 1 : CHANNELS_INNERMOST],
            _packing.to_bytes(split_settings(node.args[FIRST_SETTING:])[0]),
        )
        for node in run
    )
    chain = emit(run[-1], CHAIN, inputs, "".join(f"{word} " for word in array("q", steps)))
    for place, node in enumerate(outputs):
        node.replace_all_uses_with(emit(run[-1], operator.getitem, chain, place))
    for node in reversed(run):
        node.graph.erase_node(node)


def join_runs(graph: fx.Graph) -> None:
    # In training, the forward and backward passes are one graph here, and have yet to be cut apart.
    if not any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
        for run in list(_runs(graph)):
            _join(run)
