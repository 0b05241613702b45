"""The functions: arguments, activations, errors and routes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import assert_accurate, assert_runs_on_aten, assert_runs_on_our_kernels, exact
from torch import nn

import torch_im2col
from torch_im2col import conv1d, conv2d


@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2,), "padding": [1], "dilation": (2,)},
        {"stride": torch.Size([2, 1]), "padding": (0, 9)},
        {"stride": np.int64(2), "padding": torch.tensor(1)},
        {"padding": "same", "dilation": (1, 3)},
        {"padding": "valid", "stride": 3},
    ],
)
def test_sizes_may_be_written_as_for_aten(options):
    x, weight = torch.randn(2, 3, 9, 16), torch.randn(5, 3, 2, 4)
    assert_accurate(conv2d(x, weight, **options), exact(x, weight, **options))


def test_same_padding_puts_the_odd_position_last():
    x, weight = torch.randn(1, 2, 16), torch.randn(4, 2, 4)
    assert_accurate(conv1d(x, weight, padding="same"), exact(F.pad(x, (1, 2)), weight))


@pytest.mark.parametrize("size", [1, 2, 9, 12, 13, 25])
@pytest.mark.parametrize("stride", [1, 2])
def test_taps_that_meet_only_padding_are_not_multiplied(size, stride):
    conv, x = nn.Conv2d(8, 8, 3, stride, 12, 12), torch.randn(2, 8, size, size)
    assert_accurate(torch_im2col.freeze(conv)(x), exact(x, conv.weight, conv.bias, stride, 12, 12))
    plan = torch_im2col.plan(x.shape, (8, 8, 3, 3), stride, 12, 12, algorithm="im2col", frozen=True)
    assert plan.multiplications == conv(x).numel() * 8 * (1 if size <= 12 else 9)


def test_an_empty_batch_gives_an_empty_output_and_zero_gradients():
    weight = torch.randn(4, 2, 3, requires_grad=True)
    y = conv1d(torch.empty(0, 2, 10), weight)
    y.sum().backward()
    assert y.shape == (0, 4, 8)
    assert not weight.grad.any()


def test_no_input_channels_give_the_bias():
    y = conv1d(torch.empty(1, 0, 5), torch.empty(2, 0, 3), torch.tensor([1.0, 2.0]))
    assert y.tolist() == [[[1, 1, 1], [2, 2, 2]]]


@pytest.mark.parametrize("value", [0.1, 0.7])
def test_a_very_long_sum_does_not_drift(value):
    x, weight = torch.ones(1, 3, 256, 257), torch.full((2, 3, 256, 256), value)
    assert_accurate(conv2d(x, weight), exact(x, weight))


ACTIVATIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "hardtanh", "leaky_relu", "elu")},
    **{name: getattr(F, name) for name in ("gelu", "silu", "tanh", "sigmoid")},
    "gelu_tanh": nn.GELU("tanh"),
    **{m: m for m in (nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-2, 0.5), nn.LeakyReLU(0.3), nn.ELU(2))},
    **{m: m for m in (nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Sigmoid())},
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_match_float64_over_the_whole_range(activation):
    magnitudes = torch.cat([torch.logspace(-30, 38, 3000), torch.linspace(0, 12, 3000)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan, torch.inf])]).view(1, 1, -1)
    y = conv1d(x, torch.ones(1, 1, 1), activation=activation)
    expected = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(y, expected, rtol=1e-6, atol=3e-7, equal_nan=True)


@pytest.mark.parametrize("algorithm", ["auto", "im2col"])
@pytest.mark.parametrize("groups", [1, 40])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_activation_reaches_each_output_once(algorithm, groups, layout):
    x, weight, bias = (
        torch.randn(2, 40, 30, 37),
        torch.randn(40, 40 // groups, 3, 3),
        torch.randn(40),
    )
    expected = F.leaky_relu(exact(x, weight, bias, padding=1, groups=groups), 0.5)
    if layout == "NHWC":
        x, expected = x.movedim(1, -1).contiguous(), expected.movedim(1, -1)
    options = {"activation": nn.LeakyReLU(0.5), "layout": layout, "algorithm": algorithm}
    assert_accurate(conv2d(x, weight, bias, padding=1, groups=groups, **options), expected)


BAD_VALUES = [
    ({"input": torch.ones(8)}, r"input.*\[8\]"),
    ({"input": torch.ones(1, 1, 4, 8)}, r"input.*\[1, 1, 4, 8\]"),
    ({"input": torch.ones(1, 4, 0), "padding": 4}, r"input.*\[1, 4, 0\]"),
    ({"input": torch.ones(1, 5, 8)}, r"input.*5 channels"),
    ({"input": torch.ones(1, 4, 2)}, r"kernel.*\[6, 4, 3\].*\[1, 4, 2\]"),
    ({"weight": torch.ones(6, 4)}, r"weight.*\[6, 4\]"),
    ({"weight": torch.ones(0, 4, 3)}, r"weight.*\[0, 4, 3\]"),
    ({"weight": torch.ones(6, 4, 0)}, r"weight.*\[6, 4, 0\]"),
    ({"weight": torch.ones(6, 4, 3).double()}, r"weight.*(float64|Double)"),
    ({"bias": torch.ones(5)}, r"bias.*\[5\]"),
    ({"bias": torch.ones(6, 1)}, r"bias.*\[6, 1\]"),
    ({"bias": torch.ones(6).half()}, r"bias.*(float16|Half)"),
    ({"stride": 0}, r"stride.*0"),
    ({"dilation": -1}, r"dilation.*-1"),
    ({"dilation": 2**62}, r"dilation.*4611686018427387904"),
    ({"padding": -2}, r"padding.*-2"),
    ({"padding": 2**62}, r"padding.*4611686018427387904"),
    ({"groups": 0}, r"groups.*0"),
    ({"groups": 4}, r"groups=4"),
]


@pytest.mark.parametrize(("change", "message"), BAD_VALUES)
def test_bad_values_are_named_by_the_function_and_the_raw_op(change, message):
    good = {"input": torch.ones(1, 4, 8), "weight": torch.ones(6, 4, 3), "bias": None}
    args = good | {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | change
    with pytest.raises(RuntimeError, match=message):
        conv1d(**args)
    lists = {"stride": [args["stride"]], "dilation": [args["dilation"]]}
    with pytest.raises(RuntimeError, match=message):
        torch.ops.torch_im2col.conv(**args | lists | {"padding": [args["padding"]] * 2})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 1.5}, TypeError, r"stride.*1\.5"),
        ({"padding": (1.0,)}, TypeError, r"padding.*1\.0"),
        ({"groups": None}, TypeError, r"groups.*None"),
        ({"bias": [1.0]}, TypeError, r"bias.*list"),
        ({"stride": (1, 1)}, RuntimeError, r"stride.*\(1, 1\)"),
        ({"padding": "full"}, RuntimeError, r"padding.*'full'"),
        ({"padding": "same", "stride": 2}, RuntimeError, r"same.*stride=\[2\]"),
        ({"layout": "NHWC"}, ValueError, r"layout.*'NHWC'"),
        ({"algorithm": "fft"}, ValueError, r"algorithm.*'fft'"),
        ({"activation": "swish"}, ValueError, r"activation.*'swish'"),
        ({"activation": nn.PReLU()}, ValueError, r"activation.*PReLU"),
        ({"activation": torch.relu}, TypeError, r"activation.*relu"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        conv1d(torch.ones(1, 4, 8), torch.ones(6, 4, 3), **options)


@pytest.mark.parametrize(
    "change",
    [
        {"stride": []},
        {"padding": [0]},
        {"dilation": [1, 1]},
        {"padding_mode": 9},
        {"activation": -1},
        {"algorithm": 10**6},
        {"snapshot": torch.ones(3)},
    ],
    ids=str,
)
def test_the_raw_op_checks_its_own_arguments(change):
    args = {"stride": [1], "padding": [0, 0], "dilation": [1], "groups": 1} | change
    with pytest.raises(RuntimeError, match=next(iter(change))):
        torch.ops.torch_im2col.conv(torch.ones(1, 4, 8), torch.ones(6, 4, 3), None, **args)


def test_a_freed_storage_is_refused():
    weight = torch.ones(6, 4, 3)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"weight.*storage"):
        conv1d(torch.ones(1, 4, 8), weight)


def test_float32_runs_on_our_kernels_with_and_without_gradients():
    x, weight = torch.randn(1, 4, 8), torch.randn(6, 4, 3, requires_grad=True)
    assert_runs_on_our_kernels(lambda: conv1d(x, weight))
    with torch.inference_mode():
        assert_runs_on_our_kernels(lambda: conv1d(x, weight))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int64])
def test_other_dtypes_go_to_aten_with_every_option(dtype):
    x, weight = torch.randn(2, 9, 4).mul(3).to(dtype), torch.randn(6, 4, 4).mul(3).to(dtype)
    expected = F.conv1d(F.pad(x.mT, (1, 2)), weight).tanh().mT
    y = conv1d(x, weight, padding="same", layout="NLC", activation="tanh")
    torch.testing.assert_close(y, expected)
    assert_runs_on_aten(lambda: conv1d(x, weight, layout="NLC"))


def test_a_tensor_subclass_sees_atens_function():
    class Marked(torch.Tensor):
        pass

    x, weight = torch.randn(1, 4, 8), torch.randn(6, 4, 3)
    y = conv1d(x.as_subclass(Marked), weight)
    assert type(y) is Marked
    assert_accurate(y, exact(x, weight))


def test_plan_describes_a_layer_without_running_it():
    shapes = (1, 256, 10**9), (256, 256, 7)
    fast, plain = torch_im2col.plan(*shapes), torch_im2col.plan(*shapes, algorithm="im2col")
    assert fast.output_shape == (1, 256, 10**9 - 6)
    assert fast.instruction_set == torch_im2col.cpu_capability()
    assert (plain.algorithm, plain.multiplications_saved) == ("im2col", 0)
    assert fast.multiplications * 2 < plain.multiplications
    assert fast.multiplications + fast.multiplications_saved == plain.multiplications
    assert torch_im2col.plan((0, 9, 9, 3), (4, 3, 3, 3), layout="NHWC").output_shape == (0, 7, 7, 4)
    with pytest.raises(RuntimeError, match="5 channels"):
        torch_im2col.plan((1, 5, 8), (6, 4, 3))
