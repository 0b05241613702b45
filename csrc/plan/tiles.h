// The tiles that save multiplications. A tile turns `inputs` neighbouring positions and `taps`
// weights into `inputs - taps + 1` outputs, with one multiplication for each of its points.
// Its last point is always the only one that needs no tap but the last.
#pragma once

#include <iterator>

#include "plan/arithmetic.h"

namespace im2col {

enum class TileKind { kNone, kWinograd, kDft };

struct Tile {
  TileKind kind;
  int inputs;
  int taps;  // 0: chosen for each layer

  // A DFT tile is a cyclic product of `inputs - 2` positions: two real bins, three real products
  // for each complex bin, and two products that undo the wrap-around of one output at each end.
  IM2COL_INLINE constexpr int points() const {
    return kind == TileKind::kDft ? 3 * (inputs - 2) / 2 + 1 : inputs;
  }
};

constexpr Tile kTiles[] = {
    {TileKind::kNone, 1, 1},     {TileKind::kWinograd, 4, 2}, {TileKind::kWinograd, 5, 2},
    {TileKind::kWinograd, 6, 2}, {TileKind::kWinograd, 8, 2}, {TileKind::kWinograd, 4, 3},
    {TileKind::kWinograd, 5, 3}, {TileKind::kWinograd, 6, 3}, {TileKind::kWinograd, 8, 3},
    {TileKind::kWinograd, 6, 4}, {TileKind::kWinograd, 8, 4}, {TileKind::kWinograd, 6, 5},
    {TileKind::kWinograd, 8, 5}, {TileKind::kDft, 10, 0},     {TileKind::kDft, 18, 0},
    {TileKind::kDft, 34, 0},
};
constexpr int kTileCount = std::size(kTiles);
constexpr int kNoTile = 0;

// Winograd's minimal filtering: output = A^T ((G weight) * (B^T input)). Row p of each matrix
// belongs to point p: first the pairs +a, -a, then 0 if the tile is even, then infinity.
struct WinogradMatrices {
  static constexpr int kMaxInputs = 8;
  int pairs = 0;
  double input[kMaxInputs][kMaxInputs] = {};   // B^T
  double weight[kMaxInputs][kMaxInputs] = {};  // G
  double output[kMaxInputs][kMaxInputs] = {};  // A
};

constexpr WinogradMatrices winograd_matrices(Tile tile) {
  // The multiples of 1/8 that amplify rounding errors least, by the number of inputs from 4.
  constexpr double kPositivePoints[][3] = {
      {1}, {3. / 8, 5. / 4}, {5. / 8, 3. / 2}, {3. / 8, 7. / 8, 13. / 8}, {1. / 2, 1, 2}};
  const int finite = tile.inputs - 1;
  WinogradMatrices m;
  m.pairs = finite / 2;
  double points[WinogradMatrices::kMaxInputs] = {};
  for (int p = 0; p < 2 * m.pairs; ++p) {
    points[p] = kPositivePoints[tile.inputs - 4][p / 2] * (p % 2 ? -1 : 1);
  }
  for (int p = 0; p <= finite; ++p) {
    // The product of (z - point) over the other points. The sign makes the rows of a pair mirror
    // images, so that they share their even and odd halves.
    double* polynomial = m.input[p];
    polynomial[0] = p < 2 * m.pairs && p % 2 && finite % 2 == 0 ? -1 : 1;
    double value = polynomial[0];
    for (int other = 0; other < finite; ++other) {
      if (other == p) continue;
      for (int j = finite; j >= 0; --j) {
        polynomial[j] = (j ? polynomial[j - 1] : 0) - points[other] * polynomial[j];
      }
      value *= points[p] - points[other];
    }
    double power = 1;
    for (int j = 0; j < tile.inputs && p < finite; ++j, power *= points[p]) {
      if (j < tile.taps) m.weight[p][j] = power / value;
      if (j <= tile.inputs - tile.taps) m.output[p][j] = power;
    }
  }
  m.weight[finite][tile.taps - 1] = 1;
  m.output[finite][tile.inputs - tile.taps] = 1;
  return m;
}

// The variance of the rounding error of a tile's worst output, over that of a plain sum.
constexpr double error_variance(Tile tile) {
  if (tile.kind == TileKind::kNone) return 1;
  if (tile.kind == TileKind::kDft) return 2.5;
  const WinogradMatrices m = winograd_matrices(tile);
  double worst = 0;
  for (int i = 0; i < tile.inputs; ++i) {
    double variance = 0;
    for (int p = 0; p < tile.inputs; ++p) {
      double input = 0, weight = 0;
      for (double entry : m.input[p]) input += entry * entry;
      for (double entry : m.weight[p]) weight += entry * entry;
      variance += m.output[p][i] * m.output[p][i] * input * weight / tile.taps;
    }
    worst = variance > worst ? variance : worst;
  }
  return worst;
}

}  // namespace im2col
