// The arithmetic of a convolution: which tiles it uses and in what blocks it sums. This alone
// decides the bits of the result, so it never depends on threads or on memory layouts.
#pragma once

#include <string>

#include "plan/cpu.h"
#include "plan/geometry.h"
#include "plan/tiles.h"

namespace im2col {

// How tiles cover one axis. The kernel is cut into slices of `taps` taps, one stride apart: the
// phases of a strided kernel and the segments of a long one. Each slice adds channels to the GEMM.
struct AxisTiling {
  int tile = kNoTile;
  Index taps = 1;
  Index outputs = 1;
  Index points = 1;
  Index slices = 1;
  Index full_slices = 1;  // the others lack the last tap, so they skip the last point
  Index spacing = 1;      // between a tile's outputs: dilation d gives d interleaved problems

  IM2COL_INLINE Index inputs() const { return outputs + taps - 1; }
  IM2COL_INLINE Index first_tap(Index slice, const Axis& axis) const {
    return slice % axis.stride + slice / axis.stride * axis.stride * taps;
  }
  // The taps that the slices span, with the zeros that fill the short ones.
  IM2COL_INLINE Index padded_kernel(const Axis& axis) const {
    return first_tap(slices - 1, axis) + (taps - 1) * axis.stride + 1;
  }
  // The input positions that one tile spans, in steps of the dilation.
  IM2COL_INLINE Index span(const Axis& axis) const {
    return (outputs - 1) * axis.stride + padded_kernel(axis);
  }
  bool operator==(const AxisTiling&) const = default;
};

// With no more positions than this, reading the weights takes most of the time.
constexpr Index kMaxShortPositions = 32;

// Blocks of a sum that are added one by one. A longer sum has several such stretches.
constexpr Index kBlocksInStretch = 32;

// How an output's plain sum is made.
enum class Sum {
  kProducts,     // by the GEMM
  kBfloat16,     // by the GEMM, from pairs of channels that are rounded to bfloat16
  kInt8,         // by the GEMM, from words of int8 channels
  kStencil,      // by the depthwise kernel: column by column of the window
  kByteStencil,  // by the int8 depthwise kernel
  kDots,         // with the terms along the lanes, for a few positions
};

struct Algorithm {
  AxisTiling y;
  AxisTiling x;
  Index sum_block = 0;          // KC: products that are summed from zero before they join the total
  Index chunk_channels = 0;     // channels whose transformed weights are packed together
  Index block_rows = 0;         // MC, if a benchmark sets it; the schedule chooses otherwise
  bool taps_outermost = false;  // the plain sum runs over y, x, channel, and not channel, y, x
  Sum sum = Sum::kProducts;
  Index word_channels = 1;       // int8: channels that a 32-bit word has room for
  Index output_shift = 0;        // int8 tiles give their sums shifted left by so many bits
  Index word_taps = 1;           // int8: neighbouring taps share a word, if the channels leave room
  bool folds_weights = false;    // words of two are packed as bytes, and the GEMM widens them
  bool centres_weights = false;  // words of two have room to subtract the zero points
  bool words_down = false;   // the byte stencil's taps that share a word lie in a column, not a row
  bool packs_ahead = false;  // the whole weight is packed first, and not a chunk at a time

  IM2COL_INLINE bool int8() const { return sum == Sum::kInt8 || sum == Sum::kByteStencil; }
  IM2COL_INLINE bool tiled() const { return y.tile != kNoTile || x.tile != kNoTile; }
  IM2COL_INLINE Index points() const { return y.points * x.points; }
  IM2COL_INLINE Index slices() const { return y.slices * x.slices; }
  bool operator==(const Algorithm&) const = default;
};

// The byte stencil's kernel, in words. Each of its lines reads one zipped line of the input.
struct WordWindow {
  Index lines;
  Index columns;
  Index step;          // input positions between the items of a zipped line
  Index column_items;  // between columns
  Index output_items;

  WordWindow(const Geometry& geometry, const Algorithm& algorithm);
  IM2COL_INLINE Index terms() const { return lines * columns; }
  IM2COL_INLINE Index rows() const { return 2 * terms() + 2; }  // of the packed weight
  IM2COL_INLINE Index items(Index outputs) const {
    return (outputs - 1) * output_items + (columns - 1) * column_items + 1;
  }
};

// What the caller asks for: one of these two, or `force_tiles`.
constexpr Index kAutoAlgorithm = 0;
constexpr Index kIm2colAlgorithm = 1;
constexpr Index force_tiles(int y_tile, int x_tile) { return 1 + y_tile * kTileCount + x_tile; }

// For an int8 dot product that adds each two products in 16 bits.
struct WeightSurvey {
  bool all_small = false;         // within -64 to 64, so that it cannot saturate
  int large_pairs_percent = 100;  // that could make it. From a sample, so only a guide to speed.
  bool operator==(const WeightSurvey&) const = default;
};

struct Request {
  Index algorithm = kAutoAlgorithm;
  bool frozen = false;      // packed weights outlive the call
  bool bfloat16 = false;    // the factors are bfloat16, or may be rounded to it
  bool evicted = false;     // other layers push the packed weight out of the caches between calls
  bool drops_taps = false;  // then what is left of a filter is no longer one run of the weight
  bool weight_zero_points = false;  // int8: some are not zero
  WeightSurvey weights;
  bool has_input = false;  // its values can be read. Only the schedule may follow them.
  bool operator==(const Request&) const = default;
};

IM2COL_INLINE Request make_request(Dtype dtype, Index algorithm, bool fast_math,
                                   bool frozen = false) {
  return {algorithm, frozen, dtype == Dtype::kBfloat16 || (fast_math && dtype == Dtype::kFloat32)};
}

// The planner: a pure function.
Algorithm choose_algorithm(const Geometry& geometry, const Cpu& cpu, Request request);

// The same for the gradient of the weight, where the GEMM sums over positions.
Algorithm choose_gradient_algorithm(const Geometry& geometry, const Cpu& cpu, Index request);

// In int8 the GEMM's elements are 32-bit words of several channels. This counts those instead.
Geometry in_words(const Geometry& geometry, Index word_channels);

// The terms of such a sum, once each word holds `word_taps` neighbouring taps.
IM2COL_INLINE Index joined_depth(const Geometry& words, const Algorithm& algorithm) {
  return words.channels * words.y.kernel * ceil_div(words.x.kernel, algorithm.word_taps);
}

// Whether the byte stencil takes this layer, with a group for each filter.
bool suits_byte_stencil(const Geometry& geometry, const Cpu& cpu);

// Integer sums have the same bits in any order, so this choice may follow the layouts. Without
// tiles, filters lie along the lanes if taps are outermost, and positions if not.
struct Layouts;
Algorithm choose_int8_algorithm(const Geometry& geometry, const Cpu& cpu, const Layouts& layouts,
                                Request request);

// Tiles along one axis, counting the partial ones.
Index tile_count(const Axis& axis, const AxisTiling& tiling);

double multiplications(const Geometry& geometry, const Algorithm& algorithm);

std::string describe(const Algorithm& algorithm);

}  // namespace im2col
