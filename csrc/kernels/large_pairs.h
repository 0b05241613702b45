// Keeps a dot product that saturates exact on any weights, with positions along the lanes. It adds
// each two products in 16 bits, which hold them unless the weights add up to over 128. Few trained
// pairs do. Packing moves the second weight of each to a list, which is multiplied last.
//
// The list follows a panel's rows: where each filter's entries start, and then the entries.
#pragma once

#include "kernels/gemm.h"
#include "kernels/levels.h"

namespace im2col {
namespace {

using SignedHalves = std::int16_t __attribute__((vector_size(sizeof(Vec))));

constexpr std::int32_t kFirstOfEachPair = 0x00ff00ff;

class LargePairs {
 public:
  // `terms` says where each term of the sum lies in the input.
  LargePairs(const Job& job, const Panel& panel, const Index* terms = nullptr) : terms_(terms) {
    const Index rows = job.schedule.slab_groups * job.schedule.panel_filters;
    starts_ = reinterpret_cast<std::int32_t*>(panel.packed + rows * int8_panel_rows(job.geometry));
    entries_ = starts_ + rows + 1;
  }

  LargePairs from_filter(Index filter) const {
    LargePairs rest = *this;
    rest.starts_ += filter;
    return rest;
  }

  void take_from(float* rows, Index pitch, Index filters, Index depth) const {
    std::int32_t* entry = entries_;
    *starts_ = 0;
    for (Index filter = 0; filter < filters; ++filter, rows += pitch) {
      for (Index term = 0; term < depth; term += kLanes) {
        const Index count = min(depth - term, kLanes);
        const Bits words = as_bits(load_first(rows + term, count));
        const SignedHalves sums =
            ((SignedHalves)((Words)words << 8) >> 8) + ((SignedHalves)words >> 8);
        const Bits moved = words & (Bits)((sums > 128) | (sums < -128)) & ~kFirstOfEachPair;
        if (largest_lane((Bits)((Words)moved >> 1)) == 0) continue;
        store_first(rows + term, as_floats(words ^ moved), count);
        for (int lane = 0; lane < kLanes; ++lane) {
          entry[0] = static_cast<std::int32_t>(term + lane), entry[1] = moved[lane];
          entry += 2 * (moved[lane] != 0);
        }
      }
      starts_[filter + 1] = static_cast<std::int32_t>(entry - entries_);
    }
  }

  // To a register tile, whose columns start at `input`.
  template <int kRows, int kVectors>
  IM2COL_INLINE void add(Bits (&sums)[kRows][kVectors], Index filter, const float* input) const {
    const std::int32_t* entry = entries_ + starts_[filter];
    if (entry == entries_ + starts_[filter + kRows]) return;
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      for (const std::int32_t* end = entries_ + starts_[filter + i + 1]; entry != end; entry += 2) {
        const float* from = input + terms_[entry[0]];
        unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
          sums[i][j] = dot(sums[i][j], as_bits(load(from + j * kLanes)), Bits{} + entry[1]);
        });
      }
    });
  }

 private:
  const Index* terms_ = nullptr;
  std::int32_t* starts_ = nullptr;
  std::int32_t* entries_ = nullptr;  // a term, and a word of weights
};

}  // namespace
}  // namespace im2col
