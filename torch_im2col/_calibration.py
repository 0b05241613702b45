"""Watches one convolution on calibration data: its input's statistics, then its error in int8.

Errors are measured out of sample. The data is split into two folds, and each is quantized with the
other's statistics, so that what new inputs would cost shows.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from . import _ops, _quantized_ops
from ._arguments import Settings
from ._extension import _C
from ._modules import Routed
from ._rounding import Correlations, sample_windows, weight_nudges

# How much of the difference between channels moves from the input into the weight, and how far
# past its calibrated range an input may go before it saturates.
_RECIPES = list(itertools.product((None, 0.5, 0.75), (1.2, 1.7, 2.5)))
# A channel that calibration left nearly silent may still wake up, so it keeps this much range.
_MIN_RANGE = 0.05

type Int8Buffers = tuple[Tensor, Tensor, Tensor]


def energy(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64)) ** 2


def decibels(noise: float) -> float:
    """The signal-to-noise ratio, from the noise's share of the signal's energy."""
    return math.inf if noise == 0 else -10 * math.log10(noise)


def share(noise: float, signal: float) -> float:
    if noise == 0:
        return 0.0
    return noise / signal if signal > 0 and math.isfinite(noise) else math.inf


def _input_quantization(
    extremes: Tensor, module: Routed, strength: float | None, headroom: float
) -> tuple[Tensor, Tensor]:
    """A scale and a zero point for each channel. The op moves the scales into the weight."""
    below, above = extremes.double().maximum(_MIN_RANGE * extremes.amax(1, True)).clamp(min=0)
    span = (below + above).clamp(min=1e-30)
    shares = torch.ones_like(span)
    if strength is not None:
        sizes = (
            module.weight.abs().unflatten(0, (module.groups, -1)).flatten(3).amax((1, 3)).flatten()
        )
        sizes = sizes.clamp(min=_MIN_RANGE * sizes.max() + 1e-30)
        shares = span**strength / sizes ** (1 - strength)
    scale = shares * (span / shares).max() * headroom / 255
    return scale.clamp(max=1e37).float(), (255 * below / span).round().byte()


class Observer:
    """Stands in for a layer's convolution. `step` says what it does on each call."""

    def __init__(self, module: Routed) -> None:
        self._module = module
        self.obstacle: str | None = "it did not run on our kernels during calibration"
        # None: the calibration has one input, whose two halves are the folds.
        self.fold: int | None = None
        self.step: Callable[[Tensor, Tensor, Tensor | None, Settings], Tensor] = (
            self.note_statistics
        )
        self._extremes: dict[int, Tensor] = {}
        self._correlations: dict[int, Correlations] = {}
        self._nudges: dict[tuple[int, float | None], Tensor] = {}
        self._int8_time = self._signal = 0.0
        self._noises = [0.0] * len(_RECIPES)
        self.multiplications = 0

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings) -> Tensor:
        step = self.step if input.numel() > 0 else self.run_in_float
        return step(input, weight, bias, s)

    def run_in_float(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings
    ) -> Tensor:
        return _ops.conv(input, weight, bias, s)

    def note_statistics(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings
    ) -> Tensor:
        output = self.run_in_float(input, weight, bias, s)
        self.obstacle = self._find_obstacle(input, weight)
        if self.obstacle is not None:
            self.step = self.run_in_float
            return output
        for fold, part in self._by_fold(sample_windows(input, weight, s)):
            new, old = Correlations.of(part, len(weight)), self._correlations.get(fold)
            self._correlations[fold] = new if old is None else old + new
        for fold, part in self._by_fold(input.movedim(s.channel_dim, 0).flatten(1)):
            extremes = torch.stack([-part.amin(1), part.amax(1)])
            self._extremes[fold] = extremes.maximum(self._extremes.get(fold, extremes))
        work = output.numel() * weight[0].numel()
        self.multiplications += work
        # The float layer that int8 has to beat may skip zeros.
        nonzero_percent = 100 * int(input.count_nonzero()) // input.numel()
        gain = _C.int8_gain(input.shape, weight.shape, *s[:6], s.algorithm, nonzero_percent)
        self._int8_time += work / gain
        return output

    def note_errors(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings
    ) -> Tensor:
        # Without the bias, which would flatter the ratio, or the activation.
        linear = s._replace(activation=0)
        exact = self.run_in_float(input, weight, None, linear)
        self._signal += energy(exact)
        for i, recipe in enumerate(_RECIPES):
            quantization = self._held_out(recipe)
            in_int8 = _quantized_ops.conv_in_int8(input, weight, None, quantization, linear, None)
            self._noises[i] += energy(in_int8 - exact)
        return self.run_in_float(input, weight, bias, s)

    def run_in_int8(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, s: Settings
    ) -> Tensor:
        quantization = self._held_out(self._best_recipe())
        return _quantized_ops.conv_in_int8(input, weight, bias, quantization, s, None)

    def _find_obstacle(self, input: Tensor, weight: Tensor) -> str | None:
        if self._module.transposed:
            return "it is transposed"
        if not _quantized_ops.runs_in_int8(input, weight, None):
            return "it does not run in float32 on the CPU"
        if not (input.isfinite().all() and weight.isfinite().all()):
            return "its input or weight is not finite"
        if not torch.equal(weight, self._module.weight):
            return "its class computes another weight on each call"
        if weight[0].numel() * 255 * 127 >= 2**31:
            return "its sums could pass int32"
        return None

    def _by_fold(self, rows: Tensor) -> Iterable[tuple[int, Tensor]]:
        return enumerate(rows.chunk(2, 1)) if self.fold is None else [(self.fold, rows)]

    def _held_out(self, recipe: tuple[float | None, float]) -> Int8Buffers:
        other = 1 - (1 if self.fold is None else self.fold)
        extremes = self._extremes.get(other, next(iter(self._extremes.values())))
        scale, zero_point = _input_quantization(extremes, self._module, *recipe)
        key = other, recipe[0]  # headroom scales all channels alike
        if key not in self._nudges:
            correlations = self._correlations.get(other, next(iter(self._correlations.values())))
            self._nudges[key] = weight_nudges(self._module.weight, scale, correlations)
        return scale, zero_point, self._nudges[key]

    def _best_recipe(self) -> tuple[float | None, float]:
        return _RECIPES[self._noises.index(min(self._noises))]

    @property
    def is_silent(self) -> bool:
        return not any(extremes.any() for extremes in self._extremes.values())

    @property
    def speed_up(self) -> float:
        """Over the frozen float layer, by the cost model."""
        return self.multiplications / self._int8_time

    @property
    def snr_db(self) -> float:
        return decibels(share(min(self._noises), self._signal))

    def int8_buffers(self) -> Int8Buffers:
        """The best recipe, on the statistics of all the data."""
        extremes = torch.stack(list(self._extremes.values())).amax(0)
        scale, zero_point = _input_quantization(extremes, self._module, *self._best_recipe())
        correlations = functools.reduce(operator.add, self._correlations.values())
        return scale, zero_point, weight_nudges(self._module.weight, scale, correlations)
