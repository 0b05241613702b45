"""Gradients under all of autograd. The property tests cover their arithmetic."""

import copy
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from reference import assert_accurate, assert_runs_on_our_kernels, exact, ops_run_by
from torch import func, nn
from torch.utils.checkpoint import checkpoint

from torch_im2col import Conv1d, conv1d, conv_transpose1d, convert


def network():
    return nn.Sequential(
        nn.Conv1d(8, 32, 7, padding=3, padding_mode="circular"),
        nn.SiLU(),
        nn.Conv1d(32, 32, 4, stride=2, padding=1),
        nn.Conv1d(32, 32, 5, padding="same", groups=32),
        nn.SiLU(),
        nn.ConvTranspose1d(32, 8, 4, stride=2, padding=1),
    )


def assert_same_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_accurate(ours.grad, theirs.grad)


def test_backward_runs_on_our_kernels_and_computes_only_what_is_asked():
    x, weight = torch.randn(2, 4, 9, requires_grad=True), torch.randn(6, 4, 3, requires_grad=True)
    assert_runs_on_our_kernels(conv1d(x, weight).sum().backward)
    for tensors, op in (
        ((x, weight.detach()), "no_grad"),
        ((x.detach(), weight), "weight_gradient"),
    ):
        ops = ops_run_by(conv1d(*(t.double() for t in tensors)).sum().backward)
        assert {name for name in ops if "im2col::" in name} == {f"torch_im2col::_conv_{op}"}
        y = conv1d(*tensors)
        with torch.no_grad():
            grads = y.grad_fn.apply(torch.ones_like(y))
        assert [g is not None for g in grads[:3]] == [*(t.requires_grad for t in tensors), False]


@pytest.mark.parametrize(
    ("channels", "filters", "groups"), [(300, 70, 1), (40, 2, 1), (70, 70, 70), (6, 18, 6)]
)
@pytest.mark.parametrize("length", [5, 3000])
def test_the_bias_gradient_is_right_whether_or_not_the_weights_is_wanted(
    channels, filters, groups, length
):
    layer = Conv1d(channels, filters, 3, groups=groups)
    grad = torch.randn(3, filters, length - 2)
    for wanted in ([layer.weight, layer.bias], [layer.bias]):
        layer.weight.requires_grad_(len(wanted) == 2)
        y = layer(torch.randn(3, channels, length))
        assert_accurate(torch.autograd.grad(y, wanted, grad)[-1], grad.double().sum((0, 2)))


def test_batched_output_gradients():
    x, weight = torch.randn(2, 4, 9, requires_grad=True), torch.randn(6, 4, 3, requires_grad=True)
    grads = torch.randn(5, 2, 6, 7)
    ours, theirs = (
        torch.autograd.grad(f(x, weight), (x, weight), grads, is_grads_batched=True)
        for f in (conv1d, torch.conv1d)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_takes_an_eager_forward_pass():
    reference = nn.Conv1d(4, 6, 3, stride=2)
    layer, x = convert(copy.deepcopy(reference)), torch.randn(2, 4, 10)
    reference.double()(x.double()).square().sum().backward()
    loss = layer(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_same_gradients(layer, reference)


def test_a_long_sum_does_not_drift():
    weight, bias = torch.ones(2, 3, 1, requires_grad=True), torch.ones(2, requires_grad=True)
    conv1d(torch.ones(1, 1, 1).expand(100_000, 3, 100), weight, bias).mean().backward()
    assert (weight.grad - 0.5).abs().max() < 1e-6
    assert (bias.grad - 0.5).abs().max() < 1e-6


@pytest.mark.parametrize(
    ("channels", "groups", "taps"), [(96, 1, 3), (64, 1, 7), (300, 1, 1), (96, 96, 7)]
)
def test_large_weight_gradients_are_accurate_and_ignore_the_thread_count(channels, groups, taps):
    x, weight = torch.randn(5, channels, 3000), torch.randn(channels, channels // groups, taps)
    grad = torch.randn(5, channels, 3001 - taps)
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results += torch.autograd.grad(
            conv1d(x, weight.requires_grad_(), groups=groups), weight, grad
        )
    assert_accurate(
        results[0], nn.grad.conv1d_weight(x.double(), weight.shape, grad.double(), groups=groups)
    )
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 1, 1), (7, 1, 3), (11, 1, 1), (8, 4, 1)]
)
def test_one_outputs_gradient_is_exactly_zero_outside_its_window(taps, stride, dilation):
    x, weight = torch.randn(1, 128, 2000, requires_grad=True), torch.randn(128, 128, taps)
    conv1d(x, weight, None, stride, 0, dilation)[0, :, 100].sum().backward()
    window = [100 * stride + tap * dilation for tap in range(taps)]
    assert x.grad[0].any(0).nonzero().flatten().tolist() == window


def test_saved_tensors_are_only_the_input_and_the_weight():
    conv, x, saved = convert(nn.Conv1d(8, 8, 4, padding="same")), torch.randn(2, 8, 50), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        conv(x)
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), conv.weight.data_ptr()]


