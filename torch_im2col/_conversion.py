"""Moves a model's convolution modules onto our kernels and back, by changing their class.

Replacing the objects would lose hooks, parametrisations, sharing and what subclasses add.
"""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from ._arguments import default_layout, encode_algorithm, encode_options
from ._modules import INT8_BUFFERS, Conv1d, Conv2d, Routed, Routed1d, Routed2d

Model = TypeVar("Model", bound=nn.Module)

_DROP_INS: dict[type, type] = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d}


def _new_routed(original: type) -> Any:
    """Pickles call this by name."""
    return object.__new__(_routed_class(original))


@functools.cache
def _routed_class(original: type) -> type:
    """Puts our method between a subclass and nn's, so that all its overrides still come first."""
    if original in _DROP_INS:
        return _DROP_INS[original]

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _new_routed, (original,), self.__getstate__()

    members = {
        "__module__": original.__module__,
        "__reduce_ex__": reduce,
        "_im2col_original": original,
    }
    becomes = getattr(original, "cls_to_become", None)  # what a lazy module turns into
    if becomes is not None:
        members["cls_to_become"] = _routed_class(becomes)
    routed = Routed1d if issubclass(original, nn.Conv1d) else Routed2d
    return type(original.__name__, (original, routed), members)


def set_class(module: nn.Module, cls: type) -> None:
    """Changes the class underneath any parametrisation.

    A parametrised module has a class of its own, which its deep copies share. That one is copied,
    so that they are not affected now, or when a parametrisation is removed.
    """
    if parametrize.is_parametrized(module):
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def convolutions(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, (nn.Conv1d, nn.Conv2d))]


def convert(model: Model, *, algorithm: str | None = None) -> Model:
    """Makes the model's `Conv1d` and `Conv2d` modules run on our kernels, in place.

    Weights stay live: the model trains, and every edit of a weight is seen. `algorithm` is as for
    `conv1d`; without it, modules that are already ours keep theirs, and the rest get `"auto"`.

    >>> model = convert(nn.Sequential(nn.Conv1d(80, 384, 3), nn.GELU()))
    >>> isinstance(model[0], Conv1d)
    True
    """
    code = None if algorithm is None else encode_algorithm(algorithm)
    for module in convolutions(model):
        if not isinstance(module, Routed):
            set_class(module, _routed_class(parametrize.type_before_parametrizations(module)))
            rank = module._im2col_rank
            module._im2col_options = encode_options(rank, None, default_layout(rank), "auto")
            module._im2col_converted = True
        if code is not None:
            module._im2col_options = (*module._im2col_options[:-1], code)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, `freeze` and `quantize`, in place. Folded parametrisations stay folded.

    >>> type(revert(convert(nn.Conv1d(2, 2, 3)))) is nn.Conv1d
    True
    """
    for module in convolutions(model):
        state = vars(module)
        state.pop("_im2col_snapshot", None)
        state.pop("_im2col_decision", None)
        for name in INT8_BUFFERS:
            module._buffers.pop(name, None)
        for name in state.pop("_im2col_trainable", ()):
            parameter = module._parameters.get(name)
            if parameter is not None and not parameter.is_inference():
                parameter.requires_grad = True
        if state.pop("_im2col_converted", False):
            del module._im2col_options
            plain = nn.Conv1d if isinstance(module, nn.Conv1d) else nn.Conv2d
            set_class(module, getattr(module, "_im2col_original", plain))
    return model
