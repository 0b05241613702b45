"""What the tests compare with: aten in float64."""

import torch
import torch.nn.functional as F

import torch_im2col

PROMISED_ERROR = 5e-6


def ours(weight):
    return torch_im2col.conv1d if weight.dim() == 3 else torch_im2col.conv2d


def aten(weight):
    return F.conv1d if weight.dim() == 3 else F.conv2d


def exact(x, weight, bias=None, *args, **kwargs):
    bias = None if bias is None else bias.double()
    return aten(weight)(x.double(), weight.double(), bias, *args, **kwargs)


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
    assert not ops & {"aten::convolution", "aten::_convolution", "aten::mkldnn_convolution"}


def assert_runs_on_aten(function):
    assert "aten::convolution" in ops_run_by(function)
