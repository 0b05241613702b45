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

// Stops gcc 12 from working out every row's address ahead, and spilling them.
template <class T>
IM2COL_INLINE void keep_in_register(T& value) {
  asm("" : "+r"(value));
}

// With groups along the lanes, a tile is at one x.
struct GroupLanes {
  static constexpr Index kPositions = 1;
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
  static constexpr Index kPositions = kLanes;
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

// Tiles of kRows outputs; the last may overlap the one before. A kStride of 0 shares no loads
// between rows, and takes any stride and dilation.
template <class Along, int kStride, int kRows>
void run_stencil_tiles(const Stencil& stencil) {
  const Stencil s = stencil;
  const StencilAxis &y = s.y, &x = s.x;
  constexpr bool kByPosition = Along::kPositions > 1;
  constexpr int kShift = max(kStride, 1);
  const Index row_step = y.step / kShift, advance = kStride > 0 ? 1 : y.stride;
  const auto run_tile = [&](Index group, Index first_row, Index column) IM2COL_LAMBDA {
    const Index lanes = min(kByPosition ? x.outputs - column : s.groups - group, kLanes);
    const Real* filter = s.weights + (kByPosition ? group * y.kernel * x.kernel : group);
    const Real* window = s.input + group * s.input_group + first_row * y.step + column * x.step;
    const Index top = y.first + first_row * y.stride;
    Vec sums[kRows] = {};
    for (Index x_tap = 0; x_tap < x.kernel; ++x_tap) {
      Along along;
      if (!along.select(x.first + column * x.stride + x_tap * x.dilation, x.end, lanes)) continue;
      Index y_tap = 0;
      const auto add_taps = [&]<int kTaps>() IM2COL_LAMBDA {
        Vec weights[kTaps];
        unroll<kTaps>([&](auto t) IM2COL_LAMBDA {
          weights[t] =
              Along::parameter(filter + (y_tap + t) * y.weight_step + x_tap * x.weight_step);
        });
        const Real* from = window + x.taps[x_tap] + y.taps[y_tap];
        std::uint64_t row = top + y_tap * y.dilation;
        // Plain loops, since so many lambdas would double the time to compile.
#pragma GCC unroll 32
        for (int i = 0; i < (kRows - 1) * kShift + kTaps; ++i) {
          if (i % kShift < kTaps && row < static_cast<std::uint64_t>(y.end)) [[likely]] {
            const Vec v = along.input(from);
#pragma GCC unroll 8
            for (int r = 0; r < kRows; ++r) {
              const int tap = i - r * kShift;
              if (tap >= 0 && tap < kTaps) sums[r] = fma(v, weights[tap], sums[r]);
            }
          }
          from += row_step, row += advance;
          keep_in_register(from), keep_in_register(row);
        }
        y_tap += kTaps;
      };
      const auto add_all = [&]<int kTaps>() IM2COL_LAMBDA {
        while (y.kernel - y_tap >= kTaps) add_taps.template operator()<kTaps>();
      };
      if constexpr (kStride > 0) {
        add_all.template operator()<7>(), add_all.template operator()<5>(),
            add_all.template operator()<3>();
      }
      add_all.template operator()<1>();
    }
    const Vec bias = Along::parameter(s.bias + group);
    Real* to =
        s.output + group * s.output_group + first_row * y.output_step + column * x.output_step;
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      if (kByPosition && kStride == 0 && x.output_step == 2) {
        store_alternately(to, sums[i] + bias, lanes);
      } else {
        store_first(to, sums[i] + bias, lanes);
      }
      to += y.output_step;
      keep_in_register(to);
    });
  };
  // In the order of memory.
  for (Index plane = 0; plane < (kByPosition ? s.groups : 1); ++plane) {
    for (Index row = 0; row < y.outputs; row += kRows) {
      for (Index column = 0; column < x.outputs; column += Along::kPositions) {
        for (Index group = plane; group < (kByPosition ? plane + 1 : s.groups); group += kLanes) {
          run_tile(group, min(row, y.outputs - kRows), column);
        }
      }
    }
  }
}

