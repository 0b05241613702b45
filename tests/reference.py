"""What the tests compare with: aten in float64."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from onnx.backend.test.case import node as onnx_nodes

import torch_im2col

PROMISED_ERROR = 5e-6

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)


def function_name(weight, transposed):
    return f"conv{'_transpose' * transposed}{weight.dim() - 2}d"


def ours(weight, transposed=False):
    return getattr(torch_im2col, function_name(weight, transposed))


def aten(weight, transposed=False):
    return getattr(F, function_name(weight, transposed))


def in_float64(x):
    return None if x is None else x.to(torch.float64, memory_format=torch.contiguous_format)


def exact(x, weight, bias=None, *args, transposed=False, **kwargs):
    return aten(weight, transposed)(*map(in_float64, (x, weight, bias)), *args, **kwargs)


def assert_accurate(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == torch.float32
    if expected.numel() > 0:
        assert (actual - expected).abs().max() <= PROMISED_ERROR * expected.abs().max()


def ops_run_by(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events()}


def assert_runs_on_our_kernels(function):
    ops = ops_run_by(function)
    assert any(name.startswith("torch_im2col::") for name in ops)
    assert not {name for name in ops if name.startswith("aten::") and "conv" in name}


def assert_runs_on_aten(function):
    assert "aten::convolution" in ops_run_by(function)


def levels(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def trained_levels(dtype, *shape):
    """Eight bits with few large values, as quantizing a trained weight gives."""
    values = (torch.randn(shape) * torch.randn(shape).abs().sqrt() * 25).clamp(-128, 127).round()
    return (values + 128 * (dtype == torch.uint8)).to(dtype)


def int8_function(layout):
    return getattr(torch_im2col, f"quantized_conv{len(layout) - 2}d_{layout.lower()}")


def int8_formula(x, weight, bias, stride, padding, dilation, groups, *numbers):
    """Channels first. float64 holds these integer sums exactly."""
    input_zero_point, weight_zero_point, bias_scale, output_scale, output_zero_point = numbers
    ones = [1] * (x.dim() - 2)
    centred = weight.double() - torch.as_tensor(weight_zero_point).view(-1, 1, *ones)
    sums = exact(x.double() - input_zero_point, centred, bias, stride, padding, dilation, groups)
    scaled = sums.float() * torch.as_tensor(bias_scale).float().view(-1, *ones)
    y = (scaled * torch.tensor(1 / float(output_scale))).round() + output_zero_point
    return y.clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)


def snr_db(actual, expected):
    return 20 * torch.log10(expected.norm() / (actual - expected).norm()).item()


def onnx_node_cases(operator):
    """(graph, inputs, outputs) for each of ONNX's tests of that operator alone."""
    # The public collector generates every operator's cases, which takes half a minute.
    importlib.import_module(f"{onnx_nodes.__name__}.{operator.lower()}")
    return [
        (case.model.graph, *case.data_sets[0])
        for case in onnx_nodes._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [operator]
    ]
