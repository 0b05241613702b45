"""The promises of accuracy, locality and repeatability, with each tile forced on."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from reference import PROMISED_ERROR, assert_accurate, exact
from torch import nn

import torch_im2col
from torch_im2col._extension import _C
from torch_im2col._snapshot import Snapshot


@dataclass(frozen=True)
class Forced:
    algorithm: int
    kernel: tuple
    stride: int = 1
    dilation: int = 1

    def settings(self, groups=1):
        rank = len(self.kernel)
        return [self.stride] * rank, [1] * 2 * rank, [self.dilation] * rank, groups, 0, False

    def name(self):
        rank = len(self.kernel)
        shapes = (1, 8, *[400] * rank), (8, 8, *self.kernel), None
        return _C.plan(
            *shapes, *self.settings(), self.algorithm, False, False, False, [], _C.Dtype.float32
        )["algorithm"]

    def applies(self):
        try:
            return bool(self.name())
        except RuntimeError:
            return False

    def layer(self, channels=24, filters=20, groups=1):
        """An input of a few tiles, and default-initialised parameters."""
        cls = nn.Conv1d if len(self.kernel) == 1 else nn.Conv2d
        conv = cls(channels, filters, self.kernel, groups=groups).requires_grad_(False)
        outputs = 150 if len(self.kernel) == 1 else 15
        lengths = [outputs * self.stride + k * self.dilation for k in self.kernel]
        return torch.randn(2, channels, *lengths), conv.weight, conv.bias

    def run(self, x, weight, bias, groups=1, frozen=False):
        snapshot = Snapshot()
        return torch.ops.torch_im2col.conv(
            x,
            weight,
            bias,
            *self.settings(groups),
            algorithm=self.algorithm,
            snapshot=snapshot.key if frozen else None,
        )

    def exact(self, x, weight, bias, groups=1):
        return exact(x, weight, bias, self.stride, 1, self.dilation, groups)


def forced(kernel, stride=1, dilation=1, pairs=None):
    pairs = pairs or [(0, x) for x in TILES]
    cases = (Forced(_C.force_tiles(*pair), kernel, stride, dilation) for pair in pairs)
    return [case for case in cases if case.applies()]


def each(cases):
    return pytest.mark.parametrize(
        "case", cases, ids=lambda c: f"{c.name()} k{c.kernel} s{c.stride} d{c.dilation}"
    )


TILES = range(1, _C.TILE_COUNT)
SQUARES = [(tile, tile) for tile in TILES]
EVERY_TILE = [
    *forced((3,)),
    *forced((7,), dilation=3),
    *forced((3,), stride=2),
    *forced((3, 3), pairs=SQUARES),
    *forced((3, 3), stride=2, pairs=SQUARES),
    *forced((5, 5), dilation=2, pairs=SQUARES),
    Forced(1, (3,)),  # plain im2col
]
MORE_SHAPES = [
    *forced((2,)),
    *forced((5, 1), dilation=2, pairs=[(tile, 0) for tile in TILES]),
    *forced((3, 1), stride=2, pairs=[(tile, 0) for tile in TILES]),
    *forced((11,)),
    *forced((301,)),
    *forced((16,), stride=8),
    *forced((23,), stride=5),
    *forced((4, 5), pairs=list(itertools.product([0, *TILES], TILES))),
    *forced((7, 7), stride=3, pairs=[(0, tile) for tile in TILES] + SQUARES),
]


def test_every_tile_is_covered():
    assert {(case.algorithm - 1) % _C.TILE_COUNT for case in EVERY_TILE} == {0, *TILES}


@each(EVERY_TILE + MORE_SHAPES)
def test_grouped_tiles_match_float64_live_and_frozen(case):
    x, weight, bias = case.layer(channels=38, filters=140, groups=2)
    expected = case.exact(x, weight, bias, groups=2)
    for frozen in (False, True):
        assert_accurate(case.run(x, weight, bias, groups=2, frozen=frozen), expected)


@each(EVERY_TILE)
@pytest.mark.parametrize("channels", [8, 64, 2048])
def test_default_layers_pass_assert_close(case, channels):
    x, weight, bias = case.layer(channels)
    try:
        results = [case.run(x, weight, bias, frozen=frozen) for frozen in (False, True)]
    except RuntimeError:  # the planner never offers a tile whose scratch would be this large
        assert channels == 2048 and len(case.kernel) == 2 and "dft" in case.name()
        return
    expected = case.exact(x, weight, bias)
    for y in results:
        assert_accurate(y, expected)
        torch.testing.assert_close(y, expected.float())


@each(EVERY_TILE)
@pytest.mark.parametrize("offset", [3, 1000])
def test_inputs_with_an_offset_stay_accurate(case, offset):
    x, weight, bias = case.layer(96)
    assert_accurate(case.run(x + offset, weight, bias), case.exact(x + offset, weight, bias))


@each(EVERY_TILE)
def test_nothing_overflows_that_the_plain_sum_would_not(case):
    x, weight, bias = case.layer()
    huge = x.sign() * 3e38
    for args in ((huge, weight / 50, bias), (x * 1e-4, weight.sign() * 3e38, bias)):
        assert_accurate(case.run(*args), case.exact(*args))


@each(EVERY_TILE)
@pytest.mark.parametrize("value", [1e4, -1e8, 1e30, torch.inf, torch.nan])
def test_a_spike_stays_inside_its_windows(case, value):
    x, weight, bias = case.layer()
    marks = torch.zeros_like(x)
    positions = marks[0, 5].view(-1)
    positions[torch.randperm(len(positions))[:4]] = 1
    inside = case.exact(marks, torch.ones_like(weight), None) > 0
    spiked = torch.where(marks > 0, value, x)
    y, clean = case.run(spiked, weight, bias), case.exact(x, weight, bias)
    assert_accurate(y[~inside], clean[~inside])
    expected = case.exact(spiked, weight, bias)[inside].float()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        y[inside], expected, rtol=0, atol=PROMISED_ERROR * largest, equal_nan=True
    )


@each(EVERY_TILE)
def test_a_quiet_passage_keeps_its_own_precision(case):
    x, weight, _ = case.layer()
    loud = torch.zeros_like(x)
    loud[..., : x.shape[-1] // 3] = 1
    x = torch.where(loud > 0, x, x * 1e-5)
    quiet = case.exact(loud, torch.ones_like(weight), None) == 0
    assert_accurate(case.run(x, weight, None)[quiet], case.exact(x, weight, None)[quiet])


@each(EVERY_TILE)
def test_a_window_of_zeros_gives_exactly_the_bias(case):
    x, weight, bias = case.layer()
    x[..., x.shape[-1] // 3 :] = 0
    silent = case.exact(x.abs(), torch.ones_like(weight), None) == 0
    y = case.run(x, weight, bias)
    assert silent.any()
    assert torch.equal(y[silent], bias.view(-1, *[1] * len(case.kernel)).expand_as(y)[silent])


@each(EVERY_TILE)
@pytest.mark.parametrize("frozen", [False, True])
def test_bits_do_not_follow_the_thread_count(case, frozen):
    x, weight, bias = case.layer(40, 70)
    x *= torch.randn(x.shape[2:]).mul(2).exp()  # keeps the guard busy
    x[1, 0].view(-1)[20] = torch.nan
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append(case.run(x, weight, bias, frozen=frozen).view(torch.int32))
    assert all(torch.equal(result, results[0]) for result in results)


def weight_gradients(case, x, weight, grad, groups=1):
    """Ours with the case's tiles, and the exact one."""
    stride, padding, dilation, *_ = case.settings()
    op = torch.ops.torch_im2col._conv_weight_gradient
    wide = weight.double().requires_grad_()
    (expected,) = torch.autograd.grad(case.exact(x, wide, None, groups), wide, grad.double())
    return op(
        x, grad, weight.shape, stride, padding, dilation, groups, False, case.algorithm
    ), expected


