"""The int8 functions and modules, against their formula in exact arithmetic."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import int8_formula, int8_function, levels, trained_levels
from torch import nn

import torch_im2col
from torch_im2col import QuantizedConv1d, QuantizedConv2d, quantized_conv1d_ncl

DTYPES = st.sampled_from([torch.int8, torch.uint8])
WIDTHS = st.sampled_from([1, 2, 3, 5, 16, 17, 63, 64, 70, 131])
VIEWS = st.sampled_from(
    [
        lambda t: t,
        lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: t[..., :1].expand(t.shape),
        lambda t: torch.stack([t, ~t], -1)[..., 0],
        lambda t: torch.stack([~t, t, ~t], -1)[..., 1],
    ]
)


@st.composite
def convolutions(draw):
    rank, groups = draw(st.sampled_from([1, 2])), draw(st.sampled_from([1, 1, 3, 20, 70]))

    def sizes(values):
        return [draw(st.sampled_from(values)) for _ in range(rank)]

    def zero_point(dtype):
        return draw(st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max))

    channels, filters = (draw(WIDTHS if groups < 4 else st.sampled_from([1, 1, 2])) for _ in "co")
    kernel, stride, dilation = sizes([1, 2, 3, 7]), sizes([1, 1, 2, 3]), sizes([1, 1, 4])
    spare = sizes([0, 5, 18] + [300, 1100] * (rank == 1))
    lengths = [(k - 1) * d + 1 + n for k, d, n in zip(kernel, dilation, spare, strict=True)]
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = draw(VIEWS)(levels(draw(DTYPES), draw(st.integers(1, 2)), groups * channels, *lengths))
    fill = draw(st.sampled_from([levels, trained_levels]))
    weight = fill(draw(DTYPES), groups * filters, channels, *kernel)
    if draw(st.booleans()):  # seven bits, which have kernels of their own on AVX2
        weight = weight // 2 + 64 * (weight.dtype == torch.uint8)
    weight = draw(VIEWS)(weight)
    bias = torch.randint(-9999, 9999, (len(weight),)).int() if draw(st.booleans()) else None
    middle = 128 * (weight.dtype == torch.uint8)
    others = zero_point(weight.dtype), levels(weight.dtype, len(weight))
    weight_zero_point = draw(st.sampled_from([middle, 0, 127, *others]))
    scale = draw(st.sampled_from([1.0, 0.37, torch.rand(len(weight)) + 0.1]))
    geometry = stride, sizes([0, 0, 1, 4]), dilation, groups
    output_scale = 150 * weight[0].numel() ** 0.5
    numbers = zero_point(x.dtype), weight_zero_point, scale, output_scale, zero_point(x.dtype)
    return x, weight, bias, *geometry, *numbers


@settings(max_examples=400)
@given(convolutions(), st.booleans(), st.sampled_from([1, 2, 5]))
def test_functions_and_modules_equal_the_formula(args, channels_last, threads):
    torch.set_num_threads(threads)
    x, weight, *rest = args
    expected, rank = int8_formula(*args), x.dim() - 2
    layout = [["NCL", "NLC"], ["NCHW", "NHWC"]][rank - 1][channels_last]
    if channels_last:
        x, weight, expected = (t.movedim(1, -1) for t in (x, weight, expected))
    module = [QuantizedConv1d, QuantizedConv2d][rank - 1](weight, *rest, layout=layout)
    raw = getattr(torch.ops.torch_im2col, int8_function(layout).__name__)
    for y in (int8_function(layout)(x, weight, *rest), module(x), module(x), raw(x, weight, *rest)):
        assert y.dtype == x.dtype
        assert torch.equal(y, expected)
    assert torch.equal(module(x[0]), expected[0])


def assert_a_module_equals_the_formula(inputs, weight, geometry, weight_zero_point=0):
    """One module for each layout takes all the inputs, which have channels first."""
    bias, scale = torch.randint(-9999, 9999, (len(weight),)).int(), torch.rand(len(weight)) + 0.1
    rest = bias, *geometry, 9, weight_zero_point, scale, 150 * weight[0].numel() ** 0.5, 70
    first = QuantizedConv2d(weight, *rest)
    last = QuantizedConv2d(weight.movedim(1, -1), *rest, layout="NHWC")
    for x in inputs:
        expected = int8_formula(x, weight, *rest)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert torch.equal(first(x), expected)
            assert torch.equal(last(x.movedim(1, -1)), expected.movedim(1, -1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("weight_zero_point", [0, -7])
@pytest.mark.parametrize(
    ("shape", "geometry"),
    [
        ((70, 36, 1, 1), (1, 0, 1, 1)),
        ((51, 12, 2, 3), ((3, 2), 0, (1, 2), 3)),
        ((36, 1, 3, 3), (1, 1, 1, 36)),
        ((36, 1, 3, 3), (2, (0, 3), 1, 36)),
    ],
)
def test_channels_last_views_are_exact_at_any_alignment(dtype, weight_zero_point, shape, geometry):
    even, odd = (levels(dtype, 2, 19, 23, pitch).movedim(-1, 1) for pitch in (44, 41))
    crops = even[:, 4:40, 1:, 2:], even[:, 1:37], odd[:, :36], even[:, :36, :3, :5]
    inputs = *crops, even[:1, 8:, :, :1].expand(2, 36, 19, 23)
    assert_a_module_equals_the_formula(
        inputs, levels(torch.int8, *shape), geometry, weight_zero_point
    )


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (1, 3), (2, 1), (2, 3), (3, 1)])
@pytest.mark.parametrize(("taps", "stride"), [(2, 1), (3, 5), (5, 2), (9, 1)])
def test_few_channels_are_exact_with_any_taps_and_stride(channels, groups, taps, stride):
    x = levels(torch.uint8, 2, channels * groups, 9, 75)
    inputs = x, x.contiguous(memory_format=torch.channels_last), x[..., :1, :taps]
    weight = levels(torch.int8, 21, channels, 3, taps)
    assert_a_module_equals_the_formula(inputs, weight, (stride, (1, 0), 1, groups))


@pytest.mark.parametrize("weight_zero_point", [0, -7])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride"),
    [(3, (4, 4), 4), (3, (16, 16), 16), (3, (14, 14), 14), (5, (3, 4), (1, 6)), (3, (1, 8), 8)],
)
def test_patches_of_a_few_channels_are_exact(channels, kernel, stride, weight_zero_point):
    x = levels(torch.uint8, 2, channels, 84, 96)
    last = x.contiguous(memory_format=torch.channels_last)
    crops = [t[..., 1:, 3:end] for t in (x, last) for end in (90, 3 + kernel[1])]
    odd_planes = x[..., :17, :35].contiguous()
    inputs = x, last, *crops, odd_planes, x[..., : kernel[0], :].contiguous(), x[:, :1].expand_as(x)
    weight = levels(torch.int8, 40, channels, *kernel)
    for w in (weight, weight.contiguous(memory_format=torch.channels_last)):
        assert_a_module_equals_the_formula(inputs, w, (stride, (1, 0), 1, 1), weight_zero_point)


@pytest.mark.parametrize(("groups", "multiplier"), [(16, 1), (300, 1), (70, 2), (23, 3), (5, 4)])
@pytest.mark.parametrize(
    ("kernel", "geometry"),
    [((3, 3), (2, 1, 1)), ((5, 7), (1, (9, 3), 2)), ((1, 9), (3, (0, 40), 3)), ((6, 1), (1, 0, 1))],
)
def test_depthwise_layers_are_exact_with_any_multiplier(groups, multiplier, kernel, geometry):
    x = levels(torch.int8, 2, groups, 21, 150)
    inputs = x, x.contiguous(memory_format=torch.channels_last), x[..., 1:7, ::2].view(torch.uint8)
    weight = levels(torch.int8, groups * multiplier, 1, *kernel)
    for zero_point in (0, levels(torch.int8, len(weight))):
        assert_a_module_equals_the_formula(inputs, weight, (*geometry, groups), zero_point)


@pytest.mark.parametrize(("channels", "groups"), [(1, 5), (70, 2), (1100, 1)])
@pytest.mark.parametrize(
    ("kernel", "geometry"),
    [((5, 5), (1, 4, 2)), ((3, 3), (1, 6, 6)), ((7, 3), (2, (9, 0), 1)), ((3, 17), (1, (1, 8), 1))],
)
def test_windows_that_are_mostly_padding_are_exact(channels, groups, kernel, geometry):
    x = levels(torch.uint8, 3, channels * groups, 7, 11)
    inputs = x, x[:1, :, :2].view(torch.int8)
    weight = levels(torch.int8, 70 if channels > 1 else groups, channels, *kernel)
    for zero_point in (0, levels(torch.int8, len(weight))):
        assert_a_module_equals_the_formula(inputs, weight, (*geometry, groups), zero_point)


@pytest.mark.parametrize("filters", [1, 3, 200])
@pytest.mark.parametrize(("channels", "groups"), [(8, 3), (13, 2), (1100, 1)])
def test_long_rows_are_exact_with_any_number_of_filters(filters, channels, groups):
    x = levels(torch.uint8, 2, channels * groups, 3, 190)
    inputs = x, x.contiguous(memory_format=torch.channels_last), x[..., :1, 5:]
    weight = levels(torch.int8, groups * filters, channels, 1, 3)
    assert_a_module_equals_the_formula(inputs, weight, (1, (0, 1), 2, groups))


@pytest.mark.parametrize("input_dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("weight_dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize(("channels", "groups"), [(8000, 1), (24, 24)])
def test_extreme_values_neither_saturate_nor_wrap(input_dtype, weight_dtype, channels, groups):
    inputs, weights = (
        (torch.iinfo(dtype).min, torch.iinfo(dtype).max) for dtype in (input_dtype, weight_dtype)
    )
    for x_value, x_zero in (inputs, inputs[::-1]):
        for w_value, w_zero in (weights, weights[::-1], (weights[0], 0), (weights[1], 0)):
            x = torch.full((1, channels, 9), x_value, dtype=input_dtype)
            weight = torch.full((24, channels // groups, 4), w_value, dtype=weight_dtype)
            # The bias cancels all but the last bits, so that every one of them shows.
            total = (x_value - x_zero) * (w_value - w_zero) * weight[0].numel()
            bias = (torch.arange(24) - total).int()
            args = x, weight, bias, 1, 0, 1, groups, x_zero, w_zero, 1.0, 1.0, 0
            assert quantized_conv1d_ncl(*args)[0, :, 3].tolist() == list(range(24))


def extremes(dtype, *shape):
    limits = torch.iinfo(dtype)
    return torch.where(torch.rand(shape) < 0.5, limits.min, limits.max).to(dtype)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("fill", [levels, extremes])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [
        ((3, 3), 1, 1),
        ((3, 3), 2, 1),
        ((5, 5), 1, 2),
        ((4, 4), 1, 1),
        ((7, 1), 1, 1),
        ((1, 2), 1, 3),
        ((1, 3), 1, 1),
        ((1, 11), 1, 5),
        ((1, 8), 4, 1),
    ],
)
def test_layers_that_are_large_enough_for_tiles_are_exact(
    fill, has_zero_points, kernel, stride, dilation
):
    x = fill(torch.uint8, 2, 2 * 67, 23, 41)
    inputs = x, x[:1, :, 3:15, :19].view(torch.int8)
    padding = [(taps - 1) // 2 * dilation for taps in kernel]
    weight = fill(torch.int8, 2 * 43, 67, *kernel)
    zero_points = fill(torch.int8, len(weight)) if has_zero_points else 0
    assert_a_module_equals_the_formula(inputs, weight, (stride, padding, dilation, 2), zero_points)


@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("zero_point", [0, 127])
@pytest.mark.parametrize(("shift", "kernel"), [(3, (1, 3)), (4, (3, 3)), (2, (3, 3))])
def test_the_largest_sums_are_exact_on_both_sides_of_a_tiles_limit(
    shift, kernel, zero_point, excess
):
    product = 255 * (128 + zero_point)
    channels = 2 ** (31 - shift) // product // math.prod(kernel) + excess
    x = torch.full((1, channels, kernel[0] + 11, 26), 255).byte()
    weight = torch.full((16, channels, *kernel), -128).char()
    bias = (torch.arange(16) + product * weight[0].numel()).int()
    y = QuantizedConv2d(weight, bias, 1, 0, 1, 1, 0, zero_point, 1.0, 1.0, 0)(x)
    assert torch.equal(y, torch.arange(16).byte().view(1, 16, 1, 1).expand_as(y))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("last_pair", [64, -64, 65, -65])
def test_one_pair_of_weights_past_seven_bits_does_not_saturate(dtype, last_pair):
    x, zero_point = torch.full((1, 200, 40), 255).byte(), 128 * (dtype == torch.uint8)
    values = torch.zeros(16, 200, 1).int()
    bias = torch.zeros(16).int()
    conv = QuantizedConv1d(
        (values + zero_point).to(dtype), bias, 1, 0, 1, 1, 0, zero_point, 1, 1, 9
    )
    assert conv(x).unique().tolist() == [9]
    conv.weight[-1, -2:] = last_pair + zero_point
    conv.bias[-1] = -2 * 255 * last_pair
    assert conv(x).unique().tolist() == [9]


@pytest.mark.parametrize("input_zero_point", [0, 250])
@pytest.mark.parametrize(
    ("shape", "groups"), [((200, 70, 1), 1), ((9, 1100, 1), 1), ((24, 7, 3), 4), ((10, 2, 9), 1)]
)
def test_large_pairs_among_trained_weights_do_not_saturate(shape, groups, input_zero_point):
    weight = trained_levels(torch.int8, *shape)
    # Whole filters of them, which a sample of the weight misses, on both sides of the limit.
    for number, pair in enumerate([(-128, -128), (127, 127), (1, 127), (2, 127), (-1, -128)]):
        weight[1 + number, 0::2], weight[1 + number, 1::2] = pair
    x = torch.full((1, shape[1] * groups, 333), 255).byte()
    remainders = torch.arange(len(weight))
    bias = (remainders - (255 - input_zero_point) * weight.sum((1, 2))).int()
    rest = bias, 1, 0, 1, groups, input_zero_point, 0, 1.0, 1.0, 0
    for y in (quantized_conv1d_ncl(x, weight, *rest), QuantizedConv1d(weight, *rest)(x)):
        assert torch.equal(y, remainders.byte().view(1, -1, 1).expand_as(y))
    inputs = [extremes(torch.uint8, 2, x.shape[1], 3, 111)]
    assert_a_module_equals_the_formula(inputs, weight[:, :, None], (1, (0, 1), 1, groups))


@pytest.mark.parametrize("filters", [9, 24, 40, 500])
@pytest.mark.parametrize("weight_zero_point", [0, -7])
def test_a_few_positions_of_a_large_weight_are_exact(filters, weight_zero_point):
    inputs = [levels(torch.uint8, 1, 701, 1, length) for length in (1, 2, 3, 7)]
    weight = levels(torch.int8, filters, 701, 1, 3)
    assert_a_module_equals_the_formula(inputs, weight, (1, (0, 1), 1, 1), weight_zero_point)


def test_ties_round_to_even_before_the_zero_point_is_added():
    x, one = torch.arange(-5, 6, dtype=torch.int8).view(1, 1, -1), torch.ones(1, 1, 1).char()
    y = quantized_conv1d_ncl(x, one, None, 1, 0, 1, 1, 0, 0, 1.0, 2.0, 1)
    assert (y.flatten() - 1).tolist() == [-2, -2, -2, -1, 0, 0, 0, 1, 2, 2, 2]


def test_a_pair_of_large_products_does_not_saturate():
    x, weight = torch.full((1, 2, 1), 255).byte(), torch.full((1, 2, 1), 113).char()
    assert quantized_conv1d_ncl(x, weight, None, 1, 0, 1, 1, 144, 0, 1.0, 1.0, 0).item() == 255
    bias = torch.tensor([-25_000]).int()
    assert quantized_conv1d_ncl(x, weight, bias, 1, 0, 1, 1, 144, 0, 1.0, 1.0, 0).item() == 86


def test_a_sum_that_float32_would_round_is_exact():
    x = torch.full((1, 4096, 1), 255).byte()
    weight = torch.tensor([255, 1]).byte().repeat_interleave(2048).view(1, -1, 1)
    assert quantized_conv1d_ncl(x, weight, None, 1, 0, 1, 1, 0, 128, 1.0, 1.0, 128).item() == 128


@pytest.mark.parametrize(
    ("activation", "low", "high"),
    [
        ("relu", 7, 127),
        (nn.ReLU6(), 7, 31),
        (nn.Hardtanh(-1, 2.1), 3, 15),
        (nn.Hardtanh(-1e9, 1), -128, 11),
    ],
)
def test_clamps_are_in_real_units(activation, low, high):
    args = (
        levels(torch.int8, 2, 9, 99),
        levels(torch.int8, 5, 9, 3),
        None,
        1,
        0,
        1,
        1,
        0,
        0,
        1e-3,
        0.25,
        7,
    )
    expected = int8_formula(*args).clamp(low, high)
    assert torch.equal(quantized_conv1d_ncl(*args, activation=activation), expected)
    assert torch.equal(QuantizedConv1d(*args[1:], activation=activation)(args[0]), expected)


@pytest.mark.parametrize("layout", ["NCL", "NLC"])
def test_string_padding_adds_nothing_to_the_sum(layout):
    x, weight = levels(torch.uint8, 1, 2, 16), levels(torch.int8, 4, 2, 4)
    numbers = 1, 1, 100, 0, 1.0, 200.0, 128
    padded = nn.functional.pad(x, (1, 2), value=100)
    for padding, source in (("same", padded), ("valid", x)):
        expected = int8_formula(source, weight, None, 1, 0, *numbers)
        tensors = (x.mT, weight.mT, expected.mT) if layout == "NLC" else (x, weight, expected)
        assert torch.equal(
            int8_function(layout)(*tensors[:2], None, 1, padding, *numbers), tensors[2]
        )


GOOD = {
    "weight": torch.ones(6, 4, 3).char(),
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
    "input_zero_point": 3,
    "weight_zero_point": 0,
    "bias_scale": 0.5,
    "output_scale": 20.0,
    "output_zero_point": 100,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_zero_point": 256}, r"input_zero_point.*256"),
        ({"output_zero_point": -200}, r"output_zero_point.*-200"),
        ({"weight_zero_point": 128}, r"weight_zero_point.*128"),
        (
            {"weight_zero_point": torch.tensor([0, 0, 0, 0, 0, 2**32])},
            r"weight_zero_point.*4294967296",
        ),
        ({"weight_zero_point": torch.zeros(6)}, r"weight_zero_point.*Float"),
        ({"weight_zero_point": torch.zeros(5).int()}, r"weight_zero_point.*\[5\]"),
        ({"bias_scale": torch.ones(7)}, r"bias_scale.*\[7\]"),
        ({"bias_scale": 0.0}, r"bias_scale.*0"),
        ({"bias_scale": torch.full((6,), torch.nan)}, r"bias_scale.*nan"),
        ({"output_scale": -1.0}, r"output_scale.*-1"),
        ({"output_scale": torch.inf}, r"output_scale.*inf"),
        ({"weight": torch.ones(6, 4, 3)}, r"weight.*Float"),
        ({"weight": torch.ones(6, 4).char()}, r"weight.*\[6, 4\]"),
        ({"bias": torch.ones(6)}, r"bias.*Float"),
        ({"bias": torch.ones(5).int()}, r"bias.*\[5\]"),
        ({"bias": torch.full((6,), 2**31 - 9).int()}, r"weight and bias.*int32"),
        ({"stride": 0}, r"stride.*0"),
    ],
)
def test_bad_arguments_are_named(change, message):
    x, args = torch.ones(1, 4, 8).byte(), GOOD | change
    for call in (quantized_conv1d_ncl, torch.ops.torch_im2col.quantized_conv1d_ncl):
        with pytest.raises(RuntimeError, match=message):
            call(x, **args)
    with pytest.raises(RuntimeError, match=message):
        QuantizedConv1d(**args)


def test_bad_inputs_types_and_activations_are_named():
    x = torch.ones(1, 4, 8)
    with pytest.raises(RuntimeError, match=r"input.*Float"):
        quantized_conv1d_ncl(x, **GOOD)
    with pytest.raises(TypeError, match=r"input_zero_point.*1\.5"):
        quantized_conv1d_ncl(x.byte(), **GOOD | {"input_zero_point": 1.5})
    with pytest.raises(ValueError, match=r"activation.*'gelu'"):
        quantized_conv1d_ncl(x.byte(), **GOOD, activation="gelu")


def test_a_long_sum_is_refused_only_if_it_could_overflow():
    x, rest = levels(torch.uint8, 1, 70_000, 2), (None, 1, 0, 1, 1, 0, 0, 1.0, 2e4, 128)
    weight = levels(torch.int8, 2, 70_000, 1)
    assert torch.equal(quantized_conv1d_ncl(x, weight, *rest), int8_formula(x, weight, *rest))
    with pytest.raises(RuntimeError, match="int32"):
        quantized_conv1d_ncl(x, weight.fill_(127), *rest)


def formula_of(module, x):
    state = module.state_dict()
    numbers = [state[name] for name in list(GOOD)[6:]]
    return int8_formula(x, state["weight"], state.get("bias"), 1, 0, 1, 1, *numbers)


@pytest.mark.parametrize(
    "edit",
    [
        lambda conv: conv.weight.neg_(),
        lambda conv: setattr(conv, "weight", conv.weight.data.mul_(3)),
        lambda conv: conv.input_zero_point.add_(9),
        lambda conv: conv.weight_zero_point.sub_(1),
        lambda conv: conv.load_state_dict(
            conv.state_dict() | {"weight": levels(torch.int8, 6, 4, 3)}
        ),
    ],
)
def test_a_module_follows_edits(edit):
    with torch.inference_mode():
        conv, x = QuantizedConv1d(**GOOD), levels(torch.uint8, 1, 4, 50)
        for _ in range(2):
            before = conv(x)
            edit(conv)
            assert torch.equal(conv(x), formula_of(conv, x))
            assert not torch.equal(conv(x), before)
        assert conv._im2col_snapshot.packed.packed_bytes > 0


def test_a_module_survives_copies_and_casts():
    conv, x = (
        QuantizedConv1d(**GOOD | {"bias_scale": torch.rand(6)}),
        levels(torch.uint8, 1, 4, 999),
    )
    expected = conv(x)
    for twin in (pickle.loads(pickle.dumps(conv)), copy.deepcopy(conv).bfloat16()):
        assert torch.equal(twin(x), expected)


def test_the_first_releases_state_dict_loads():
    state = torch.load(Path(__file__).parent / "data/quantized_conv1d_0.1.pt")
    conv = QuantizedConv1d(**GOOD | {"bias": torch.zeros(6).int(), "bias_scale": torch.ones(6)})
    conv.load_state_dict(state)
    x = levels(torch.uint8, 1, 4, 50)
    expected = int8_formula(
        x, state["weight"], state["bias"], 1, 0, 1, 1, 120, 2, state["bias_scale"], 0.7, 130
    )
    assert torch.equal(conv(x), expected)


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = QuantizedConv1d(**GOOD)
        self.register_buffer("weight", levels(torch.int8, 5, 2, 6))

    def forward(self, x):
        rest = None, 2, 1, 1, 1, 100, 1, 0.01, 3.0, 120
        return torch_im2col.quantized_conv1d_nlc(
            self.conv(x).mT, self.weight, *rest, activation="relu"
        )


def test_functions_and_modules_compile_and_export(tmp_path):
    model, x = Both(), levels(torch.uint8, 2, 4, 50)
    program = torch.export.export(model, (x,), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    x = levels(torch.uint8, 2, 4, 77)
    for variant in (
        torch.export.load(tmp_path / "model.pt2").module(),
        torch.compile(model, fullgraph=True, dynamic=True),
    ):
        assert torch.equal(variant(x), model(x))


@pytest.mark.parametrize("layout", ["ncl", "nlc", "nchw", "nhwc"])
def test_opcheck(layout):
    rank = len(layout) - 2
    x, weight = levels(torch.int8, 2, *[4] * (rank + 1)), levels(torch.uint8, 6, *[4] * (rank + 1))
    op = getattr(torch.ops.torch_im2col, f"quantized_conv{rank}d_{layout}")
    geometry = [2] * rank, [1] * rank, [1] * rank, 1
    torch.library.opcheck(op.default, (x, weight, None, *geometry, 1, 128, 0.1, 99.0, 0))
    torch.library.opcheck(
        op.per_channel_scale, (x, weight, None, *geometry, 1, 128, torch.rand(6), 99.0, 0)
    )


def test_loading_takes_on_the_saved_dtypes():
    saved = QuantizedConv1d(
        **GOOD | {"weight": levels(torch.uint8, 6, 4, 3), "weight_zero_point": 130}
    )
    conv, x = (
        QuantizedConv1d(**GOOD | {"bias_scale": torch.tensor(1)}),
        levels(torch.uint8, 1, 4, 50),
    )
    conv.load_state_dict(saved.state_dict())
    assert torch.equal(conv(x), saved(x))
    conv.weight = nn.Parameter(saved.weight.flip(0), requires_grad=False)
    assert torch.equal(conv(x), saved(x).flip(1))


def test_a_compiled_function_follows_a_changing_scale():
    def function(x, scale):
        return quantized_conv1d_ncl(x, **GOOD | {"bias_scale": scale})

    compiled, x = torch.compile(function, fullgraph=True), levels(torch.uint8, 1, 4, 50)
    for scale in (0.1, 0.2, 0.3):
        assert torch.equal(compiled(x, scale), function(x, scale))


@pytest.mark.parametrize("channels", [1, 8])
@pytest.mark.parametrize("weight_zero_point", [0, -7])
def test_a_long_kernel_is_exact_on_inputs_that_most_taps_miss(channels, weight_zero_point):
    inputs = [levels(torch.uint8, 1, channels, 2, length) for length in (1, 40, 2, 5, 9, 1)]
    weight = levels(torch.int8, 20, channels, 7, 31)
    assert_a_module_equals_the_formula(inputs, weight, (1, (3, 15), 1, 1), weight_zero_point)
