"""Depthwise layers at the sizes that reach their special kernels, against float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import assert_accurate, exact
from torch import nn

import torch_im2col
from torch_im2col._fused_op import FUSED

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


@LAYOUTS
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "size"),
    [
        ((3, 3), 1, 1, 1, (23, 37)),
        ((3, 3), 2, (0, 4), 1, (23, 37)),
        ((3, 3), 1, (2, 7), (2, 3), (29, 31)),
        ((3, 3), 1, 8, 8, (32, 32)),
        ((3, 3), 1, (1, 20), (1, 20), (9, 50)),
        ((2, 2), 2, (3, 1), 1, (23, 37)),
        ((1, 4), (1, 3), (0, 5), (1, 2), (3, 401)),
        ((5, 5), 1, 3, 2, (29, 31)),
        ((5, 5), 1, 2, 1, (23, 37)),
        ((5, 5), 2, (0, 6), 1, (25, 38)),
        ((5, 5), 1, (5, 0), 1, (3, 401)),
        ((7, 7), 1, 3, 1, (23, 37)),
        ((7, 7), 1, (0, 9), 1, (8, 170)),
        ((1, 31), (2, 1), (0, 15), 1, (5, 401)),
        ((1, 5), (1, 2), (0, 9), (1, 9), (3, 401)),
    ],
)
def test_a_nan_stays_in_its_windows_at_any_thread_count(
    layout, kernel, stride, padding, dilation, size
):
    x, weight = torch.randn(2, 35, *size).to(memory_format=layout), torch.randn(35, 1, *kernel)
    x[0, 3, 0, -1] = x[1, 34, 2, 0] = x[1, 17, -1, 15] = torch.nan
    args = x, weight, torch.randn(35), stride, padding, dilation, 35
    expected, results = exact(*args), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(torch_im2col.conv2d(*args))
        assert torch.equal(results[-1].isnan(), expected.isnan())
        assert torch.equal(results[-1].nan_to_num(), results[0].nan_to_num())
    assert_accurate(results[0].nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"),
    [(2, 1, 3), (4, 2, 1), (3, 1, 1), (3, 2, 1), (3, 1, 3), (5, 1, 1), (5, 2, 1), (7, 1, 1)],
)
def test_a_channels_last_window_applies_scale_residual_and_clamp(taps, stride, dilation):
    x = torch.randn(2, 19, 32, 307).movedim(-1, 1)
    weight, shift, scale = torch.randn(307, 1, taps, taps), torch.randn(307), torch.randn(307)
    sums = exact(F.pad(x, (4, 1, 0, 2)), weight, None, stride, 0, dilation, 307)
    residual = torch.randn(sums.shape)
    expected = (sums * scale.view(-1, 1, 1) + shift.view(-1, 1, 1) + residual).clamp(-5, 50)
    settings = [stride] * 2, [0, 2, 4, 1], [dilation] * 2, 307, 0, False, 1, -5.0, 50.0
    y = FUSED(x, weight, shift, scale, residual, 0, 0.0, 0.0, True, *settings)
    assert_accurate(y, expected)


@LAYOUTS
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize(("taps", "stride"), [(5, 1), (5, 2), (7, 1)])
def test_a_frozen_window_serves_short_and_long_rows(layout, mode, taps, stride):
    conv = nn.Conv2d(150, 150, taps, stride, taps // 2, groups=150, padding_mode=mode)
    reference = copy.deepcopy(conv).double()
    torch_im2col.freeze(conv)
    for size in [(7, 7), (13, 41), (30, 15), (4, 300), (7, 7)]:
        x = torch.randn(2, 150, *size).to(memory_format=layout)
        assert_accurate(conv(x), reference(x.double()))


@LAYOUTS
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_frozen_kernel_longer_than_its_input_serves_every_size(layout, dilation):
    conv = nn.Conv2d(20, 20, (13, 32), padding="same", dilation=dilation, groups=20)
    torch_im2col.freeze(conv)
    for size in [(1, 1), (2, 3), (7, 2), (3, 9), (14, 40), (2, 3)]:
        x = torch.randn(2, 20, *size).to(memory_format=layout)
        padded = F.pad(x, (31 * dilation // 2, -(-31 * dilation // 2), 6 * dilation, 6 * dilation))
        assert_accurate(conv(x), exact(padded, conv.weight, conv.bias, 1, 0, dilation, 20))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("taps", "dilation"), [((3, 3), 8), ((3, 3), 20), ((1, 5), 9), ((5, 5), 9), ((7, 7), 1)]
)
def test_an_infinite_weight_over_padding_does_not_follow_the_threads(layout, taps, dilation):
    x = torch.ones(1, 32, 32, 50).to(memory_format=layout)
    weight = torch.zeros(32, 1, *taps)
    weight[:, 0, 0, 0] = float("inf")
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append(torch_im2col.conv2d(x, weight, None, 1, "same", dilation, 32))
    assert results[0][..., -1, -1].isinf().all()
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], equal_nan=True)
