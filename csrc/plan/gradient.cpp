#include "plan/gradient.h"

namespace im2col {
namespace {

// Larger chunks stage each input fewer times, but their sums have to stay in the caches.
constexpr Index kChunkChannels = 256, kChunkFilters = 256;
constexpr Index kMaxPlainBytes = 1 << 20, kMaxTransformedBytes = 4 << 20;

// Partitions give threads work where chunks are few. Each costs a pass over its sums.
constexpr Index kWantedUnits = 16;
constexpr Index kMinPartitionPositions = 2048;

Index piece(Index total, Index limit, Index grain) {
  return min(even_piece(ceil_div(total, grain), limit / grain) * grain, total);
}

}  // namespace

GradientPlan plan_gradient(const Geometry& g, const Cpu& cpu, Layouts layouts, Index request,
                           Index threads) {
  GradientPlan p{.chunk = g};
  Geometry& chunk = p.chunk;
  chunk.groups = g.depthwise() ? piece(g.groups, cpu.panel_floats, cpu.lanes) : 1;
  chunk.channels = piece(g.channels, kChunkChannels, cpu.lanes);
  chunk.filters = piece(g.filters, kChunkFilters, cpu.panel_floats);
  const Algorithm a = choose_gradient_algorithm(chunk, cpu, request);

  const auto fits = [&] {
    const Index bytes = chunk.channels * round_up(chunk.filters, cpu.lanes) * cpu.real_bytes;
    return a.tiled() ? bytes * a.points() * a.slices() <= kMaxTransformedBytes
                     : bytes * g.taps() <= kMaxPlainBytes;
  };
  const auto halve_filters = [&] {
    chunk.filters = round_up(ceil_div(chunk.filters, 2), cpu.panel_floats);
  };
  while (!fits() && (chunk.channels > 1 || chunk.filters > cpu.panel_floats)) {
    if (chunk.filters > max(chunk.channels, cpu.panel_floats)) {
      halve_filters();
    } else {
      chunk.channels =
          round_up(ceil_div(chunk.channels, 2), chunk.channels > cpu.lanes ? cpu.lanes : 1);
    }
  }
  p.slabs = ceil_div(g.groups, chunk.groups);
  p.channel_chunks = ceil_div(g.channels, chunk.channels);
  p.filter_chunks = ceil_div(g.filters, chunk.filters);
  p.partitions =
      clamp(g.positions() / kMinPartitionPositions, 1, max(kWantedUnits / p.chunks(), 1));
  // A lone panel cannot be shared out in any other way.
  if (p.chunks() == 1 && chunk.filters <= cpu.panel_floats &&
      g.positions() >= kMinPartitionPositions / 4)
    p.partitions = max(p.partitions, 2);
  if (p.partitions > 2) p.partitions -= p.partitions % 2;

  // Filters share no sum, so cutting them further changes no bit. With tiles it could, through the
  // test for overflow, so there it must not follow the threads.
  p.threads = useful_threads(
      multiplications(g, a) / cpu.lanes + g.positions() * g.groups / 4. * g.filters, threads);
  while (p.chunks() * p.partitions < (a.tiled() ? 2 : p.threads) &&
         chunk.filters > cpu.panel_floats) {
    halve_filters();
    p.filter_chunks = ceil_div(g.filters, chunk.filters);
  }

  p.algorithm = a;
  p.algorithm.chunk_channels = chunk.channels;
  Schedule& s = p.schedule = make_gradient_blocks(chunk, p.algorithm, cpu, layouts);
  p.partitions = min(p.partitions, s.blocks());
  p.panel_floats = (chunk.depth() + 1) * s.panel_filters;
  p.recent = s.workspace.reserve(p.chunk_floats(), cpu.real_bytes);
  p.totals = s.workspace.reserve(p.chunk_floats(), cpu.real_bytes);
  p.errors = s.workspace.reserve(p.chunk_floats(), cpu.real_bytes);
  if (a.tiled())
    p.transformed_sums = s.workspace.reserve(s.panels * s.packed_panel, cpu.real_bytes);
  return p;
}

}  // namespace im2col
