"""The int8 functions against ONNX, ONNX Runtime and ExecuTorch."""

import importlib
from pathlib import Path

import pytest
import torch
from reference import int8_function, levels, onnx_node_cases
from torch import nn


def from_qlinear(
    x, x_scale, x_zero, weight, w_scale, w_zero, y_scale, y_zero, bias=None, geometry=(1, 0, 1, 1)
):
    function = int8_function("NCL" if x.dim() == 3 else "NCHW")
    return function(x, weight, bias, *geometry, x_zero, w_zero, x_scale * w_scale, y_scale, y_zero)


def assert_within_one_step(actual, expected):
    difference = (actual.int() - expected.int()).abs()
    assert difference.max() <= 1
    assert difference.count_nonzero() <= 0.001 * difference.numel()


def test_onnx_qlinearconv_case():
    ((_, inputs, (expected,)),) = onnx_node_cases("QLinearConv")
    assert_within_one_step(from_qlinear(*map(torch.tensor, inputs)), torch.tensor(expected))


@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv1d(33, 70, 5, 2, 3, 2), (2, 33, 500)),
        (nn.Conv2d(24, 24, 3, 1, 1, groups=24), (2, 24, 20, 31)),
        (nn.Conv2d(16, 40, (3, 2), (2, 1), (1, 0), groups=2), (2, 16, 20, 31)),
    ],
)
def test_onnx_runtime(conv, shape, monkeypatch):
    pytest.importorskip("onnxruntime")  # it has no build for Python 3.15
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    peers = importlib.import_module("peers")
    # With uint8 weights ONNX Runtime does not saturate on any CPU.
    x, weight = levels(torch.uint8, *shape), levels(torch.uint8, *conv.weight.shape)
    scales = [torch.tensor(0.02), torch.rand(len(weight)) * 0.01 + 0.005, torch.tensor(0.3)]
    zeros = [
        torch.tensor(120).byte(),
        torch.full((len(weight),), 131).byte(),
        torch.tensor(99).byte(),
    ]
    bias = torch.randint(-9999, 9999, (len(weight),)).int()
    constants = scales[0], zeros[0], weight, scales[1], zeros[1], scales[2], zeros[2], bias
    session = peers.onnxruntime_session(peers.onnx_model("QLinearConv", conv, x, constants))
    expected = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    assert_within_one_step(from_qlinear(x, *constants, geometry), expected)


@pytest.mark.external
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("layout", ["ncl", "nlc", "nchw", "nhwc"])
def test_executorchs_cadence_reference(layout, dtype):
    for module in ("ops_registrations", "ref_implementations"):
        importlib.import_module(f"executorch.backends.cadence.aot.{module}")
    rank, function = len(layout) - 2, int8_function(layout)
    x, weight = levels(dtype, 2, 12, *[40] * rank), levels(dtype, 20, 6, *[3] * rank)
    if layout.endswith("c"):
        x, weight = (t.movedim(1, -1).contiguous() for t in (x, weight))
    middle = 0 if dtype == torch.int8 else 128
    geometry = [2] * rank, [1] * rank, [2] * rank, 2
    numbers = middle + 5, middle - 3, 0.0004, 0.4, middle + 9
    args = x, weight, torch.randint(-9999, 9999, (20,)).int(), *geometry, *numbers
    expected = getattr(torch.ops.cadence, function.__name__).per_tensor(*args, 0, 0)
    assert_within_one_step(function(*args), expected)
