"""Inputs with many zeros, whose products are skipped. That must not change a bit."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_accurate, exact
from torch import nn

import torch_im2col
from torch_im2col import convert, freeze, quantization_report, quantize
from torch_im2col._fused_op import FUSED
from torch_im2col._snapshot import Snapshot

on_avx2 = pytest.mark.skipif(
    not torch_im2col.cpu_capability().startswith("avx2"), reason="elsewhere it follows the CPU"
)


def sparse(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.1)


def among_dense(x):
    """The same first image in a batch with too few zeros to skip."""
    x = x.clone()
    x[1:].uniform_(1, 2)
    return x


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@st.composite
def layers(draw):
    def pick(*values):
        return draw(st.sampled_from(values))

    torch.manual_seed(draw(st.integers(0, 1000)))
    groups, kernel, stride = pick(1, 1, 2), pick(1, 1, 1, 3, 4), pick(1, 1, 2, 4)
    channels, filters = pick(64, 70, 128, 300), pick(64, 90, 97, 130, 200)
    conv = nn.Conv2d(
        groups * channels, groups * filters, kernel, stride, pick(0, 1), pick(1, 2), groups
    )
    conv.padding_mode = pick("zeros", "zeros", "reflect")
    x = sparse(8, groups * channels, 7 + 3 * stride, 8 + 3 * stride)
    return conv.requires_grad_(False), pick(x, channels_last(x), channels_last(x)[..., 1:])


@pytest.mark.parametrize("prepare", [convert, freeze])
@settings(max_examples=25)
@given(layers(), st.sampled_from([1, 2, 3]))
def test_an_image_has_the_same_bits_among_dense_ones(prepare, layer, threads):
    conv, x = layer
    expected = conv.double()(x[-1:].double())
    prepare(conv.float(), algorithm="im2col")
    dense = conv(among_dense(x))
    torch.set_num_threads(threads)
    actual = conv(x)
    assert torch.equal(actual[0], dense[0])
    assert_accurate(actual[-1:], expected)


@on_avx2
def test_zeros_are_skipped_with_one_more_packed_form():
    conv, x = freeze(nn.Conv2d(128, 192, 1)), channels_last(sparse(8, 128, 9, 9))
    sizes = []
    for input in (among_dense(x), x, x.relu(), among_dense(x)):
        conv(input)
        sizes.append(conv._im2col_snapshot.packed.packed_bytes / conv.weight.nbytes)
    assert sizes == pytest.approx([1, 2, 2, 2], abs=0.1)


@pytest.mark.parametrize("prepare", [convert, freeze])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["weight", "input"])
@torch.no_grad()
def test_values_that_are_not_finite_spread_as_in_a_plain_sum(prepare, value, where):
    conv, x = nn.Conv1d(150, 100, 1), sparse(1, 150, 500)
    target = conv.weight if where == "weight" else x.transpose(0, 2)
    target[3, 5] = target[99, 149] = value
    products = conv.weight.double() * x.double()
    expected = products.sum(1) + conv.bias[:, None]
    torch.testing.assert_close(prepare(conv)(x)[0], expected.float(), equal_nan=True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("channels", [40, 600])
def test_fused_neighbours_apply_once(frozen, arrange, channels):
    x, weight = arrange(torch.randn(2, channels, 21, 23) - 1), torch.randn(100, channels, 1, 1)
    scale, shift = torch.randn(2, 100, 1, 1)
    residual, snapshot = arrange(torch.randn(2, 100, 21, 23)), Snapshot()
    relu, geometry = (1, 0.0, math.inf), ([1, 1], [0] * 4, [1, 1], 1, 0, False)
    tensors = x, weight, shift.flatten(), scale.flatten(), residual
    options = *relu, 0, False, [], snapshot.key if frozen else None
    actual = FUSED(*tensors, *relu, arrange is channels_last, *geometry, *options)
    assert_accurate(actual, (exact(x.relu(), weight) * scale + shift + residual).relu())


def test_a_masked_gradient_is_accurate():
    conv, x = convert(nn.Conv2d(100, 130, 1)), torch.randn(4, 100, 12, 12, requires_grad=True)
    gradient = sparse(4, 130, 12, 12)
    conv(x).backward(gradient)
    assert_accurate(x.grad, exact(gradient, conv.weight, transposed=True))


@on_avx2
def test_quantize_expects_less_from_int8_where_zeros_are_skipped():
    dense, few = (
        quantization_report(quantize(nn.Conv1d(256, 256, 1), [draw(1, 256, 400)]))[""].speed_up
        for draw in (torch.randn, sparse)
    )
    assert few < dense / 2
