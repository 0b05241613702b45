"""Memory, extreme sizes and processes."""

import sys

import pytest
import torch
from hypothesis import given, settings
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
