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

// A dilated axis at stride 1 is so many interleaved, undilated ones. This is one of them.
StencilAxis residue_of(StencilAxis axis, Index residue) {
  const Index d = axis.dilation, position = axis.first + residue;
  axis.first = floor_div(position, d);
  axis.end = ceil_div(axis.end - (position - axis.first * d), d);
  axis.outputs = ceil_div(axis.outputs - residue, d);
  axis.step *= d, axis.output_step *= d, axis.dilation = 1;
  return axis;
}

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
  bool looks_ahead;  // each tile prefetches for a later one
};

// Calls body(stencil, offset of its input, offset of its output), with this axis undilated.
template <class Body>
IM2COL_INLINE void for_each_residue(Stencil s, StencilAxis Stencil::* of, bool splits, Body body) {
  const StencilAxis axis = s.*of;
  for (Index residue = 0; residue < (splits ? min(axis.dilation, axis.outputs) : 1); ++residue) {
    if (splits) s.*of = residue_of(axis, residue);
    body(s, residue * axis.step, residue * axis.output_step);
  }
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

  // It never skips a vector, or an infinite weight's result would follow where the vectors start.
  IM2COL_INLINE bool select(Index position, Index end, Index lanes) {
    const Index low = max(-position, 0), high = min(end - position, (lanes - 1) * kStep + 1);
    unroll<kStep>([&](auto i) IM2COL_LAMBDA {
      masks[i] =
          lanes_between(clamp(low - i * kLanes, 0, kLanes), clamp(high - i * kLanes, 0, kLanes));
    });
    return true;
  }
  IM2COL_INLINE Vec input(const Real* from) const {
    if (kStep == 1) return load_masked(from, masks[0]);
    touch(from + kLanes);
    return shuffle<alternate<1, 0>>(load_masked(from, masks[0]),
                                    load_masked(from + kLanes, masks[kStep - 1]));
  }
  IM2COL_INLINE static Vec parameter(const Real* from) { return splat(*from); }
};

// The inputs and outputs of a later tile than that at `column`. Unless it is inlined, gcc 12 drops
// the call as having no effect.
IM2COL_INLINE void prefetch_tile(const Stencil& s, const Real* window, const Real* output,
                                 Index column, Index rows, bool by_position) {
  const StencilAxis &y = s.y, &x = s.x;
  const Index columns = by_position ? x.stride : min(x.stride, x.kernel);
  // With groups along the lanes, the tile below can be more than L2 away.
  const Index ahead = by_position ? x.outputs : min(x.outputs, 3);
  const bool wraps = column + ahead >= x.outputs;
  const Index down = wraps * rows, along = ahead - wraps * x.outputs;
  window += down * y.step + along * x.step + y.taps[y.kernel - min(y.stride, y.kernel)];
  output += down * y.output_step + along * x.output_step;
  const auto fetch = [&](const Real* first, Index step) IM2COL_LAMBDA {
    for (Index row = 0; row < rows; ++row, first += step)
      __builtin_prefetch(first, 0, 2), keep_in_register(first);
  };
  fetch(output, y.output_step);
  for (Index tap = 0; tap < min(y.stride, y.kernel); ++tap) {
    for (Index i = 0; i < columns; ++i)
      fetch(window + y.taps[tap] + (by_position ? i * kLanes : x.taps[x.kernel - 1 - i]), y.step);
  }
}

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
    Real* to =
        s.output + group * s.output_group + first_row * y.output_step + column * x.output_step;
    if (s.looks_ahead) prefetch_tile(s, window, to, column, kRows, kByPosition);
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
            touch(from);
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
        add_all.template operator()<7>(), add_all.template operator()<5>();
        if constexpr (kStride == 2) add_all.template operator()<4>();
        add_all.template operator()<3>();
      }
      add_all.template operator()<1>();
    }
    const Vec bias = Along::parameter(s.bias + group);
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      touch(to);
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
    const Index height = s.y.step % kPageFloats == 0 && s.y.kernel <= 3 && rows > 8
                             ? 4
                             : even_piece(rows, kStencilRows);
    // Each height is a lot of code, so only the commonest kind of tile has them all.
    if constexpr (Along::kPositions == 1 && kStride == 1) {
      if (height == 5) return run_stencil_tiles<Along, kStride, 5>(s);
      if (height == 6) return run_stencil_tiles<Along, kStride, 6>(s);
    }
    if (height == 7) return run_stencil_tiles<Along, kStride, 7>(s);
    if (height == 8 || (height == 6 && rows > 12))
      return run_stencil_tiles<Along, kStride, kStencilRows>(s);
    run_stencil_tiles<Along, kStride, 4>(s);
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

}  // namespace
}  // namespace im2col
