// A 3x3 window has too few FMAs to hide the general stencil's bookkeeping. With positions along the
// lanes, this kernel keeps its weights in registers, and sums in the same order.
#pragma once

#include "kernels/stencil.h"

namespace im2col {
namespace {

constexpr int next_or_last(int lane) { return lane < kLanes - 1 ? lane + 1 : 2 * kLanes - 1; }

// Slides down a strip of a plane, with its masks and the window in registers.
template <int kStride>
void run_3x3_by_position(const Stencil& stencil) {
  constexpr Index kStripRows = 32;  // neighbouring strips share lines, which must stay in L1
  const Stencil s = stencil;
  const StencilAxis &y = s.y, &x = s.x;
  const Index row_step = y.step / kStride, height = even_piece(y.outputs, kStripRows / kStride);
  for (Index group = 0; group < s.groups; ++group) {
    Vec weights[3][3];
    unroll<9>([&](auto t)
                  IM2COL_LAMBDA { weights[t / 3][t % 3] = splat(s.weights[9 * group + t]); });
    const Vec bias = splat(s.bias[group]);
    for (Index first_row = 0; first_row < y.outputs; first_row += height) {
      const Index rows = min(height, y.outputs - first_row);
      const Real* origin = s.input + group * s.input_group + first_row * y.step;
      Real* results = s.output + group * s.output_group + first_row * y.output_step;
      // The strips share out the fetching of what follows them in memory.
      const Real *next_input = origin + rows * y.step,
                 *next_output = results + rows * y.output_step;
      for (Index column = 0; column < x.outputs; column += kLanes) {
        const Index lanes = min(x.outputs - column, kLanes), position = x.first + column * kStride;
        // At stride 2, the three loads hold two vectors of inputs and the one after them.
        const Index offsets[] = {0, kStride == 1 ? x.dilation : kLanes,
                                 kStride == 1 ? 2 * x.dilation : kLanes + 1};
        const Index end = min(x.end - position, (lanes - 1) * kStride + 2 * x.dilation + 1);
        Mask masks[3];
        unroll<3>([&](auto i) IM2COL_LAMBDA {
          masks[i] = lanes_between(clamp(-position - offsets[i], 0, kLanes),
                                   clamp(end - offsets[i], 0, kLanes));
        });
        const Real* from = origin + column * kStride;
        std::uint64_t row = y.first + first_row * kStride;
        Vec window[3][3] = {};
        const auto slide = [&]() IM2COL_LAMBDA {
          Vec v[3] = {};
          if (row < static_cast<std::uint64_t>(y.end)) [[likely]] {
            unroll<3>([&](auto i)
                          IM2COL_LAMBDA { v[i] = load_masked(from + offsets[i], masks[i]); });
            if constexpr (kStride == 2) {
              const Vec even = shuffle<alternate<1, 0>>(v[0], v[1]);
              v[1] = shuffle<alternate<1, 1>>(v[0], v[1]), v[0] = even;
              v[2] = shuffle<next_or_last>(even, v[2]);
            }
          }
          unroll<3>([&](auto i) IM2COL_LAMBDA {
            window[0][i] = window[1][i], window[1][i] = window[2][i], window[2][i] = v[i];
          });
          from += row_step, ++row;
        };
        unroll<3 - kStride>([&](auto) IM2COL_LAMBDA { slide(); });
        Real* to = results + column;
        for (Index i = 0; i < rows; ++i, to += y.output_step) {
          unroll<kStride>([&](auto) IM2COL_LAMBDA { slide(); });
          unroll<kStride * kStride>([&](auto) IM2COL_LAMBDA {
            __builtin_prefetch(next_input, 0, 2), next_input += kLanes;
          });
          __builtin_prefetch(next_output, 1, 2), next_output += kLanes;
          Vec sum{};
          unroll<9>([&](auto t) IM2COL_LAMBDA {
            sum = fma(window[t % 3][t / 3], weights[t % 3][t / 3], sum);
          });
          store_first(to, sum + bias, lanes);
        }
      }
    }
  }
}

}  // namespace
}  // namespace im2col