@each(EVERY_TILE + MORE_SHAPES)
def test_weight_gradients_match_float64(case):
    x, weight, _ = case.layer(channels=38, filters=140, groups=2)
    grad = torch.randn_like(case.run(x, weight, None, groups=2))
    assert_accurate(*weight_gradients(case, x, weight, grad, groups=2))


@each(EVERY_TILE)
def test_a_masked_spike_stays_out_of_the_weight_gradient(case):
    x, weight, _ = case.layer()
    marks = torch.zeros_like(x)
    marks[0, 5].view(-1)[torch.randperm(marks[0, 5].numel())[:4]] = 1
    grad = torch.randn_like(case.run(x, weight, None))
    grad[case.exact(marks, torch.ones_like(weight), None) > 0] = 0
    assert_accurate(*weight_gradients(case, x + 1e6 * marks, weight, grad))


@each(EVERY_TILE)
@pytest.mark.parametrize("value", [3e38, torch.inf, torch.nan])
def test_weight_gradients_are_not_finite_only_where_the_plain_sum_is_not(case, value):
    x, weight, _ = case.layer()
    grad = torch.randn_like(case.run(x, weight, None)) / 1e3
    x[0, 5].view(-1)[0] = value
    actual, expected = weight_gradients(case, x, weight, grad)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_accurate(actual[expected.isfinite()], expected[expected.isfinite()])


def test_im2col_leaves_other_windows_bit_for_bit_alone():
    x, weight = torch.randn(1, 128, 2000), torch.randn(128, 128, 3)
    clean = torch_im2col.conv1d(x, weight, algorithm="im2col")
    x[0, 3, 1000] = torch.nan
    changed = torch_im2col.conv1d(x, weight, algorithm="im2col") != clean
    assert changed.any(1).nonzero()[:, 1].tolist() == [998, 999, 1000]


@pytest.mark.parametrize(("channels", "length"), [(1, 12), (128, 3000)])
def test_trailing_nan_reaches_only_its_own_causal_outputs(channels, length):
    x = torch.randn(16, channels, length)
    x[3, :, -4:] = torch.nan
    y = torch_im2col.conv1d(nn.functional.pad(x, (2, 0)), torch.randn(channels, channels, 3))
    assert y.isnan().any(1).nonzero().tolist() == [[3, i] for i in range(length - 4, length)]


@pytest.mark.parametrize(
    ("input", "weight", "stride"),
    [
        ((2, 3, 60, 70), (64, 3, 9, 9), 1),
        ((1, 3, 227, 227), (96, 3, 11, 11), 4),
        ((2, 2, 4000), (128, 2, 129), 1),
    ],
)
def test_a_few_channels_under_a_large_kernel_use_tiles_accurately(input, weight, stride):
    assert torch_im2col.plan(input, weight, stride).multiplications_saved > 0
    x, w = torch.rand(input), torch.randn(weight, requires_grad=True)
    actual = (torch_im2col.conv1d if x.dim() == 3 else torch_im2col.conv2d)(x, w, None, stride)
    expected, gradient = exact(x, w, None, stride), torch.randn(actual.shape)
    assert_accurate(actual, expected)
    assert_accurate(*(torch.autograd.grad(y, w, gradient)[0] for y in (actual, expected)))
