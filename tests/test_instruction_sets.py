"""Runs the kernels' tests again on each other instruction set that this CPU has."""

from pathlib import Path

import pytest

import torch_im2col
from torch_im2col._extension import _C

FLOAT_TESTS = ["properties", "oracles", "tiles", "depthwise", "functional", "transposed", "zeros"]
INT8_TESTS = ["quantized", "quantize"]
OTHERS = [isa for isa in _C.supported_instruction_sets() if isa != torch_im2col.cpu_capability()]


@pytest.mark.parametrize("isa", OTHERS)
def test_the_kernels_pass_on(isa, python):
    # A name with a suffix has the float kernels of the name without.
    floats_are_tested = "_" in isa or torch_im2col.cpu_capability().startswith(isa)
    names = INT8_TESTS if floats_are_tested else FLOAT_TESTS + INT8_TESTS
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in names]
    code = f"""
        import sys, pytest, torch_im2col
        assert torch_im2col.cpu_capability() == {isa!r}
        sys.exit(pytest.main(["-qx", *{files}]))
    """
    python(code, TORCH_IM2COL_ISA=isa)


def test_an_unknown_instruction_set_is_an_error_that_lists_the_choices(python):
    code = """
        import torch_im2col
        try:
            torch_im2col.cpu_capability()
        except RuntimeError as error:
            print(error)
    """
    printed = python(code, TORCH_IM2COL_ISA="sse9")
    assert "'sse9'" in printed
    assert ", ".join(_C.supported_instruction_sets()) in printed
