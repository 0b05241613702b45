// The pipeline with tiles: gather, transform, one GEMM for each point, inverse, scatter.
#pragma once

#include "kernels/filter_lanes.h"
#include "kernels/tile_block.h"

namespace im2col {
namespace {

class TiledDriver {
 public:
  TiledDriver(const Job& job, char* scratch)
      : job_(job),
        g_(job.geometry),
        a_(job.algorithm),
        s_(job.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        tiles_(job, scratch) {}

  void stage(const Block& block) { tiles_.stage(block); }

  void compute(const Block& block, const Panel& panel) {
    load_bias(job_, scratch_, panel.first, panel.filters);
    multiply_points(block, panel);
    Real* result = buffer(scratch_, w_.result);
    const bool finite = tiles_.transform_outputs(block, panel);
    if (tiles_.has_exceptions() || !finite) repair(block, panel, finite, result);
    deliver(job_, scratch_, block, panel, panel.filters, result,
            block.output_rows(s_.result_pitch));
  }

 private:
  void multiply_points(const Block& block, const Panel& panel) {
    const Index tiles = tiles_.tiles(block);
    const Index steps =
        ceil_div(tiles, max_rows(panel.vectors())) * a_.points() * a_.slices() * g_.channels;
    Lookahead lookahead(job_, block, panel, steps);
    const SliceOrder order(a_);
    const Index pitch = s_.panel_filters;
    for (Index first = 0; first < g_.channels; first += a_.chunk_channels) {
      const Index channels = min(a_.chunk_channels, g_.channels - first);
      Real* weights = panel.packed;
      if (weights == nullptr) {
        weights = buffer(scratch_, w_.weight_chunk);
        TileWeights(job_, scratch_, panel).transform(first, channels, weights);
      }
      Product p{.kernels = panel_kernels(s_),
                .rows = tiles,
                .columns = panel.vectors() * kLanes,
                .a = buffer(scratch_, w_.transformed) + first,
                .a_rows = buffer<Index>(scratch_, w_.tile_offsets),
                .b_pitch = pitch,
                .addend_pitch = pitch,
                .c = buffer(scratch_, w_.products),
                .c_pitch = pitch,
                .lookahead = lookahead.empty() ? nullptr : &lookahead};
      Lookahead next_chunk;
      if (panel.packed == nullptr) {
        next_chunk = Lookahead(job_, panel, (first + channels) * g_.taps(),
                               a_.chunk_channels * g_.taps(), steps / g_.channels * channels);
        if (!next_chunk.empty()) p.lookahead = &next_chunk;
      }
      const Index* offsets = tiles_.chunk_offsets(channels);
      for (Index y_point = 0; y_point < a_.y.points; ++y_point) {
        for (Index x_point = 0; x_point < a_.x.points; ++x_point) {
          const Index begin = order.begin(x_point) * channels;
          p.depth = order.end(y_point, x_point) * channels - begin;
          p.a_depth = offsets + begin;
          p.addend = first > 0 ? p.c : nullptr;
          multiply(p, a_.sum_block, buffer(scratch_, w_.partial), pitch,
                   [&](Product& part, Index term)
                       IM2COL_LAMBDA { select_packed(part, weights, begin + term); });
          p.a += s_.transformed_point;
          p.c += s_.products_point;
          weights += s_.packed_point;
        }
      }
    }
  }

  // Replaces the outputs that the guard rejects, and those that are not finite. Overflow is sticky
  // in a linear map, so a finite output has met none.
  void repair(const Block& block, const Panel& panel, bool all_finite, Real* result) {
    const Index pitch = s_.result_pitch;
    Index* redone = buffer<Index>(scratch_, w_.exceptions);
    Index* windows = buffer<Index>(scratch_, w_.row_offsets);
    Index count = 0;
    for (Index output = 0; output < block.outputs(); ++output) {
      Verdict verdict = tiles_.verdict(output);
      if (!all_finite && !is_finite(result + output * pitch, panel.filters))
        verdict = Verdict::kRedo;
      if (verdict == Verdict::kSilent) {
        copy_matrix({buffer(scratch_, w_.bias), 0, 1}, {result + output * pitch, 0, 1}, 1,
                    panel.filters);
      } else if (verdict == Verdict::kRedo) {
        redone[count] = output;
        windows[count] = tiles_.window(block, output);
        count += windows[count] >= 0;
      }
    }
    if (count == 0) return;
    if (!has_plain_offsets_) {
      fill_input_offsets(job_, buffer<Index>(scratch_, w_.depth_offsets));
      has_plain_offsets_ = true;
    }
    Real* sums = buffer(scratch_, w_.products);
    multiply_plain(job_, scratch_, panel, nullptr,
                   {.kernels = panel_kernels(s_),
                    .rows = count,
                    .a = buffer(scratch_, w_.staged),
                    .a_rows = windows,
                    .c = sums,
                    .c_pitch = pitch});
    for (Index i = 0; i < count; ++i) {
      copy_matrix({sums + i * pitch, 0, 1}, {result + redone[i] * pitch, 0, 1}, 1, panel.filters);
    }
  }

  const Job& job_;
  const Geometry& g_;
  const Algorithm& a_;
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  TileBlock tiles_;
  bool has_plain_offsets_ = false;
};

}  // namespace
}  // namespace im2col
