"""Random shapes, strides and layouts against float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_accurate, aten, exact, ours
from torch import nn

import torch_im2col


def poisoned_slice(t):
    """A view in the middle of NaN, which shows if a neighbour is read into the result."""
    frame = torch.full([2 * size + 1 for size in t.shape], torch.nan)
    return frame[(slice(1, None, 2),) * t.dim()].copy_(t)


def cropped(t):
    return nn.functional.pad(t, (3, 2), value=torch.nan)[..., 3:-2]


VIEWS = st.sampled_from(
    [
        lambda t: t,
        lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: t[..., :1].expand(t.shape),
        lambda t: t[:, :1].expand(t.shape),
        lambda t: torch._neg_view(-t),
        cropped,
        poisoned_slice,
    ]
)
WIDTHS = st.sampled_from([1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 65, 130])


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([1, 2]))

    def sizes(values):
        return [draw(st.sampled_from(values)) for _ in range(rank)]

    groups = draw(st.sampled_from([1, 1, 2, 3, 20, 70]))
    channels, filters = (draw(WIDTHS if groups < 4 else st.sampled_from([1, 1, 2])) for _ in "co")
    kernel = sizes([1, 2, 3, 4, 5, 7] + [11, 40] * (rank == 1))
    stride, dilation, padding = sizes([1, 1, 2, 3, 5]), sizes([1, 1, 2, 7]), sizes([0, 0, 1, 4])
    spare = sizes([0, 1, 6, 15, 32] + [100, 1100] * (rank == 1))
    lengths = [
        max((k - 1) * d + 1 - 2 * p, 1) + extra
        for k, d, p, extra in zip(kernel, dilation, padding, spare, strict=True)
    ]
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = draw(VIEWS)(torch.randn(draw(st.integers(1, 3)), groups * channels, *lengths))
    # Positive weights, so that a lone output cannot cancel to nothing.
    weight = draw(VIEWS)(torch.rand(groups * filters, channels, *kernel))
    bias = poisoned_slice(torch.randn(groups * filters)) if draw(st.booleans()) else None
    return x, weight, bias, stride, padding, dilation, groups


def assert_within_rounding(actual, x, weight, bias, *options):
    """Against the size of the terms, which is the yardstick that holds for any data."""
    scale = exact(x.abs(), weight, None if bias is None else bias.abs(), *options).max()
    expected = exact(x, weight, bias, *options)
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 5e-6 * max(expected.abs().max(), scale / 4)


@settings(max_examples=400)
@given(convolutions(), st.sampled_from(["auto", "im2col"]))
def test_matches_float64(args, algorithm):
    assert_within_rounding(ours(args[1])(*args, algorithm=algorithm), *args)


@settings(max_examples=150)
@given(convolutions())
def test_bits_follow_neither_threads_nor_strides(args):
    x, weight, *rest = args
    torch.set_num_threads(1)
    clean = ours(weight)(x.resolve_neg().contiguous(), weight.resolve_neg().contiguous(), *rest)
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert torch.equal(ours(weight)(*args), clean)


@settings(max_examples=150)
@given(convolutions())
def test_channels_last_layout_is_the_same_convolution(args):
    x, weight, *rest = args
    y = ours(weight)(x.movedim(1, -1), weight, *rest, layout="NLC" if x.dim() == 3 else "NHWC")
    assert y.is_contiguous()
    assert_within_rounding(y.movedim(-1, 1), *args)


@settings(max_examples=200)
@given(convolutions(), st.booleans())
def test_output_has_atens_memory_format_real_and_fake(args, unbatched):
    x, weight, *rest = (a.resolve_neg() if isinstance(a, torch.Tensor) else a for a in args)
    x = x[0] if unbatched else x
    y, expected = ours(weight)(x, weight, *rest), aten(weight)(x, weight, *rest)
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = (
            mode.from_tensor(a) if isinstance(a, torch.Tensor) else a for a in (x, weight, *rest)
        )
        fake = ours(weight)(*fakes)
    assert y.shape == fake.shape == expected.shape
    assert y.stride() == fake.stride()
    long_dims = [dim for dim, size in enumerate(y.shape) if size > 1]
    assert [y.stride(dim) for dim in long_dims] == [expected.stride(dim) for dim in long_dims]


@settings(max_examples=200)
@given(convolutions(), st.sampled_from(["zeros", "reflect", "replicate", "circular"]), st.data())
def test_live_and_frozen_modules_match_nn_in_every_padding_mode(args, mode, data):
    x, weight, _, stride, padding, dilation, groups = args
    if max(stride) == 1 and data.draw(st.booleans()):
        padding = "same"
    cls = nn.Conv1d if x.dim() == 3 else nn.Conv2d
    conv = cls(
        x.shape[1], len(weight), weight.shape[2:], stride, padding, dilation, groups, True, mode
    )
    nn.init.constant_(conv.bias, 1)
    prepare = data.draw(st.sampled_from([torch_im2col.convert, torch_im2col.freeze]))
    module = prepare(copy.deepcopy(conv))
    with torch.no_grad():
        try:
            expected = conv.double()(x.double())
        except RuntimeError:  # the padding is longer than this mode allows
            with pytest.raises(RuntimeError, match=f"{mode} padding"):
                module(x)
        else:
            assert_accurate(module(x), expected)
