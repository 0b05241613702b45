"""What is particular to transposed convolutions. The property tests cover their arithmetic."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import assert_accurate, assert_runs_on_our_kernels, exact
from torch import nn

import torch_im2col
from torch_im2col import ConvTranspose1d, ConvTranspose2d, conv_transpose1d


@pytest.mark.parametrize("prepare", [torch_im2col.convert, torch_im2col.freeze])
@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.ConvTranspose1d(1026, 1, 1024, 256, bias=False), (1, 1026, 21)),  # an inverse STFT
        (nn.ConvTranspose1d(128, 64, 16, 8, 4), (2, 128, 300)),
        (nn.ConvTranspose1d(64, 32, 4, 2, 1), (1, 64, 3001)),
        (nn.ConvTranspose1d(64, 40, 11, 5, 3), (1, 64, 400)),
        (nn.ConvTranspose1d(48, 48, 12, 2, groups=48), (1, 48, 700)),
        (nn.ConvTranspose2d(64, 48, 4, 2, 1), (2, 64, 24, 21)),
        (nn.ConvTranspose2d(21, 21, 16, 8, 4, groups=21), (1, 21, 9, 9)),
    ],
    ids=str,
)
def test_real_layers_match_float64(prepare, conv, shape):
    x, module = torch.randn(shape), prepare(copy.deepcopy(conv))
    assert_accurate(module(x), copy.deepcopy(conv).double()(x.double()))
    assert_runs_on_our_kernels(lambda: module(x))


def test_phases_use_tiles_and_multiply_no_zeros():
    shapes, options = ((1, 256, 1000), (256, 128, 8), 4), {"transposed": True}
    plain = torch_im2col.plan(*shapes, algorithm="im2col", **options)
    assert plain.output_shape == (1, 128, 4004)
    assert plain.multiplications == 1001 * 256 * 128 * 8
    assert torch_im2col.plan(*shapes, **options).multiplications < 0.7 * plain.multiplications


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("whole_shape", [False, True])
def test_output_size_picks_the_output_padding(layout, whole_shape):
    module, x = ConvTranspose2d(4, 6, 3, stride=3, layout=layout), torch.randn(2, 4, 5, 6)
    expected = exact(x, module.weight, module.bias, 3, 0, (2, 1), transposed=True)
    if layout == "NHWC":
        x, expected = x.movedim(1, -1), expected.movedim(1, -1)
    assert_accurate(module(x, expected.shape if whole_shape else [17, 19]), expected)
    with pytest.raises(ValueError, match="output size"):
        module(x, [18, 19])


@pytest.mark.parametrize("kernel", [1, 3, 8])
def test_the_activation_reaches_each_output_once(kernel):
    x, weight, bias = torch.randn(2, 16, 40), torch.randn(16, 24, kernel), torch.randn(24)
    expected = F.leaky_relu(exact(x, weight, bias, 2, transposed=True), 0.5)
    assert_accurate(conv_transpose1d(x, weight, bias, 2, activation=nn.LeakyReLU(0.5)), expected)


def test_subclasses_and_weight_norm_survive_convert_freeze_and_revert():
    class Causal(nn.ConvTranspose1d):
        def forward(self, x):
            return super().forward(x)[..., :-4]

    model, x = nn.utils.parametrizations.weight_norm(Causal(16, 8, 8, 4)), torch.randn(1, 16, 30)
    expected = copy.deepcopy(model).double()(x.double())
    for prepare in (torch_im2col.convert, torch_im2col.freeze):
        assert_accurate(prepare(model)(x), expected)
        assert_runs_on_our_kernels(lambda: model(x))
    assert type(torch_im2col.revert(model)) is Causal


def test_quantize_leaves_them_in_float_and_says_so():
    model = torch_im2col.quantize(ConvTranspose1d(64, 64, 4), [torch.randn(1, 64, 50)], include="*")
    assert torch_im2col.quantization_report(model)[""].reason == "it is transposed"


def test_gradients_of_an_output_that_is_all_output_padding():
    x, weight = (torch.randn(2, 2, 1, dtype=torch.float64, requires_grad=True) for _ in "xw")
    assert torch.autograd.gradcheck(
        lambda *args: conv_transpose1d(*args, None, 1, 1, 2, 1, 3), (x, weight)
    )


def test_a_huge_dilation_costs_only_what_the_output_costs():
    x, weight, far = torch.randn(1, 8, 50), torch.randn(8, 8, 3), 10**12
    y = conv_transpose1d(x, weight, None, 2, padding=far, dilation=far)
    assert_accurate(y, exact(x, weight[..., 1:2], None, 2, transposed=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"padding": "same"}, TypeError, r"padding.*'same'"),
        ({"output_padding": None}, TypeError, r"output_padding.*None"),
        ({"output_padding": 2}, RuntimeError, r"output_padding.*\[2\]"),
        ({"output_padding": -1}, RuntimeError, r"output_padding.*\[-1\]"),
        ({"output_padding": (1, 1)}, RuntimeError, r"output_padding.*\(1, 1\)"),
        ({"padding": 9}, RuntimeError, r"padding.*9.*no output"),
        ({"padding": -1}, RuntimeError, r"padding.*-1"),
        ({"stride": 0}, RuntimeError, r"stride.*0"),
        ({"groups": 3}, RuntimeError, r"groups=3"),
        ({"input": torch.ones(1, 6, 8)}, RuntimeError, r"input.*6 channels"),
        ({"bias": torch.ones(4)}, RuntimeError, r"bias.*\[6\]"),
    ],
)
def test_bad_input_is_named_and_raises_what_aten_raises(change, error, message):
    args = {"input": torch.ones(1, 4, 8), "weight": torch.ones(4, 6, 3), "stride": 2} | change
    with pytest.raises(error, match=message):
        conv_transpose1d(**args)
    with pytest.raises(error):
        F.conv_transpose1d(**args)
