// Gather, scatter and a GEMM that reads in place touch many short runs of a tensor, which hardware
// prefetchers follow badly. This lists the runs that a unit will write and that the next block will
// read, and the GEMM prefetches them as it goes. The same goes for the next chunk of a live weight.
#pragma once

#include "kernels/scatter.h"

namespace im2col {
namespace {

// One prefetch in each of `steps` steps of a sum, `step` floats apart.
struct Run {
  const Real* data;
  Index step;
  Index steps;
};

class Lookahead {
 public:
  Lookahead() = default;

  // Terms [first, first + count) of a panel of the plain weight. Past its end are the next panel's.
  Lookahead(const Job& job, const Panel& panel, Index first, Index count, Index steps) {
    const Geometry& g = job.geometry;
    const View& w = job.weight;
    if (!job.schedule.fetches_weights) return;
    const Index filter = panel.first + (first >= g.depth()) * panel.filters,
                channel = first % g.depth() / g.taps();
    const Index bytes = bytes_of(w.dtype),
                origin = filter_offset(job, filter / g.phases()) + channel * w.channel;
    // A run is one filter, or in a transposed weight one channel.
    const bool by_channel = w.channel > w.image;
    const Index floats =
        (by_channel ? panel.filters / g.phases() * w.image : count / g.taps() * w.channel) * bytes /
        sizeof(Real);
    input_ = {w.moved(origin).at<Real>(), max(w.channel, w.image) * bytes / Index{sizeof(Real)},
              by_channel ? count / g.taps() : panel.filters};
    run_steps_ = min(job.algorithm.sum_block, max(count / g.taps(), 1));
    while (run_steps_ > kMinRunSteps / 2 && run_steps_ * input_.count > steps) run_steps_ /= 2;
    input_.step = min(ceil_div(floats, run_steps_), 2 * kLineReals);
  }

  // The unit's GEMMs have `steps` steps in all, over all their register tiles.
  Lookahead(const Job& job, const Block& block, const Panel& panel, Index steps)
      : run_steps_(job.algorithm.sum_block) {
    const Geometry& g = job.geometry;
    const Schedule& s = job.schedule;
    const Index columns = block.x.outputs.size(), rows = block.y.outputs.size();
    const bool is_one_run = rows == 1 || s.x.blocks() == 1;
    const View &out = job.output, &in = job.input;
    if (!s.looks_ahead || !is_one_run) return;
    if (in.channel == 1 && in.x == g.channels && g.inputs_per_output() == g.y.stride * g.x.stride) {
      // With channels last, the next block is one stretch of memory. Each panel takes its share.
      const Index floats = block.images > 1   ? block.images * in.image
                           : s.x.blocks() > 1 ? columns * g.x.stride * in.x
                                              : rows * g.y.stride * in.y;
      const Index share = floats / s.panels, run = run_steps_ * kLineReals;
      const Index first = panel.first / s.panel_filters * share + floats;
      input_ = {input_in_place(job, block) + first, run, ceil_div(share, run), kLineReals};
      return;
    }
    if (block.images > 1) return;
    Index output_floats = 0, input_floats = 0;
    if (out.x == g.x.phases && g.y.phases == 1 && (out.x == 1 || s.phases_innermost)) {
      output_floats = rows == 1 ? columns * out.x : rows * out.y;
      const Index offset =
          first_output(job, block, panel) + (panel.first / out.x - panel.first) * out.channel;
      output_ = {out.at<Real>(offset), out.channel, ceil_div(panel.filters, out.x)};
    }
    if (in.x == 1) {
      // Each panel takes its share of the channels.
      const Index share = ceil_div(g.channels, s.panels);
      const Index first = panel.first % g.filters / s.panel_filters * share;
      input_floats = s.x.blocks() > 1 ? columns * g.x.stride : rows * g.y.stride * in.y;
      const Real* here = in.at<Real>(first_input(job, block) + block.y.first * g.y.stride * in.y +
                                     block.x.first * g.x.stride);
      input_ = {here + first * in.channel + input_floats, in.channel, share};
    }
    if (empty()) return;
    // A power of two, which divides the usual sums.
    while (run_steps_ > kMinRunSteps && run_steps_ * (output_.count + input_.count) > steps) {
      run_steps_ /= 2;
    }
    output_.step = ceil_div(output_floats, run_steps_);
    input_.step = ceil_div(input_floats, run_steps_);
  }

  bool empty() const { return output_.count + input_.count == 0; }

  IM2COL_INLINE Run next(Index steps_left) {
    if (empty()) return {reinterpret_cast<const Real*>(this), 0, steps_left};
    Runs& runs = output_.count > input_.count ? output_ : input_;
    const Run run{runs.data, runs.step, min(run_steps_, steps_left)};
    runs.data += runs.stride;
    --runs.count;
    return run;
  }

 private:
  static constexpr Index kMinRunSteps = 32;

  struct Runs {
    const Real* data = nullptr;
    Index stride = 0;
    Index count = 0;
    Index step = 0;
  };
  Runs output_;
  Runs input_;
  Index run_steps_ = 0;
};

}  // namespace
}  // namespace im2col
