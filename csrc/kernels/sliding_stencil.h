// The depthwise microkernel for the common square windows, with groups along the lanes. It slides
// along rows, so it loads a column of inputs once for all the windows that hold it. It sums in the
// general stencil's order.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/stencil.h"

namespace im2col {
namespace {

constexpr Real kZeros[kLanes] = {};

// Slides along kRows rows of outputs, for one vector of groups.
template <int kTaps, int kStride, int kRows, bool kWhole>
void slide_rows(const Stencil& s, Index group, Index first_row, const Finish* ending_with) {
  const bool finishes = ending_with != nullptr;
  const Finish finish = finishes ? *ending_with : Finish{};
  Real* const output = s.output;
  constexpr int kInputs = (kRows - 1) * kStride + kTaps, kOpen = ceil_div(kTaps, kStride);
  const Index lanes = kWhole ? kLanes : min(s.groups - group, kLanes),
              row_step = s.y.step / kStride;
  const auto get = [&](const Real* from)
                       IM2COL_LAMBDA { return kWhole ? load(from) : load_first(from, lanes); };
  // Those that do not fit in registers lie side by side, at fixed offsets.
  Vec weights[kTaps][kTaps];
  unroll<kTaps * kTaps>([&](auto t) IM2COL_LAMBDA {
    weights[t % kTaps][t / kTaps] = load(s.weights + t * s.x.weight_step + group);
  });
  const Vec bias = load(s.bias + group);
  const Real* origin = s.input + group + first_row * s.y.step;
  const auto top = static_cast<std::uint64_t>(s.y.first + first_row * kStride);
  const std::uint64_t height = s.y.end, width = s.x.end;
  const std::uint64_t unpadded_width = top < height && top + kInputs <= height ? width : 0;
  const Index step = s.x.step / kStride, y_step = s.y.output_step, x_step = s.x.output_step;

  // It fetches for the pass after next, since whole rows can be more than L2 holds.
  const Index later = group + 2 * kLineReals, passes_end = round_up(s.groups, kLineReals);
  const auto distance = [&](Index row) {
    return s.looks_ahead ? later % passes_end - group + (later >= passes_end) * kRows * row : 0;
  };
  const Index ahead = distance(s.y.step);
  const Real* later_output = output + distance(y_step);

  // The sums of the windows that have begun, the next to end first.
  Vec open[kOpen][kRows] = {};
  std::uint64_t column = s.x.first;
  // Adds the next column, which is this tap of the first window, and an earlier one of the others.
  const auto add_column = [&](auto tap) IM2COL_LAMBDA {
    constexpr int kTap = tap;
    Vec inputs[kInputs];
    const auto load_column = [&](auto is_inside) IM2COL_LAMBDA {
      const Real* from = origin;
      unroll<kInputs>([&](auto i) IM2COL_LAMBDA {
        inputs[i] = get(is_inside(top + i) ? from : kZeros);
        if (i >= kTaps - kStride) __builtin_prefetch(from + ahead, 0, 2);
        from += row_step;
      });
    };
    if (column < unpadded_width) [[likely]] {
      load_column([](std::uint64_t) IM2COL_LAMBDA { return true; });
    } else {
      const std::uint64_t rows = column < width ? height : 0;
      load_column([&](std::uint64_t row) IM2COL_LAMBDA { return row < rows; });
    }
    ++column;
    origin += step;
    const Vec(*taps)[kTaps] = weights;
    if constexpr (kTaps > 3) keep_in_register(taps);  // or they would push out the sums
#pragma GCC unroll 8
    for (int i = 0; i < kTaps; ++i) {
#pragma GCC unroll 8
      for (int window = 0; window <= kTap / kStride; ++window) {
        Vec weight = taps[kTap - window * kStride][i];
        if constexpr (kTaps > 3 && kRows > 1) weight = loaded_once(weight);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r)
          open[window][r] = fma(inputs[r * kStride + i], weight, open[window][r]);
      }
    }
  };
  unroll<kTaps - kStride>(add_column);
  Index offset = first_row * y_step + group;
  for (Index left = s.x.outputs; left > 0; --left, offset += x_step) {
    unroll<kStride>([&](auto i) IM2COL_LAMBDA {
      add_column(std::integral_constant<int, kTaps - kStride + i>{});
    });
    Vec sums[kRows][1];
    unroll<kRows>([&](auto r) IM2COL_LAMBDA {
      sums[r][0] = open[0][r] + bias;
      unroll<kOpen - 1>([&](auto i) IM2COL_LAMBDA { open[i][r] = open[i + 1][r]; });
      open[kOpen - 1][r] = Vec{};
      __builtin_prefetch(later_output + offset + r * y_step, 1, 2);
    });
    if (finishes) finish.apply(sums, group, offset, y_step, lanes);
    unroll<kRows>([&](auto r) IM2COL_LAMBDA {
      Real* to = output + offset + r * y_step;
      kWhole ? store(to, sums[r][0]) : store_first(to, sums[r][0], lanes);
    });
  }
}

template <int kTaps, int kStride, int kTall>
void slide_windows(const Stencil& s, const Finish* finish) {
  for (Index row = 0; row < s.y.outputs;) {
    const bool tall = s.y.outputs - row >= kTall;
    const Index whole = s.groups / kLanes * kLanes;
    for (Index group = 0; group < whole; group += kLanes) {
      (tall ? slide_rows<kTaps, kStride, kTall, true>
            : slide_rows<kTaps, kStride, 1, kTaps == 3>)(s, group, row, finish);
    }
    for (const Index end = row + (tall ? kTall : 1); row < end; ++row) {
      if (whole < s.groups) slide_rows<kTaps, kStride, 1, false>(s, whole, row, finish);
    }
  }
}

// For the windows that `Schedule::slides` admits. `finish` may be null.
void run_sliding_stencil(const Stencil& s, const Finish* finish) {
  constexpr int kTall = kAccumulators / 6, kShort = kAccumulators / 12;
  const bool strided = s.x.stride == 2;
  if constexpr (sizeof(Real) == 4) {
    if constexpr (kPanelVectors == 4) {
      if (s.x.kernel == 7) return slide_windows<7, 1, kShort>(s, finish);
    }
    if (s.x.kernel == 5)
      return (strided ? slide_windows<5, 2, kShort> : slide_windows<5, 1, kTall>)(s, finish);
  }
  (strided ? slide_windows<3, 2, kShort> : slide_windows<3, 1, kTall>)(s, finish);
}

}  // namespace
}  // namespace im2col
