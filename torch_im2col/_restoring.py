"""Runs a user's model for our own ends, and leaves no trace on it or on its inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Puts back what a forward pass may change: buffers, and attributes such as caches."""
    modules = [
        module
        for module in model.modules()
        if not any(map(is_lazy, [*module.parameters(False), *module.buffers(False)]))
    ]
    attributes = [(module, dict(vars(module)), dict(module._buffers)) for module in modules]
    buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers(False)]
    try:
        yield
    finally:
        for module, state, named_buffers in attributes:
            for current, earlier in ((vars(module), state), (module._buffers, named_buffers)):
                current.clear()
                current.update(earlier)
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.detach().resize_as_(value).copy_(value)


def copy_input(item: Any) -> Any:
    """Generators reuse their buffers, and models edit their inputs."""
    return tree_map_only(
        Tensor, lambda x: x.detach().clone(), dict(item) if isinstance(item, Mapping) else item
    )
