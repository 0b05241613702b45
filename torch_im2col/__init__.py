"""Fast CPU convolutions for PyTorch, as drop-ins."""

from ._conversion import convert, revert
from ._enabling import disable, enable, enabled
from ._explaining import Explanation, explain
from ._freezing import freeze
from ._functional import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from ._modules import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from ._planning import Plan, cpu_capability, plan
from ._quantization import load_quantized, quantization_report, quantize
from ._quantized import (
    QuantizedConv1d,
    QuantizedConv2d,
    quantized_conv1d_ncl,
    quantized_conv1d_nlc,
    quantized_conv2d_nchw,
    quantized_conv2d_nhwc,
)

__all__ = [
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Explanation",
    "Plan",
    "QuantizedConv1d",
    "QuantizedConv2d",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "convert",
    "cpu_capability",
    "disable",
    "enable",
    "enabled",
    "explain",
    "freeze",
    "load_quantized",
    "plan",
    "quantization_report",
    "quantize",
    "quantized_conv1d_ncl",
    "quantized_conv1d_nlc",
    "quantized_conv2d_nchw",
    "quantized_conv2d_nhwc",
    "revert",
]
