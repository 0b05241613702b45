"""quantize, its report, and saving and loading the result."""

import copy
import dataclasses
import math
import pickle

import pytest
import torch
from reference import ops_run_by, snr_db, trained_levels
from torch import nn

from torch_im2col import Conv2d, load_quantized, quantization_report, quantize, revert


def wide_model():
    norm = nn.utils.parametrizations.weight_norm
    return nn.Sequential(
        nn.Conv1d(1, 512, 3),
        nn.GELU(),
        norm(nn.Conv1d(512, 512, 1)),
        nn.ReLU(),
        nn.Conv1d(512, 512, 1),
    )


def inputs(*shape, count=4):
    return [torch.randn(*shape) for _ in range(count)]


def int8_layers(model):
    return [name for name, decision in quantization_report(model).items() if decision.int8]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(1, 70, 80, stride=4, padding="valid"), (2, 1, 999)),
        (lambda: nn.Conv1d(2, 4, 4, padding="same"), (2, 999)),
        (lambda: nn.Conv1d(67, 33, 3, padding=2, dilation=2, padding_mode="reflect"), (2, 67, 300)),
        (lambda: nn.Conv1d(70, 70, 7, padding=3, groups=70, bias=False), (2, 70, 300)),
        (lambda: nn.Conv2d(18, 20, 3, stride=2, padding=1, groups=2), (2, 18, 21, 30)),
        (lambda: nn.Conv2d(40, 130, 1, stride=2), (2, 40, 21, 30)),
        (lambda: nn.Conv2d(200, 70, 3, padding=5, dilation=5), (4, 200, 8, 9)),
        (lambda: Conv2d(35, 20, 3, padding=1, layout="NHWC", activation="gelu"), (2, 9, 30, 35)),
    ],
)
@torch.no_grad()
def test_an_int8_layer_is_close_to_float_on_new_inputs(make, shape):
    conv, x = make(), torch.randn(shape) + 1
    expected = conv(x)
    assert quantize(conv, (x + 1 for x in inputs(*shape)), include=conv) is conv
    y = conv(x)
    assert "torch_im2col::conv_in_int8" in ops_run_by(lambda: conv(x))
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    assert 30 < snr_db(y, expected) < 60
    assert torch.equal(conv(x.transpose(0, -1).contiguous().transpose(0, -1)), y)


@torch.no_grad()
def test_loud_inputs_and_large_pairs_of_weights_give_the_exact_sum():
    weight = trained_levels(torch.int8, 100, 256, 1).clamp(min=-127).float()
    weight[:, :2] = 127
    scales = {"int8_input_scale": torch.ones(256), "int8_input_zero_point": torch.zeros(256).byte()}
    conv = load_quantized(nn.Conv1d(256, 100, 1, bias=False), {"weight": weight} | scales)
    x = torch.randint(200, 256, (1, 256, 300)).float()
    assert torch.equal(conv(x).double(), nn.functional.conv1d(x.double(), weight.double()))


@torch.no_grad()
def test_equalising_rescues_channels_of_very_different_sizes():
    conv, sizes = nn.Conv1d(64, 64, 1, bias=False), torch.logspace(-0.7, 0.7, 64).view(-1, 1)
    conv.weight /= sizes
    x = torch.randn(64, 999) * sizes
    expected, step = conv(x), x.abs().max() / 127
    one_scale = snr_db(conv((x / step).round() * step), expected)
    quantize(conv, [x * sizes for x in inputs(64, 999)], include=conv)
    assert snr_db(conv(x), expected) > one_scale + 6


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(300, 40, 3, stride=2, padding=2, dilation=2), (2, 300, 900)),
        (lambda: Conv2d(64, 48, (3, 2), padding=1, groups=2, layout="NHWC"), (30, 31, 64)),
    ],
)
@torch.no_grad()
def test_rounding_errors_cancel_on_correlated_inputs(make, shape):
    conv = make()
    conv.weight.normal_()[:, 0] = 20  # an outlier leaves the other weights few levels
    conv.weight[:, 1] = 0
    channel = shape.index(conv.in_channels)
    mixture = torch.randn(5, conv.in_channels)

    def correlated():
        x = torch.randn(*shape[:channel], *shape[channel + 1 :], 5) @ mixture
        return (x + 0.1 * torch.randn_like(x)).movedim(-1, channel).contiguous()

    original = copy.deepcopy(conv)
    quantize(conv, [correlated() for _ in range(4)], include=conv)
    # Whole levels of input, so that all the error is the weight's.
    step = conv.int8_input_scale.view(-1, *[1] * (len(shape) - 1 - channel))
    x = (correlated() / step).round().clamp(-100, 100) * step
    expected, nudged = original(x), conv(x)
    assert not conv.int8_weight_nudges.view_as(conv.weight)[:, 1].any()
    conv.int8_weight_nudges.zero_()
    assert snr_db(nudged, expected) > snr_db(conv(x), expected) + 6


