"""Chooses which layers go to int8, by running the model on its calibration data."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

from ._calibration import Int8Buffers, Observer, decibels, energy, share
from ._conversion import convert, revert
from ._modules import Routed
from ._restoring import copy_input, restored

_MIN_SPEED_UP = 1.15  # below this, the cost model cannot tell
_MAX_CHECKED_INPUTS = 8  # the model may run once for each layer on each of these
_PADDED_INPUTS = 2


@dataclass(frozen=True)
class Decision:
    """What `quantize` did with one convolution."""

    int8: bool
    reason: str
    snr_db: float | None = None
    """Of the layer's own output on the calibration data."""
    speed_up: float | None = None
    """Over the frozen float layer, as the cost model predicts it."""


@contextmanager
def _observed(model: nn.Module, layers: Mapping[str, Any]) -> Iterator[dict[str, Observer]]:
    """The model in eval mode, with an observer in each layer. Puts everything back afterwards."""
    modes = {module: module.training for module in model.modules()}
    foreign = [layer for layer in layers.values() if not isinstance(layer, Routed)]
    try:
        convert(model).eval()
        for layer in layers.values():
            layer._im2col_observer = Observer(layer)
        with torch.no_grad(), restored(model):
            yield {name: layer._im2col_observer for name, layer in layers.items()}
    finally:
        for layer in layers.values():
            vars(layer).pop("_im2col_observer", None)
        for layer in foreign:
            revert(layer)
        for module, training in modes.items():
            module.train(training)  # parents come first, so each module gets the last word


def _tensors_in(output: Any, depth: int = 3) -> list[Tensor]:
    """Copies of whatever can be compared in a model's output."""
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, str):
            found.append(torch.tensor(list(leaf.encode())))
        elif isinstance(leaf, (Tensor, int, float)) or hasattr(leaf, "__array_interface__"):
            x = torch.as_tensor(leaf).clone()
            found.append(torch.view_as_real(x) if x.is_complex() else x)
        elif depth > 0 and is_dataclass(leaf):
            found += _tensors_in([getattr(leaf, field.name) for field in fields(leaf)], depth - 1)
        elif depth > 0:
            found += _tensors_in(getattr(leaf, "__dict__", {}), depth - 1)
    return found


def _noise_and_signal(output: Tensor, exact: Tensor) -> tuple[float, float]:
    if not exact.is_floating_point():  # predictions: the share that changed
        return float((output != exact).sum()), exact.numel()
    finite = exact.isfinite()
    output, exact = output[finite].double(), exact[finite].double()
    # A constant offset, as logits have, carries no signal.
    return energy(output - exact), energy(exact - exact.mean() if exact.numel() > 1 else exact)


