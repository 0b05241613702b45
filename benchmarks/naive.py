"""The plain loops that one would write first, compiled with -O3."""

import functools

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <pybind11/pybind11.h>

void conv1d(long x_address, long w_address, long y_address, long channels, long filters,
            long length, long taps, long stride, long outputs) {
  const float *x = (float*)x_address, *w = (float*)w_address;
  for (long f = 0; f < filters; ++f)
    for (long i = 0; i < outputs; ++i) {
      float sum = 0;
      for (long c = 0; c < channels; ++c)
        for (long t = 0; t < taps; ++t)
          sum += w[(f * channels + c) * taps + t] * x[c * length + i * stride + t];
      ((float*)y_address)[f * outputs + i] += sum;
    }
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("conv1d", conv1d); }
"""


@functools.cache
def _compiled():
    return load_inline(
        "naive_conv1d", SOURCE, extra_cflags=["-O3"], no_implicit_headers=True
    ).conv1d


def conv1d(conv, x):
    """A builder like those in `peers`, for an ungrouped, undilated layer with a bias."""
    (filters, channels, taps), (stride,) = conv.weight.shape, conv.stride

    def run():
        padded = torch.nn.functional.pad(x, conv.padding * 2).contiguous()
        length = padded.shape[-1]
        outputs = (length - taps) // stride + 1
        y = conv.bias[:, None].repeat(len(x), 1, outputs)
        for image, result in zip(padded, y, strict=True):
            addresses = (t.data_ptr() for t in (image, conv.weight, result))
            _compiled()(*addresses, channels, filters, length, taps, stride, outputs)
        return y

    return run, lambda y: y
