"""Moves a model's convolution modules onto our kernels and back, by changing their class.

Replacing the objects would lose hooks, parametrisations, sharing and what subclasses add.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from . import _modules
from ._arguments import check_flag, encode_algorithm, encode_options
from ._modules import INT8_BUFFERS, Routed

# For each of nn's classes: our drop-in, and what goes into the ancestry of its subclasses.
_CLASSES: dict[type, tuple[type, type]] = {
    nn.Conv1d: (_modules.Conv1d, _modules.Routed1d),
    nn.Conv2d: (_modules.Conv2d, _modules.Routed2d),
    nn.ConvTranspose1d: (_modules.ConvTranspose1d, _modules.RoutedTransposed1d),
    nn.ConvTranspose2d: (_modules.ConvTranspose2d, _modules.RoutedTransposed2d),
}


def _nn_class(cls: type) -> type:
    return next(base for base in cls.__mro__ if base in _CLASSES)


def _new_routed(original: type) -> Any:
    """Pickles call this by name."""
    return object.__new__(_routed_class(original))


@functools.cache
def _routed_class(original: type) -> type:
    """Puts our method between a subclass and nn's, so that all its overrides still come first."""
    drop_in, routed = _CLASSES[_nn_class(original)]
    if original in _CLASSES:
        return drop_in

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
    return type(original.__name__, (original, routed), members)


def set_class(module: nn.Module, cls: type) -> None:
    """Changes the class underneath any parametrisation.

    A parametrised module has a class of its own, which its deep copies share. That one is copied,
    so that they are not affected now, or when a parametrisation is removed.
    """
    if parametrize.is_parametrized(module):
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def convolutions(model: nn.Module) -> list[Any]:
    require_module(model)
    return [module for module in model.modules() if isinstance(module, tuple(_CLASSES))]


def encode_choices(algorithm: str | None, fast_math: bool | None) -> tuple[int | None, bool | None]:
    return (
        None if algorithm is None else encode_algorithm(algorithm),
        None if fast_math is None else check_flag("fast_math", fast_math),
    )


def convert[Model: nn.Module](
    model: Model, *, algorithm: str | None = None, fast_math: bool | None = None
) -> Model:
    """Makes the model's 1-D and 2-D convolution modules run on our kernels, in place.

    Weights stay live: the model trains, and every edit of a weight is seen. The options are as for
    `conv1d`; without one, modules that are already ours keep theirs, and the rest get the default.

    >>> model = convert(nn.Sequential(nn.Conv1d(80, 384, 3), nn.GELU()))
    >>> isinstance(model[0], Conv1d)
    True
    """
    chosen = encode_choices(algorithm, fast_math)
    for module in convolutions(model):
        if not isinstance(module, Routed):
            set_class(module, _routed_class(parametrize.type_before_parametrizations(module)))
            module._im2col_options = encode_options(module._im2col_rank)
            module._im2col_converted = True
        options = module._im2col_options
        changed = (
            old if new is None else new for old, new in zip(options[-2:], chosen, strict=True)
        )
        module._im2col_options = (*options[:-2], *changed)
    return model


def revert[Model: nn.Module](model: Model) -> Model:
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
            set_class(module, getattr(module, "_im2col_original", _nn_class(type(module))))
    return model