template <class Along>
void run_stencil(const Stencil& s, bool rows_are_even) {
  const auto run = [&]<int kStride>() {
    const Index rows = s.y.outputs;
    if (rows < 4) return run_stencil_tiles<Along, kStride, 1>(s);
    // Rows a whole number of pages apart compete for the ways of one set of L1.
    if (rows < 7 || (s.y.step % kPageFloats == 0 && s.y.kernel <= 3 && rows > 16))
      return run_stencil_tiles<Along, kStride, 4>(s);
    if (round_up(rows, 7) < round_up(rows, 8)) return run_stencil_tiles<Along, kStride, 7>(s);
    run_stencil_tiles<Along, kStride, kStencilRows>(s);
  };
  const bool slides = rows_are_even && (Along::kPositions == 1 || s.x.output_step == 1) &&
                      s.y.dilation == 1 && s.y.kernel > 2;
  // Each pairing is a lot of code, and a stride along x alone is rare.
  if constexpr (!std::is_same_v<Along, PositionLanes<2>>) {
    if (slides && s.y.stride == 1) return run.template operator()<1>();
  }
  if (slides && s.y.stride == 2) return run.template operator()<2>();
  run.template operator()<0>();
}

constexpr int next_or_last(int lane) { return lane < kLanes - 1 ? lane + 1 : 2 * kLanes - 1; }

// A 3x3 window has too few FMAs to hide that kernel's bookkeeping. This one slides down a strip of
// the plane, with its weights, its masks and the window in registers.
template <int kStride>
void run_3x3_stencil(const Stencil& stencil) {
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
        constexpr int kOffsets[] = {0, kStride == 1 ? 1 : kLanes, kStride == 1 ? 2 : kLanes + 1};
        const Index end = min(x.end - position, (lanes - 1) * kStride + 3);
        Mask masks[3];
        unroll<3>([&](auto i) IM2COL_LAMBDA {
          masks[i] = lanes_between(clamp(-position - kOffsets[i], 0, kLanes),
                                   clamp(end - kOffsets[i], 0, kLanes));
        });
        const Real* from = origin + column * kStride;
        std::uint64_t row = y.first + first_row * kStride;
        Vec window[3][3] = {};
        const auto slide = [&]() IM2COL_LAMBDA {
          Vec v[3] = {};
          if (row < static_cast<std::uint64_t>(y.end)) [[likely]] {
            unroll<3>([&](auto i)
                          IM2COL_LAMBDA { v[i] = load_masked(from + kOffsets[i], masks[i]); });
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

// For an input of one row, a tile is several vectors along it. Only its ends need masks.
template <int kStep>
void run_row_stencil(const Stencil& stencil) {
  constexpr int kTileVectors = 4;
  const Stencil s = stencil;
  const StencilAxis& x = s.x;
  const Index begin = ceil_div(max(-x.first, 0), kStep);
  const Index end = min(ceil_div(x.end - x.first - (x.kernel - 1) * x.dilation, kStep), x.outputs);
  for (Index group = 0; group < s.groups; ++group) {
    const Real *input = s.input + group * s.input_group, *weights = s.weights + group * x.kernel;
    Real* output = s.output + group * s.output_group;
    const Vec bias = splat(s.bias[group]);
    for (Index column = 0; column < x.outputs;) {
      const auto run_inside = [&]<int kVectors>() IM2COL_LAMBDA {
        for (; column >= begin && column + kVectors * kLanes <= end; column += kVectors * kLanes) {
          Vec sums[kVectors] = {};
          for (Index tap = 0; tap < x.kernel; ++tap) {
            const Real* from = input + column * kStep + x.taps[tap];
            unroll<kVectors>([&](auto i) IM2COL_LAMBDA {
              sums[i] = fma(load_spaced<kStep>(from + i * kStep * kLanes, kLanes),
                            splat(weights[tap]), sums[i]);
            });
          }
          unroll<kVectors>(
              [&](auto i) IM2COL_LAMBDA { store(output + column + i * kLanes, sums[i] + bias); });
        }
      };
      run_inside.template operator()<kTileVectors>();
      run_inside.template operator()<1>();
      if (column == x.outputs) break;
      const Index lanes = min(x.outputs - column, kLanes);
      Vec sum{};
      for (Index tap = 0; tap < x.kernel; ++tap) {
        PositionLanes<kStep> along;
        if (!along.select(x.first + column * kStep + tap * x.dilation, x.end, lanes)) continue;
        sum = fma(along.input(input + column * kStep + x.taps[tap]), splat(weights[tap]), sum);
      }
      store_first(output + column, sum + bias, lanes);
      column += lanes;
    }
  }
}

}  // namespace
}  // namespace im2col
