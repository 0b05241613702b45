// What a frozen layer keeps: the packed forms of its weight, and enough to tell when they are
// stale. The check runs inside the op, so compiled graphs make it too.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <mutex>
#include <optional>

#include "engine/packed_forms.h"

namespace im2col {

class Snapshot {
 public:
  // Ops cannot take objects, so they find a snapshot by its number. Numbers are never reused.
  static std::shared_ptr<Snapshot> create();
  static std::shared_ptr<Snapshot> find(Index number);  // null if it is gone
  ~Snapshot();

  Index number() const { return number_; }
  Index packed_bytes();

  // Starts afresh if a tensor is not the one seen last, or has been edited since. Null for one made
  // under inference_mode, which has no version counter.
  std::shared_ptr<PackedForms> forms_for(const torch::stable::Tensor& weight,
                                         const std::optional<torch::stable::Tensor>& nudges);

 private:
  struct Source {
    // Holds the tensor's memory, so that a new one cannot turn up at the same address.
    torch::stable::Tensor alias;
    const void* data;
    Index version;

    bool matches(const torch::stable::Tensor& tensor, Index its_version) const;
  };
  struct State {
    Source weight;
    std::optional<Source> nudges;
    PackedForms forms;
  };

  Index number_ = 0;
  std::mutex mutex_;
  std::shared_ptr<State> state_;
};

}  // namespace im2col
