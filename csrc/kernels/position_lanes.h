// Plain im2col with positions along the lanes: weights are broadcast from where they lie, so
// nothing is packed, and any number of filters runs at full speed.
#pragma once

#include "kernels/columns.h"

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
    const BlockLines lines(job_, block, can_store_directly(job_));
    Real* result = lines.in_place ? job_.output.at<Real>(first_output(job_, block, panel))
                                  : buffer(scratch_, s_.workspace.result);
    const Real* bias = load_bias(job_, scratch_, panel.first, block.groups * panel.filters);
    for (Index group = 0; group < block.groups; ++group) {
      const Index row = group * panel.filters;
      const Real* input = input_ + group * job_.geometry.channels * input_strides(job_).channel;
      const Real* weights = find_filters(panel, row);
      for (Index y = 0; y < lines.count; ++y) {
        multiply_columns(job_, scratch_,
                         {.kernels = &kMicrokernels<Form::kIndexedB>,
                          .rows = panel.filters,
                          .columns = lines.columns,
                          .depth = job_.geometry.depth(),
                          .a = weights,
                          .a_rows = filter_offsets_,
                          .a_depth = weight_offsets_,
                          .b = input + y * s_.staged.y,
                          .b_depth = input_offsets_,
                          .addend = bias + row,
                          .addend_pitch = Product::kOnePerRow,
                          .c = result + row * lines.pitch + y * lines.line,
                          .c_pitch = lines.pitch,
                          .c_ahead = lines.in_place && s_.looks_ahead ? kPrefetchColumns : 0});
      }
    }
    deliver(job_, scratch_, block, panel, block.groups * panel.filters, result, lines.strides());
  }

 private:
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
