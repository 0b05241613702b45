// int8 with positions along the lanes. Channels-first tensors then need no transposition, and any
// number of filters fills the lanes.
#pragma once

#include "kernels/columns.h"
#include "kernels/word_staging.h"

namespace im2col {
namespace {

class QuantizedPositionDriver : WordStaging {
 public:
  QuantizedPositionDriver(const Job& job, char* scratch)
      : WordStaging(job, scratch),
        row_(int8_panel_rows(job.geometry)),
        filter_offsets_(buffer<Index>(scratch, w_.row_offsets)),
        weight_offsets_(filter_offsets_ + s_.panel_filters) {
    for (Index i = 0; i < s_.panel_filters; ++i) filter_offsets_[i] = i * row_;
    for (Index i = 0; i < depth_; ++i) weight_offsets_[i] = i;
  }

  void stage(const Block& block) { stage_words(block); }

  void compute(const Block& block, const Panel& panel) {
    const Index filters = block.groups * panel.filters;
    if (std::exchange(finished_filter_, panel.first) != panel.first) prepare(panel, filters);
    const BlockLines lines(job_, block, true);
    const View result = lines.in_place ? job_.output.moved(first_output(job_, block, panel))
                                       : View{buffer(scratch_, w_.result), job_.output.dtype};
    for (Index group = 0; group < block.groups; ++group) {
      const Index row = group * panel.filters;
      const LargePairs large_pairs = LargePairs(job_, panel, terms_).from_filter(row);
      Finish finish = finish_;
      finish.large_pairs = &large_pairs;
      finish.scale += row;
      if (q_.of_floats) finish.shift += row;
      for (Index y = 0; y < lines.count; ++y) {
        multiply_columns(
            job_, scratch_,
            {.kernels = &kMicrokernels<Form::kIndexedB, Int8RowMath>,
             .rows = panel.filters,
             .columns = lines.columns,
             .depth = depth_,
             .a = panel.packed + row * row_,
             .a_rows = filter_offsets_,
             .a_depth = weight_offsets_,
             .b = input_ + group * job_.geometry.channels * s_.staged.channel + y * s_.staged.y,
             .b_depth = terms_,
             .addend = buffer(scratch_, w_.bias) + row,
             .addend_pitch = Product::kOnePerRow,
             .c = result.moved(row * lines.pitch + y * lines.line).at<float>(),
             .c_pitch = lines.pitch,
             .finish = &finish,
             .c_ahead = lines.in_place && s_.looks_ahead ? kPrefetchColumns : 0},
            result.dtype);
      }
    }
    if (q_.of_floats)
      return deliver(job_, scratch_, block, panel, filters, result.at<float>(), lines.strides());
    if (!lines.in_place)
      scatter_levels(job_, block, panel, filters, result.at<std::uint8_t>(), lines.strides());
  }

 private:
  // Each packed row ends with its filter's sum over padding, and its scale.
  void prepare(const Panel& panel, Index filters) {
    auto* starts = buffer<std::uint32_t>(scratch_, w_.bias);
    float* scales = buffer(scratch_, w_.scale);
    const float* end = panel.packed + row_;
    for (Index i = 0; i < filters; ++i, end += row_) {
      starts[i] =
          (q_.bias ? q_.bias[panel.first + i] : 0) - __builtin_bit_cast(std::uint32_t, end[-2]);
      scales[i] = end[-1];
    }
    finish_ = make_finish(panel.first, filters, scales);
  }

  Index row_;
  Index* filter_offsets_;
  Index* weight_offsets_;
  Index finished_filter_ = -1;
  Finish finish_{};
};

}  // namespace
}  // namespace im2col
