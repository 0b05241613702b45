"""Routing the whole process's convolutions."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from reference import assert_accurate, exact, ops_run_by
from strategies import convolutions

import torch_im2col
from torch_im2col import disable, enable, enabled


@pytest.fixture(autouse=True)
def ends_disabled():
    yield
    disable()


def our_ops(function):
    return {name for name in ops_run_by(function) if name.startswith("torch_im2col::")}


def is_routed():
    return bool(our_ops(lambda: F.conv1d(torch.ones(1, 2, 5), torch.ones(2, 2, 3))))


def test_importing_changes_nothing(python):
    python("""
        import torch
        ops = "aten::convolution", "aten::convolution_backward"
        table = lambda: [torch._C._dispatch_dump(op) for op in ops]
        before = table()
        import torch_im2col
        assert table() == before
    """)


@settings(max_examples=150)
@given(convolutions())
def test_atens_functions_and_their_backward_give_our_bits_in_atens_format(case):
    case = case.map(lambda t: t.resolve_neg().detach().requires_grad_())

    def results(run):
        y = run()
        return y, *torch.autograd.grad(y, [t for t in case.tensors if t is not None], y.detach())

    with enabled():
        routed = results(case.run_on_aten)
    assert torch.equal(routed[0], case.run())
    for actual, ours, atens in zip(
        routed, results(case.run), results(case.run_on_aten), strict=True
    ):
        assert (actual - ours).abs().max() <= 1e-5 * ours.abs().max()
        assert actual.is_contiguous() == atens.is_contiguous() or actual.dim() == 3


def test_backward_comes_here_too():
    y = F.conv2d(torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3, requires_grad=True))
    with enabled():
        assert our_ops(y.sum().backward) == {"torch_im2col::_conv_weight_gradient"}


def test_other_threads_are_routed():
    x, weight = torch.randn(1, 64, 500), torch.randn(64, 64, 7)
    with enabled(), ThreadPoolExecutor(1) as pool:
        y = pool.submit(F.conv1d, x, weight).result()
    assert torch.equal(y, torch_im2col.conv1d(x, weight))
    assert not torch.equal(y, F.conv1d(x, weight))


@pytest.mark.parametrize(
    ("rank", "dtype"), [(3, torch.float32), (1, torch.int64), (2, torch.complex64)]
)
def test_what_we_do_not_cover_still_works(rank, dtype):
    x, weight = (torch.randn(2, 2, *[size] * rank).mul(3).to(dtype) for size in (6, 3))

    def run():
        y = getattr(F, f"conv{rank}d")(x, weight.requires_grad_(dtype != torch.int64))
        return (y, *torch.autograd.grad(y.abs().sum(), weight)) if y.requires_grad else y

    expected = run()
    with enabled():
        torch.testing.assert_close(run(), expected, rtol=1e-5, atol=1e-3)


def test_torch_func_autocast_and_errors_are_atens():
    x, weight = torch.randn(3, 4, 9), torch.randn(6, 4, 3)
    per_sample = torch.vmap(
        torch.func.grad(lambda w, row: F.conv1d(row, w).square().sum()), (None, 0)
    )
    expected = per_sample(weight.double(), x.double())
    with enabled():
        assert_accurate(per_sample(weight, x), expected)
        with torch.autocast("cpu"):
            assert F.conv1d(x, weight).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="channels"):
            F.conv1d(x[:, :3], weight)
        with pytest.raises(RuntimeError, match="dtype"):
            F.conv1d(x.double(), weight)
        y = F.conv1d(x, weight, padding="same")
    assert_accurate(y, exact(x, weight, padding="same"))


def test_nesting_and_exceptions_restore_the_earlier_state():
    with pytest.raises(KeyError), enabled():
        with enabled():
            disable()
            assert not is_routed()
        assert is_routed()
        raise KeyError
    assert not is_routed()
    enable()
    with enabled():
        pass
    assert is_routed()


def test_blocks_of_different_threads_may_overlap():
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with enabled():
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=other)
    with enabled():
        thread.start()
        entered.wait()
    routed_meanwhile = is_routed()
    may_leave.set()
    thread.join()
    assert routed_meanwhile
    assert not is_routed()
