#include "plan/algorithm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "plan/cost.h"
#include "plan/integer_tiles.h"
#include "plan/schedule.h"

namespace im2col {
namespace {

constexpr auto kErrorVariance = []<size_t... T>(std::index_sequence<T...>) {
  return std::array{error_variance(kTiles[T])...};
}(std::make_index_sequence<kTileCount>{});

template <Index kLargestWeight>
constexpr auto kMaxExactTerms = []<size_t... T>(std::index_sequence<T...>) {
  return std::array{
      std::integral_constant<Index, max_exact_terms(kTiles[T / kTileCount], kTiles[T % kTileCount],
                                                    kLargestWeight)>::value...};
}(std::make_index_sequence<kTileCount * kTileCount>{});

constexpr auto kOutputShift = []<size_t... T>(std::index_sequence<T...>) {
  return std::array{output_shift(kTiles[T])...};
}(std::make_index_sequence<kTileCount>{});

// A block's rounding error has a variance that grows with its length. Tiles that amplify it sum in
// shorter blocks, and those past F(4x4, 3x3) are too inaccurate even then.
constexpr Index kSumBlock = 128;
constexpr double kMaxVarianceInFullBlocks = 25;
constexpr double kMaxVariance = 68;

// A wide panel of kSumBlock weights stays in L1. With few rows that is not worth more blocks.
constexpr Index kMinRowsForShortSums = 128;

// With fewer, packing a live weight ahead costs more than cache conflicts do.
constexpr Index kMinConflictingPositions = 1024;

// Below these the GEMMs are too small to pay for any transform.
constexpr Index kMinTiledChannels = 8;
constexpr Index kMinTiledFilters = 8;
// Fewer channels do if the sum is long, windows overlap well, and many filters share a transform.
constexpr Index kMinThinTiledDepth = 192, kMinThinTiledOverlap = 6, kMinThinTiledPairs = 96;
// These keep a block of tiles within the scratch limit.
constexpr Index kMaxTileFloats = 1 << 19;
constexpr Index kMaxSliceProducts = 1 << 12;

// A stencil sums its window in one block.
constexpr Index kMaxStencilTaps = 256;
// Pairs of channels are packed whole, so a chunk overhangs by up to this many terms.
constexpr Index kMaxBfloat16Taps = 64;
// Dot products need the real im2col matrix.
constexpr Index kMaxDotFloats = 1 << 19;

// A live weight is packed whole only if the copy is this small.
constexpr double kMaxLivePackedBytes = 16 << 20;

AxisTiling make_tiling(const Axis& axis, int tile_index) {
  const Tile tile = kTiles[tile_index];
  AxisTiling t{.tile = tile_index, .taps = tile.taps, .points = tile.points()};
  const Index phase_taps = ceil_div(axis.kernel, axis.stride);
  if (tile.kind == TileKind::kDft) {
    // Of the two cuts nearest to half the tile, the one with fewer segments per output.
    const Index segments = ceil_div(phase_taps, tile.inputs / 2);
    const Index shorter = max(ceil_div(phase_taps, segments), 2);
    const Index longer = ceil_div(phase_taps, max(segments - 1, 1));
    const bool fewer =
        segments > 1 && longer <= tile.inputs - 2 &&
        (segments - 1) * (tile.inputs + 1 - shorter) < segments * (tile.inputs + 1 - longer);
    t.taps = fewer ? longer : shorter;
  }
  t.outputs = tile.inputs - t.taps + 1;
  const auto slices_before = [&](Index tap) {
    const Index segment = t.taps * axis.stride;
    return tap / segment * axis.stride + min(tap % segment, axis.stride);
  };
  t.slices = slices_before(axis.kernel);
  t.full_slices = slices_before(max(axis.kernel - (t.taps - 1) * axis.stride, 0));
  t.spacing = axis.stride == 1 ? axis.dilation : 1;
  return t;
}

bool can_tile(const Axis& axis, int tile) {
  if (axis.stride > 1 && axis.dilation > 1) return false;
  if (tile == kNoTile) return axis.stride <= 2 * axis.kernel;
  return ceil_div(axis.kernel, axis.stride) >= max(kTiles[tile].taps, 2);
}

bool fits_scratch(const Geometry& g, const Algorithm& a, const Cpu& cpu) {
  if (a.slices() > kMaxSliceProducts / a.points()) return false;
  const Index floats = max(a.slices() * a.points(), a.y.span(g.y) * a.x.span(g.x));
  return round_up(g.channels, cpu.lanes) <= kMaxTileFloats / floats;
}

Algorithm with_blocks(Algorithm a, const Geometry& g, const Cpu& cpu, bool packs_ahead) {
  const double variance = kErrorVariance[a.y.tile] * kErrorVariance[a.x.tile];
  a.sum_block = variance <= kMaxVarianceInFullBlocks ? kSumBlock : kSumBlock / 2;
  if (!a.tiled()) {
    if (g.positions() < kMinRowsForShortSums || cpu.has_narrow_tiles()) a.sum_block = 2 * kSumBlock;
    // Windows that barely overlap share no cache lines, so each line has to be used up at once.
    // So it is where 2-D windows lie a power of two apart, and all their taps would share L1's
    // sets.
    const bool conflicts = g.y.stride > 1 && g.inputs_per_output() == g.taps() && g.taps() > 1 &&
                           g.channels * g.x.stride % (kPageFloats / 2) == 0 &&
                           g.positions() >= kMinConflictingPositions;
    a.taps_outermost = packs_ahead && a.sum == Sum::kProducts && !g.transposed &&
                       g.channels >= kLineFloats && (g.inputs_per_output() >= 16 || conflicts);
  }
  a.packs_ahead = packs_ahead;
  a.chunk_channels = g.channels;
  if (a.tiled() && !packs_ahead) {
    const Index channel_bytes =
        a.points() * a.slices() * panel_width(g.filters, cpu) * cpu.real_bytes;
    // A few 2-D tiles wait for their weights, and have few sums to come back to.
    const bool is_small =
        a.y.tile != kNoTile && g.batch * tile_count(g.y, a.y) * tile_count(g.x, a.x) <= 8;
    const Index fit = min(cpu.l2_bytes * 2 / 3 / channel_bytes, is_small ? 16 : a.sum_block);
    a.chunk_channels = min(fit >= 16 ? fit / 16 * 16 : max(fit, 1), g.channels);
  }
  return a;
}

struct Cheapest {
  Algorithm algorithm;
  double cycles = HUGE_VAL;

