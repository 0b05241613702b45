"""Memory, extreme sizes and processes."""

import math
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import assert_accurate, exact

import torch_im2col

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")


@settings(max_examples=1000)
@given(
    st.sampled_from([1, 2]),
    st.sampled_from([1, 16, 100, 512, 2048]),
    st.sampled_from([1, 16, 100, 2048]),
    st.sampled_from([1, 3, 7, 16]),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([1, 3, 512]),
    st.sampled_from([1, 50, 10**4]),
    st.booleans(),
)
def test_scratch_is_small_at_any_size(
    rank, channels, filters, taps, stride, dilation, size, frozen
):
    taps = min(taps, 7) if rank == 2 else taps
    shapes = (8, channels, *[size + taps * dilation] * rank), (filters, channels, *[taps] * rank)
    plan = torch_im2col.plan(*shapes, stride, 1, dilation, frozen=frozen)
    assert plan.workspace_bytes < 16 << 20
    assert frozen or plan.packed_bytes < 20 << 20


def test_a_frozen_layer_packs_the_one_tap_that_meets_its_input():
    plan = torch_im2col.plan((1, 64, 1, 1), (128, 64, 7, 7), padding=3, frozen=True)
    assert plan.packed_bytes == 128 * 64 * 4


@on_linux
def test_memory_stays_flat_over_giant_kernels_and_many_lengths(python):
    growth_kb = python("""
        import resource, torch, torch_im2col
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        torch.set_num_threads(2)
        audio, image = torch.ones(1, 1, 2_000_000), torch.ones(1, 3, 400, 400)
        weight = torch.ones(64, 64, 3)
        torch_im2col.conv1d(torch.ones(1, 64, 2100), weight)
        before = peak()
        torch_im2col.conv1d(audio, torch.ones(1, 1, 255))
        torch_im2col.conv2d(image, torch.ones(3, 3, 256, 256))
        for length in range(10, 2010):
            torch_im2col.conv1d(torch.ones(1, 64, length), weight)
        print(peak() - before)
    """)
    assert int(growth_kb) < 32 << 10


@on_linux
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_the_whole_matrix_is_never_built_forwards_or_backwards(python, dtype):
    growth_kb = python(f"""
        import resource, torch, torch_im2col
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        torch.set_num_threads(2)
        x = torch.ones(1, 1, 9_600_000, dtype=torch.{dtype})
        weight = x.new_ones(1, 1, 255).requires_grad_()
        torch_im2col.conv1d(x[..., :999], weight).sum().backward()
        before = peak() + x.nbytes // 1024
        y = torch_im2col.conv1d(x, weight)
        y.backward(x[..., : y.shape[-1]])
        assert y[0, 0, -1] == 255
        print(peak() - before)
    """)
    assert int(growth_kb) < 24 << 10


@on_linux
def test_memory_stays_flat_over_transposed_lengths_and_a_million_calls(python):
    growth_kb = python("""
        import resource, torch, torch_im2col
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        torch.set_grad_enabled(False)
        up = torch_im2col.freeze(torch.nn.ConvTranspose1d(64, 64, 4, 2))
        tiny = torch_im2col.freeze(torch.nn.Conv1d(4, 4, 1))
        x = torch.ones(1, 4, 1)
        up(torch.ones(1, 64, 2100)), tiny(x)
        before = peak()
        for length in range(10, 2010):
            up(torch.ones(1, 64, length))
        for _ in range(900_000):
            tiny(x)
        for _ in range(100_000):
            torch_im2col.conv_transpose1d(x, tiny.weight, stride=[2])
        print(peak() - before)
    """)
    assert int(growth_kb) < 8 << 10


@on_linux
def test_absurd_calls_fail_under_a_memory_cap_and_the_next_one_works(python):
    python("""
        import resource, pytest, torch, torch_im2col
        from torch_im2col import conv1d, conv_transpose1d, freeze
        x, weight = torch.ones(1, 8, 50), torch.ones(8, 8, 3)
        expected = conv1d(x, weight)
        wide = lambda *shape: torch.ones(()).expand(shape)
        giant = freeze(torch.nn.Conv1d(1, 1, 1, bias=False))
        giant.weight = torch.nn.Parameter(wide(2**16, 2**16, 3), False)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30), resource.RLIM_INFINITY))
        for call in (
            lambda: conv1d(wide(1, 8, 2**40), weight),
            lambda: conv1d(wide(2**30, 8, 2**29), weight),
            lambda: conv1d(x, weight, padding=2**33),
            lambda: conv1d(x, weight, dilation=2**63 - 1),
            lambda: conv1d(wide(1, 1, 2**40), wide(1, 1, 2**40)),
            lambda: conv_transpose1d(x, weight, stride=2**33),
            lambda: conv_transpose1d(x, weight, stride=2**62),
            lambda: conv_transpose1d(x, weight, dilation=2**62),
            lambda: giant(wide(1, 2**16, 40)),
        ):
            with pytest.raises(RuntimeError, match="could not allocate|too large|longer than"):
                call()
            assert torch.equal(conv1d(x, weight), expected)
    """)


