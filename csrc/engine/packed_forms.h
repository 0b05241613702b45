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
  float* get(const Job& job, Pack pack) {
    const Geometry& g = job.geometry;
    const Algorithm& a = job.algorithm;
    const Key key = a.tiled()
                        ? Key{g.groups,   g.filters, g.channels, a.y.tile,  g.y.kernel,
                              g.y.stride, a.x.tile,  g.x.kernel, g.x.stride}
                        : Key{g.groups,         g.filters,
                              g.channels,       kNoTile,
                              g.taps(),         a.taps_outermost,
                              a.int8,           a.int8 ? Index(job.quantization->fingerprint) : 0,
                              job.int8_channels};
    const std::lock_guard lock(mutex_);
    auto form = forms_.find(key);
    if (form == forms_.end()) {
      Buffer packed;
      pack(packed);
      bytes_ += packed.size();
      form = forms_.emplace(key, std::move(packed)).first;
    }
    return reinterpret_cast<float*>(form->second.data());
  }

  Index bytes() const { return bytes_; }

 private:
  using Key = std::array<Index, 9>;
  std::mutex mutex_;
  std::map<Key, Buffer> forms_;
  std::atomic<Index> bytes_ = 0;
};

}  // namespace im2col
