// Winograd tiles that are exact in integers. Inputs and weights are transformed into 16 bits, and
// the rest wraps around in 32. There, dividing by an odd number is multiplying by its inverse. An
// even divisor cannot be undone, so the sums come out shifted left, and must have room for that.
#pragma once

#include "plan/tiles.h"

namespace im2col {

// By the number of inputs from 4. Small entries leave room in 16 bits, and points that differ by
// odd fractions keep the shift small.
constexpr TilePoints kIntegerPoints[] = {
    {1, {{1}, {-1}, {0}}},
    {0, {{1}, {-1}, {2}, {0}}},
    {0, {{1}, {-1}, {2}, {-1, 2}, {0}}},
    {},
    {3, {{1}, {-1}, {2}, {-2}, {1, 2}, {-1, 2}, {0}}},
};

constexpr WinogradMatrices integer_matrices(Tile tile) {
  return undivided_matrices(tile, kIntegerPoints[tile.inputs - 4]);
}

constexpr int output_shift(Tile tile) {
  int shift = 0;
  for (int p = 0; tile.kind == TileKind::kWinograd && p < tile.inputs; ++p)
    shift = max(shift, __builtin_ctzll(static_cast<Index>(integer_matrices(tile).divisor[p])));
  return shift;
}

// 2^shift / divisor, modulo 2^32.
constexpr std::uint32_t point_factor(Tile tile, int point) {
  const auto divisor = static_cast<Index>(integer_matrices(tile).divisor[point]);
  const int twos = __builtin_ctzll(divisor);
  const auto odd = static_cast<std::uint32_t>(divisor >> twos);
  std::uint32_t inverse = 1;
  while (inverse * odd != 1) inverse *= 2 - inverse * odd;  // Newton's method
  return inverse << (output_shift(tile) - twos);
}

// The largest magnitude that a map along both axes can make of values from 0 to 1, or from -1 to 1.
constexpr Index largest_gain(Tile y, Tile x, WinogradMatrices::Map map, bool of_signed) {
  const auto matrices = [](Tile tile) {
    return tile.kind == TileKind::kNone ? WinogradMatrices{.input = {{1}}, .weight = {{1}}}
                                        : integer_matrices(tile);
  };
  struct Row {
    double sum = 0, size = 0;
    constexpr explicit Row(const double (&entries)[WinogradMatrices::kMaxInputs]) {
      for (double entry : entries) sum += entry, size += entry < 0 ? -entry : entry;
    }
  };
  const WinogradMatrices down = matrices(y), across = matrices(x);
  Index largest = 0;
  for (int i = 0; i < y.inputs; ++i) {
    for (int j = 0; j < x.inputs; ++j) {
      const Row a((down.*map)[i]), b((across.*map)[j]);
      const auto size = static_cast<Index>(a.size * b.size),
                 sum = static_cast<Index>(a.sum * b.sum);
      largest = max(largest, of_signed ? size : (size + max(sum, -sum)) / 2);
    }
  }
  return largest;
}

// The most terms, of a uint8 times a weight, that this pair of tiles sums exactly. It may be none.
constexpr Index max_exact_terms(Tile y, Tile x, Index largest_weight) {
  if (y.kind == TileKind::kDft || x.kind == TileKind::kDft ||
      255 * largest_gain(y, x, &WinogradMatrices::input, false) > INT16_MAX ||
      largest_weight * largest_gain(y, x, &WinogradMatrices::weight, true) > INT16_MAX) {
    return 0;
  }
  return (INT32_MAX >> (output_shift(y) + output_shift(x))) / (255 * largest_weight);
}

}  // namespace im2col
