// The pipeline in int8. With x and w as the GEMM reads them, and n terms in the sum,
//   sum((x - x0)(w - w0)) = sum(x w) - sum(x0 w) - w0 (sum(x) - n x0).
// The second sum is made while packing. The third is one more GEMM, against ones, unless packing
// has subtracted w0.
#pragma once

#include "kernels/byte_stencil.h"
#include "kernels/driving.h"
#include "kernels/filter_lanes.h"
#include "kernels/int8_pieces.h"
#include "kernels/quantized_positions.h"
#include "kernels/quantized_tiles.h"

namespace im2col {
namespace {

class QuantizedDriver : WordStaging {
 public:
  QuantizedDriver(const Job& job, char* scratch) : WordStaging(job, scratch) {}

  void stage(const Block& block) {
    stage_words(block);
    fill_window_offsets(job_, block, buffer<Index>(scratch_, w_.row_offsets));
    if (weight_zero_points_ != nullptr) sum_inputs(block);
    if (job_.algorithm.word_taps == 1) pieces_ = {job_, block};
  }

  void compute(const Block& block, const Panel& panel) {
    const View& out = job_.output;
    const bool in_place = out.channel == 1 && outputs_are_one_run(job_, block);
    float* result = in_place ? out.moved(first_output(job_, block, panel)).at<float>()
                             : buffer(scratch_, w_.result);
    Product p = product(block, result);
    if (in_place) p.c_pitch = out.x;
    p.b_pitch = s_.panel_filters;
    if (kDotTakesShorts && job_.algorithm.folds_weights)
      p.kernels = &kMicrokernels<Form::kPitchedB, FoldedInt8Math>, p.b_pitch /= 2;
    start_sums(panel, p);
    const float* weights = panel.packed;
    if (pieces_.pays()) {
      pieces_.add(p, panel, buffer(scratch_, w_.partial));
      // What is left is the finish, which follows a term of zeros.
      static constexpr float kNoWeights[kPanelFloats] = {};
      weights = kNoWeights, p.depth = 1;
    }
    const Finish finish = make_finish(panel);
    p.finish = &finish;
    multiply_plain(job_, scratch_, panel, weights, p);

    const BlockStrides rows = block.output_rows(p.c_pitch);
    if (q_.of_floats) return deliver(job_, scratch_, block, panel, panel.filters, result, rows);
    if (!in_place)
      scatter_levels(job_, block, panel, panel.filters, buffer<std::uint8_t>(scratch_, w_.result),
                     rows);
  }

 private:
  Product product(const Block& block, float* sums) const {
    return {.kernels = panel_kernels<Int8Math>(s_),
            .rows = block.outputs(),
            .depth = depth_,
            .a = input_,
            .a_rows = buffer<Index>(scratch_, w_.row_offsets),
            .a_depth = terms_,
            .c = sums,
            .c_pitch = s_.result_pitch};
  }

  void sum_inputs(const Block& block) const {
    float ones[kPanelFloats];
    for (float& one : ones) one = as_float(kWordChannels == 4 ? 0x01010101 : 0x00010001);
    Product p = product(block, buffer(scratch_, w_.input_sums));
    p.columns = lanewise_ ? round_up(block.groups, kLanes) : kLanes;

    p.b = p.prefetch = ones;
    multiply_block(p);
  }

  // Gives the product all the terms but the first as its addend.
  void start_sums(const Panel& panel, Product& p) const {
    const Index pitch = s_.panel_filters;
    const float* input_sums = buffer(scratch_, w_.input_sums);
    const bool by_row = weight_zero_points_ != nullptr || pieces_.pays();
    const Index rows = by_row ? p.rows : 1;
    float* starts = buffer(scratch_, by_row ? w_.partial : w_.bias);
    p.addend = starts, p.addend_pitch = by_row * pitch;
    const std::uint32_t zero_point = dot_zero_point(q_);
    const std::uint32_t zeros_sum = zero_point * (job_.tensor_channels * job_.geometry.taps());
    Words biases[kPanelVectors];
    load_starts(panel, biases);
    const float* weight_zeros =
        for_filters(weight_zero_points_, panel.first, panel.filters, w_.shift);
    for (Index i = 0; i < panel.filters; i += kLanes) {
      const Words zero_points = (Words)load(weight_zeros + i);
      const Words start = biases[i / kLanes] + zero_points * zeros_sum;
      for (Index row = 0; row < rows; ++row) {
        const Words sum = weight_zero_points_ == nullptr
                              ? Words{}
                              : (Words)load(input_sums + row * pitch + lanewise_ * i);
        store(starts + row * pitch + i, (Vec)(start - zero_points * sum));
      }
    }
  }

  const bool lanewise_ = s_.lanes == Lanes::kGroups;
  const std::int32_t* weight_zero_points_ =
      job_.algorithm.centres_weights ? nullptr : q_.weight_zero_points;
  PiecewiseSum pieces_;
};

void pack_words(const Job& job, char* scratch, Index group, const Panel& panel) {
  if (kDotTakesShorts && job.algorithm.tiled()) return pack_tile_words(job, scratch, group, panel);
  if (kDotTakesShorts && job.algorithm.folds_weights)
    return pack_folded(job, scratch, group, panel);
  if (job.algorithm.sum == Sum::kByteStencil) return pack_byte_stencil(job, panel);
  if (job.schedule.lanes == Lanes::kPositions) return pack_in_rows(job, scratch, group, panel);
  pack_along_lanes(job, scratch, group, panel, job.schedule.panel_filters);
}

void convolve_words(const Job& job, char* scratch, UnitQueue& units) {
  if (kDotTakesShorts && job.algorithm.tiled())
    return drive<QuantizedTileDriver>(job, scratch, units);
  if (job.algorithm.sum == Sum::kByteStencil) return drive<ByteStencilDriver>(job, scratch, units);
  job.schedule.lanes == Lanes::kPositions ? drive<QuantizedPositionDriver>(job, scratch, units)
                                          : drive<QuantizedDriver>(job, scratch, units);
}

constexpr Kernels kInt8Kernels{pack<pack_words>, convolve_words, spin<Int8Math>,
                               kWordChannels,    kSignedInput,   kDotTakesShorts};

}  // namespace
}  // namespace im2col
