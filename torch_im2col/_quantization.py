"""Moves a float model's convolutions to int8, where that is accurate enough and faster."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ._conversion import convolutions, encode_choices
from ._freezing import freeze
from ._modules import INT8_BUFFERS, no_nudges
from ._restoring import copy_input
from ._selection import Decision, select


class Report(dict[str, Decision]):
    """Decisions by module name. Prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["layer", *self]))
        lines = [f"{'layer':{width}}  runs in  SNR (dB)  speed-up  reason"]
        for name, d in self.items():
            snr = "" if d.snr_db is None else f"{d.snr_db:.1f}"
            speed_up = "" if d.speed_up is None else f"{d.speed_up:.1f}x"
            kind = "int8" if d.int8 else "float32"
            lines.append(f"{name:{width}}  {kind:7}  {snr:>8}  {speed_up:>8}  {d.reason}")
        return "\n".join(lines)


def _named_convolutions(model: nn.Module) -> dict[str, Any]:
    layers = set(convolutions(model))
    return {name: module for name, module in model.named_modules() if module in layers}


def _matching(model: nn.Module, option: str, entries: Iterable[str | nn.Module]) -> set[Any]:
    """The convolutions in the given modules, or in those whose names match."""
    selected = set()
    for entry in [entries] if isinstance(entries, (str, nn.Module)) else entries:
        found = [
            layer
            for name, module in model.named_modules(remove_duplicate=False)
            if module is entry or (isinstance(entry, str) and fnmatchcase(name, entry))
            for layer in convolutions(module)
        ]
        if not found:
            raise ValueError(f"{option} has {entry!r}, which matches no convolution in the model")
        selected.update(found)
    return selected


def _set_int8_buffers(layer: nn.Module, tensors: Iterable[Tensor]) -> None:
    for name in INT8_BUFFERS:
        layer._buffers.pop(name, None)
    for name, tensor in zip(INT8_BUFFERS, tensors, strict=False):
        with torch.inference_mode(False):
            layer.register_buffer(name, tensor.clone())


def quantize[Model: nn.Module](
    model: Model,
    calibration: Iterable[Any],
    *,
    exclude: Iterable[str | nn.Module] = (),
    include: Iterable[str | nn.Module] = (),
    min_snr_db: float = 30.0,
    algorithm: str | None = None,
    fast_math: bool | None = None,
) -> Model:
    """Freezes the model, and runs its convolutions in int8 where that is safe and faster. In place.

    Tensors between layers stay float. `quantization_report` shows what was decided, and why.

    Args:
        calibration: Typical inputs: each a tensor, a tuple of arguments or a dict of keywords.
        exclude: Modules, or patterns for their names, whose convolutions stay in float.
        include: The same, for those that go to int8 whatever their error and speed.
        min_snr_db: The signal-to-noise ratio that each int8 layer, and the model's output, keep.
        algorithm, fast_math: As for `freeze`, for the layers that stay in float.

    >>> model = quantize(nn.Conv1d(256, 256, 1), [torch.randn(1, 256, 500)], include="*")
    >>> quantization_report(model)[""].int8
    True
    """
    layers = _named_convolutions(model)
    excluded, included = _matching(model, "exclude", exclude), _matching(model, "include", include)
    if math.isnan(min_snr_db):
        raise ValueError(f"min_snr_db must be a number, got {min_snr_db}")
    encode_choices(algorithm, fast_math)
    if isinstance(calibration, (Tensor, Mapping)):
        raise TypeError("calibration must be an iterable of inputs: put a single one in a list")
    inputs = [copy_input(item) for item in calibration]
    if not inputs:
        raise ValueError("calibration is empty: it needs at least one input")

    decisions, chosen = select(model, layers, inputs, excluded, included, min_snr_db)
    freeze(model, algorithm=algorithm, fast_math=fast_math)
    for name, layer in layers.items():
        _set_int8_buffers(layer, chosen.get(name, ()))
        layer._im2col_decision = astuple(decisions[name])
    return model


def quantization_report(model: nn.Module) -> Report:
    """What `quantize` decided for each convolution, and why.

    >>> print(quantization_report(nn.Sequential(nn.Conv1d(1, 1, 1))))  # doctest: +ELLIPSIS
    layer  runs in  SNR (dB)  speed-up  reason
    0      float32  ...  not quantized
    """
    undecided = False, "not quantized"
    return Report(
        (name, Decision(*getattr(layer, "_im2col_decision", undecided)))
        for name, layer in _named_convolutions(model).items()
    )


def load_quantized[Model: nn.Module](model: Model, state_dict: Mapping[str, Any]) -> Model:
    """Loads a quantized model's `state_dict` into a float model of its kind, with no calibration.

    >>> saved = quantize(nn.Conv1d(8, 8, 1), [torch.randn(1, 8, 9)], include="*").state_dict()
    >>> quantization_report(load_quantized(nn.Conv1d(8, 8, 1), saved))[""].int8
    True
    """
    # Checked on copies of the layers first, so that a state_dict that does not fit changes nothing.
    expected = model.state_dict()
    layers = set(convolutions(model))
    for name, layer in model.named_modules(remove_duplicate=False):
        if layer in layers:
            prefix = f"{name}." if name else ""
            # The memo stands in for the weights that hooks compute, which cannot be deep-copied.
            memo = {id(x): x.detach() for x in vars(layer).values() if isinstance(x, Tensor)}
            twin = _prepared_to_load(freeze(copy.deepcopy(layer, memo)), name, state_dict)
            expected = {key: x for key, x in expected.items() if not key.startswith(prefix)}
            expected |= twin.state_dict(prefix=prefix)
    misfits = [
        key
        for key in sorted(expected.keys() | state_dict.keys())
        if key not in expected
        or key not in state_dict
        or getattr(expected[key], "shape", None) != getattr(state_dict[key], "shape", None)
    ]
    if misfits:
        raise RuntimeError(
            f"state_dict does not fit the model: missing, extra or misshapen {misfits}"
        )

    for name, layer in _named_convolutions(freeze(model)).items():
        _prepared_to_load(layer, name, state_dict)
    model.load_state_dict(state_dict)
    return model


def _prepared_to_load(layer: Any, name: str, state_dict: Mapping[str, Any]) -> Any:
    *has_input_buffers, has_nudges = (
        f"{name}.{buffer}".lstrip(".") in state_dict for buffer in INT8_BUFFERS
    )
    int8 = any(has_input_buffers)
    scale = torch.ones(layer.in_channels, dtype=torch.float32, device=layer.weight.device)
    buffers = [scale, scale.byte(), *[no_nudges(layer.weight)] * has_nudges]
    _set_int8_buffers(layer, buffers if int8 else ())
    layer._im2col_decision = int8, "loaded"
    return layer
