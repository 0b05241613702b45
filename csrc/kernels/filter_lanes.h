// Plain im2col with filters along the lanes: positions are broadcast, so any number of them runs
// at full speed, but the weight has to be packed.
#pragma once

#include "kernels/activation.h"
#include "kernels/gemm.h"
#include "kernels/pack.h"
#include "kernels/scatter.h"

namespace im2col {
namespace {

// One dot product for each row of p and each filter of the panel. With no `packed` weight, it
// packs each block of the sum just before its use.
void multiply_plain(const Job& job, char* scratch, const Panel& panel, const float* packed,
                    Product p) {
  const Schedule& s = job.schedule;
  const Index block = job.algorithm.sum_block;
  float* chunk = buffer(scratch, s.workspace.weight_chunk);
  p.int8 = job.algorithm.int8;
  p.columns = panel.filters;
  p.depth = job.geometry.depth();
  p.a_depth = buffer<Index>(scratch, s.workspace.depth_offsets);
  p.b_pitch = s.panel_filters;
  p.form = s.lanes == Lanes::kGroups ? Form::kLanewiseA : Form::kPitchedB;
  p.addend = buffer(scratch, s.workspace.bias);
  multiply(p, block, buffer(scratch, s.workspace.partial), s.panel_filters,
           [&](Product& part, Index first) {
             if (packed != nullptr) return select_packed(part, packed, first);
             WeightPacker(job, scratch).transpose(panel, first, part.depth, chunk);
             part.b = part.prefetch = chunk;
           });
}

class FilterLanesDriver {
 public:
  FilterLanesDriver(const Job& job, char* scratch)
      : job_(job), s_(job.schedule), scratch_(scratch) {
    fill_input_offsets(job, buffer<Index>(scratch, s_.workspace.depth_offsets));
  }

  void stage(const Block& block) {
    input_ = stage_input(job_, block, scratch_);
    fill_window_offsets(job_, block, buffer<Index>(scratch_, s_.workspace.row_offsets));
  }

  void compute(const Block& block, const Panel& panel) {
    const bool in_place = job_.output.channel == 1 && outputs_are_one_run(job_, block);
    Lookahead lookahead(job_, block, panel,
                        block.outputs() / max_rows(panel.vectors()) * job_.geometry.depth());
    const Product p{
        .rows = block.outputs(),
        .a = input_,
        .a_rows = buffer<Index>(scratch_, s_.workspace.row_offsets),
        .c = in_place ? first_output(job_, block, panel) : buffer(scratch_, s_.workspace.result),
        .c_pitch = in_place ? job_.output.x : s_.result_pitch,
        .lookahead = lookahead.empty() ? nullptr : &lookahead};
    load_bias(job_, panel.first, panel.filters, buffer(scratch_, s_.workspace.bias));
    multiply_plain(job_, scratch_, panel, panel.packed, p);
    activate(job_.activation, p.c, p.c_pitch, p.rows, panel.filters);
    if (!in_place) scatter(job_, block, panel, panel.filters, p.c, block.output_rows(p.c_pitch));
  }

 private:
  const Job& job_;
  const Schedule& s_;
  char* scratch_;
  const float* input_ = nullptr;
};

}  // namespace
}  // namespace im2col
