// The pipeline with tiles: gather, transform, one GEMM for each point, inverse, scatter.
#pragma once

#include "kernels/filter_lanes.h"
#include "kernels/tile_products.h"

namespace im2col {
namespace {

class TiledDriver {
 public:
  TiledDriver(const Job& job, char* scratch)
      : job_(job),
        s_(job.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        tiles_(job, scratch, transforms_of(job.algorithm)) {}

  void stage(const Block& block) { tiles_.stage(block); }

  void compute(const Block& block, const Panel& panel) {
    load_bias(job_, scratch_, panel.first, panel.filters);
    multiply_points(job_, scratch_, tiles_, block, panel, panel_kernels(s_));
    Real* result = buffer(scratch_, w_.result);
    const bool finite = tiles_.transform_outputs(block, panel);
    if (tiles_.has_exceptions() || !finite) repair(block, panel, finite, result);
    deliver(job_, scratch_, block, panel, panel.filters, result,
            block.output_rows(s_.result_pitch));
  }

 private:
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
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  TileBlock tiles_;
  bool has_plain_offsets_ = false;
};

}  // namespace
}  // namespace im2col
