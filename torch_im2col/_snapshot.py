"""A layer's hold on its packed weights."""

import itertools
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._extension import _C
from ._ops import autocast


class Snapshot:
    """Keeps packed weights alive. The op finds them by `key`, and sees when they are stale.

    `evicted` says that the rest of the model pushes them out of the caches between calls.
    """

    def __init__(self, evicted: bool = False) -> None:
        self.evicted = evicted
        self.packed = _C.Snapshot()
        self._cast: tuple[Any, Tensor, Tensor] | None = None
        # A tensor and not an int, so that compiled code is not specialised to one layer.
        with torch.inference_mode(False):
            self.key = torch.tensor([self.packed.number, evicted], device="cpu")

    def for_autocast(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The weight as autocast casts it, kept until it changes, and the snapshot's key."""
        if (
            weight.requires_grad
            or weight.is_inference()
            or type(weight) not in (Tensor, nn.Parameter)
        ):
            return weight, self.key
        state = (
            torch.get_autocast_dtype("cpu"),
            weight.data_ptr(),
            weight._version,
            weight.shape,
            weight.stride(),
        )
        kept = self._cast
        if kept is None or kept[0] != state:
            with torch.inference_mode(False):
                # The alias stops a new weight from turning up at the same address.
                kept = self._cast = state, autocast(weight), weight.detach()
        return kept[1], self.key

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights depend on the CPU, so a copy or a pickle starts with none."""
        return Snapshot, (self.evicted,)


def give_version_counters(modules: Iterable[nn.Module]) -> None:
    """Copies weights made under `inference_mode`. Edits to those do not show, so the op would
    have to pack them on every call."""
    copies: dict[Tensor, Tensor] = {}
    with torch.inference_mode(False):
        for module, name in itertools.product(modules, ("weight", "bias", "int8_weight_nudges")):
            home: dict[str, Any] = (
                module._buffers if name in module._buffers else module._parameters
            )
            tensor = home.get(name)
            if tensor is not None and tensor.is_inference():
                copy = tensor.detach().clone()
                if isinstance(tensor, nn.Parameter):
                    copy = nn.Parameter(copy, tensor.requires_grad)
                home[name] = copies.setdefault(tensor, copy)


class HoldsSnapshot(nn.Module):
    """The op sees a new address or version. These methods cover the rest, and free memory early."""

    _im2col_snapshot: Snapshot | None = None
    # Buffers that follow the module to another device, but that `.half()` must not round.
    _im2col_exact_buffers: ClassVar[tuple[str, ...]] = ()

    def _im2col_drop_packed_weights(self) -> None:
        if self._im2col_snapshot is not None:
            self._im2col_snapshot = Snapshot(self._im2col_snapshot.evicted)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._im2col_drop_packed_weights()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        self._im2col_drop_packed_weights()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self._im2col_snapshot is None:
            return super()._apply(*args, **kwargs)
        self._im2col_drop_packed_weights()
        buffers: dict[str, Any] = self._buffers
        exact = {
            k: b for k, b in buffers.items() if k in self._im2col_exact_buffers and b is not None
        }
        with torch.inference_mode(False):
            super()._apply(*args, **kwargs)
            for name, buffer in exact.items():
                if buffers[name].dtype != buffer.dtype:
                    buffers[name] = buffer.to(buffers[name].device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._im2col_snapshot is not None:
            give_version_counters([self])

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._im2col_drop_packed_weights()
