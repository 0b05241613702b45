// The packed copies of one unchanging weight: one for each algorithm that its inputs have needed.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "engine/memory.h"
#include "kernels/job.h"

namespace im2col {

class PackedForms {
 public:
  // The job's packed weight. The first thread to ask fills it with `pack`, and the others wait.
  template <class Pack>
  void* get(const Job& job, Pack pack) {
    const Geometry& g = job.geometry;
    const Algorithm& a = job.algorithm;
    const Schedule& s = job.schedule;
    const View& w = job.weight;
    // The parts of a transposed convolution are different views of one weight.
    const Key key{reinterpret_cast<std::intptr_t>(w.data),
                  w.y,
                  w.x,
                  w.image,
                  g.groups,
                  g.filters,
                  job.tensor_channels,
                  g.y.kernel,
                  g.x.kernel,
                  g.y.phases,
                  g.x.phases,
                  s.phases_innermost,
                  a.y.tile,
                  a.x.tile,
                  a.tiled() * g.y.stride,
                  a.tiled() * g.x.stride,
                  static_cast<Index>(a.sum),
                  a.taps_outermost,
                  a.word_channels * 2 + a.folds_weights,
                  a.word_taps * 2 + a.words_down,
                  static_cast<Index>(s.lanes),
                  s.slab_groups,
                  job.quantization ? static_cast<Index>(job.quantization->fingerprint) : 0};
    const std::lock_guard lock(mutex_);
    auto form = forms_.find(key);
    if (form == forms_.end()) {
      Buffer packed;
      pack(packed);
      bytes_ += packed.size();
      form = forms_.emplace(key, std::move(packed)).first;
    }
    return form->second.data();
  }

  // Remembers what `scan` finds, for each way to read the bytes of an int8 weight.
  template <class Scan>
  WeightSurvey survey(bool as_signed, Scan scan) {
    const std::lock_guard lock(mutex_);
    std::optional<WeightSurvey>& known = surveys_[as_signed];
    if (!known) known = scan();
    return *known;
  }

  Index bytes() const { return bytes_; }

 private:
  using Key = std::array<Index, 23>;
  std::mutex mutex_;
  std::map<Key, Buffer> forms_;
  std::optional<WeightSurvey> surveys_[2];
  std::atomic<Index> bytes_ = 0;
};

}  // namespace im2col
