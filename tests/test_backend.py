"""torch.compile(backend="im2col")."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from reference import assert_accurate, assert_runs_on_our_kernels
from torch import nn
from torch._inductor.utils import run_and_get_code

import torch_im2col
from torch_im2col import convert, freeze

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compile_with_ours(model, **options):
    return torch.compile(model, backend="im2col", fullgraph=True, **options)


def in_float64(model):
    return torch_im2col.revert(copy.deepcopy(model)).double()


def normalisation(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x
        return y


def vision_model():
    block = Residual(
        nn.Conv2d(40, 72, 1),
        normalisation(72),
        nn.ReLU6(inplace=True),
        nn.Conv2d(72, 72, 3, padding=1, groups=72, bias=False),
        normalisation(72),
        nn.SiLU(),
        nn.Conv2d(72, 40, 3, padding=1, bias=False),
        normalisation(40),
    )
    head = Residual(nn.Conv2d(40, 40, 1), normalisation(40))
    stem = nn.ZeroPad2d((0, 1, 1, 2)), nn.Conv2d(3, 40, 3, 2), normalisation(40), nn.ReLU()
    return nn.Sequential(*stem, block, nn.ReLU(), head, nn.ReLU(), nn.Conv2d(40, 24, 3)).eval()


def vocoder():
    block = Residual(
        nn.LeakyReLU(0.1),
        nn.Conv1d(32, 32, 7, padding=9, dilation=3),
        nn.GELU(),
        nn.Conv1d(32, 32, 3, padding=1),
    )
    return nn.Sequential(
        nn.Conv1d(8, 48, 7, padding=3),
        nn.ELU(),
        nn.ConvTranspose1d(48, 32, 8, 4, 2),
        block,
        nn.ELU(0.5),
        nn.ReflectionPad1d((6, 0)),
        nn.Conv1d(32, 1, 7),
        nn.Tanh(),
    )


def test_the_backend_is_found_with_no_import(python):
    python("""
        import torch
        x, weight = torch.ones(1, 2, 5), torch.ones(1, 2, 3)
        compiled = torch.compile(lambda: torch.conv1d(x, weight), backend="im2col")
        assert compiled().tolist() == [[[6] * 3]]
    """)


@pytest.mark.parametrize("prepare", [lambda model: model, convert, freeze])
@torch.no_grad()
def test_a_vision_model_is_fused_and_follows_every_edit(prepare):
    model, x = prepare(vision_model()), torch.randn(2, 3, 30, 37)
    compiled = compile_with_ours(model)
    y, (code,) = run_and_get_code(compiled, x)
    assert code.count("= torch.ops.torch_im2col.") == 1
    # Nothing but the scales and shifts is left for Inductor to allocate.
    assert "empty_strided_cpu((2," not in code
    assert_accurate(y, in_float64(model)(x.double()))
    assert y.is_contiguous()
    model[2].running_mean.data.mul_(-1)
    model[1].weight.mul_(-2)
    assert_accurate(compiled(x), in_float64(model)(x.double()))
    assert_runs_on_our_kernels(lambda: compiled(x))


@torch.no_grad()
def test_inductors_cpp_wrapper_may_be_asked_for():
    model, x = freeze(vision_model()), torch.randn(2, 3, 30, 37)
    compiled = compile_with_ours(model, options={"cpp_wrapper": True})
    assert_accurate(compiled(x), in_float64(model)(x.double()))


@torch.no_grad()
def test_dropout_in_eval_mode_does_not_stop_fusion():
    block = Residual(nn.Conv2d(20, 20, 1), normalisation(20), nn.Dropout())
    model, x = nn.Sequential(block, nn.Conv2d(20, 4, 3)).eval(), torch.randn(2, 20, 9, 9)
    y, (code,) = run_and_get_code(compile_with_ours(model), x)
    assert code.count("= torch.ops.torch_im2col.") == 1
    assert_accurate(y, in_float64(model)(x.double()))


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(300, ceil_mode=True),
        nn.AvgPool2d((9, 2), ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(8, 3, ceil_mode=True),
        nn.AvgPool2d(8, 3, 1, ceil_mode=True),
        nn.AvgPool2d(30, ceil_mode=True, divisor_override=5),
    ],
)
@torch.no_grad()
def test_a_pooling_window_may_overhang_the_input(pool):
    model, x = nn.Sequential(nn.Conv2d(3, 20, 1), pool), torch.rand(2, 3, 7, 11)
    assert_accurate(compile_with_ours(model)(x), in_float64(model)(x.double()))


class Branches(nn.Module):
    """Several results leave the run, one is read twice, and a buffer changes in the middle."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(24, 24, 3, padding=1) for _ in range(6))
        self.register_buffer("state", torch.randn(1, 24, 1))

    def forward(self, x):
        a, b, c, d, e, f = self.layers
        first = a(x)
        second = b(first.tanh())
        old = c(self.state)
        self.state.copy_(x[:1, :, -1:])
        return second, old, f(e(d(first) + second) + first), c(self.state)


