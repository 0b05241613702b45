// The depthwise microkernel whose register tile is many groups of one output. It shares no loads
// between outputs, but reads and writes memory in order. It sums in the general stencil's order.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/stencil.h"

namespace im2col {
namespace {

// `finish` may be null.
void run_pixel_stencil(const Stencil& stencil, const Finish* finish) {
  const Stencil s = stencil;
  const StencilAxis &y = s.y, &x = s.x;
  const auto is_inside = [](const StencilAxis& axis, Index output, Index tap) {
    const Index position = axis.first + output * axis.stride + tap * axis.dilation;
    return position >= 0 && position < axis.end;
  };
  struct Tap {
    Index input;
    const Real* weights;
  } taps[kMaxMemoryBoundTaps], *end = taps;
  for (Index row = 0; row < y.outputs; ++row) {
    bool was_inside = false;
    for (Index column = 0; column < x.outputs; ++column) {
      // The taps that miss the padding change only near the ends of a row.
      const bool inside = is_inside(x, column, 0) && is_inside(x, column, x.kernel - 1);
      if (!std::exchange(was_inside, inside) || !inside) {
        end = taps;
        for (Index j = 0; j < x.kernel; ++j) {
          for (Index i = 0; i < y.kernel; ++i) {
            if (is_inside(y, row, i) && is_inside(x, column, j))
              *end++ = {y.taps[i] + x.taps[j], s.weights + i * y.weight_step + j * x.weight_step};
          }
        }
      }
      const Real* window = s.input + row * y.step + column * x.step;
      const Index offset = row * y.output_step + column * x.output_step;
      Index group = 0;
      const auto run = [&]<int kVectors>(Index last_lanes) IM2COL_LAMBDA {
        Vec sums[1][kVectors] = {};
        for (const Tap* tap = taps; tap != end; ++tap) {
          const Real *input = window + tap->input + group, *weights = tap->weights + group;
          unroll<kVectors>([&](auto v) IM2COL_LAMBDA {
            const Vec value =
                kVectors > 1 ? load(input + v * kLanes) : load_first(input, last_lanes);
            sums[0][v] = fma(value, load(weights + v * kLanes), sums[0][v]);
          });
        }
        unroll<kVectors>([&](auto v)
                             IM2COL_LAMBDA { sums[0][v] += load(s.bias + group + v * kLanes); });
        if (finish != nullptr) finish->apply(sums, group, offset + group, 0, last_lanes);
        unroll<kVectors>([&](auto v) IM2COL_LAMBDA {
          store_first(s.output + offset + group + v * kLanes, sums[0][v], last_lanes);
        });
        group += kVectors * kLanes;
      };
      while (s.groups - group >= 8 * kLanes) run.template operator()<8>(kLanes);
      if (s.groups - group >= 4 * kLanes) run.template operator()<4>(kLanes);
      if (s.groups - group >= 2 * kLanes) run.template operator()<2>(kLanes);
      while (group < s.groups) run.template operator()<1>(min(s.groups - group, kLanes));
    }
  }
}

}  // namespace
}  // namespace im2col