@pytest.mark.parametrize("size", [1e-30, 1e25])
@torch.no_grad()
def test_inputs_whose_squares_leave_float32_are_quantized_as_well(size):
    conv, x = nn.Conv1d(40, 8, 3, bias=False), torch.randn(1, 40, 300)
    expected = conv(x)
    quantize(conv, [x * size for x in inputs(1, 40, 300)], include=conv)
    assert snr_db(conv(x * size) / size, expected) > 30


def test_the_report_says_what_was_decided_and_why():
    model = quantize(wide_model(), inputs(1, 1, 400), exclude="4", include="2")
    report = quantization_report(model)
    assert [(d.int8, d.reason) for d in report.values()] == [
        (False, "int8 would not be faster"),
        (True, "included"),
        (False, "excluded"),
    ]
    assert report["2"].snr_db > 30
    assert "excluded" in str(report).splitlines()[3]


class Amplifier(nn.Module):
    """Each layer is accurate alone, but the output is a small difference from the first one's."""

    def __init__(self):
        super().__init__()
        self.fragile, self.sturdy = nn.Conv1d(512, 512, 1, bias=False), nn.Conv1d(512, 512, 1)

    def forward(self, x, gain=100):
        remainder = self.fragile(x) - self.fragile.weight[..., 0] @ x
        return {"output": self.sturdy(x) + gain * remainder}


@torch.no_grad()
def test_a_layer_stays_in_float_if_the_models_output_would_suffer():
    model, x = Amplifier(), torch.randn(1, 512, 400)
    expected = model(x)["output"]
    report = quantization_report(quantize(model, [{"x": x} for x in inputs(1, 512, 400)]))
    if report["sturdy"].speed_up < 1.15:
        pytest.skip("int8 is no faster on this instruction set")
    assert int8_layers(model) == ["sturdy"]
    assert "model's output" in report["fragile"].reason
    assert snr_db(model(x)["output"], expected) > 30
    calibration = [(x, 100) for x in inputs(1, 512, 400)]
    assert int8_layers(quantize(model, calibration, min_snr_db=-math.inf)) == ["fragile", "sturdy"]
    assert int8_layers(quantize(model, calibration, min_snr_db=90)) == []


class Normalising(nn.Conv1d):
    """Its output for silence comes from a hum that is far under one level of int8."""

    def forward(self, x):
        hum = torch.linspace(-1e-3, 1e-3, self.in_channels).view(-1, 1)
        return nn.functional.normalize(super().forward(x + hum), dim=1)


class RefusingSilence(Normalising):
    def forward(self, x):
        if not x.any(1).all():
            raise ValueError("a frame is silent")
        return super().forward(x)


def test_a_layer_stays_in_float_if_padding_would_suffer():
    calibration = inputs(1, 512, 600)
    padded, unpadded = (
        quantization_report(quantize(cls(512, 512, 1, bias=False), calibration))[""]
        for cls in (Normalising, RefusingSilence)
    )
    if padded.speed_up < 1.15:
        pytest.skip("int8 is no faster on this instruction set")
    assert unpadded.int8
    assert not padded.int8
    assert "model's output" in padded.reason


