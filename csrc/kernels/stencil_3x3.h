// A 3x3 window has too few FMAs to hide the general stencil's bookkeeping. These kernels keep its
// weights in registers, and sum in the same order.
#pragma once

#include "kernels/epilogue.h"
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

constexpr Real kZeros[kLanes] = {};

// Slides along kRows rows of outputs, for one vector of groups. Each column of inputs ends one
// window, continues the next and starts a third.
template <int kStride, int kRows, bool kWhole>
void slide_3x3(const Stencil& s, Index group, Index first_row, const Finish* ending_with) {
  const bool finishes = ending_with != nullptr;
  const Finish finish = finishes ? *ending_with : Finish{};
  Real* const output = s.output;
  constexpr int kInputs = (kRows - 1) * kStride + 3;
  const Index lanes = kWhole ? kLanes : s.groups - group, row_step = s.y.step / kStride;
  const auto get = [&](const Real* from)
                       IM2COL_LAMBDA { return kWhole ? load(from) : load_first(from, lanes); };
  Vec weights[3][3];
  unroll<9>([&](auto t) IM2COL_LAMBDA {
    weights[t % 3][t / 3] = load(s.weights + t * s.x.weight_step + group);
  });
  const Vec bias = load(s.bias + group);
  const Real* origin = s.input + group + first_row * s.y.step;
  const auto top = static_cast<std::uint64_t>(s.y.first + first_row * kStride);
  const std::uint64_t height = s.y.end, width = s.x.end;
  const Index step = s.x.step / kStride, y_step = s.y.output_step, x_step = s.x.output_step;

  // It fetches for the pass after next, since whole rows can be more than L2 holds.
  const Index later = group + 2 * kLineReals, passes_end = round_up(s.groups, kLineReals);
  const auto distance = [&](Index row) {
    return s.looks_ahead ? later % passes_end - group + (later >= passes_end) * kRows * row : 0;
  };
  const Index ahead = distance(s.y.step);
  const Real* later_output = output + distance(y_step);

  std::uint64_t column = s.x.first;
  Vec inputs[kInputs], ending[kRows], begun[kRows];
  const auto next_column = [&]() IM2COL_LAMBDA {
    const std::uint64_t rows = column++ < width ? height : 0;
    const Real* from = origin;
    unroll<kInputs>([&](auto i) IM2COL_LAMBDA {
      inputs[i] = get(top + i < rows ? from : kZeros);
      if (i >= 3 - kStride) __builtin_prefetch(from + ahead, 0, 2);
      from += row_step;
    });
    origin += step;
  };
  const auto add = [&](Vec sum, int row, int tap) IM2COL_LAMBDA {
    unroll<3>([&](auto i)
                  IM2COL_LAMBDA { sum = fma(inputs[row * kStride + i], weights[tap][i], sum); });
    return sum;
  };
  const auto middle = [&]() IM2COL_LAMBDA {
    unroll<kRows>([&](auto r) IM2COL_LAMBDA { ending[r] = add(begun[r], r, 1); });
  };
  const auto begin = [&]() IM2COL_LAMBDA {
    unroll<kRows>([&](auto r) IM2COL_LAMBDA { begun[r] = add(Vec{}, r, 0); });
  };
  next_column(), begin();
  if (kStride == 1) next_column(), middle(), begin();
  Index offset = first_row * y_step + group;
  for (Index left = s.x.outputs; left > 0; --left, offset += x_step) {
    if (kStride == 2) next_column(), middle();
    next_column();
    Vec sums[kRows][1];
    unroll<kRows>([&](auto r) IM2COL_LAMBDA {
      sums[r][0] = add(ending[r], r, 2) + bias;
      __builtin_prefetch(later_output + offset + r * y_step, 1, 2);
    });
    if (finishes) finish.apply(sums, group, offset, y_step, lanes);
    unroll<kRows>([&](auto r) IM2COL_LAMBDA {
      Real* to = output + offset + r * y_step;
      kWhole ? store(to, sums[r][0]) : store_first(to, sums[r][0], lanes);
    });
    if (kStride == 1) middle();
    begin();
  }
}

// `finish` may be null.
template <int kStride>
void run_3x3_by_group(const Stencil& s, const Finish* finish) {
  constexpr int kTall = kAccumulators / 6 / kStride;
  for (Index row = 0; row < s.y.outputs;) {
    const bool tall = s.y.outputs - row >= kTall;
    const Index whole = s.groups / kLanes * kLanes;
    for (Index group = 0; group < whole; group += kLanes) {
      (tall ? slide_3x3<kStride, kTall, true> : slide_3x3<kStride, 1, true>)(s, group, row, finish);
    }
    for (const Index end = row + (tall ? kTall : 1); row < end; ++row) {
      if (whole < s.groups) slide_3x3<kStride, 1, false>(s, whole, row, finish);
    }
  }
}

}  // namespace
}  // namespace im2col
