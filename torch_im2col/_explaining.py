"""Runs a model, and reports on each convolution that it calls."""

import copy
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode

from . import _aten, _aten_ops, _enabling
from ._arguments import Settings
from ._autograd import raw_conv
from ._conversion import require_module
from ._modules import Routed
from ._ops import split_settings
from ._planning import plan_settings
from ._restoring import copy_input, restored

_OPS = torch.ops.torch_im2col


@dataclass(frozen=True)
class Call:
    """One convolution that the model ran."""

    module: str
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    route: str
    """`"torch_im2col"` or `"aten"`."""
    detail: str
    """The algorithm, or why it ran on aten and what to do about it."""
    seconds: float
    aten_seconds: float | None = None
    error: float | None = None
    """The worst difference from float64, over the largest output."""


@dataclass(frozen=True)
class Explanation:
    """Prints as a table."""

    calls: list[Call]
    model_seconds: float
    convolution_seconds: float
    """Within the model's own run. Each call's `seconds` is its best of several."""

    @property
    def convolution_share(self) -> float:
        return min(self.convolution_seconds / self.model_seconds, 1.0)

    def __str__(self) -> str:
        rows = [
            ("module", "input", "weight", "route", "ms", "aten ms", "error", "algorithm or advice")
        ]
        for call in self.calls:
            shapes = ("x".join(map(str, shape)) for shape in (call.input_shape, call.weight_shape))
            times = (
                "" if t is None else f"{t * 1e3:.3f}" for t in (call.seconds, call.aten_seconds)
            )
            error = "" if call.error is None else f"{call.error:.1e}"
            rows.append((call.module or "(model)", *shapes, call.route, *times, error, call.detail))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        ours = sum(call.route != "aten" for call in self.calls)
        summary = (
            f"{ours} of {len(self.calls)} convolutions ran on torch_im2col. Convolutions took "
            f"{self.convolution_share:.0%} of the model's {self.model_seconds * 1e3:.1f} ms."
        )
        return "\n".join([*lines, summary])


def _best_seconds(run: Callable[[], Any]) -> float:
    return min(timeit.repeat(run, number=1, repeat=3))


class _Recorder(TorchDispatchMode):
    """Sees each convolution below autograd. With `measures` off, it only adds up their time."""

    def __init__(self, model: nn.Module, measures: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.seconds = 0.0
        self._measures = measures
        self._names = {module: name for name, module in model.named_modules()}
        self.running = [model]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def run() -> Any:
            return op(*args, **(kwargs or {}))

        is_atens = op is torch.ops.aten.convolution.default
        if not (
            is_atens
            or op.overloadpacket
            in (_OPS.conv, _OPS._conv_no_grad, _OPS.conv_in_int8, _OPS.quantized_conv)
        ):
            return run()
        start = time.perf_counter()
        output = run()
        self.seconds += time.perf_counter() - start
        if self._measures:
            route, detail, settings = (
                self._describe_atens(*args)
                if is_atens
                else self._describe_ours(op.overloadpacket, *args)
            )
            comparison = () if settings is None else _compare(output, settings, *args[:3])
            shapes = tuple(args[0].shape), tuple(args[1].shape)
            self.calls.append(
                Call(
                    self._names[self.running[-1]],
                    *shapes,
                    route,
                    detail,
                    _best_seconds(run),
                    *comparison,
                )
            )
        return output

    def _describe_atens(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, *sizes: Any
    ) -> tuple[str, str, Settings | None]:
        if obstacle := _aten_ops.obstacle(input, weight, bias, sizes[-1]):
            return "aten", f"stays on aten: {obstacle}", None
        if _enabling.is_enabled():
            settings = _aten_ops.settings(weight.dim() - 2, *sizes)
            return self._describe_ours(_OPS.conv, input, weight, bias, *settings)
        module = self.running[-1]
        nn_methods = (
            getattr(getattr(type(module), name, None), "__module__", _ConvNd.__module__)
            for name in ("forward", "_conv_forward")
        )
        if (
            isinstance(module, _ConvNd)
            and not isinstance(module, Routed)
            and set(nn_methods) == {_ConvNd.__module__}
        ):
            return "aten", "not converted: call convert(model) or freeze(model)", None
        return "aten", 'called directly: use enable() or torch.compile(backend="im2col")', None

    @staticmethod
    def _describe_ours(
        op: Any, input: Tensor, weight: Tensor, _: Any, *rest: Any
    ) -> tuple[str, str, Settings | None]:
        if op is _OPS.quantized_conv:
            return "torch_im2col", "int8, exact", None
        if op is _OPS.conv_in_int8:
            return "torch_im2col", "int8", Settings(*rest[2:11])
        settings, snapshot = split_settings(rest)
        frozen = snapshot is not None
        evicted = frozen and bool(snapshot[1])
        plan = plan_settings(
            input.shape, weight.shape, None, settings, input.dtype, frozen, evicted
        )
        return "torch_im2col", plan.algorithm, settings


def _compare(
    output: Tensor, s: Settings, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[float, float]:
    """aten's time, and our error."""
    wide = input.double(), weight.double(), None if bias is None else bias.double()
    with _enabling.bypassed():
        seconds = _best_seconds(lambda: _aten.conv(input, weight, bias, s))
    # On our own kernels, since aten would build the whole im2col matrix.
    exact = raw_conv(*wide, s._replace(algorithm=1))
    if not exact.any():
        return seconds, 0.0
    return seconds, float((output - exact).abs().max() / exact.abs().max())


@contextmanager
def _tracking(model: nn.Module, running: list[nn.Module]) -> Iterator[None]:
    """Keeps the stack of the model's modules that are running."""
    known = set(model.modules())

    def enter(module: nn.Module, _: Any) -> None:
        running.append(module if module in known else running[-1])

    def leave(*_: Any) -> None:
        running.pop()

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        yield


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs `model(*args, **kwargs)` without gradients, and reports each convolution that it calls.

    The model runs a few times, on copies of the arguments, and is left as it was.

    >>> model = nn.Sequential(Conv1d(8, 8, 3), nn.Conv1d(8, 8, 3))
    >>> [call.route for call in explain(model, torch.randn(1, 8, 20)).calls]
    ['torch_im2col', 'aten']
    """
    require_module(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("model has a lazy module with no weight yet: run it once first")

    def run(watcher: Any = None) -> float:
        inputs, keywords = copy.deepcopy(copy_input((args, kwargs)))
        with (
            restored(model),
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            watcher or nullcontext(),
        ):
            start = time.perf_counter()
            model(*inputs, **keywords)
            return time.perf_counter() - start

    # The first run packs weights and warms caches.
    seconds = min(run(), run())
    timer, recorder = _Recorder(model, measures=False), _Recorder(model, measures=True)
    run(timer)
    with _tracking(model, recorder.running):
        run(recorder)
    return Explanation(recorder.calls, seconds, timer.seconds)
