"""Random shapes, strides, layouts and dtypes against float64."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_accurate, in_float64
from strategies import FLOATS, VIEWS, assert_within_rounding, convolutions
from torch import nn

import torch_im2col

pytestmark = pytest.mark.usefixtures("no_matrix_unit")


def assert_matches(actual, case):
    assert actual.dtype == case.x.dtype
    assert_within_rounding(actual, case.exact(), case.map(torch.abs).exact())


@settings(max_examples=600)
@given(convolutions(), st.sampled_from(["auto", "im2col"]))
def test_matches_float64(case, algorithm):
    assert_matches(case.run(algorithm=algorithm), case)


@settings(max_examples=400)
@given(convolutions(FLOATS[1:]))
def test_other_dtypes_sum_wide_and_round_once(case):
    assert_matches(case.run(), case)


@settings(max_examples=300)
@given(convolutions(FLOATS))
def test_bits_follow_neither_threads_nor_strides(case):
    torch.set_num_threads(1)
    clean = case.map(lambda t: t.resolve_neg().contiguous()).run()
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert torch.equal(case.run(), clean)


@settings(max_examples=200)
@given(convolutions(FLOATS))
def test_channels_last_layout_is_the_same_convolution(case):
    y = replace(case, x=case.x.movedim(1, -1)).run(layout="NLC" if case.x.dim() == 3 else "NHWC")
    assert y.is_contiguous()
    assert_matches(y.movedim(-1, 1), case)


@settings(max_examples=300)
@given(convolutions(), st.booleans())
def test_output_has_atens_memory_format_real_and_fake(case, unbatched):
    case = replace(case, x=case.x[0] if unbatched else case.x).map(torch.Tensor.resolve_neg)
    y, expected = case.run(), case.run_on_aten()
    with torch._subclasses.FakeTensorMode() as mode:
        fake = case.map(mode.from_tensor).run()
    assert y.shape == fake.shape == expected.shape
    assert y.stride() == fake.stride()
    long_dims = [dim for dim, size in enumerate(y.shape) if size > 1]
    assert [y.stride(dim) for dim in long_dims] == [expected.stride(dim) for dim in long_dims]


@settings(max_examples=400)
@given(
    convolutions(FLOATS), st.sampled_from(["zeros", "reflect", "replicate", "circular"]), st.data()
)
def test_live_and_frozen_modules_match_nn_in_every_padding_mode(case, mode, data):
    changes = {} if case.transposed else {"padding_mode": mode}
    if changes and max(case.sizes["stride"]) == 1 and data.draw(st.booleans()):
        changes["padding"] = "same"
    conv = case.module(**changes)
    nn.init.constant_(conv.bias, 1)
    prepare = data.draw(st.sampled_from([torch_im2col.convert, torch_im2col.freeze]))
    module = prepare(copy.deepcopy(conv))
    with torch.no_grad():
        try:
            expected = conv.double()(in_float64(case.x))
        except RuntimeError:  # the padding is longer than this mode allows
            with pytest.raises(RuntimeError, match=f"{mode} padding"):
                module(case.x)
        else:
            assert_within_rounding(module(case.x), expected, expected)


def gradients(case, run, grad):
    case = case.map(lambda t: t.detach().requires_grad_())
    return torch.autograd.grad(run(case), [t for t in case.tensors if t is not None], grad)


@settings(max_examples=500)
@given(convolutions([torch.float32] * 3 + FLOATS[1:]), VIEWS)
def test_gradients_match_float64_with_the_same_bits_on_any_threads(case, view):
    grad = view(torch.randn_like(case.run()))
    torch.set_num_threads(1)
    actual = gradients(case, type(case).run, grad)
    wide, wide_grad = case.map(in_float64), in_float64(grad)
    expected = gradients(wide, type(case).run_on_aten, wide_grad)
    sizes = gradients(wide.map(torch.abs), type(case).run_on_aten, wide_grad.abs())
    for triple in zip(actual, expected, sizes, strict=True):
        assert_within_rounding(*triple)
    torch.set_num_threads(3)
    assert all(map(torch.equal, gradients(case, type(case).run, grad), actual, strict=True))


@settings(max_examples=150)
@given(convolutions(), st.data())
def test_a_nan_reaches_only_the_outputs_that_read_it(case, data):
    x, marks = case.x.clone(memory_format=torch.contiguous_format), torch.zeros(case.x.shape)
    place = data.draw(st.integers(0, x.numel() - 1))
    x.view(-1)[place], marks.view(-1)[place] = torch.nan, 1
    reached = replace(case, x=marks, weight=torch.ones_like(case.weight), bias=None).exact() > 0
    assert torch.equal(replace(case, x=x).run().isnan(), reached)


@settings(max_examples=150)
@given(convolutions())
def test_fast_math_is_exact_for_factors_that_bfloat16_holds(case):
    case = case.map(lambda t: t.bfloat16().float())
    assert_matches(case.run(fast_math=True), case)


def test_fast_math_rounds_the_factors_only_where_the_plan_says_so():
    x, weight = torch.randn(1, 256, 500), torch.randn(256, 256, 1)
    plan = torch_im2col.plan(x.shape, weight.shape, fast_math=True)
    assert ("bfloat16" in plan.algorithm) == (torch_im2col.cpu_capability() == "avx512_bf16")
    factors = (t.bfloat16() if "bfloat16" in plan.algorithm else t for t in (x, weight))
    expected = nn.functional.conv1d(*map(in_float64, factors))
    assert_accurate(torch_im2col.conv1d(x, weight, fast_math=True), expected)
    module = torch_im2col.freeze(nn.Conv1d(256, 256, 1, bias=False), fast_math=True)
    module.weight.copy_(weight)
    assert_accurate(module(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_is_read_and_rounded_as_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, -1)
    for factor in (1.0, 0.3, 1.7):
        weight = torch.full((1, 1, 1), factor, dtype=dtype)
        expected = (x.float() * weight.float()).to(dtype)
        torch.testing.assert_close(
            torch_im2col.conv1d(x, weight), expected, rtol=0, atol=0, equal_nan=True
        )
