"""Loads the compiled extension, which registers the ops."""

import importlib
from typing import TYPE_CHECKING

import torch  # noqa: F401  (loads the libraries that the extension links to)

if TYPE_CHECKING:
    from . import _C
else:
    try:
        _C = importlib.import_module("._C", __package__)
    except ImportError as error:
        raise ImportError(
            "torch_im2col's extension is not built for this Python and torch. In the checkout, "
            "run `pip install setuptools ninja`, then `pip install --no-build-isolation -e .`"
        ) from error

__all__ = ["_C"]
