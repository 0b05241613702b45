#include "ops/call.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>

#include "engine/engine.h"
#include "engine/views.h"
#include "ops/snapshot.h"

namespace im2col {
namespace {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
std::atomic<bool> threads_lost = false;

void run_on_torch_threads(Index count, const std::function<void(Index)>& body) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { threads_lost = true; });
  torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) body(i);
  });
}

Tensor empty_strided(Sizes sizes, Sizes strides, const Tensor& like) {
  AtenTensorHandle handle;
  std::int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  require(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                   aoti_torch_device_type_cpu(), 0, &handle) == AOTI_TORCH_SUCCESS,
          "could not allocate an output of shape ", sizes);
  return Tensor(handle);
}

std::shared_ptr<PackedForms> packed_forms(const Tensor& number, const Tensor& weight) {
  const auto snapshot = Snapshot::find(read_bytes<Index>(number, "snapshot"));
  return snapshot ? snapshot->forms_for(weight) : nullptr;
}

}  // namespace

const void* data_of(const Tensor& tensor, const char* name) {
  require(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
  if (tensor.numel() == 0) return nullptr;
  // A freed storage (FSDP, or `resize_(0)`) leaves a tensor with sizes but no memory.
  Index last = tensor.storage_offset(), storage_bytes = 0;
  const Sizes sizes = as_span(tensor.sizes()), strides = as_span(tensor.strides());
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &storage_bytes));
  require(last < storage_bytes / static_cast<Index>(tensor.element_size()), name, " of shape ",
          sizes, " reaches past its storage of ", storage_bytes, " bytes");
  return tensor.const_data_ptr();
}

void require_float32(const Tensor& tensor, const char* name) {
  const ScalarType dtype = tensor.scalar_type();
  require(dtype == ScalarType::Float, name, " must have dtype float32, got ", dtype);
}

Call::Call(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
           const Arguments& arguments, bool weight_channels_last)
    : input_(input), weight_(weight), arguments_(arguments) {
  arguments_.input = as_span(input.sizes());
  arguments_.weight = as_span(weight.sizes());
  if (bias) arguments_.bias = as_span(bias->sizes());
  const size_t rank = arguments_.weight.size();
  if (rank == 3 || rank == 4) {
    for (auto [from, to] :
         {std::pair{weight.sizes(), weight_sizes_}, {weight.strides(), weight_strides_}}) {
      std::ranges::copy(from, to);
      if (weight_channels_last) std::rotate(to + 1, to + rank - 1, to + rank);
    }
    arguments_.weight = {weight_sizes_, rank};
  }
  problem.geometry = validate(arguments_);
  problem.input = activation_view(static_cast<const float*>(data_of(input, "input")),
                                  as_span(input.strides()), arguments_);
  problem.weight =
      weight_view(static_cast<const float*>(data_of(weight, "weight")), {weight_strides_, rank});
}

Tensor Call::run(Index algorithm, const std::optional<Tensor>& snapshot) {
  const std::vector<Index> sizes = output_sizes(arguments_, problem.geometry);
  const std::vector<Index> strides = output_strides(
      arguments_, as_span(input_.strides()), {weight_strides_, arguments_.weight.size()}, sizes);
  Tensor output = empty_strided(sizes, strides, input_);
  if (problem.geometry.batch == 0) return output;
  problem.output =
      activation_view(static_cast<float*>(output.mutable_data_ptr()), strides, arguments_);
  advise_huge_pages(problem.output.data, output.numel() * output.element_size());

  const auto forms = snapshot ? packed_forms(*snapshot, weight_) : nullptr;
  const Index threads = threads_lost ? 1 : torch::stable::get_num_threads();
  run_job(make_job(problem, algorithm, forms != nullptr, threads), forms.get(),
          run_on_torch_threads);
  return output;
}

}  // namespace im2col
