"""Autograd, compilation, export and the rest of PyTorch's machinery."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import (
    assert_accurate,
    assert_runs_on_aten,
    assert_runs_on_our_kernels,
    exact,
    needs_torchscript,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from torch_im2col import Conv1d, Conv2d, conv1d, conv2d, convert, freeze, plan

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def small_model():
    return nn.Sequential(
        nn.Conv1d(16, 32, 7, padding=3, padding_mode="reflect"),
        nn.GELU(),
        nn.Conv1d(32, 16, 4, padding="same"),
        nn.Conv1d(16, 8, 3, stride=2, bias=False),
        nn.ConvTranspose1d(8, 8, 5, stride=3, padding=1),
    )


def exact_output(model, x):
    return copy.deepcopy(model).double()(x.double())


@pytest.mark.parametrize(
    ("x", "weight", "settings"),
    [
        (torch.randn(2, 4, 20), torch.randn(6, 2, 3), ([2], [1, 1], [2], 2)),
        (
            torch.randn(2, 4, 9),
            torch.randn(4, 3, 5),
            ([3], [1, 1], [1], 2, 0, False, 0, 0.0, 0.0, 0, False, [2]),
        ),
        (torch.randn(20, 4), torch.randn(6, 4, 4), ([1], [1, 2], [1], 1, 1, True, 4)),
        (
            torch.randn(2, 9, 8, 4).movedim(-1, 1),
            torch.randn(6, 4, 3, 2),
            ([1, 2], [1] * 4, [1, 1], 1),
        ),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(x, weight, settings, requires_grad):
    tensors = (t.clone().requires_grad_(requires_grad) for t in (x, weight, torch.randn(6)))
    args = (*tensors, *settings)
    torch.library.opcheck(torch.ops.torch_im2col.conv.default, args)
    if not requires_grad:
        torch.library.opcheck(torch.ops.torch_im2col._conv_no_grad.default, args)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_first_and_second_gradients_match_float64(batch, layout):
    def in_layout(x, *args):
        options = {"padding": "same", "groups": 2, "activation": "silu", "layout": layout}
        if layout == "NCHW":
            return conv2d(x, *args, **options)
        return conv2d(x.movedim(-3, -1), *args, **options).movedim(-1, -3)

    def gradients(function, tensors):
        tensors = [t.detach().requires_grad_() for t in tensors]
        first = torch.autograd.grad(function(*tensors).square().sum(), tensors, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), tensors)

    tensors = torch.randn(*batch, 4, 7, 8), torch.randn(6, 2, 3, 2), torch.randn(6)
    expected = gradients(
        lambda *args: F.silu(F.conv2d(*args, padding="same", groups=2)),
        [t.double() for t in tensors],
    )
    for actual, wanted in zip(gradients(in_layout, tensors), expected, strict=True):
        assert_accurate(actual, wanted)


@pytest.mark.parametrize(
    "function", [conv1d, lambda *args: torch.ops.torch_im2col.conv(*args, [1], [0, 0], [1], 1)]
)
def test_forward_mode_tangents_are_kept(function):
    x, weight, bias, dx = (
        torch.randn(2, 4, 9),
        torch.randn(6, 4, 3),
        torch.randn(6),
        torch.randn(2, 4, 9),
    )
    with forward_ad.dual_level():
        y = function(forward_ad.make_dual(x, dx), weight, forward_ad.make_dual(bias, bias))
        assert_accurate(forward_ad.unpack_dual(y).tangent, exact(dx, weight, bias))


def test_per_sample_gradients_are_right():
    def per_sample(conv, x, weight):
        gradient = torch.func.grad(lambda w, row: conv(row, w).square().sum())
        return torch.vmap(gradient, (None, 0))(weight, x)

    x, weight = torch.randn(3, 4, 9), torch.randn(6, 4, 3)
    assert_accurate(
        per_sample(conv1d, x, weight), per_sample(F.conv1d, x.double(), weight.double())
    )


@pytest.mark.parametrize("prepare", [convert, freeze])
def test_compiles_once_for_all_lengths_and_sees_edits(prepare):
    model, counter = prepare(small_model()), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for length in (50, 51, 64, 3000):
            x = torch.randn(2, 16, length)
            assert_accurate(compiled(x), exact_output(model, x))
            model[2].weight.mul_(-2)
        assert_runs_on_our_kernels(lambda: compiled(x))
    assert counter.frame_count == 1


def test_functions_compile_with_every_option():
    activation = nn.LeakyReLU(0.2)

    @torch.compile(fullgraph=True, dynamic=True)
    def function(x, weight):
        return conv2d(x, weight, None, (2, 1), 1, activation=activation, layout="NHWC") + 1

    x, weight = torch.randn(2, 9, 10, 4), torch.randn(6, 4, 3, 3)
    expected = activation(exact(x.movedim(-1, 1), weight, None, (2, 1), 1)).movedim(1, -1) + 1
    assert_accurate(function(x, weight), expected)


def test_compiled_training_gives_the_right_gradients():
    model, x = convert(small_model()), torch.randn(2, 16, 40)
    reference = copy.deepcopy(model).double()
    torch.compile(model, fullgraph=True)(x).square().sum().backward()
    reference(x.double()).square().sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_accurate(ours.grad, theirs.grad)


@pytest.mark.parametrize("prepare", [convert, freeze])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_any_length_and_holds_only_parameters(prepare, strict, tmp_path):
    model, x = prepare(small_model()), torch.randn(2, 16, 200)
    model(x)
    shapes = ({2: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert not loaded.constants
    assert loaded.state_dict.keys() == model.state_dict().keys()
    x, module = torch.randn(2, 16, 77), loaded.module()
    assert_accurate(module(x), exact_output(model, x))
    assert_runs_on_our_kernels(lambda: module(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("prepare", [convert, freeze])
@needs_torchscript
def test_jit_trace_gives_a_graph_for_any_length(prepare):
    model = prepare(small_model())
    traced, x = torch.jit.trace(model, torch.randn(2, 16, 30)), torch.randn(1, 16, 45)
    assert_accurate(traced(x), exact_output(model, x))


def test_autocast_casts_as_it_does_for_aten():
    x, weight = torch.randn(2, 4, 9), torch.randn(6, 4, 3)
    with torch.autocast("cpu"):
        expected = F.conv1d(x, weight)
        raw = torch.ops.torch_im2col.conv(x.bfloat16(), weight, None, [1], [0, 0], [1], 1)
        torch.testing.assert_close([conv1d(x, weight), raw], [expected, expected])
    assert expected.dtype == torch.bfloat16


@pytest.mark.usefixtures("no_matrix_unit")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lands_on_our_kernels_and_a_frozen_layer_sees_edits(dtype):
    model, x = freeze(nn.Conv1d(32, 32, 3)), torch.randn(2, 32, 50)
    for _ in range(2):
        expected = exact(*(t.to(dtype) for t in (x, model.weight, model.bias))).to(dtype)
        with torch.autocast("cpu", dtype):
            torch.testing.assert_close(model(x), expected)
            assert_runs_on_our_kernels(lambda: model(x))
        model.weight.mul_(-2)
    assert_accurate(model(x), exact(x, model.weight, model.bias))


def test_bfloat16_is_left_to_a_matrix_unit_and_the_plan_says_so(monkeypatch):
    monkeypatch.setattr("torch_im2col._routing._aten_has_matrix_unit", lambda: True)
    x, wide, thin = (torch.randn(n, 64, 9, dtype=torch.bfloat16) for n in (1, 64, 4))
    assert plan(x.shape, wide.shape, dtype=x.dtype).algorithm == "aten"
    assert_runs_on_aten(lambda: conv1d(x, wide))
    assert plan(x.shape, thin.shape, dtype=x.dtype).algorithm != "aten"
    assert_runs_on_our_kernels(lambda: conv1d(x, thin))


def test_the_meta_device_gives_shapes_and_errors():
    x, module = (
        torch.empty(2, 9, 9, 3, device="meta"),
        Conv2d(3, 8, 3, layout="NHWC", device="meta"),
    )
    assert module(x).shape == (2, 7, 7, 8)
    settings = [1, 1], [0] * 4, [1, 1], 1
    assert torch.ops.torch_im2col.conv(x, module.weight, None, *settings, 0, True).shape == (
        2,
        7,
        7,
        8,
    )
    with pytest.raises(RuntimeError, match="9 channels"):
        torch.ops.torch_im2col.conv(x, module.weight, None, *settings)
    with pytest.raises(RuntimeError, match="weight"):
        torch.ops.torch_im2col.conv(torch.ones(2, 3, 9, 9), module.weight, None, *settings)


def test_the_schema_that_exported_programs_hold_has_only_grown():
    released = (
        "torch_im2col::conv(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, "
        "SymInt[] padding, SymInt[] dilation, SymInt groups, int padding_mode=0, "
        "bool channels_last=False, int activation=0, float alpha=0., float beta=0., "
        "int algorithm=0, bool fast_math=False, SymInt[] output_padding=[], Tensor? snapshot=None"
    )
    assert str(torch.ops.torch_im2col.conv.default._schema).startswith(released)


def test_modules_initialise_as_nns_do():
    torch.manual_seed(1)
    ours = Conv1d(4, 6, 3, 2, 1, activation="relu")
    torch.manual_seed(1)
    theirs = nn.Conv1d(4, 6, 3, 2, 1)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(theirs)[:-1] + ", activation='relu')"
    assert nn.utils.skip_init(Conv1d, 4, 6, 3).weight.shape == (6, 4, 3)
