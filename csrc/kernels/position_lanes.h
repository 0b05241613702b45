// Plain im2col with positions along the lanes: weights are broadcast from where they lie, so
// nothing is packed, and any number of filters runs at full speed. A block's rows are laid end to
// end, and the results between them are dropped.
#pragma once

#include "kernels/gemm.h"
#include "kernels/scatter.h"

namespace im2col {
namespace {

class PositionLanesDriver {
 public:
  PositionLanesDriver(const Job& job, char* scratch)
      : job_(job),
        s_(job.schedule),
        scratch_(scratch),
        filter_offsets_(buffer<Index>(scratch, s_.workspace.row_offsets)),
        weight_offsets_(filter_offsets_ + s_.panel_filters),
        input_offsets_(buffer<Index>(scratch, s_.workspace.depth_offsets)) {
    const Geometry& g = job.geometry;
    // A weight of another type has been packed, with a row for each filter.
    const View w = s_.packs_ahead
                       ? View{.image = g.depth(), .channel = g.taps(), .y = g.x.kernel, .x = 1}
                       : job.weight;
    for (Index i = 0; i < s_.panel_filters; ++i) filter_offsets_[i] = i * w.image;
    fill_weight_offsets(job, w, weight_offsets_);
    fill_input_offsets(job, input_offsets_);
  }

  void stage(const Block& block) { input_ = stage_input(job_, block, scratch_); }

  void compute(const Block& block, const Panel& panel) {
    const Index line = s_.staged.y;
    const bool direct = can_store_directly(job_) && job_.output.x == 1;
    const bool is_one_run =
        (block.y.tiles == 1 || line == block.x.tiles) && outputs_are_one_run(job_, block);
    // Lines that fill their vectors well are multiplied one by one, which saves copying them.
    const bool by_line = direct && !is_one_run &&
                         block.x.tiles > (s_.runs_along_rows ? 1 : 2) * kLanes &&
                         8 * round_up(block.x.tiles, kLanes) <= 9 * line;
    const bool in_place = direct && (is_one_run || by_line);
    const Index columns = by_line ? block.x.tiles : (block.y.tiles - 1) * line + block.x.tiles;
    Real* result = in_place ? job_.output.at<Real>(first_output(job_, block, panel))
                            : buffer(scratch_, s_.workspace.result);
    const Index pitch = in_place ? job_.output.channel : s_.result_pitch;
    const Real* bias = load_bias(job_, scratch_, panel.first, block.groups * panel.filters);

    const Index result_line = by_line ? job_.output.y : line;
    for (Index group = 0; group < block.groups; ++group) {
      const Index row = group * panel.filters;
      const Real* input = input_ + group * job_.geometry.channels * input_strides(job_).channel;
      const Real* weights = find_filters(panel, row);
      for (Index y = 0; y < (by_line ? block.y.tiles : 1); ++y) {
        multiply_columns({.kernels = &kMicrokernels<Form::kIndexedB>,
                          .rows = panel.filters,
                          .columns = columns,
                          .depth = job_.geometry.depth(),
                          .a = weights,
                          .a_rows = filter_offsets_,
                          .a_depth = weight_offsets_,
                          .b = input + y * line,
                          .addend = bias + row,
                          .addend_pitch = Product::kOnePerRow,
                          .c = result + row * pitch + y * result_line,
                          .c_pitch = pitch,
                          .c_ahead = in_place && s_.looks_ahead ? kPrefetchColumns : 0});
      }
    }
    deliver(job_, scratch_, block, panel, block.groups * panel.filters, result,
            {.channel = pitch, .y_band = result_line, .x_band = 1, .x = 1});
  }

 private:
  void multiply_columns(Product p) const {
    const Index widest = widest_product(p.rows);
    for (Index left = p.columns, done; left > 0; left -= done, p.b += done, p.c += done) {
      p.repeats = s_.runs_along_rows ? max(left / widest - (left % widest != 0), 1) : 1;
      // The last two products share their columns, so that neither is narrow.
      p.columns = left <= widest ? left : min(round_up(ceil_div(left, 2), kLanes), widest);
      done = p.columns * p.repeats;
      multiply(p, job_.algorithm.sum_block, buffer(scratch_, s_.workspace.partial), widest,
               [&](Product& part, Index term) {
                 part.b_depth = input_offsets_ + term;
                 // The next block of the sum, or else the start of later columns.
                 const bool last = term + part.depth == p.depth;
                 part.prefetch_floats =
                     last ? (p.depth <= job_.algorithm.sum_block ? kPrefetchColumns : p.columns) -
                                *part.b_depth
                          : part.b_depth[part.depth] - *part.b_depth;
               });
    }
  }

  // What `filter_offsets_` counts from, for the group that starts at this row of the panel.
  const Real* find_filters(const Panel& panel, Index row) {
    if (s_.packs_ahead) return panel.packed + row * job_.geometry.depth();
    if (job_.geometry.phases() == 1)
      return job_.weight.at<Real>(filter_offset(job_, panel.first + row));
    for_each_filter_run(job_, panel.first + row, panel.filters, [&](const FilterRun& run) {
      for (Index i = 0; i < run.count; ++i)
        filter_offsets_[run.lane + i] = run.weight + i * run_weight_step(job_);
    });
    return job_.weight.at<Real>();
  }

  // Far enough ahead to hide memory, with many channels open at once.
  static constexpr Index kPrefetchColumns = 2 * kPanelFloats;

  const Job& job_;
  const Schedule& s_;
  char* scratch_;
  Index* filter_offsets_;
  Index* weight_offsets_;
  Index* input_offsets_;
  const Real* input_ = nullptr;
};

}  // namespace
}  // namespace im2col
