// The tiles that save multiplications. A tile turns `inputs` neighbouring positions and `taps`
// weights into `inputs - taps + 1` outputs, with one multiplication for each of its points.
// Its last point is always the only one that needs no tap but the last.
#pragma once

#include <iterator>
#include <utility>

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
// belongs to point p, and the last point is infinity.
struct WinogradMatrices {
  static constexpr int kMaxInputs = 8;
  using Map = double (WinogradMatrices::*)[kMaxInputs][kMaxInputs];
  int pairs = 0;
  double input[kMaxInputs][kMaxInputs] = {};   // B^T
  double weight[kMaxInputs][kMaxInputs] = {};  // G
  double output[kMaxInputs][kMaxInputs] = {};  // A
  double divisor[kMaxInputs] = {};             // that each point's product still needs
};

// A tile's finite points. If they are symmetric, they start with so many pairs +a, -a.
struct TilePoints {
  struct Fraction {
    double numerator = 0;
    double denominator = 1;
  };
  int pairs = 0;
  Fraction finite[WinogradMatrices::kMaxInputs - 1] = {};
};

// Divides nothing, so fractions of integers give integers.
constexpr WinogradMatrices undivided_matrices(Tile tile, const TilePoints& points) {
  const int finite = tile.inputs - 1;
  WinogradMatrices m{.pairs = points.pairs};
  for (int p = 0; p <= finite; ++p) {
    const auto [a, b] = p < finite ? points.finite[p] : TilePoints::Fraction{1, 0};
    // The product of (z - point) over the other points. The sign makes the rows of a pair mirror
    // images, so that they share their even and odd halves.
    double* polynomial = m.input[p];
    polynomial[0] = p < 2 * m.pairs && p % 2 && finite % 2 == 0 ? -1 : 1;
    m.divisor[p] = polynomial[0] * (p < finite ? b : 1);
    for (int other = 0; other < finite; ++other) {
      if (other == p) continue;
      const auto [c, d] = points.finite[other];
      for (int j = finite; j >= 0; --j)
        polynomial[j] = (j ? d * polynomial[j - 1] : 0) - c * polynomial[j];
      m.divisor[p] *= a * d - c * b;
    }
    for (const auto& [row, count] :
         {std::pair{m.weight[p], tile.taps}, {m.output[p], tile.inputs - tile.taps + 1}}) {
      for (int j = 0; j < count; ++j) {
        row[j] = 1;
        for (int factor = 1; factor < count; ++factor) row[j] *= factor <= j ? a : b;
      }
    }
  }
  return m;
}

// For floats. The weights are divided.
constexpr WinogradMatrices winograd_matrices(Tile tile) {
  // The multiples of 1/8 that amplify rounding errors least, by the number of inputs from 4. An
  // even tile has the point 0 too.
  constexpr double kPositivePoints[][3] = {
      {1}, {3. / 8, 5. / 4}, {5. / 8, 3. / 2}, {3. / 8, 7. / 8, 13. / 8}, {1. / 2, 1, 2}};
  TilePoints points{.pairs = (tile.inputs - 1) / 2};
  for (int p = 0; p < 2 * points.pairs; ++p)
    points.finite[p].numerator = kPositivePoints[tile.inputs - 4][p / 2] * (p % 2 ? -1 : 1);
  WinogradMatrices m = undivided_matrices(tile, points);
  for (int p = 0; p < tile.inputs; ++p) {
    for (double& entry : m.weight[p]) entry /= m.divisor[p];
    m.divisor[p] = 1;
  }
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
