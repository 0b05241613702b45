// Plain im2col with filters along the lanes: positions are broadcast, so any number of them runs
// at full speed, but the weight has to be packed.
#pragma once

#include "kernels/gemm.h"
#include "kernels/pack.h"
#include "kernels/scatter.h"

namespace im2col {
namespace {

// Each term of the sum is a word of its own.
struct PlainTerms {
  static constexpr Index kPerWord = 1;
  static constexpr auto kernels = panel_kernels<>;
  static constexpr auto fill_offsets = fill_input_offsets;
  static void pack(const Job& job, char*, const Panel& panel, Index first, Index count, Real* to) {
    pack_terms(job, panel, first, count, to);
  }
  static void join(const Job&, char*, const Block&, const Real*) {}
};

// One dot product for each row of p and each filter of the panel. With no `packed` weight, it
// packs each block of the sum just before its use. By default it adds all terms to the bias.
template <class Terms = PlainTerms>
void multiply_plain(const Job& job, char* scratch, const Panel& panel, const Real* packed,
                    Product p) {
  const Schedule& s = job.schedule;
  Real* chunk = buffer(scratch, s.workspace.weight_chunk);
  Lookahead weights;
  p.columns = panel.filters;
  if (p.depth == 0) p.depth = job.geometry.depth() / Terms::kPerWord;
  p.a_depth = buffer<Index>(scratch, s.workspace.depth_offsets);
  if (p.b_pitch == 0) p.b_pitch = s.panel_filters;
  if (p.addend == nullptr) p.addend = buffer(scratch, s.workspace.bias);
  multiply(p, job.algorithm.sum_block, buffer(scratch, s.workspace.partial), s.panel_filters,
           [&](Product& part, Index first) {
             if (packed != nullptr) return select_packed(part, packed, first);
             Terms::pack(job, scratch, panel, first, part.depth, chunk);
             part.b = part.prefetch = chunk;
             const Index next = (first + part.depth) * Terms::kPerWord,
                         steps = part.rows / max_rows(panel.vectors()) * part.depth;
             weights = Lookahead(job, panel, next, part.depth * Terms::kPerWord, steps);
             part.lookahead = weights.empty() ? p.lookahead : &weights;
           });
}

template <class Terms>
class FilterLanesDriver {
 public:
  FilterLanesDriver(const Job& job, char* scratch)
      : job_(job), s_(job.schedule), scratch_(scratch) {
    Terms::fill_offsets(job, buffer<Index>(scratch, s_.workspace.depth_offsets));
  }

  void stage(const Block& block) {
    input_ = stage_input(job_, block, scratch_);
    fill_window_offsets(job_, block, buffer<Index>(scratch_, s_.workspace.row_offsets));
    Terms::join(job_, scratch_, block, input_);
  }

  void compute(const Block& block, const Panel& panel) {
    const bool in_place =
        can_store_directly(job_) && job_.output.channel == 1 && outputs_are_one_run(job_, block);
    Lookahead lookahead(job_, block, panel,
                        block.outputs() / max_rows(panel.vectors()) * job_.geometry.depth());
    const Index offset = first_output(job_, block, panel);
    const Epilogue epilogue(job_, scratch_, panel.first, panel.filters);
    const Finish finish = epilogue.in_registers(offset);
    const bool finishes = in_place && epilogue.is_light() && s_.lanes != Lanes::kGroups &&
                          job_.geometry.depth() <= kBlocksInStretch * job_.algorithm.sum_block;
    const Product p{
        .kernels = Terms::kernels(s_),
        .rows = block.outputs(),
        .a = input_,
        .a_rows = buffer<Index>(scratch_, s_.workspace.row_offsets),
        .c = in_place ? job_.output.at<Real>(offset) : buffer(scratch_, s_.workspace.result),
        .c_pitch = in_place ? job_.output.x : s_.result_pitch,
        .finish = finishes ? &finish : nullptr,
        .lookahead = lookahead.empty() ? nullptr : &lookahead};
    load_bias(job_, scratch_, panel.first, panel.filters);
    if constexpr (requires { Terms::multiply; }) {
      Terms::multiply(job_, scratch_, panel, p);
    } else {
      multiply_plain<Terms>(job_, scratch_, panel, panel.packed, p);
    }
    if (!finishes)
      deliver(job_, scratch_, block, panel, panel.filters, p.c, block.output_rows(p.c_pitch));
  }

 private:
  const Job& job_;
  const Schedule& s_;
  char* scratch_;
  const Real* input_ = nullptr;
};

}  // namespace
}  // namespace im2col
