import os
import subprocess
import sys
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("reference", "strategies")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def repeatable_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_matrix_unit(monkeypatch):
    """Keeps bfloat16 on our kernels, whatever the CPU."""
    monkeypatch.setattr("torch_im2col._routing._aten_has_matrix_unit", lambda: False)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def python():
    """Runs code in a new interpreter and returns what it prints."""

    def run(code, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