@pytest.mark.parametrize("fused", [False, True])
def test_a_network_trains_to_the_same_losses(fused):
    reference, batches = network(), torch.randn(40, 4, 8, 64)

    def losses(model):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=fused)
        for x in batches:
            loss = F.mse_loss(model(x), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours, theirs = list(losses(convert(copy.deepcopy(reference)))), list(losses(reference))
    assert ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    reference, x = network(), torch.randn(2, 8, 40, requires_grad=True)
    model = convert(copy.deepcopy(reference))
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    reference.double()(x.double()).square().sum().backward()
    assert_same_gradients(model, reference)


def test_a_gradient_penalty():
    def penalise(model, x):
        (slope,) = torch.autograd.grad(
            model(x.requires_grad_()).square().sum(), x, create_graph=True
        )
        slope.square().sum().backward()

    reference, x = network(), torch.randn(2, 8, 40)
    model = convert(copy.deepcopy(reference))
    assert_runs_on_our_kernels(lambda: penalise(model, x.clone()))
    penalise(reference.double(), x.double())
    assert_same_gradients(model, reference)


@pytest.mark.usefixtures("no_matrix_unit")
def test_autocast_gives_float32_gradients_from_bfloat16_products():
    conv, x, grad = (
        convert(nn.Conv1d(16, 16, 3)),
        torch.randn(2, 16, 40),
        torch.randn(2, 16, 38).bfloat16(),
    )
    with torch.autocast("cpu"):
        assert_runs_on_our_kernels(lambda: conv(x).backward(grad))
    expected = nn.grad.conv1d_weight(x.bfloat16().double(), conv.weight.shape, grad.double())
    assert conv.weight.grad.dtype == torch.float32
    torch.testing.assert_close(conv.weight.grad.bfloat16(), expected.bfloat16())


def raw_op(x, weight, bias):
    return torch.ops.torch_im2col.conv(x, weight, bias, [2], [1, 1], [1], 2)


def channels_last(x, *parameters):
    return conv1d(x.mT, *parameters, 2, 1, 1, 2, layout="NLC", activation="tanh").mT


STRIDED = partial(F.conv1d, stride=2, padding=1, groups=2)
TRANSPOSED = {"stride": 2, "output_padding": 2, "groups": 2, "dilation": 3}
PAIRS = {
    "function": (partial(conv1d, stride=2, padding=1, groups=2), STRIDED),
    "raw op": (raw_op, STRIDED),
    "channels last": (channels_last, lambda *args: STRIDED(*args).tanh()),
    "transposed": (
        partial(conv_transpose1d, **TRANSPOSED),
        partial(F.conv_transpose1d, **TRANSPOSED),
    ),
}


def loss(conv):
    return lambda *args: conv(*args).square().sum()


def mapped(dims):
    def transform(conv):
        def run(*args):
            stacked = (
                t if d is None else torch.stack([t, -2 * t, t + 1], d)
                for t, d in zip(args, dims, strict=True)
            )
            return func.vmap(conv, dims)(*stacked)

        return run

    return transform


TRANSFORMS = {
    "grad": lambda conv: func.grad(loss(conv), (0, 1, 2)),
    "jacrev": lambda conv: func.jacrev(conv, (0, 1, 2)),
    "jacfwd": lambda conv: func.jacfwd(conv, (0, 1, 2)),
    "hessian": lambda conv: func.hessian(loss(conv), (0, 1)),
    "per-sample": lambda conv: func.vmap(func.grad(loss(conv), (1, 2)), (0, None, None)),
    **{
        f"vmap {dims}": mapped(dims)
        for dims in [(1, None, None), (None, 2, None), (None, None, 0), (0, 0, 1)]
    },
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("pair", PAIRS)
def test_torch_func_runs_on_our_kernels(transform, pair):
    ours, theirs = map(TRANSFORMS[transform], PAIRS[pair])
    args = [torch.randn(shape, dtype=torch.float64) for shape in [(3, 4, 7), (4, 2, 3), (4,)]]
    torch.testing.assert_close(ours(*args), theirs(*args), rtol=1e-11, atol=1e-11)
    assert_runs_on_our_kernels(lambda: ours(*args))


def test_functionalize_gives_the_right_result():
    x, weight = torch.randn(2, 4, 9), torch.randn(6, 4, 3)
    assert_accurate(func.functionalize(conv1d)(x, weight), exact(x, weight))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_per_sample_gradients():
    ours, theirs = map(TRANSFORMS["per-sample"], PAIRS["function"])
    args = [torch.randn(shape, dtype=torch.float64) for shape in [(3, 4, 7), (4, 2, 3), (4,)]]
    torch.testing.assert_close(torch.compile(ours, backend="aot_eager")(*args), theirs(*args))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_training_takes_any_length_with_one_graph():
    reference = network()
    model = convert(copy.deepcopy(reference))
    compiled, reference = torch.compile(model, fullgraph=True, dynamic=True), reference.double()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (40, 41, 77):
            x = torch.randn(3, 8, length)
            compiled(x).square().sum().backward()
            reference(x.double()).square().sum().backward()
            assert_same_gradients(model, reference)


def test_opcheck_of_the_weight_gradient():
    args = torch.randn(2, 4, 9), torch.randn(2, 6, 4), [6, 2, 3], [2], [0, 0], [1], 2, False, 0
    torch.library.opcheck(torch.ops.torch_im2col._conv_weight_gradient.default, args)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_processes_get_the_gradients_of_one(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "train_distributed.py"

    def gradients(processes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launch = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={processes}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        options = ["--steps=1", f"--save-gradients={tmp_path / 'gradients.pt'}"]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        subprocess.run(
            [sys.executable, *launch, example, *options],
            check=True,
            timeout=100,
            env=os.environ | loopback,
        )
        return torch.load(tmp_path / "gradients.pt")

    torch.testing.assert_close(gradients(2), gradients(1), rtol=1e-5, atol=1e-7)
