// The depthwise microkernel for windows of one row, with positions along the lanes. A register tile
// is several vectors along the row. Only tiles at its ends need masks.
#pragma once

#include "kernels/stencil.h"

namespace im2col {
namespace {

// Adds one row's taps to the outputs from `column` on.
template <int kStep, bool kInside, int kVectors>
IM2COL_INLINE void add_row_taps(const StencilAxis& x, const Real* input, const Real* weights,
                                Index column, Vec (&sums)[kVectors]) {
  input += column * kStep;
  for (Index tap = 0; tap < x.kernel;) {
    const Index base = x.taps[tap], position = x.first + column * kStep + tap * x.dilation;
#ifdef IM2COL_TWO_SOURCE_PERMUTE
    // A vector at each tap would straddle two cache lines, which costs more than shifting.
    if constexpr (kStep == 1) {
      Vec window[kVectors + 1];
      unroll<kVectors + 1>([&](auto i) IM2COL_LAMBDA {
        const Real* from = input + base + i * kLanes;
        const Index first = position + i * kLanes;
        window[i] = kInside && i < kVectors
                        ? load(from)
                        : load_masked(from, lanes_between(clamp(-first, 0, kLanes),
                                                          clamp(x.end - first, 0, kLanes)));
      });
      for (Index shift = 0; shift >= 0 && shift <= kLanes;
           shift = ++tap < x.kernel ? x.taps[tap] - base : -1) {
        const Bits lanes = lane_numbers() + static_cast<Lane>(shift);
        unroll<kVectors>([&](auto i) IM2COL_LAMBDA {
          sums[i] = fma(permute(window[i], window[i + 1], lanes), splat(weights[tap]), sums[i]);
        });
      }
      continue;
    }
#endif
    // At stride 2, neighbouring taps share their loads.
    if (kInside && kStep == 2 && tap + 1 < x.kernel && x.taps[tap + 1] == base + 1) {
      unroll<kVectors>([&](auto i) IM2COL_LAMBDA {
        const Real* from = input + base + 2 * i * kLanes;
        const Vec low = load(from), high = load(from + kLanes);
        sums[i] = fma(shuffle<alternate<1, 0>>(low, high), splat(weights[tap]), sums[i]);
        sums[i] = fma(shuffle<alternate<1, 1>>(low, high), splat(weights[tap + 1]), sums[i]);
      });
      tap += 2;
      continue;
    }
    unroll<kVectors>([&](auto i) IM2COL_LAMBDA {
      const Real* from = input + base + i * kStep * kLanes;
      PositionLanes<kStep> along;
      if (kInside) {
        sums[i] = fma(load_spaced<kStep>(from, kLanes), splat(weights[tap]), sums[i]);
      } else {
        along.select(position + i * kStep * kLanes, x.end,
                     min(x.outputs - column - i * kLanes, kLanes));
        sums[i] = fma(along.input(from), splat(weights[tap]), sums[i]);
      }
    });
    ++tap;
  }
}

template <int kStep>
void run_row_stencil(const Stencil& stencil) {
  constexpr Index kAhead = 32 * kLineReals;
  const Stencil s = stencil;
  const StencilAxis& x = s.x;
  const Index begin = ceil_div(max(-x.first, 0), kStep);
  const Index end = min(ceil_div(x.end - x.first - (x.kernel - 1) * x.dilation, kStep), x.outputs);
  for (Index group = 0; group < s.groups; ++group) {
    const Real* weights = s.weights + group * x.kernel;
    const Vec bias = splat(s.bias[group]);
    for (Index row = 0; row < s.y.outputs; ++row) {
      const Real* input = s.input + group * s.input_group + row * s.y.step;
      Real* output = s.output + group * s.output_group + row * s.y.output_step;
      Index column = 0;
      const auto run = [&]<bool kInside, int kVectors>(Index count) IM2COL_LAMBDA {
        for (int i = 0; i < kVectors * kLanes; i += kLineReals) {
          __builtin_prefetch(output + column + i + kAhead, 1, 2);
          unroll<kStep>([&](auto j) IM2COL_LAMBDA {
            __builtin_prefetch(input + (column + i + kAhead) * kStep + j * kLineReals, 0, 2);
          });
        }
        Vec sums[kVectors] = {};
        add_row_taps<kStep, kInside>(x, input, weights, column, sums);
        unroll<kVectors>([&](auto i) IM2COL_LAMBDA {
          Real* to = output + column + i * kLanes;
          kInside ? store(to, sums[i] + bias)
                  : store_first(to, sums[i] + bias, clamp(count - i * kLanes, 0, kLanes));
        });
        column += count;
      };
      while (column < x.outputs) {
        // A long row's stores are brought in step with the cache's lines.
        const Index left = x.outputs - column,
                    skew = left > 16 * kLanes ? reinterpret_cast<std::uintptr_t>(output + column) /
                                                    sizeof(Real) % kLanes
                                              : 0;
        const Index inside = column >= begin && skew == 0 ? end - column : 0;
        if (inside >= 8 * kLanes) {
          run.template operator()<true, 8>(8 * kLanes);
        } else if (inside >= 4 * kLanes) {
          run.template operator()<true, 4>(4 * kLanes);
        } else if ((kLanes < kLineReals || kStep == 2) && inside >= kLanes) {
          run.template operator()<true, 1>(kLanes);
        } else if (kLanes == kLineReals && kStep == 2) {  // its masks cost too much to waste
          run.template operator()<false, 1>(min(left, kLanes - skew));
        } else if (kLanes == kLineReals && left > 2 * kLanes) {
          run.template operator()<false, 4>(min(left, 4 * kLanes - skew));
        } else {
          run.template operator()<false, 2>(min(left, 2 * kLanes - skew));
        }
      }
    }
  }
}

}  // namespace
}  // namespace im2col
