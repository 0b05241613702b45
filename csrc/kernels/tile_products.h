// The GEMMs of a block of tiles: one for each point.
#pragma once

#include "kernels/gemm.h"
#include "kernels/tile_block.h"

namespace im2col {
namespace {

// With no packed weight, it transforms each chunk of channels just before its use.
void multiply_points(const Job& job, char* scratch, TileBlock& tile_block, const Block& block,
                     const Panel& panel, const Microkernels* kernels) {
  const Geometry& g = job.geometry;
  const Algorithm& a = job.algorithm;
  const Schedule& s = job.schedule;
  const Workspace& w = s.workspace;
  const Index tiles = tile_block.tiles(block);
  const Index steps =
      ceil_div(tiles, max_rows(panel.vectors())) * a.points() * a.slices() * g.channels;
  Lookahead lookahead(job, block, panel, steps);
  const SliceOrder order(a);
  const Index pitch = s.panel_filters;
  for (Index first = 0; first < g.channels; first += a.chunk_channels) {
    const Index channels = min(a.chunk_channels, g.channels - first);
    Real* weights = panel.packed;
    if (weights == nullptr) {
      weights = buffer(scratch, w.weight_chunk);
      TileWeights(job, scratch, panel, tile_block.transforms()).transform(first, channels, weights);
    }
    Product p{.kernels = kernels,
              .rows = tiles,
              .columns = panel.vectors() * kLanes,
              .a = buffer(scratch, w.transformed) + first,
              .a_rows = buffer<Index>(scratch, w.tile_offsets),
              .b_pitch = pitch,
              .addend_pitch = pitch,
              .c = buffer(scratch, w.products),
              .c_pitch = pitch,
              .lookahead = lookahead.empty() ? nullptr : &lookahead};
    Lookahead next_chunk;
    if (panel.packed == nullptr) {
      next_chunk = Lookahead(job, panel, (first + channels) * g.taps(), a.chunk_channels * g.taps(),
                             steps / g.channels * channels);
      if (!next_chunk.empty()) p.lookahead = &next_chunk;
    }
    const Index* offsets = tile_block.chunk_offsets(channels);
    for (Index y_point = 0; y_point < a.y.points; ++y_point) {
      for (Index x_point = 0; x_point < a.x.points; ++x_point) {
        const Index begin = order.begin(x_point) * channels;
        p.depth = order.end(y_point, x_point) * channels - begin;
        p.a_depth = offsets + begin;
        p.addend = first > 0 ? p.c : nullptr;
        multiply(p, a.sum_block, buffer(scratch, w.partial), pitch,
                 [&](Product& part, Index term)
                     IM2COL_LAMBDA { select_packed(part, weights, begin + term); });
        p.a += s.transformed_point;
        p.c += s.products_point;
        weights += s.packed_point;
      }
    }
  }
}

}  // namespace
}  // namespace im2col
