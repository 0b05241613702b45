// Runs a depthwise layer's blocks through the stencil.
#pragma once

#include "kernels/pack.h"
#include "kernels/scatter.h"
#include "kernels/stencil.h"

namespace im2col {
namespace {

class DepthwiseDriver {
 public:
  DepthwiseDriver(const Job& job, char* scratch)
      : job_(job),
        g_(job.geometry),
        s_(job.schedule),
        scratch_(scratch),
        by_group_(s_.lanes == Lanes::kGroups),
        strides_(input_strides(job)),
        y_taps_(buffer<Index>(scratch, s_.workspace.depth_offsets)),
        x_taps_(y_taps_ + g_.y.kernel) {
    for (Index t = 0; t < g_.y.kernel; ++t)
      y_taps_[t] = tap_offsets(s_.y, strides_.y_band, strides_.y)(t);
    for (Index t = 0; t < g_.x.kernel; ++t)
      x_taps_[t] = tap_offsets(s_.x, strides_.x_band, strides_.x)(t);
  }

  void stage(const Block& block) { input_ = stage_input(job_, block, scratch_); }

  void compute(const Block& block, const Panel& panel) {
    const View& out = job_.output;
    const bool in_place = s_.stores_in_place;
    Real* result = in_place ? out.at<Real>(first_output(job_, block, panel))
                            : buffer(scratch_, s_.workspace.result);
    const BlockStrides to = in_place ? BlockStrides{.image = out.image,
                                                    .channel = out.channel,
                                                    .y_band = out.y,
                                                    .x_band = out.x,
                                                    .x = out.x}
                                     : result_strides(block);
    run(block, weights(block, panel), load_bias(job_, scratch_, panel.first, block.groups), result,
        to);
    deliver(job_, scratch_, block, panel, block.groups, result, to);
  }

 protected:
  BlockStrides result_strides(const Block& block) const {
    BlockStrides strides = block.output_rows(by_group_ ? s_.result_pitch : 1);
    if (!by_group_) strides.channel = s_.result_pitch;
    return strides;
  }

  void run(const Block& block, const Real* weights, const Real* bias, Real* result,
           const BlockStrides& to) const {
    const Index weight_step = by_group_ ? s_.panel_filters : 1;
    Stencil stencil{
        .y = window(g_.y, block.y, s_.y.output_shift * strides_.y, y_taps_,
                    g_.x.kernel * weight_step, to.y_band),
        .x = window(g_.x, block.x, s_.x.output_shift * strides_.x, x_taps_, weight_step, to.x),
        .weights = weights,
        .bias = bias,
        .groups = block.groups,
        .input_group = by_group_ ? 1 : strides_.channel,
        .output_group = by_group_ ? 1 : to.channel};
    if (!by_group_ && s_.x.output_shift == 1) stencil.x.stride = 1;  // any phases are apart
    for (Index image = 0; image < block.images; ++image) {
      stencil.input = input_ + image * strides_.image;
      stencil.output = result + image * to.image;
      by_group_ ? run_by_group(stencil) : run_by_position(stencil);
    }
  }

  StencilAxis window(const Axis& axis, const Extent& extent, Index step, const Index* taps,
                     Index weight_step, Index output_step) const {
    constexpr Index kEndless = std::numeric_limits<Index>::max() / 2;
    return {.outputs = extent.tiles,
            .kernel = axis.kernel,
            .first = s_.gathers ? 0 : extent.inputs.first,
            .stride = axis.stride,
            .dilation = axis.dilation,
            .end = s_.gathers ? kEndless : axis.input,
            .step = step,
            .taps = taps,
            .weight_step = weight_step,
            .output_step = output_step};
  }

  const Real* weights(const Block& block, const Panel& panel) {
    if (panel.packed != nullptr) return panel.packed;
    if (!by_group_ && job_.weight.dtype == kRealDtype && tap_direction(job_) == 1 &&
        job_.weight.image == g_.taps()) {
      return job_.weight.at<Real>(panel.first * g_.taps());
    }
    Real* chunk = buffer(scratch_, s_.workspace.weight_chunk);
    if (std::exchange(packed_group_, block.group) == block.group) return chunk;
    by_group_ ? pack_terms(job_, panel, 0, g_.taps(), chunk)
              : pack_filter_rows(job_, panel.first, block.groups, chunk);
    return chunk;
  }

  // A window of one row is summed in the same order either way, so let the tile run along it.
  void run_by_group(Stencil s) const {
    const bool swaps = s.y.kernel == 1 && s.x.outputs >= min(s.y.outputs, kStencilRows);
    if (swaps) s.y = std::exchange(s.x, s.y);
    run_stencil<GroupLanes>(s, (swaps ? s_.x : s_.y).phases == 1);
  }

  void run_by_position(const Stencil& s) const {
    if (s.x.output_step == 1 && g_.y == Axis{})
      return s.x.stride == 1 ? run_row_stencil<1>(s) : run_row_stencil<2>(s);
    const auto is_plain_3 = [](const Axis& axis) {
      return axis.kernel == 3 && axis.dilation == 1 && axis.stride <= 2;
    };
    if (s.x.output_step == 1 && is_plain_3(g_.y) && is_plain_3(g_.x) &&
        g_.y.stride == g_.x.stride && s_.y.phases * s_.x.phases == 1) {
      return s.x.stride == 1 ? run_3x3_stencil<1>(s) : run_3x3_stencil<2>(s);
    }
    (s.x.stride == 1 ? run_stencil<PositionLanes<1>>
                     : run_stencil<PositionLanes<2>>)(s, s_.y.phases == 1);
  }

  const Job& job_;
  const Geometry& g_;
  const Schedule& s_;
  char* scratch_;
  bool by_group_;
  BlockStrides strides_;
  Index* y_taps_;
  Index* x_taps_;
  const Real* input_ = nullptr;
  Index packed_group_ = -1;
};

}  // namespace
}  // namespace im2col
