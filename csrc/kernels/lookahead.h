// With channels first, gather and scatter touch a short run of each channel, which hardware
// prefetchers follow badly. This lists the runs that a unit will write and that the next block will
// read, and the GEMM prefetches one of them during each register tile.
#pragma once

#include "kernels/scatter.h"

namespace im2col {
namespace {

struct Run {
  const float* data = nullptr;
  Index floats = 0;
};

class Lookahead {
 public:
  Lookahead(const Job& job, const Block& block, const Panel& panel) {
    const Geometry& g = job.geometry;
    const Schedule& s = job.schedule;
    const Index columns = block.x.outputs.size(), rows = block.y.outputs.size();
    const bool is_one_run = rows == 1 || s.x.blocks() == 1;
    if (!s.looks_ahead || !is_one_run || block.images > 1) return;
    const View<float>& out = job.output;
    const View<const float>& in = job.input;
    if (out.x == 1) {
      const Index floats = rows == 1 ? columns : rows * out.y;
      output_ = {{first_output(job, block, panel), floats}, out.channel, panel.filters};
    }
    if (in.x == 1) {
      // Each panel takes its share of the channels.
      const Index share = ceil_div(g.channels, s.panels);
      const Index first = panel.first % g.filters / s.panel_filters * share;
      const Index floats = s.x.blocks() > 1 ? columns * g.x.stride : rows * g.y.stride * in.y;
      const float* here =
          first_input(job, block) + block.y.first * g.y.stride * in.y + block.x.first * g.x.stride;
      input_ = {{here + first * in.channel + floats, floats}, in.channel, share};
    }
  }

  bool empty() const { return output_.count + input_.count <= 0; }

  IM2COL_INLINE Run next() {
    Runs& runs = output_.count > input_.count ? output_ : input_;
    const Run run = runs.first;
    runs.first.data += runs.stride;
    --runs.count;
    return run;
  }

 private:
  struct Runs {
    Run first;
    Index stride = 0;
    Index count = 0;
  };
  Runs output_;
  Runs input_;
};

}  // namespace
}  // namespace im2col