def test_the_last_of_more_than_two_billion_inputs_is_read():
    x = torch.empty(2**31 + 2**20, dtype=torch.int8).view(1, 1, -1)  # few pages are ever touched
    x[..., :: 2**20] = 1
    x[..., 2**31] = 7
    weight = torch.full((1, 1, 1), 3, dtype=torch.int8)
    y = torch_im2col.quantized_conv1d_ncl(x, weight, None, 2**20, 0, 1, 1, 0, 0, 1.0, 1.0, 0)
    assert y.flatten().tolist() == [3] * 2**11 + [21]


@pytest.mark.external  # takes over 2 GB
def test_the_last_of_more_than_two_billion_outputs_is_written():
    x = (torch.arange(2**25 + 99) % 100).to(torch.int8).view(1, -1, 1)
    weight = torch.ones(64, 1, 1, dtype=torch.int8)
    y = torch_im2col.quantized_conv1d_nlc(x, weight, None, 1, 0, 1, 1, 0, 0, 1.0, 1.0, 0)
    assert y.numel() > 2**31
    assert torch.equal(y[:, -500:], x[:, -500:].expand(-1, -1, 64))


NUMBERS = st.sampled_from([1, 1, 1, 1, 2, 3, 0, -1, 2**31, 2**47, 2**62, 2**63 - 1, -(2**63)])


@settings(max_examples=3000)
@given(st.data())
def test_raw_ops_either_refuse_or_give_finite_results(data):
    """The tensors hold ones, so any NaN or stray value shows a read out of bounds."""
    rank = data.draw(st.sampled_from([1, 2]))

    def ones(*usual):
        shape = [data.draw(st.sampled_from([size] * 9 + [0, 1, 3])) for size in usual]
        count = math.prod(shape)
        return torch.full((count + 64,), torch.nan)[32 : 32 + count].view(shape).fill_(1)

    def numbers(count):
        return data.draw(
            st.lists(
                NUMBERS, min_size=count, max_size=count + data.draw(st.sampled_from([0] * 19 + [1]))
            )
        )

    groups = data.draw(st.sampled_from([1, 1, 1, 16, 16, 0, 2**62]))
    x, weight = ones(2, 16, *[9] * rank), ones(16, 1 if groups == 16 else 16, *[3] * rank)
    sizes = numbers(rank), numbers(2 * rank), numbers(rank), groups
    algorithm = data.draw(st.sampled_from([0, 0, 0, 1, 7, 16, 103, -1, 999]))
    # A live snapshot of another weight, and numbers that belong to none.
    other = torch_im2col.freeze(torch.nn.Conv1d(16, 16, 3))
    other(torch.ones(1, 16, 9))
    snapshot = data.draw(st.sampled_from([None, other._im2col_snapshot.key, torch.tensor([-5, 1])]))
    mode, extra = data.draw(
        st.sampled_from([(0, 0), (0, 0), (0, rank), (1, 0), (2, 0), (3, 0), (4, 0)])
    )
    args = (
        x,
        weight,
        None,
        *sizes,
        mode,
        False,
        0,
        0.0,
        0.0,
        algorithm,
        False,
        [0] * extra,
        snapshot,
    )
    try:
        meta = torch.ops.torch_im2col.conv(
            *(a.to("meta") if isinstance(a, torch.Tensor) else a for a in args)
        )
    except RuntimeError:
        meta = None
    assume(meta is None or meta.numel() < 10**6)
    try:
        y = torch.ops.torch_im2col.conv(*args)
        gradient = (
            y
            if extra
            else torch.ops.torch_im2col._conv_weight_gradient(x, y, weight.shape, *sizes, False, 0)
        )
    except RuntimeError:
        assert meta is None or algorithm > 1
        return
    assert y.shape == meta.shape
    assert ((y > -0.01) & (y < weight.numel() + 0.01)).all()
    assert gradient.isfinite().all()


def test_huge_steps_cost_only_what_the_output_costs():
    x, weight, far = torch.randn(1, 32, 500), torch.randn(32, 32, 3), 10**12
    y = torch_im2col.conv1d(x, weight, padding=far, dilation=far)
    assert_accurate(y, exact(x, weight[..., 1:2]))
    y = torch_im2col.conv1d(x, weight, padding=far, stride=far)
    assert_accurate(y, torch.nn.functional.pad(exact(x[..., :3], weight), (1, 1)))


def test_an_impossible_output_is_an_error_and_the_next_call_works():
    x, weight = torch.ones(1, 1, 4), torch.ones(1, 1, 1)
    with pytest.raises(RuntimeError, match="could not allocate"):
        torch_im2col.conv1d(x, weight, padding=2**46)
    assert torch.equal(torch_im2col.conv1d(x, weight), x)


@on_linux
def test_a_forked_child_finishes_with_the_same_bits(python):
    python("""
        import os, signal, torch, torch_im2col
        torch.set_num_threads(2)
        x, weight = torch.randn(1, 64, 5000), torch.randn(64, 64, 3)
        expected = torch_im2col.conv1d(x, weight).numpy().tobytes()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(torch_im2col.conv1d(x, weight).numpy().tobytes() != expected)
        assert os.wait()[1] == 0
    """)
