"""Routes the whole process's CPU convolutions to our kernels."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from . import _aten_ops

_lock = threading.Lock()
_switched_on = False
# For each open `enabled()` block, oldest first: the state that its end restores.
_earlier_states: dict[object, bool] = {}


_bypassed = ContextVar("bypassed", default=False)


def is_enabled() -> bool:
    return _switched_on and not _bypassed.get()


@contextmanager
def bypassed() -> Iterator[None]:
    """Lets this thread reach aten's own kernels."""
    token = _bypassed.set(True)
    try:
        yield
    finally:
        _bypassed.reset(token)


def _kernel(ours: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        result = ours(*args) if is_enabled() else NotImplemented
        return original.call_boxed(keys, *args) if result is NotImplemented else result

    return kernel


@functools.cache
def _register_kernels() -> torch.library.Library:
    """For good: removing a kernel while another thread is about to run it is not safe."""
    library = torch.library.Library("aten", "IMPL")
    for ours in (_aten_ops.convolution, _aten_ops.convolution_backward):
        original = torch.library.get_kernel(f"aten::{ours.__name__}", "CPU")
        library.impl(ours.__name__, _kernel(ours, original), "CPU", with_keyset=True)
    return library


def _switch(on: bool) -> None:
    global _switched_on
    if on:
        _register_kernels()
    _switched_on = on


def enable() -> None:
    """Routes every 1-D and 2-D CPU convolution of this process to our kernels, from any thread.

    That includes direct `F.conv1d` calls and backward passes. Others still run on aten.

    >>> enable()
    >>> torch.nn.functional.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 2))
    tensor([[[2., 2.]]])
    >>> disable()
    """
    with _lock:
        _switch(True)


def disable() -> None:
    """Undoes `enable`. Our own functions and modules are not affected.

    >>> disable()
    """
    with _lock:
        _switch(False)


@contextmanager
def enabled() -> Iterator[None]:
    """`enable` for the length of a block, which then restores the earlier state.

    >>> with enabled():
    ...     torch.nn.functional.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 2))
    tensor([[[2., 2.]]])
    """
    block = object()
    with _lock:
        earlier = _switched_on
        _switch(True)
        _earlier_states[block] = earlier
    try:
        yield
    finally:
        with _lock:
            blocks = list(_earlier_states)
            later = blocks[blocks.index(block) + 1 :]
            earlier = _earlier_states.pop(block)
            if later:  # another thread's block is still open, and takes over the restoring
                _earlier_states[later[0]] = earlier
            else:
                _switch(earlier)
