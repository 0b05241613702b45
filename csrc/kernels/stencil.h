// The depthwise microkernel. A register tile is a column of output vectors, and each input vector
// is loaded once for all the taps above each other that read it. Padding is skipped or masked, so
// the input is usually read where it lies.
//
// Each output sums its window column by column, whatever lies along the lanes.
#pragma once

#include "kernels/copy.h"

namespace im2col {
namespace {

// One axis of a window. Tap t of output j reads position first + j * stride + t * dilation, which
// lies at j * step + taps[t] from the origin. Positions outside [0, end) are zeros.
struct StencilAxis {
  Index outputs;
  Index kernel;
  Index first;
  Index stride;
  Index dilation;
  Index end;
  Index step;
  const Index* taps;
  Index weight_step;
  Index output_step;
};

struct Stencil {
  StencilAxis y;
  StencilAxis x;
  const Real* input;
  const Real* weights;
  const Real* bias;
  Real* output;
  // Groups lie along the lanes, or else these strides apart.
  Index groups;
  Index input_group;
  Index output_group;
};

// With groups along the lanes, a tile is at one x.
struct GroupLanes {
  static constexpr Index kPositions = 1, kGroups = kLanes;
  Mask mask;

  IM2COL_INLINE bool select(Index position, Index end, Index lanes) {
    mask = lanes_between(0, lanes);
    return position >= 0 && position < end;
  }
  IM2COL_INLINE Vec input(const Real* from) const { return load_masked(from, mask); }
  IM2COL_INLINE static Vec parameter(const Real* from) { return load(from); }
};

template <int kStep>
struct PositionLanes {
  static constexpr Index kPositions = kLanes, kGroups = 1;
  Mask masks[kStep];

  IM2COL_INLINE bool select(Index position, Index end, Index lanes) {
    const Index low = max(-position, 0), high = min(end - position, (lanes - 1) * kStep + 1);
    unroll<kStep>([&](auto i) IM2COL_LAMBDA {
      masks[i] =
          lanes_between(clamp(low - i * kLanes, 0, kLanes), clamp(high - i * kLanes, 0, kLanes));
    });
    return low < high;
  }
  IM2COL_INLINE Vec input(const Real* from) const {
    if (kStep == 1) return load_masked(from, masks[0]);
    return shuffle<alternate<1, 0>>(load_masked(from, masks[0]),
                                    load_masked(from + kLanes, masks[kStep - 1]));
  }
  IM2COL_INLINE static Vec parameter(const Real* from) { return splat(*from); }
};

// Rows [first_row, first_row + kRows) of the outputs. A kStride of 0 shares no loads between rows,
// and takes any stride and dilation.
template <class Along, int kStride, int kRows>
void run_stencil_rows(const Stencil& stencil, Index first_row) {
  const Stencil& s = stencil;
  const StencilAxis y = s.y, x = s.x;
  constexpr bool kByPosition = Along::kPositions > 1;
  const Index top = y.first + first_row * y.stride;
  const Index row_step = kStride > 0 ? y.step / kStride : y.step,
              advance = kStride > 0 ? 1 : y.stride;
  for (Index group = 0; group < s.groups; group += Along::kGroups) {
    const Real* group_weights = s.weights + (kByPosition ? group * y.kernel * x.kernel : group);
    for (Index column = 0; column < x.outputs; column += Along::kPositions) {
      const Index lanes = min(kByPosition ? x.outputs - column : s.groups - group, kLanes);
      const Real* window = s.input + group * s.input_group + first_row * y.step + column * x.step;
      Vec sums[kRows] = {};
      for (Index x_tap = 0; x_tap < x.kernel; ++x_tap) {
        Along along;
        if (!along.select(x.first + column * x.stride + x_tap * x.dilation, x.end, lanes)) continue;
        Index y_tap = 0;
        const auto add_taps = [&]<int kTaps>() IM2COL_LAMBDA {
          constexpr int kShift = max(kStride, 1);
          Vec weights[kTaps];
          unroll<kTaps>([&](auto t) IM2COL_LAMBDA {
            weights[t] = Along::parameter(group_weights + (y_tap + t) * y.weight_step +
                                          x_tap * x.weight_step);
          });
          const Real* from = window + x.taps[x_tap] + y.taps[y_tap];
          std::uint64_t row = top + y_tap * y.dilation;
          unroll<(kRows - 1) * kShift + kTaps>([&](auto i) IM2COL_LAMBDA {
            if (i % kShift < kTaps && row < static_cast<std::uint64_t>(y.end)) [[likely]] {
              const Vec v = along.input(from);
              unroll<kTaps>([&](auto t) IM2COL_LAMBDA {
                constexpr int kRow = (i - t) / kShift;
                if constexpr (i >= t && (i - t) % kShift == 0 && kRow < kRows)
                  sums[kRow] = fma(v, weights[t], sums[kRow]);
              });
            }
            from += row_step, row += advance;
          });
          y_tap += kTaps;
        };
        while (y_tap < y.kernel) {
          if constexpr (kStride > 0) {
            if (y.kernel - y_tap >= 4) {
              add_taps.template operator()<4>();
              continue;
            }
            if (y.kernel - y_tap == 3) {
              add_taps.template operator()<3>();
              break;
            }
          }
          add_taps.template operator()<1>();
        }
      }
      const Vec bias = Along::parameter(s.bias + group);
      Real* to =
          s.output + group * s.output_group + first_row * y.output_step + column * x.output_step;
      unroll<kRows>([&](auto i) IM2COL_LAMBDA {
        store_first(to + i * y.output_step, sums[i] + bias, lanes);
      });
    }
  }
}

template <class Along>
void run_stencil(const Stencil& s, bool rows_are_even) {
  const auto run = [&]<int kStride, int... I>(std::integer_sequence<int, I...>) {
    constexpr void (*kByRows[])(const Stencil&,
                                Index) = {run_stencil_rows<Along, kStride, I + 1>...};
    for (Index row = 0, rows; row < s.y.outputs; row += rows) {
      rows = even_piece(s.y.outputs - row, kStencilRows);
      kByRows[rows - 1](s, row);
    }
  };
  const std::make_integer_sequence<int, kStencilRows> heights;
  const bool slides = rows_are_even && s.y.dilation == 1 && s.y.kernel > 2;
  if (slides && s.y.stride == 1) return run.template operator()<1>(heights);
  if (slides && s.y.stride == 2) return run.template operator()<2>(heights);
  run.template operator()<0>(heights);
}

}  // namespace
}  // namespace im2col
