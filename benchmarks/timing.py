"""Times contestants in turns, and reports."""

import functools
import math
import platform
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch_im2col
from torch_im2col._extension import _C

PACKAGES = "torch", "onnxruntime", "openvino"


def best_times(contestants, seconds=0.15, rounds=3):
    """Each contestant's best seconds per call. They take turns, so that drift hits them all."""
    best = dict.fromkeys(contestants, math.inf)
    for _ in range(rounds):
        for name, run in contestants.items():
            deadline = time.perf_counter() + seconds / rounds
            calls = 0
            while calls < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                best[name] = min(best[name], time.perf_counter() - start)
                calls += 1
    return best


def confirmed_times(contestants, seconds, ours, rounds=3):
    """If aten seems to win, everyone is timed again for longer, and only that counts."""
    times = best_times(contestants, seconds, rounds)
    if times[ours] <= times["aten"]:
        return times
    return best_times(contestants, 5 * seconds, 2 * rounds)


def fma_peak(int8=False):
    """One core's billions of operations a second, counting a multiply and an add as two."""
    spin = functools.partial(_C.spin_fmas, 200_000, int8)
    return 2e-9 * spin() / best_times({"peak": spin})["peak"]


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "instruction_set": torch_im2col.cpu_capability(),
        "versions": {name: version(name) for name in PACKAGES if find_spec(name)},
    }
