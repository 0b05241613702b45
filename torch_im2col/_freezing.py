"""Prepares a model for inference: plain weights, packed once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm, SpectralNormLoadStateDictPreHook
from torch.nn.utils.weight_norm import WeightNorm

from ._conversion import convert, convolutions, set_class
from ._snapshot import Snapshot, give_version_counters

# Tiles make the packed forms two to four times as large, which then outgrow a last-level cache.
_MAX_CACHED_WEIGHTS = 4_000_000


def _fold_parametrizations(module: Any) -> None:
    if parametrize.is_parametrized(module):
        set_class(module, parametrize.type_before_parametrizations(module))
        module.parametrizations.eval()  # no dropout, and no further power iteration
        for name, steps in list(module.parametrizations.items()):
            trainable = any(p.requires_grad for p in steps.parameters())
            # Folding in place would overwrite a tensor that another module may share.
            value = getattr(module, name).detach().clone()
            delattr(type(module), name)
            del module.parametrizations[name]
            module.register_parameter(name, nn.Parameter(value, trainable))
        del module.parametrizations
        module.__class__ = type(module).__base__
    remove: Callable[..., Any]
    # The latest first, as it may act on a tensor that an earlier one made.
    for hook in reversed(list(module._forward_pre_hooks.values())):
        if isinstance(hook, prune.BasePruningMethod):
            name, remove = hook._tensor_name, prune.remove
            # Removal overwrites this parameter, which another module may share.
            original = getattr(module, f"{name}_orig")
            setattr(module, f"{name}_orig", nn.Parameter(original.clone(), original.requires_grad))
        elif isinstance(hook, WeightNorm):
            name, remove = hook.name, nn.utils.remove_weight_norm
        elif isinstance(hook, SpectralNorm):
            name, remove = hook.name, nn.utils.remove_spectral_norm
        else:
            continue
        sources = (p for key, p in module.named_parameters() if key.startswith(f"{name}_"))
        trainable = any(p.requires_grad for p in sources)
        getattr(remove(module, name), name).requires_grad_(trainable)
    # Removing a norm leaves the hook that loads its keys, which are gone.
    for key, wrapper in list(module._load_state_dict_pre_hooks.items()):
        hook = getattr(wrapper, "hook", wrapper)
        is_weight_norms = getattr(hook, "__name__", "") == "_weight_norm_compat_hook"
        if is_weight_norms or isinstance(hook, SpectralNormLoadStateDictPreHook):
            del module._load_state_dict_pre_hooks[key]


def freeze[Model: nn.Module](
    model: Model, *, algorithm: str | None = None, fast_math: bool | None = None
) -> Model:
    """Converts the model, folds weight parametrisations and keeps packed weights, in place.

    The convolutions' parameters stop requiring gradients. A layer packs its weight on first use,
    and again after an assignment, `load_state_dict`, `.to()` or an in-place edit. After a write
    through `.data` or NumPy, call `freeze` again.

    >>> layer = freeze(nn.utils.parametrizations.weight_norm(nn.Conv1d(64, 64, 7)))
    >>> sorted(layer.state_dict())
    ['bias', 'weight']
    """
    modules = convolutions(model)
    for module in modules:
        if any(nn.parameter.is_lazy(p) for p in module.parameters()):
            raise ValueError(f"model has a lazy {module} with no weight yet: run it once first")
    convert(model, algorithm=algorithm, fast_math=fast_math)
    with torch.inference_mode(False), torch.no_grad():
        for module in modules:
            _fold_parametrizations(module)
    give_version_counters(modules)
    # All are listed before any is changed, since modules may share a parameter.
    trainable = [
        (module, name, parameter)
        for module in modules
        for name, parameter in module.named_parameters(recurse=False)
        if name in ("weight", "bias") and parameter.requires_grad
    ]
    for module, name, parameter in trainable:
        vars(module).setdefault("_im2col_trainable", []).append(name)
        parameter.requires_grad_(False)
    weights = {p for module in modules for p in module.parameters(recurse=False)}
    evicted = len(modules) > 1 and sum(p.numel() for p in weights) > _MAX_CACHED_WEIGHTS
    for module in modules:
        module._im2col_snapshot = Snapshot(evicted)
    return model
