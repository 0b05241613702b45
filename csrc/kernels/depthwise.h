// Runs a depthwise layer's blocks through the stencil.
#pragma once

#include "kernels/pack.h"
#include "kernels/pixel_stencil.h"
#include "kernels/row_stencil.h"
#include "kernels/scatter.h"
#include "kernels/sliding_stencil.h"
#include "kernels/stencil_3x3.h"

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
    const Real *filters = weights(block, panel),
               *bias = load_bias(job_, scratch_, panel.first, block.groups);
    if (!by_group_ || !(s_.slides || s_.by_pixel)) {
      run(block, filters, bias, result, to);
    } else {
      const Epilogue epilogue(job_, scratch_, panel.first, block.groups);
      const bool finishes = in_place && epilogue.is_light();
      const Finish finish =
          finishes ? epilogue.in_registers(first_output(job_, block, panel)) : Finish{};
      run_finishing(make_stencil(block, filters, bias, to), block.images, result, to.image,
                    finishes ? &finish : nullptr);
      if (finishes) return;
    }
    deliver(job_, scratch_, block, panel, block.groups, result, to);
  }

 private:
  BlockStrides result_strides(const Block& block) const {
    BlockStrides strides = block.output_rows(by_group_ ? s_.result_pitch : 1);
    if (!by_group_) strides.channel = s_.result_pitch;
    return strides;
  }

  bool splits(const Axis& axis, const AxisSchedule& s) const {
    return !s_.by_pixel && axis.interleaves() && s.phases == 1;
  }

  template <class Body>
  void for_each_undilated(const Stencil& whole, Body body) const {
    for_each_residue(whole, &Stencil::y, splits(g_.y, s_.y),
                     [&](const Stencil& rows, Index y_input, Index y_output) {
                       for_each_residue(rows, &Stencil::x, by_group_ && splits(g_.x, s_.x),
                                        [&](const Stencil& s, Index input, Index output) {
                                          body(s, y_input + input, y_output + output);
                                        });
                     });
  }

  // The kernels that can run the epilogue in their registers.
  void run_finishing(const Stencil& whole, Index images, Real* result, Index image_step,
                     const Finish* finish) const {
    for (Index image = 0; image < images; ++image) {
      for_each_undilated(whole, [&](Stencil s, Index input, Index output) {
        s.input = input_ + image * strides_.image + input;
        s.output = result + image * image_step + output;
        Finish here = finish ? *finish : Finish{};
        if (here.residual != nullptr) here.residual += s.output - result;
        (s_.by_pixel ? run_pixel_stencil : run_sliding_stencil)(s, finish ? &here : nullptr);
      });
    }
  }

  Stencil make_stencil(const Block& block, const Real* weights, const Real* bias,
                       const BlockStrides& to) const {
    const Index weight_step = by_group_ ? s_.panel_filters : 1;
    return {.y = window(g_.y, block.y, s_.y.output_shift * strides_.y, y_taps_,
                        g_.x.kernel * weight_step, to.y_band),
            .x = window(g_.x, block.x, s_.x.output_shift * strides_.x, x_taps_, weight_step, to.x),
            .weights = weights,
            .bias = bias,
            .groups = block.groups,
            .input_group = by_group_ ? 1 : strides_.channel,
            .output_group = by_group_ ? 1 : to.channel,
            .looks_ahead = s_.looks_ahead};
  }

  void run(const Block& block, const Real* weights, const Real* bias, Real* result,
           const BlockStrides& to) const {
    Stencil stencil = make_stencil(block, weights, bias, to);
    if (!by_group_ && s_.x.output_shift == 1) stencil.x.stride = 1;  // any phases are apart
    for (Index image = 0; image < block.images; ++image) {
      stencil.input = input_ + image * strides_.image;
      stencil.output = result + image * to.image;
      for_each_undilated(stencil, [&](Stencil s, Index input, Index output) {
        s.input += input, s.output += output;
        by_group_ ? run_by_group(s) : run_by_position(s);
      });
    }
  }

  StencilAxis window(const Axis& axis, const Extent& extent, Index step, const Index* taps,
                     Index weight_step, Index output_step) const {
    constexpr Index kEndless = std::numeric_limits<Index>::max() / 2;

    return {.outputs = extent.tiles,
            .kernel = axis.kernel,
            .first = s_.skips_padding ? extent.inputs.first : 0,
            .stride = axis.stride,
            .dilation = axis.dilation,
            .end = s_.skips_padding ? axis.input : kEndless,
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
    if (s.x.output_step == 1 && g_.y.kernel == 1 && !g_.y.padded())
      return s.x.stride == 1 ? run_row_stencil<1>(s) : run_row_stencil<2>(s);
    if (s.x.output_step == 1 && s_.slides) {
      return s.x.stride == 1 ? run_3x3_by_position<1>(s) : run_3x3_by_position<2>(s);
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
