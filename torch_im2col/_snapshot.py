"""A frozen layer's hold on its packed weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ._extension import _C


class Snapshot:
    """Keeps packed weights alive. The op finds them by `number`, and sees when they are stale."""

    def __init__(self) -> None:
        self.packed = _C.Snapshot()
        # A tensor and not an int, so that compiled code is not specialised to one layer.
        with torch.inference_mode(False):
            self.number = torch.tensor(self.packed.number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights depend on the CPU, so a copy or a pickle starts with none."""
        return Snapshot, ()


def give_version_counters(modules: Iterable[nn.Module]) -> None:
    """Copies weights made under `inference_mode`. Edits to those do not show, so the op would
    have to pack them on every call."""
    copies: dict[torch.Tensor, nn.Parameter] = {}
    with torch.inference_mode(False):
        for module in modules:
            weight = module._parameters.get("weight")
            if weight is not None and weight.is_inference():
                copy = nn.Parameter(weight.detach().clone(), weight.requires_grad)
                module._parameters["weight"] = copies.setdefault(weight, copy)
