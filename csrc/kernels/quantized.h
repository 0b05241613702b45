// The pipeline in int8. With x and w as the GEMM reads them, and n terms in the sum,
//   sum((x - x0)(w - w0)) = sum(x w) - sum(x0 w) - w0 (sum(x) - n x0).
// The second sum is made while packing. The third is one more GEMM, against ones.
#pragma once

#include "kernels/driving.h"
#include "kernels/filter_lanes.h"
#include "kernels/pack_int8.h"

namespace im2col {
namespace {

class QuantizedDriver {
 public:
  QuantizedDriver(const Job& job, char* scratch)
      : job_(job),
        q_(*job.quantization),
        s_(job.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        lanewise_(s_.lanes == Lanes::kGroups),
        depth_(job.geometry.depth()) {
    Index* terms = buffer<Index>(scratch, w_.depth_offsets);
    fill_input_offsets(job, terms);
    if (job.algorithm.word_taps == 1) return;
    tap_step_ = terms[1] - terms[0];
    depth_ = for_each_joined_term(
        job, [&](Index term, Index first, Index) { terms[term] = terms[first]; });
  }

  void stage(const Block& block) {
    input_ = s_.gathers ? gather_words(block) : input_in_place(job_, block);
    fill_window_offsets(job_, block, buffer<Index>(scratch_, w_.row_offsets));
    if (q_.weight_zero_points != nullptr) sum_inputs(block);
  }

  void compute(const Block& block, const Panel& panel) {
    const View& out = job_.output;
    const bool in_place = out.channel == 1 && outputs_are_one_run(job_, block);
    float* result = in_place ? out.moved(first_output(job_, block, panel)).at<float>()
                             : buffer(scratch_, w_.result);
    Product p = product(block, result);
    if (in_place) p.c_pitch = out.x;
    start_sums(panel, p);
    const Requantizer requantizer(q_);
    Finish finish{panel.packed + (job_.geometry.depth() + 1) * s_.panel_filters, nullptr};
    if (q_.of_floats) {
      float* shift = buffer(scratch_, w_.shift);
      load_for_filters(job_, job_.bias, panel.first, panel.filters, shift);
      finish.shift = shift;
    } else {
      float* scales = buffer(scratch_, w_.scale);
      load_for_filters(job_, {.data = q_.scales, .channel = 1}, panel.first, panel.filters, scales);
      finish = {.scale = scales, .levels = &requantizer};
    }
    p.finish = &finish;
    multiply_plain(job_, scratch_, panel, panel.packed, p);

    const BlockStrides rows = block.output_rows(p.c_pitch);
    if (q_.of_floats) return deliver(job_, scratch_, block, panel, panel.filters, result, rows);
    if (in_place) return;
    // Outputs are dense, so this one has channels first.
    for_each_output_run(job_, block, rows, [&](const OutputRun& run) {
      transpose_bytes(buffer<std::uint8_t>(scratch_, w_.result + run.buffer), rows.x,
                      out.at<std::uint8_t>(run.tensor + panel.first * out.channel), out.channel,
                      run.count, panel.filters);
    });
  }

 private:
  const float* gather_words(const Block& block) {
    if (std::exchange(padding_group_, block.group) != block.group)
      fill_padding_words(job_, block.group, block.groups, buffer(scratch_, w_.padding));
    q_.of_floats ? gather_from<float>(block) : gather_from<std::uint8_t>(block);
    float* staged = buffer(scratch_, w_.staged);
    const Index taps = job_.algorithm.word_taps;
    if (taps > 1) join_taps(job_, staged, tap_step_, taps, s_.staged_floats, staged);
    return staged;
  }

  template <class T>
  void gather_from(const Block& block) const {
    const float* padding = buffer(scratch_, w_.padding);
    float* staged = buffer(scratch_, w_.staged);
    if (lanewise_) return gather(job_, block, WordReader<T, 1>(job_, block, padding), staged);
    gather(job_, block, WordReader<T, kWordChannels>(job_, block, padding), staged);
  }

  Product product(const Block& block, float* sums) const {
    return {.kernels = panel_kernels<Int8Math>(s_),
            .rows = block.outputs(),
            .depth = depth_,
            .a = input_,
            .a_rows = buffer<Index>(scratch_, w_.row_offsets),
            .c = sums,
            .c_pitch = s_.result_pitch};
  }

  void sum_inputs(const Block& block) const {
    float ones[kPanelFloats];
    for (float& one : ones) one = as_float(kWordChannels == 4 ? 0x01010101 : 0x00010001);
    Product p = product(block, buffer(scratch_, w_.input_sums));
    p.columns = lanewise_ ? round_up(block.groups, kLanes) : kLanes;

    p.a_depth = buffer<Index>(scratch_, w_.depth_offsets);
    p.b = p.prefetch = ones;
    multiply_block(p);
  }

  // Lanes [first, first + kLanes) of one of the arrays that have a value for each filter.
  template <class T>
  static Vec for_filters(const T* values, const Panel& panel, Index first) {
    if (values == nullptr) return Vec{};
    return load_first(reinterpret_cast<const float*>(values) + panel.first + first,
                      min(panel.filters - first, kLanes));
  }

  // Gives the product all the terms but the first as its addend.
  void start_sums(const Panel& panel, Product& p) const {
    const Index pitch = s_.panel_filters;
    const float* padding_sums = panel.packed + job_.geometry.depth() * pitch;
    const float* input_sums = buffer(scratch_, w_.input_sums);
    const Index rows = q_.weight_zero_points != nullptr ? p.rows : 1;
    float* starts = buffer(scratch_, rows > 1 ? w_.partial : w_.bias);
    p.addend = starts, p.addend_pitch = rows > 1 ? pitch : 0;
    const std::int32_t shift = kSignedInput ? -128 : 128;
    const std::uint32_t zero_point = q_.input_zero_point + (input_flip(q_) ? shift : 0);
    const std::uint32_t zeros_sum = zero_point * (job_.tensor_channels * job_.geometry.taps());
    for (Index i = 0; i < panel.filters; i += kLanes) {
      const Words zero_points = (Words)for_filters(q_.weight_zero_points, panel, i);
      const Words start = (Words)for_filters(q_.bias, panel, i) - (Words)load(padding_sums + i) +
                          zero_points * zeros_sum;
      for (Index row = 0; row < rows; ++row) {
        const Words sum = q_.weight_zero_points == nullptr
                              ? Words{}
                              : (Words)load(input_sums + row * pitch + lanewise_ * i);
        store(starts + row * pitch + i, (Vec)(start - zero_points * sum));
      }
    }
  }

  const Job& job_;
  const Quantization& q_;
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  bool lanewise_;
  Index depth_;
  Index tap_step_ = 0;
  const float* input_ = nullptr;
  Index padding_group_ = -1;
};

constexpr Kernels kInt8Kernels{pack<pack_int8_panel>, drive<QuantizedDriver>, spin<Int8Math>,
                               kWordChannels, kSignedInput};

}  // namespace
}  // namespace im2col