  void offer(const Algorithm& other, double other_cycles) {
    if (other_cycles < cycles) algorithm = other, cycles = other_cycles;
  }
};

bool is_accurate_in_floats(int y_tile, int x_tile) {
  return kErrorVariance[y_tile] * kErrorVariance[x_tile] <= kMaxVariance;
}

bool may_repay_tiles(const Geometry& g) {
  const bool is_deep = g.channels > 1 && g.depth() >= kMinThinTiledDepth &&
                       g.taps() >= kMinThinTiledOverlap * g.inputs_per_output() &&
                       g.channels * g.filters >= kMinThinTiledPairs;
  return g.filters >= kMinTiledFilters && (g.channels >= kMinTiledChannels || is_deep);
}

// Calls offer(algorithm) for plain im2col and each tiling that the request allows.
template <class IsAccurate, class Offer>
void offer_tiles(const Geometry& g, const Cpu& cpu, Index request, IsAccurate is_accurate,
                 Offer offer) {
  require(request >= 0 && request <= force_tiles(kTileCount - 1, kTileCount - 1),
          "algorithm is unknown: ", request);
  const auto try_tiles = [&](int y_tile, int x_tile) {
    // The pass along x is the cheaper one, so a lone tile goes there if the kernel has width.
    if ((x_tile == kNoTile && (y_tile == kNoTile || g.x.kernel > 1)) || !can_tile(g.y, y_tile) ||
        !can_tile(g.x, x_tile) || !is_accurate(y_tile, x_tile)) {
      return false;
    }
    const Algorithm a{.y = make_tiling(g.y, y_tile), .x = make_tiling(g.x, x_tile)};
    return fits_scratch(g, a, cpu) && (offer(a), true);
  };
  if (request > kIm2colAlgorithm) {
    return require(try_tiles((request - 1) / kTileCount, (request - 1) % kTileCount), "algorithm ",
                   request, " does not apply to this convolution");
  }
  offer(Algorithm{});
  if (request != kAutoAlgorithm || !may_repay_tiles(g)) return;
  for (int y_tile = 0; y_tile < kTileCount; ++y_tile) {
    if (!can_tile(g.y, y_tile)) continue;
    for (int x_tile = 0; x_tile < kTileCount; ++x_tile) try_tiles(y_tile, x_tile);
  }
}

Algorithm choose_byte_stencil(const Geometry& g, const Cpu& cpu) {
  const Algorithm across{.sum_block = 1,
                         .sum = Sum::kByteStencil,
                         .word_channels = cpu.word_channels,
                         .word_taps = cpu.word_channels,
                         .packs_ahead = true};
  Algorithm down = across;
  down.words_down = true;
  const auto cost = [&](const Algorithm& a) {
    const WordWindow window(g, a);
    return window.terms() + 2 * window.lines * window.output_items;
  };
  return cost(down) <= cost(across) ? down : across;
}

}  // namespace

Algorithm choose_algorithm(const Geometry& g, const Cpu& cpu, Request request) {
  Cheapest best;
  const auto offer = [&](const Algorithm& tiles) {
    for (bool packs_ahead : {true, false}) {
      if (packs_ahead && tiles.sum == Sum::kDots) continue;
      const Algorithm a = with_blocks(tiles, g, cpu, packs_ahead);
      if (packs_ahead && !request.frozen && packed_bytes(g, a, cpu) > kMaxLivePackedBytes) continue;
      best.offer(a, estimate_cycles(g, a, cpu, request));
      if (!a.tiled() && (request.frozen || a.taps_outermost))
        return;  // only packing ahead serves these
    }
  };
  offer_tiles(g, cpu, request.algorithm, is_accurate_in_floats, offer);
  if (request.algorithm > kIm2colAlgorithm) return best.algorithm;
  if (g.depthwise() && g.taps() <= kMaxStencilTaps) {
    return {.sum_block = g.taps(), .sum = Sum::kStencil, .packs_ahead = request.frozen};
  }
  if (request.bfloat16 && cpu.multiplies_bfloat16 && g.channels % 2 == 0 &&
      g.taps() <= kMaxBfloat16Taps) {
    offer({.sum = Sum::kBfloat16});
  }
  // A packed weight is one stream, which memory delivers faster. But a narrow tile with few sums
  // takes only one line of it in each FMA's latency.
  const bool has_few_sums = cpu.has_narrow_tiles() && !request.drops_taps &&
                            g.positions() * cpu.panel_floats <= 6 * cpu.lanes;
  if ((!request.frozen || has_few_sums) && !g.transposed && g.positions() <= kMaxShortPositions &&
      g.positions() * g.depth() <= kMaxDotFloats) {
    if (request.frozen) return with_blocks({.sum = Sum::kDots}, g, cpu, false);
    offer({.sum = Sum::kDots});
  }
  return best.algorithm;
}

Algorithm choose_gradient_algorithm(const Geometry& g, const Cpu& cpu, Index request) {
  Cheapest best;
  offer_tiles(g, cpu, request, is_accurate_in_floats, [&](const Algorithm& tiles) {
    Algorithm a = with_blocks(tiles, g, cpu, true);
    a.taps_outermost = false;
    best.offer(a, estimate_gradient_cycles(g, a, cpu));
  });
  best.algorithm.sum_block = kSumBlock / 2;
  return best.algorithm;
}

Geometry in_words(const Geometry& geometry, Index word_channels) {
  Geometry g = geometry;
  g.channels = ceil_div(g.channels, word_channels);
  g.shares_words = geometry.channels > 1;
  g.spare_channels = g.shares_words && geometry.channels % word_channels != 0;
  return g;
}

WordWindow::WordWindow(const Geometry& g, const Algorithm& a)
    : lines(ceil_div(g.y.kernel, a.words_down ? a.word_taps : 1)),
      columns(ceil_div(g.x.kernel, a.words_down ? 1 : a.word_taps)) {
  const Index distance = columns == 1 ? 0 : g.x.dilation * (a.words_down ? 1 : a.word_taps);
  step = std::gcd(g.x.stride, distance);
  column_items = distance / step, output_items = g.x.stride / step;
}

bool suits_byte_stencil(const Geometry& g, const Cpu& cpu) {
  // It stages all that lies between the taps.
  constexpr Index kMaxRows = 64, kMaxColumns = 256, kMaxMultiplier = 4;
  return g.channels == 1 && !g.shares_words && g.filters <= kMaxMultiplier &&
         g.groups * g.filters >= cpu.lanes && g.y.stride + g.y.kernel * g.y.dilation <= kMaxRows &&
         g.x.stride + g.x.kernel * g.x.dilation <= kMaxColumns;
}

Algorithm choose_int8_algorithm(const Geometry& g, const Cpu& cpu, const Layouts& layouts,
                                Request request) {
  if (layouts.of_levels && g.depthwise() && suits_byte_stencil(g, cpu))
    return choose_byte_stencil(g, cpu);
  Cheapest best;
  const auto offer = [&](Algorithm a, Index word_channels) {
    const Geometry words = in_words(g, word_channels);
    a.sum = Sum::kInt8, a.word_channels = word_channels, a.packs_ahead = true;
    a.chunk_channels = words.channels;
    // Integer sums are exact in any order, so their blocks only have to suit the cache.
    a.sum_block =
        even_piece(a.tiled() ? words.channels * a.slices() : words.depth(), 2 * kSumBlock);
    a.output_shift = kOutputShift[a.y.tile] + kOutputShift[a.x.tile];
    if (a.tiled() && !request.frozen && packed_bytes(words, a, cpu) > kMaxLivePackedBytes) return;
    best.offer(a, estimate_int8_cycles(words, a, cpu, layouts, request));
  };
  const bool centres = request.weight_zero_points && cpu.multiplies_shorts;
  const auto offer_plain = [&](Algorithm a, Index word_channels, bool lanes_take_filters) {
    // Zero points that stay need sums of the inputs, which one driver makes, and spare taps spoil.
    if (!request.weight_zero_points || a.centres_weights) {
      a.word_taps = clamp(word_channels / g.channels, 1, g.x.kernel);
      if (!a.folds_weights) offer(a, word_channels);
    }
    a.taps_outermost = true;
    if (lanes_take_filters) offer(a, word_channels);
  };
  const auto is_exact = [&](int y_tile, int x_tile) {
    const auto& limits = centres ? kMaxExactTerms<255> : kMaxExactTerms<128>;
    return cpu.multiplies_shorts && g.channels > 1 &&
           g.depth() <= limits[y_tile * kTileCount + x_tile];
  };
  offer_tiles(in_words(g, cpu.word_channels), cpu, request.algorithm, is_exact, [&](Algorithm a) {
    a.centres_weights = centres;
    if (a.tiled()) return offer(a, cpu.word_channels);
    offer_plain(a, cpu.word_channels, true);
    if (cpu.multiplies_shorts && g.filters > cpu.lanes)
      offer_plain({.folds_weights = true}, 2, true);
    // With positions along the lanes, large pairs are multiplied apart.
    if (request.weights.large_pairs_percent < 100) offer_plain({}, 4, request.weights.all_small);
  });
  return best.algorithm;
}

Index tile_count(const Axis& axis, const AxisTiling& t) {
  return ceil_div(axis.output, t.outputs * t.spacing) * min(t.spacing, axis.output);
}

double multiplications(const Geometry& g, const Algorithm& a) {
  const auto along = [&](const Axis& axis, const AxisTiling& t) {
    if (!a.tiled()) return static_cast<double>(axis.output) * axis.kernel;
    return static_cast<double>(tile_count(axis, t)) * ((t.points - 1) * t.slices + t.full_slices);
  };
  return along(g.y, a.y) * along(g.x, a.x) * g.batch * g.groups * g.channels * g.filters;
}

std::string describe(const Algorithm& a) {
  const auto name = [](const AxisTiling& t) {
    const char* kind = kTiles[t.tile].kind == TileKind::kDft ? "dft" : "winograd";
    return kind + (" F(" + std::to_string(t.outputs) + ", " + std::to_string(t.taps) + ")");
  };
  if (!a.tiled()) return a.sum == Sum::kBfloat16 ? "im2col bfloat16" : "im2col";
  if (a.x.tile == kNoTile) return name(a.y);
  return a.y.tile == kNoTile ? name(a.x) : name(a.y) + " x " + name(a.x);
}

}  // namespace im2col
