// Sums by the bfloat16 dot product. Inputs and weights are laid out as floats first, and then each
// two neighbouring channels are joined in one word.
#pragma once

#include "kernels/driving.h"
#include "kernels/filter_lanes.h"

namespace im2col {
namespace {

struct Bfloat16Math : FloatMath {
  IM2COL_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) { return dot_bfloat16(sum, a, b); }
};

// Words [first, first + count) of the sum, which runs over pairs of channels and then taps.
void pack_words(const Job& job, char* scratch, const Panel& panel, Index first, Index count,
                Real* to) {
  const Index taps = job.geometry.taps(), pitch = job.schedule.panel_filters;
  const Index begin = first / taps, end = ceil_div(first + count, taps);
  Real* plain = buffer(scratch, job.schedule.workspace.plain_weights);
  pack_terms(job, panel, 2 * begin * taps, 2 * (end - begin) * taps, plain);
  const Real* even = plain + first % taps * pitch;
  for (Index tap = first % taps; count > 0; --count, to += pitch, even += pitch) {
    for (Index i = 0; i < panel.filters; i += kLanes) {
      const Vec a = load(even + i), b = load(even + taps * pitch + i);
      store(to + i, join_bfloat16(shuffle<zipped_lane<0>>(a, b), shuffle<zipped_lane<1>>(a, b)));
    }
    if (++tap == taps) tap = 0, even += taps * pitch;
  }
}

void pack_bfloat16_panel(const Job& job, char* scratch, Index, const Panel& panel) {
  const Index words = job.geometry.depth() / 2, block = job.algorithm.sum_block;
  for (Index first = 0; first < words; first += block) {
    pack_words(job, scratch, panel, first, min(block, words - first),
               panel.packed + first * job.schedule.panel_filters);
  }
}

// What FilterLanesDriver does differently in bfloat16.
struct Bfloat16Terms {
  static constexpr Index kPerWord = 2;
  static const Microkernels* kernels(const Schedule&) {
    return &kMicrokernels<Form::kPitchedB, Bfloat16Math>;
  }
  static constexpr auto pack = pack_words;

  static void fill_offsets(const Job& job, Index* offsets) {
    fill_input_offsets(job, offsets);
    const Index taps = job.geometry.taps();
    for (Index pair = 0; pair < job.geometry.channels / 2; ++pair) {
      for (Index tap = 0; tap < taps; ++tap)
        offsets[pair * taps + tap] = offsets[2 * pair * taps + tap] / 2;
    }
  }

  static void join(const Job& job, char* scratch, const Block& block, const Real*) {
    const Schedule& s = job.schedule;
    Real* staged = buffer(scratch, s.workspace.staged);
    for (Index i = 0; i < s.staged_floats; i += 2 * kLanes)
      store(staged + i / 2, join_bfloat16(load(staged + i), load(staged + i + kLanes)));
    Index* windows = buffer<Index>(scratch, s.workspace.row_offsets);
    for (Index i = 0, count = block.outputs(); i < count; ++i) windows[i] >>= 1;
  }
};

constexpr Kernels kBfloat16Kernels{pack<pack_bfloat16_panel>,
                                   drive<FilterLanesDriver<Bfloat16Terms>>, spin<Bfloat16Math>,
                                   Bfloat16Terms::kPerWord};

}  // namespace
}  // namespace im2col
