"""Which convolutions our kernels take, and why not the others."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ._extension import _C

DTYPES = {
    torch.float32: _C.Dtype.float32,
    torch.float64: _C.Dtype.float64,
    torch.bfloat16: _C.Dtype.bfloat16,
    torch.float16: _C.Dtype.float16,
}
READABLE_TYPES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)

# A matrix unit's tile is this wide, so it gains little on narrower layers.
_MIN_MATRIX_UNIT_CHANNELS = 32


@functools.cache
def _aten_has_matrix_unit() -> bool:
    uncapped = _C.cpu_capability() == _C.supported_instruction_sets()[0]
    return _C.has_matrix_unit() and uncapped and torch.backends.mkldnn.is_available()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_matrix_unit() -> bool:
    return _aten_has_matrix_unit()


def matrix_unit_wins(dtype: torch.dtype, weight_shape: Sequence[int], groups: int) -> bool:
    return (
        dtype is torch.bfloat16
        and _has_matrix_unit()
        and len(weight_shape) > 2
        and weight_shape[0] >= _MIN_MATRIX_UNIT_CHANNELS * groups
        and weight_shape[1] >= _MIN_MATRIX_UNIT_CHANNELS
    )


def obstacle(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> str | None:
    """Why these tensors go to aten, or None if they do not."""
    for x in (input, weight) if bias is None else (input, weight, bias):
        if type(x) not in READABLE_TYPES or x.layout is not torch.strided or x.is_nested:
            return "it has a tensor that is not a plain, strided one"
        if not x.is_cpu:
            return "it is not on the CPU"
        if x.dtype not in DTYPES:
            return "its dtype is not float32, float64, bfloat16 or float16"
    if weight.dtype is torch.bfloat16 and matrix_unit_wins(weight.dtype, weight.shape, groups):
        return "aten drives this CPU's matrix unit (AMX)"
    return None
