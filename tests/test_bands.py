"""Compiled runs of light convolutions, whose large values exist only a band at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

from torch_im2col import _chaining
from torch_im2col._fused_op import FUSED, emit
from torch_im2col._snapshot import Snapshot

SHAPES = [
    (1, 8, 301, 190),
    (3, 8, 140, 97),
    (401, 8, 13, 12),
    (2, 8, 30_011),
    (1, 8, 45_000, 1),
    (1, 8, 9, 6000),
]


@st.composite
def runs(draw):
    """An input, and for each layer the fused op's other arguments."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = torch.randn(draw(st.sampled_from(SHAPES)))
    x = draw(st.sampled_from([x, x.movedim(1, -1).contiguous().movedim(-1, 1), x[:1].expand_as(x)]))
    layers, channels, sizes = [], x.shape[1], x.shape[2:]

    def axis(size):
        kernel, stride, dilation = (
            draw(st.sampled_from(values))
            for values in ([1, 1, 2, 3, 5], [1] * 8 + [2, 2, 3], [1, 1, 3])
        )
        window = (kernel - 1) * dilation + 1
        paddings = st.sampled_from([window // 2] * 20 + [0, window - 1] * 5 + [window])
        before, after = draw(paddings), draw(paddings)
        after = max(after, window - size - before)
        return (
            kernel,
            stride,
            dilation,
            (before, after),
            (size + before + after - window) // stride + 1,
        )

    for _ in range(draw(st.integers(2, 4))):
        depthwise = draw(st.booleans())
        filters = channels if depthwise else draw(st.sampled_from([40, 16, 24, 70, 3]))
        kernel, stride, dilation, pads, sizes = zip(*map(axis, sizes), strict=True)
        weight = torch.randn(filters, 1 if depthwise else channels, *kernel)
        scale = torch.randn(filters) if draw(st.booleans()) else None
        residual = torch.randn(len(x), filters, *sizes) if draw(st.integers(0, 4)) == 4 else None
        neighbours = scale, residual, draw(st.sampled_from([0, 2])), 0.1, 0.0
        geometry = list(stride), [*sum(pads, ())], list(dilation), channels if depthwise else 1
        activation = draw(st.sampled_from([0, 1, 6])), -1.0, 6.0
        options = 0, False, *activation, draw(st.sampled_from([1, 1, 1, 0])), False, []
        innermost = draw(st.sampled_from([True] * 7 + [False]))
        layers.append((weight, torch.randn(filters), *neighbours, innermost, *geometry, *options))
        channels = filters
    return x, layers


def as_one_call(x, layers):
    graph, tensors = fx.Graph(), []
    mode = torch._subclasses.FakeTensorMode()

    def placeholder(tensor):
        node = graph.placeholder(f"tensor{len(tensors)}")
        node.meta["val"] = mode.from_tensor(tensor)
        tensors.append(tensor)
        return node

    result, *arguments = torch.utils._pytree.tree_map_only(torch.Tensor, placeholder, [x, *layers])
    end = graph.output(None)
    for args in arguments:
        result = emit(end, FUSED, result, *args)
    end.args = (result,)
    _chaining.join_runs(graph)
    assert len(graph.find_nodes(op="call_function", target=_chaining.CHAIN)) == 1
    return fx.GraphModule({}, graph)(*tensors)


@pytest.mark.parametrize("frozen", [False, True])
@settings(max_examples=100)
@given(runs(), st.sampled_from([1, 1, 2, 3]))
def test_a_run_has_the_bits_of_its_layers_one_by_one(frozen, run, threads):
    x, layers = run
    snapshots = [Snapshot() for _ in layers]
    layers = [(*args, s.key if frozen else None) for args, s in zip(layers, snapshots, strict=True)]
    expected = x
    for args in layers:
        expected = FUSED(expected, *args)
    torch.set_num_threads(threads)
    actual = as_one_call(x, layers)
    assert actual.stride() == expected.stride()
    assert torch.equal(actual, expected)
