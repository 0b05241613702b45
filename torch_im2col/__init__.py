"""Fast CPU convolutions for PyTorch, as drop-ins."""

from ._conversion import convert, revert
from ._freezing import freeze
from ._functional import conv1d, conv2d
from ._modules import Conv1d, Conv2d
from ._planning import Plan, cpu_capability, plan

__all__ = [
    "Conv1d",
    "Conv2d",
    "Plan",
    "conv1d",
    "conv2d",
    "convert",
    "cpu_capability",
    "freeze",
    "plan",
    "revert",
]
