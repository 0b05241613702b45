// Plain im2col with positions along the lanes: weights are broadcast from where they lie, so
// nothing is packed, and any number of filters runs at full speed. A block's rows are laid end to
// end, and the results between them are dropped.
#pragma once

#include "kernels/activation.h"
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
    const View<const float>& w = job.weight;
    for (Index i = 0; i < s_.panel_filters; ++i) filter_offsets_[i] = i * w.image;
    fill_depth_offsets(
        job, w.channel, [&](Index y) { return y * w.y; }, [&](Index x) { return x * w.x; },
        weight_offsets_);
    fill_input_offsets(job, input_offsets_);
  }

  void stage(const Block& block) { input_ = stage_input(job_, block, scratch_); }

  void compute(const Block& block, const Panel& panel) {
    const Index line = s_.staged.y, columns = (block.y.tiles - 1) * line + block.x.tiles;
    const bool in_place = job_.output.x == 1 && (block.y.tiles == 1 || line == block.x.tiles) &&
                          outputs_are_one_run(job_, block);
    float* result =
        in_place ? first_output(job_, block, panel) : buffer(scratch_, s_.workspace.result);
    const Index pitch = in_place ? job_.output.channel : s_.result_pitch;
    float* bias = buffer(scratch_, s_.workspace.bias);
    load_bias(job_, panel.first, block.groups * panel.filters, bias);

    const Index widest = widest_product(panel.filters);
    for (Index group = 0; group < block.groups; ++group) {
      const Index row = group * panel.filters;
      const float* input = input_ + group * job_.geometry.channels * input_strides(job_).channel;
      for (Index first = 0, width; first < columns; first += width) {
        // The last two products share their columns, so that neither is narrow.
        const Index left = columns - first;
        width = left <= widest ? left : min(round_up(ceil_div(left, 2), kLanes), widest);
        multiply(
            {
                .form = Form::kIndexedB,
                .rows = panel.filters,
                .columns = width,
                .depth = job_.geometry.depth(),
                .a = job_.weight.data + (panel.first + row) * job_.weight.image,
                .a_rows = filter_offsets_,
                .a_depth = weight_offsets_,
                .b = input + first,
                .addend = bias + row,
                .addend_pitch = Product::kOnePerRow,
                .c = result + row * pitch + first,
                .c_pitch = pitch,
                .prefetches_c = in_place && s_.looks_ahead,
            },
            job_.algorithm.sum_block, buffer(scratch_, s_.workspace.partial), widest,
            [&](Product& part, Index term) {
              part.b_depth = input_offsets_ + term;
              // The next block of the sum, or else the start of the next columns.
              const bool last = term + part.depth == job_.geometry.depth();
              part.prefetch_floats =
                  last ? width - *part.b_depth : part.b_depth[part.depth] - *part.b_depth;
            });
      }
    }
    activate(job_.activation, result, pitch, block.groups * panel.filters, columns);
    if (!in_place) {
      scatter(job_, block, panel, block.groups * panel.filters, result,
              {.channel = pitch, .y_band = line, .x_band = 1, .x = 1});
    }
  }

 private:
  const Job& job_;
  const Schedule& s_;
  char* scratch_;
  Index* filter_offsets_;
  Index* weight_offsets_;
  Index* input_offsets_;
  const float* input_ = nullptr;
};

}  // namespace
}  // namespace im2col