@torch.no_grad()
def test_results_of_joined_convolutions_outlive_later_calls_on_any_thread():
    model = freeze(Branches())
    reference, compiled = in_float64(model), compile_with_ours(model, dynamic=True)
    inputs = [torch.randn(2, 24, length) for length in (50, 9, 200_000, 50)]
    results = [compiled(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        for ours, theirs in zip(result, reference(x.double()), strict=True):
            assert_accurate(ours, theirs)

    model = freeze(vocoder())
    compiled, inputs = compile_with_ours(model), torch.randn(16, 1, 8, 90)
    expected = [compiled(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(
            map(torch.equal, pool.map(torch.no_grad()(compiled), inputs), expected, strict=True)
        )


@torch.no_grad()
def test_a_failed_run_of_convolutions_leaves_the_next_one_right():
    model = freeze(vocoder())
    compiled, x = compile_with_ours(model), torch.randn(1, 8, 30)
    expected, weight = compiled(x), model[-2].weight
    kept = weight.clone()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="reaches past its storage"):
        compiled(x)
    weight.data = kept
    assert torch.equal(compiled(x), expected)


@pytest.mark.parametrize("program", ["1 2 3 ", "x", "7 " * 31, "-1 " * 31, "0 " * 31])
def test_a_bad_program_is_refused(program):
    from torch_im2col._chaining import CHAIN

    with pytest.raises(RuntimeError, match=r"program|stride"):
        CHAIN([torch.ones(1, 1, 4)], program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_vocoder_compiles_once_to_nothing_but_convolutions(mode):
    model = freeze(vocoder())
    compiled = compile_with_ours(model, dynamic=True)
    with mode(), torch._dynamo.config.patch(error_on_recompile=True):
        _, (code,) = run_and_get_code(compiled, torch.randn(2, 8, 20))
        assert "cpp_fused" not in code
        for length in (21, 64, 700):
            x = torch.randn(2, 8, length)
            assert_accurate(compiled(x), in_float64(model)(x.double()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_second_users_get_their_values_and_eagers_strides(layout):
    def function(x, w, scale):
        a = F.conv2d(x, w, padding=1)
        b = a.relu()
        c = F.conv2d(F.gelu(b), w, padding=1) * scale
        d = F.conv2d(F.max_pool2d(c, 2), w)
        e = F.conv2d(F.pad(x, (1, 1, 1, 1), value=2).sigmoid(), w) + x.mT.contiguous().mT
        return (
            a,
            b,
            c.flatten(1),
            c[..., 1:],
            d - d.mean((2, 3), keepdim=True),
            c.as_strided((5,), (3,)),
            e,
        )

    args = [
        torch.randn(2, 16, 12, 12).to(memory_format=layout),
        torch.randn(16, 16, 3, 3) / 9,
        torch.rand(16, 1, 1),
    ]
    for actual, expected in zip(compile_with_ours(function)(*args), function(*args), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("prepare", [lambda model: model, convert])
@pytest.mark.parametrize(
    ("build", "shape"), [(vision_model, (3, 3, 17, 20)), (vocoder, (3, 8, 25))]
)
def test_training(prepare, build, shape):
    model, x = prepare(build()).train().double(), torch.randn(shape, dtype=torch.float64)
    reference, compiled = in_float64(model), compile_with_ours(model, dynamic=True)
    compiled(x).square().sum().backward()
    reference(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], [p.grad for p in reference.parameters()]
    )
    assert_runs_on_our_kernels(lambda: compiled(x).sum().backward())


@torch.no_grad()
def test_a_quantized_model():
    x = torch.randn(1, 8, 50)
    model = torch_im2col.quantize(vocoder(), [x], include="0")
    torch.testing.assert_close(compile_with_ours(model)(x), model(x))


@torch.no_grad()
def test_autocast_and_what_we_do_not_cover():
    model, x = (
        nn.Sequential(
            nn.Conv3d(2, 4, 3), nn.Flatten(3), nn.Conv2d(4, 4, 3), normalisation(4), nn.ReLU()
        ).eval(),
        torch.randn(1, 2, 6, 6, 6),
    )
    with torch.autocast("cpu"):
        torch.testing.assert_close(compile_with_ours(model)(x), model(x), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("innermost", [False, True])
@pytest.mark.parametrize("residual_layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("input_layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("groups", "filters", "taps"), [(1, 70, 1), (1, 3, 3), (1, 40, 3), (40, 40, 3)]
)
def test_the_fused_op_in_every_layout(
    innermost, residual_layout, input_layout, groups, filters, taps
):
    from torch_im2col._fused_op import FUSED

    x, weight = (
        torch.randn(2, 40, 19, 37).to(memory_format=input_layout),
        torch.randn(filters, 40 // groups, taps, taps),
    )
    shift, scale, pad = torch.randn(filters), torch.randn(filters), taps // 2
    residual = torch.randn(2, filters, 19, 37).to(memory_format=residual_layout)
    sums = F.conv2d(F.leaky_relu(x.double(), 0.5), weight.double(), None, 1, pad, 1, groups)
    expected = (sums * scale.view(-1, 1, 1) + shift.view(-1, 1, 1) + residual).clamp(-5, 50)
    settings = [1, 1], [pad] * 4, [1, 1], groups, 0, False, 1, -5.0, 50.0
    args = x, weight, shift, scale, residual, 2, 0.5, 0.0, innermost, *settings
    assert_accurate(FUSED(*args), expected)
    torch.library.opcheck(FUSED, args, test_utils=["test_schema", "test_faketensor"])
