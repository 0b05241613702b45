"""The activations that fuse into a convolution, as the op takes them: a kind and two numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type Activation = str | nn.Module | None
type Encoded = tuple[int, float, float]

# In the order of `Activation::Kind`. Exported programs store these numbers.
NONE, CLAMP, LEAKY_RELU, ELU, GELU, GELU_TANH, SILU, TANH, SIGMOID = range(9)

_BY_NAME: dict[str, Encoded] = {
    "relu": (CLAMP, 0.0, math.inf),
    "relu6": (CLAMP, 0.0, 6.0),
    "hardtanh": (CLAMP, -1.0, 1.0),
    "leaky_relu": (LEAKY_RELU, 0.01, 0.0),
    "elu": (ELU, 1.0, 0.0),
    "gelu": (GELU, 0.0, 0.0),
    "gelu_tanh": (GELU_TANH, 0.0, 0.0),
    "silu": (SILU, 0.0, 0.0),
    "tanh": (TANH, 0.0, 0.0),
    "sigmoid": (SIGMOID, 0.0, 0.0),
}

# Exact types, since a subclass may compute anything.
_BY_TYPE: dict[type[nn.Module], Callable[[Any], Encoded]] = {
    nn.ReLU: lambda _: _BY_NAME["relu"],
    nn.ReLU6: lambda m: (CLAMP, float(m.min_val), float(m.max_val)),
    nn.Hardtanh: lambda m: (CLAMP, float(m.min_val), float(m.max_val)),
    nn.LeakyReLU: lambda m: (LEAKY_RELU, float(m.negative_slope), 0.0),
    nn.ELU: lambda m: (ELU, float(m.alpha), 0.0),
    nn.GELU: lambda m: _BY_NAME["gelu_tanh" if m.approximate == "tanh" else "gelu"],
    nn.SiLU: lambda _: _BY_NAME["silu"],
    nn.Tanh: lambda _: _BY_NAME["tanh"],
    nn.Sigmoid: lambda _: _BY_NAME["sigmoid"],
}

_IN_ATEN: dict[int, Callable[[Tensor, float, float], Tensor]] = {
    NONE: lambda x, _a, _b: x,
    CLAMP: lambda x, a, b: x.relu() if (a, b) == (0, math.inf) else F.hardtanh(x, a, b),
    LEAKY_RELU: lambda x, a, _b: F.leaky_relu(x, a),
    ELU: lambda x, a, _b: F.elu(x, a),
    GELU: lambda x, _a, _b: F.gelu(x),
    GELU_TANH: lambda x, _a, _b: F.gelu(x, approximate="tanh"),
    SILU: lambda x, _a, _b: F.silu(x),
    TANH: lambda x, _a, _b: torch.tanh(x),
    SIGMOID: lambda x, _a, _b: torch.sigmoid(x),
}


def encode(activation: Activation) -> Encoded:
    if activation is None:
        return NONE, 0.0, 0.0
    if isinstance(activation, str):
        if activation not in _BY_NAME:
            raise ValueError(f"activation must be one of {list(_BY_NAME)}, got {activation!r}")
        return _BY_NAME[activation]
    if type(activation) not in _BY_TYPE:
        modules = ", ".join(f"nn.{module.__name__}()" for module in _BY_TYPE)
        error = ValueError if isinstance(activation, nn.Module) else TypeError
        raise error(f"activation must be a name or one of {modules}, got {activation!r}")
    return _BY_TYPE[type(activation)](activation)


def apply_in_aten(x: Tensor, kind: int, alpha: float, beta: float) -> Tensor:
    if kind not in _IN_ATEN:
        raise RuntimeError(f"activation is unknown: {kind}")
    return _IN_ATEN[kind](x, alpha, beta)
