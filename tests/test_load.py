"""Many threads and processes at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import torch_im2col


def frozen_model():
    torch.manual_seed(0)
    return torch_im2col.freeze(
        nn.Sequential(
            nn.Conv1d(32, 64, 7), nn.ConvTranspose1d(64, 48, 5, 2), nn.Conv1d(48, 48, 3, groups=48)
        )
    )


def test_many_threads_make_a_frozen_models_first_calls_while_the_thread_count_changes():
    inputs = [torch.randn(1, 32, length) for length in (8, 30, 500, 4000) * 4]
    expected = list(map(frozen_model(), inputs))
    for _ in range(5):
        model, start = frozen_model(), threading.Barrier(len(inputs))

        def call(number, model=model, start=start):
            start.wait()
            for threads in (1 + number % 3, 2, 19):
                torch.set_num_threads(threads)
                assert torch.equal(model(inputs[number]), expected[number])

        with ThreadPoolExecutor(len(inputs)) as pool:
            list(pool.map(call, range(len(inputs))))


def test_data_loader_workers_finish_with_the_same_bits(python):
    python("""
        import signal, torch, torch_im2col
        signal.alarm(120)
        torch.set_num_threads(2)
        model, inputs = torch_im2col.freeze(torch.nn.Conv1d(64, 64, 7)), torch.randn(6, 64, 3000)
        expected = list(map(model, inputs))
        loader = torch.utils.data.DataLoader(
            inputs, None, collate_fn=model, num_workers=2, multiprocessing_context="fork"
        )
        assert [torch.equal(*pair) for pair in zip(loader, expected)] == [True] * 6
    """)


def test_other_python_threads_run_during_a_convolution():
    """With no forced switches, the other thread can only run if the op gives up the GIL."""
    conv, x = torch_im2col.freeze(nn.Conv1d(256, 256, 3)), torch.randn(1, 256, 40_000)
    conv(x)
    go, events, interval = threading.Event(), [], sys.getswitchinterval()
    thread = threading.Thread(target=lambda: go.wait() and events.append("other"))
    thread.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        output = conv(x)  # kept, since freeing it gives up the GIL too
        events.append("returned")
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert events == ["other", "returned"]
    assert output.shape == (1, 256, 39_998)
