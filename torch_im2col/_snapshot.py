"""A frozen layer's hold on its packed weights."""

from typing import Any

import torch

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