@pytest.mark.parametrize(
    ("calibration", "options", "error", "message"),
    [
        ([], {}, ValueError, "calibration is empty"),
        (torch.ones(1, 1, 9), {}, TypeError, "calibration"),
        ([torch.ones(1, 1, 9), torch.ones(1, 2, 9)], {}, RuntimeError, "channels"),
        ([torch.ones(1, 1, 9)], {"exclude": ["7"]}, ValueError, "exclude.*'7'"),
        ([torch.ones(1, 1, 9)], {"min_snr_db": math.nan}, ValueError, "min_snr_db"),
        ([torch.ones(1, 1, 9)], {"algorithm": "fast"}, ValueError, "algorithm"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(calibration, options, error, message):
    model = wide_model().append(nn.BatchNorm1d(512))
    before, text = copy.deepcopy(model.state_dict()), repr(model)
    with pytest.raises(error, match=message):
        quantize(model, calibration, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert repr(model) == text
    assert type(model[0]) is nn.Conv1d
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())


@torch.no_grad()
def test_the_result_can_be_saved_copied_compiled_and_exported(tmp_path):
    model, x = quantize(wide_model(), inputs(1, 1, 400), include=["2", "4"]), torch.randn(2, 1, 99)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    loaded = load_quantized(wide_model(), torch.load(tmp_path / "model.pt"))
    assert int8_layers(loaded) == ["2", "4"]
    for variant in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(variant(x), model(x))
    tail, x = model[2:], model[:2](x)
    for variant in (torch.compile(tail, fullgraph=True), torch.export.export(tail, (x,)).module()):
        assert torch.equal(variant(x), tail(x))


@torch.no_grad()
def test_a_state_dict_without_nudges_rounds_to_the_nearest_levels():
    conv, x = quantize(nn.Conv1d(32, 8, 3), inputs(1, 32, 99), include="*"), torch.rand(1, 32, 99)
    whole, nudged = copy.deepcopy(conv.state_dict()), conv(x)
    assert all(tensor.is_contiguous() for tensor in whole.values())  # as safetensors needs
    without = {key: tensor for key, tensor in whole.items() if key != "int8_weight_nudges"}
    loaded = load_quantized(nn.Conv1d(32, 8, 3), without)
    conv.int8_weight_nudges.zero_()
    nearest = conv(x)
    assert not torch.equal(nearest, nudged)
    assert torch.equal(loaded(x), nearest)
    for state, expected in ((whole, nudged), (without, nearest)):
        for layer in (conv, loaded):
            layer.load_state_dict(state)
            assert torch.equal(layer(x), expected)


def test_nudges_of_the_wrong_shape_are_named():
    conv = quantize(nn.Conv1d(32, 8, 3), inputs(1, 32, 99), include="*")
    conv.int8_weight_nudges = conv.int8_weight_nudges[:, 1:]
    with pytest.raises(RuntimeError, match=r"weight_nudges must have .* \[8, 96\]"):
        conv(torch.randn(1, 32, 9))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, state = wide_model(), quantize(wide_model(), inputs(1, 1, 9), include="4").state_dict()
    keys = list(model.state_dict())
    del state["4.int8_input_zero_point"]
    with pytest.raises(RuntimeError, match="int8_input_zero_point"):
        load_quantized(model, state)
    assert list(model.state_dict()) == keys


@torch.no_grad()
def test_edits_are_seen_and_revert_goes_back_to_float():
    conv, x = nn.Conv1d(32, 32, 3, bias=False), torch.randn(1, 32, 200)
    expected = conv(x)
    before = quantize(conv, inputs(1, 32, 200), include=conv)(x)
    conv.weight.mul_(-2)
    assert torch.equal(conv(x), -2 * before)
    conv.weight.div_(-2)
    conv(x)
    conv.int8_input_scale.mul_(torch.rand(32) + 1)
    assert 25 < snr_db(conv(x), expected) < snr_db(before, expected)
    assert torch.equal(revert(conv)(x), expected)
    assert list(conv.state_dict()) == ["weight"]


@pytest.mark.parametrize("route", ["eager", "compiled", "exported"])
def test_a_gradient_through_an_int8_layer_is_an_error(route):
    conv = quantize(nn.Conv1d(8, 8, 1), inputs(1, 8, 9), include="*")
    x = torch.randn(1, 8, 9, requires_grad=True)
    if route == "compiled":
        conv = torch.compile(conv, fullgraph=True, backend="aot_eager")
    y = (torch.export.export(conv, (x,)).module() if route == "exported" else conv)(x)
    with pytest.raises(RuntimeError, match="no gradient"):
        (y + x).sum().backward()


@dataclasses.dataclass(slots=True)
class Result:
    value: torch.Tensor


class Wrapped(nn.Conv1d):
    def forward(self, x):
        return self.wrap(torch.sin(100 * super().forward(x)))


@pytest.mark.parametrize(
    "wrap", [Result, torch.Tensor.numpy, lambda y: y.argmax(1), lambda y: str(y.argmax(1).tolist())]
)
def test_any_kind_of_output_is_checked(wrap):
    model = Wrapped(512, 512, 1)
    model.wrap = wrap
    assert int8_layers(quantize(model, inputs(1, 512, 200))) == []


@torch.no_grad()
def test_calibration_inputs_are_copied():
    def reusing(buffer):
        for size in (10, 10, 0.1):
            yield buffer.normal_(0, size)

    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(16, 16, 1)), 10 * torch.randn(16, 999)
    expected, buffer = model(x), torch.empty(16, 999)
    assert snr_db(quantize(model, reusing(buffer), include="*")(x), expected) > 26
    assert buffer.min() < 0


def test_a_layer_that_saw_only_silence_stays_in_float():
    conv = quantize(nn.Conv1d(512, 512, 1), [torch.zeros(1, 512, 99)], include="*")
    assert "zeros" in quantization_report(conv)[""].reason


def test_calibration_does_not_advance_a_models_state():
    class Streaming(nn.Conv1d):
        def forward(self, x):
            self.frames += 1
            self.last = x[..., -1]
            return super().forward(x)

    conv = Streaming(8, 8, 1)
    conv.register_buffer("frames", torch.zeros(()))
    conv.register_buffer("last", torch.zeros(1, 8))
    quantize(conv, inputs(1, 8, 9))
    assert not conv.frames
    assert not conv.last.any()


def test_scales_survive_casts_and_inference_mode():
    conv, x = nn.Conv1d(8, 8, 1, bias=False), torch.randn(1, 8, 99) * 1e-7
    conv.half().float()
    with torch.inference_mode():
        expected = quantize(conv, [x], include="*")(x)
    conv.load_state_dict(conv.state_dict())
    assert torch.equal(conv.half().type(torch.float32)(x), expected)
