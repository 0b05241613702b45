"""`torch.compile(backend="im2col")`. Inductor's private hooks are used in this file alone."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match

from . import _aten_ops, _chaining, _fusion, _layouts, _simplifying

aten = torch.ops.aten


def _decompose(node: fx.Node) -> None:
    """Inductor has no code of its own for the ops that were kept whole, in case they could fuse."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__
        )
        return node.target(*args, **kwargs)  # type: ignore[operator]

    match = CallFunctionVarArgs(node.target).match(node)
    assert isinstance(match, Match)
    match.replace_by_example(call, inputs)


class _FuseConvolutions(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        _simplifying.simplify(graph)
        _fusion.fuse(graph)
        decompositions = select_decomp_table()
        for node in list(graph.nodes):
            if node.target in _fusion.NEIGHBOURS and node.target in decompositions:
                _decompose(node)
        _layouts.keep_channels_last(graph)
        # Inductor's C++ wrapper crashes on an op that returns a list of one tensor.
        if not config.cpp_wrapper:
            _chaining.join_runs(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files(tuple(map(str, sorted(Path(__file__).parent.glob("*.py")))))


def _ours_first(
    ours: Callable[..., Any], inductors: Callable[..., Any] | None
) -> Callable[..., Any]:
    def decomposition(*args: Any) -> Any:
        result = ours(*args)
        return inductors(*args) if result is NotImplemented and inductors else result

    return decomposition


def compile_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Inductor, with our convolutions. `mode` and `options` are `torch.compile`'s."""
    table = {op: rule for op, rule in select_decomp_table().items() if op not in _fusion.NEIGHBOURS}
    for ours in (_aten_ops.convolution, _aten_ops.convolution_backward):
        op = getattr(aten, ours.__name__).default
        table[op] = _ours_first(ours, table.get(op))
    # Dynamo has checked the inputs already, and a small model notices the second check.
    patches = {
        "size_asserts": False,
        "alignment_asserts": False,
        **(list_mode_options(mode) if mode else {}),
        **(options or {}),
        "joint_custom_pre_pass": _FuseConvolutions(),
    }
    return compile_fx(graph, inputs, config_patches=patches, decompositions=table)
