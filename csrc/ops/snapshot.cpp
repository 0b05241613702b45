#include "ops/snapshot.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <unordered_map>

namespace im2col {
namespace {

using torch::stable::Tensor;

struct Registry {
  std::mutex mutex;
  std::unordered_map<Index, std::weak_ptr<Snapshot>> snapshots;
  Index last_number = 0;
};

Registry& registry() {
  static auto* const registry = new Registry;  // never destroyed: snapshots may outlive statics
  return *registry;
}

template <class Result>
Result call_aten(const char* name, const Tensor& tensor) {
  StableIValue stack[] = {torch::stable::detail::from(tensor)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Result>(stack[0]);
}

std::optional<Index> version_of(const Tensor& tensor) {
  if (call_aten<bool>("aten::is_inference", tensor)) return std::nullopt;
  return call_aten<Index>("aten::_version", tensor);
}

// A second tensor on the same memory, which `weight.data = ...` cannot redirect.
Tensor alias_of(const Tensor& t) {
  AtenTensorHandle alias;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(t.get(), t.dim(), t.sizes().data(),
                                                        t.strides().data(), 0, &alias));
  return Tensor(alias);
}

}  // namespace

std::shared_ptr<Snapshot> Snapshot::create() {
  auto snapshot = std::make_shared<Snapshot>();
  const std::lock_guard lock(registry().mutex);
  snapshot->number_ = ++registry().last_number;
  registry().snapshots.emplace(snapshot->number_, snapshot);
  return snapshot;
}

std::shared_ptr<Snapshot> Snapshot::find(Index number) {
  const std::lock_guard lock(registry().mutex);
  const auto entry = registry().snapshots.find(number);
  return entry == registry().snapshots.end() ? nullptr : entry->second.lock();
}

Snapshot::~Snapshot() {
  const std::lock_guard lock(registry().mutex);
  registry().snapshots.erase(number_);
}

Index Snapshot::packed_bytes() {
  const std::lock_guard lock(mutex_);
  return state_ ? state_->forms.bytes() : 0;
}

bool Snapshot::Source::matches(const Tensor& tensor, Index its_version) const {
  return version == its_version && data == tensor.const_data_ptr() &&
         std::ranges::equal(alias.sizes(), tensor.sizes()) &&
         std::ranges::equal(alias.strides(), tensor.strides());
}

std::shared_ptr<PackedForms> Snapshot::forms_for(const Tensor& weight,
                                                 const std::optional<Tensor>& nudges) {
  const std::optional<Index> version = version_of(weight),
                             nudges_version = nudges ? version_of(*nudges) : 0;
  if (!version || !nudges_version) return nullptr;
  std::shared_ptr<State> stale;  // freed after the lock, since freeing a tensor may take the GIL
  const std::lock_guard lock(mutex_);
  if (!state_ || !state_->weight.matches(weight, *version) ||
      (nudges && state_->nudges ? !state_->nudges->matches(*nudges, *nudges_version)
                                : nudges || state_->nudges)) {
    stale = std::move(state_);
    state_.reset(new State{{alias_of(weight), weight.const_data_ptr(), *version}, {}, {}});
    if (nudges) state_->nudges = {alias_of(*nudges), nudges->const_data_ptr(), *nudges_version};
  }
  return {state_, &state_->forms};
}

}  // namespace im2col