def _with_padding(x: Tensor) -> Tensor:
    """Zeros the last third of a signal, as batching it with a longer one would. In place."""
    if x.is_floating_point() and x.dim() > 1:
        size, dim = max(zip(x.shape, range(x.dim()), strict=True))
        x.narrow(dim, size - size // 3, size // 3).zero_()
    return x


def _progress(items: Collection[Any], description: str) -> Any:
    return tqdm(items, description, delay=2, leave=False)


class _Trials:
    def __init__(self, model: nn.Module, inputs: Sequence[Any], observers: dict[str, Observer]):
        self._model, self._inputs, self._observers = model, inputs, observers
        self._expected: dict[tuple[int, bool], list[Tensor]] = {}

    def run(self, number: int, padded: bool = False) -> list[Tensor]:
        """The model's outputs for one input."""
        for observer in self._observers.values():
            observer.fold = number % 2 if len(self._inputs) > 1 else None
        item = copy_input(self._inputs[number])
        if padded:
            item = tree_map_only(Tensor, _with_padding, item)
        # A model that samples draws the same numbers on each run.
        with torch.random.fork_rng(devices=[]):
            if isinstance(item, Mapping):
                output = self._model(**item)
            else:
                output = (
                    self._model(*item) if isinstance(item, (tuple, list)) else self._model(item)
                )
        return _tensors_in(output)

    def run_all(self, description: str) -> None:
        for number in _progress(range(len(self._inputs)), description):
            self.run(number)

    def _switch(self, in_int8: Collection[str]) -> None:
        for name, observer in self._observers.items():
            observer.step = observer.run_in_int8 if name in in_int8 else observer.run_in_float

    def _note_float_outputs(self) -> None:
        self._switch(())
        for number in range(min(len(self._inputs), _MAX_CHECKED_INPUTS)):
            self._expected[number, False] = self.run(number)
        # Calibration data seldom has padding, yet a norm blows up the rounding of silent frames.
        for number in range(min(len(self._inputs), _PADDED_INPUTS)):
            with suppress(Exception):  # a model that refuses padding will never be given any
                self._expected[number, True] = self.run(number, padded=True)

    def output_noise(self, in_int8: Collection[str]) -> float:
        """The error's share of the model's worst output, with these layers in int8."""
        self._switch(in_int8)
        totals: dict[tuple[int, bool], tuple[float, float]] = {}
        for (number, padded), expected in self._expected.items():
            outputs = self.run(number, padded)
            if [x.shape for x in outputs] != [x.shape for x in expected]:
                return float("inf")
            for i, (output, exact) in enumerate(zip(outputs, expected, strict=True)):
                noise, signal = _noise_and_signal(output, exact)
                before = totals.get((i, padded), (0, 0))
                totals[i, padded] = before[0] + noise, before[1] + signal
        return max((share(*total) for total in totals.values()), default=0.0)

    def affordable(self, optional: list[str], forced: list[str], min_snr_db: float) -> list[str]:
        """The optional layers that save the most time while the model's output stays accurate."""

        def is_accurate(names: list[str]) -> bool:
            return decibels(self.output_noise(names + forced)) >= min_snr_db

        if not optional:
            return []
        self._note_float_outputs()
        if is_accurate(optional):
            return optional
        noises = {name: self.output_noise([name]) for name in _progress(optional, "Ranking layers")}

        def noise_for_time_saved(name: str) -> float:
            observer = self._observers[name]
            return noises[name] / (observer.multiplications * (1 - 1 / observer.speed_up))

        # Independent errors add up. The last loop covers those that are not independent.
        kept: list[str] = []
        for name in sorted(optional, key=noise_for_time_saved):
            if decibels(sum(noises[other] for other in [*kept, name])) >= min_snr_db:
                kept.append(name)
        while kept and not is_accurate(kept):
            kept.pop()
        return kept


def select(
    model: nn.Module,
    layers: Mapping[str, Any],
    inputs: Sequence[Any],
    excluded: Collection[nn.Module],
    included: Collection[nn.Module],
    min_snr_db: float,
) -> tuple[dict[str, Decision], dict[str, Int8Buffers]]:
    """A decision for each layer, and the buffers of those that go to int8."""
    decisions: dict[str, Decision] = {}
    with _observed(model, layers) as observers:
        trials = _Trials(model, inputs, observers)
        trials.run_all("Calibrating")
        for name, observer in observers.items():
            observer.step = observer.run_in_float
            if layers[name] in excluded:
                decisions[name] = Decision(False, "excluded")
            elif observer.obstacle:
                decisions[name] = Decision(False, observer.obstacle)
            elif observer.is_silent:
                decisions[name] = Decision(False, "its input was all zeros during calibration")
            elif observer.speed_up < _MIN_SPEED_UP and layers[name] not in included:
                decisions[name] = Decision(
                    False, "int8 would not be faster", None, observer.speed_up
                )
            else:
                observer.step = observer.note_errors
        trials.run_all("Measuring errors")

        measured = {name: observer for name, observer in observers.items() if name not in decisions}
        forced = [name for name in measured if layers[name] in included]
        accurate = [n for n in measured if n not in forced and measured[n].snr_db >= min_snr_db]
        kept = trials.affordable(accurate, forced, min_snr_db)
        reasons = dict.fromkeys(measured, f"its own output would be under {min_snr_db:g} dB")
        reasons |= dict.fromkeys(accurate, f"the model's output would be under {min_snr_db:g} dB")
        reasons |= dict.fromkeys(kept, "accurate and faster") | dict.fromkeys(forced, "included")
        for name, observer in measured.items():
            in_int8 = name in kept or name in forced
            decisions[name] = Decision(in_int8, reasons[name], observer.snr_db, observer.speed_up)
        return decisions, {name: observers[name].int8_buffers() for name in kept + forced}
