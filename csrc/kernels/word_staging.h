// What the int8 drivers share: the input as words, and where each term of the sum lies in it.
#pragma once

#include "kernels/pack_int8.h"

namespace im2col {
namespace {

class WordStaging {
 protected:
  WordStaging(const Job& job, char* scratch)
      : job_(job),
        q_(*job.quantization),
        s_(job.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        terms_(buffer<Index>(scratch, w_.depth_offsets)),
        depth_(joined_depth(job.geometry, job.algorithm)) {
    fill_input_offsets(job, terms_);
    if (job.algorithm.word_taps == 1) return;
    tap_step_ = terms_[1] - terms_[0];
    for_each_joined_term(job,
                         [&](Index term, Index first, Index) { terms_[term] = terms_[first]; });
  }

  void stage_words(const Block& block) {
    if (!s_.gathers) return void(input_ = input_in_place(job_, block));
    if (std::exchange(padding_group_, block.group) != block.group)
      fill_padding_words(job_, block.group, block.groups, buffer(scratch_, w_.padding));
    float* staged = buffer(scratch_, w_.staged);
    q_.of_floats ? gather_from<float>(block, staged) : gather_from<std::uint8_t>(block, staged);
    const Index taps = job_.algorithm.word_taps;
    if (taps > 1) join_taps(job_, staged, tap_step_, taps, s_.staged_floats, staged);
    input_ = staged;
  }

  // One of the arrays that have a 32-bit value for each filter, or zeros if it is null.
  const float* for_filters(const void* values, Index first, Index count, Index offset) const {
    static constexpr float kNone[kPanelFloats] = {};
    if (values == nullptr && count <= kPanelFloats) return kNone;
    if (values != nullptr && count % kLanes == 0) return static_cast<const float*>(values) + first;
    float* to = buffer(scratch_, offset);
    load_for_filters(job_, {.data = values, .channel = 1}, first, count, to);
    return to;
  }

  // With filters along the lanes: the bias, less what the input's zero points add to each sum.
  void load_starts(const Panel& panel, Words (&starts)[kPanelVectors]) const {
    const float* padding_sums = sums_over_padding(job_, panel, job_.geometry.taps() - 1);
    const float* biases = for_filters(q_.bias, panel.first, panel.filters, w_.bias);
    for (Index j = 0; j < panel.vectors(); ++j)
      starts[j] = (Words)load(biases + j * kLanes) - (Words)load(padding_sums + j * kLanes);
  }

  Finish make_finish(const Panel& panel) const {
    return make_finish(panel.first, panel.filters,
                       panel.packed + s_.packed_panel - s_.panel_filters);
  }

  // From sums to outputs. `packed_scales` are those of a weight that packing has quantized.
  Finish make_finish(Index first, Index count, const float* packed_scales) const {
    if (!q_.of_floats)
      return {.scale = for_filters(q_.scales, first, count, w_.scale), .levels = &requantizer_};
    float* shift = buffer(scratch_, w_.shift);
    load_for_filters(job_, job_.bias, first, count, shift);
    return {packed_scales, shift};
  }

  const Job& job_;
  const Quantization& q_;
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  Index* terms_;
  Index depth_;
  const float* input_ = nullptr;

 private:
  template <class T>
  void gather_from(const Block& block, float* staged) const {
    if (job_.tensor_channels == 1)
      return gather(job_, block, WordReader<T, 1>(job_, block, scratch_), staged);
    gather(job_, block, WordReader<T, kWordChannels>(job_, block, scratch_), staged);
  }

  const Requantizer requantizer_{q_};
  Index tap_step_ = 0;
  Index padding_group_ = -1;
};

}  // namespace
}  // namespace im2col
