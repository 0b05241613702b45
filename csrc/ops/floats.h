// From the arguments of a floating-point op to its `Problem`.
#pragma once

#include "ops/call.h"

namespace im2col {

// `conv`'s settings as the bytes of one tensor, which Python passes in a third of the time.
struct PackedSettings {
  Index rank, stride[2], padding[4], dilation[2], groups, padding_mode, channels_last, activation;
  double alpha, beta;
  Index algorithm, fast_math, transposed, output_padding[2];

  Arguments arguments() const {
    const size_t n = rank == 1 ? 1 : 2;
    return {.stride = {stride, n},
            .padding = {padding, 2 * n},
            .dilation = {dilation, n},
            .groups = groups,
            .padding_mode = padding_mode,
            .channels_last = channels_last != 0,
            .output_padding = {output_padding, transposed ? n : 0}};
  }
};

void set_up_floats(Problem& problem, const Tensor& input, const Tensor& weight,
                   const OptionalTensor& bias, Index activation, double alpha, double beta);

// The steps that the compile backend fuses in, besides the residual.
void set_up_neighbours(Problem& problem, const Tensor& input, const OptionalTensor& scale,
                       Index input_activation, double alpha, double beta);

}  // namespace im2col
