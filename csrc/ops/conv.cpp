// The convolution op: checks its tensors, allocates the output, and hands views to the engine.
#include <pthread.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>

#include "engine/engine.h"
#include "engine/views.h"
#include "ops/snapshot.h"

namespace im2col {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

Sizes as_span(torch::headeronly::IntHeaderOnlyArrayRef values) {
  return {values.data(), values.size()};
}

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
std::atomic<bool> threads_lost = false;

void run_on_torch_threads(Index count, const std::function<void(Index)>& body) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { threads_lost = true; });
  torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) body(i);
  });
}

void check_tensor(const Tensor& tensor, const char* name) {
  require(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
  require(tensor.scalar_type() == ScalarType::Float, name, " must have dtype float32, got ",
          torch::headeronly::toString(tensor.scalar_type()));
}

Tensor empty_strided(Sizes sizes, Sizes strides) {
  AtenTensorHandle handle;
  require(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                   aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0,
                                   &handle) == AOTI_TORCH_SUCCESS,
          "could not allocate an output of shape ", sizes);
  return Tensor(handle);
}

// A freed storage (FSDP, or `resize_(0)`) leaves a tensor with sizes but no memory.
const float* data_of(const Tensor& tensor, const char* name) {
  Index last = tensor.storage_offset(), storage_bytes = 0;
  const Sizes sizes = as_span(tensor.sizes()), strides = as_span(tensor.strides());
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &storage_bytes));
  require(last < storage_bytes / Index{sizeof(float)}, name, " of shape ", sizes,
          " reaches past its storage of ", storage_bytes, " bytes");
  return static_cast<const float*>(tensor.const_data_ptr());
}

std::shared_ptr<PackedForms> packed_forms(const Tensor& number, const Tensor& weight) {
  require(number.is_cpu() && number.scalar_type() == ScalarType::Long && number.numel() == 1,
          "snapshot must be one int64 on the CPU, got shape ", as_span(number.sizes()));
  const auto snapshot = Snapshot::find(*static_cast<const Index*>(number.const_data_ptr()));
  return snapshot ? snapshot->forms_for(weight) : nullptr;
}

Tensor conv(Tensor input, Tensor weight, std::optional<Tensor> bias, std::vector<Index> stride,
            std::vector<Index> padding, std::vector<Index> dilation, Index groups,
            Index padding_mode, bool channels_last, Index activation, double alpha, double beta,
            Index algorithm, std::optional<Tensor> snapshot) {
  const Arguments arguments{.input = as_span(input.sizes()),
                            .weight = as_span(weight.sizes()),
                            .bias = bias ? std::optional(as_span(bias->sizes())) : std::nullopt,
                            .stride = stride,
                            .padding = padding,
                            .dilation = dilation,
                            .groups = groups,
                            .padding_mode = padding_mode,
                            .channels_last = channels_last};
  Problem problem{.geometry = validate(arguments)};
  check_tensor(input, "input");
  check_tensor(weight, "weight");
  if (bias) check_tensor(*bias, "bias");
  require(activation >= 0 && activation < Activation::kCount,
          "activation is unknown: ", activation);
  problem.activation = {static_cast<Activation::Kind>(activation), static_cast<float>(alpha),
                        static_cast<float>(beta)};

  const Sizes input_strides = as_span(input.strides()), weight_strides = as_span(weight.strides());
  const std::vector<Index> sizes = output_sizes(arguments, problem.geometry);
  const std::vector<Index> strides =
      output_strides(arguments, input_strides, weight_strides, sizes);
  Tensor output = empty_strided(sizes, strides);
  if (problem.geometry.batch == 0) return output;

  if (problem.geometry.channels > 0) {
    problem.input = activation_view(data_of(input, "input"), input_strides, arguments);
    problem.weight = weight_view(data_of(weight, "weight"), weight_strides);
  }
  problem.output =
      activation_view(static_cast<float*>(output.mutable_data_ptr()), strides, arguments);
  if (bias) problem.bias = data_of(*bias, "bias"), problem.bias_stride = bias->stride(0);
  advise_huge_pages(problem.output.data, output.numel() * sizeof(float));

  const auto forms = snapshot ? packed_forms(*snapshot, weight) : nullptr;
  const Index threads = threads_lost ? 1 : torch::stable::get_num_threads();
  run_job(make_job(problem, algorithm, forms != nullptr, threads), forms.get(),
          run_on_torch_threads);
  return output;
}

}  // namespace

// Exported programs store this schema: only ever add arguments, at the end, with defaults.
#define IM2COL_CONV_SCHEMA                                                                         \
  "(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "                \
  "SymInt[] dilation, SymInt groups, int padding_mode=0, bool channels_last=False, "               \
  "int activation=0, float alpha=0.0, float beta=0.0, int algorithm=0, Tensor? snapshot=None) -> " \
  "Tensor"

// `conv` gets autograd rules in Python. Its twin has none, which makes it cheaper to call.
STABLE_TORCH_LIBRARY(torch_im2col, library) {
  library.def("conv" IM2COL_CONV_SCHEMA);
  library.def("_conv_no_grad" IM2COL_CONV_SCHEMA);
}

STABLE_TORCH_LIBRARY_IMPL(torch_im2col, CPU, library) {
  library.impl("conv", TORCH_BOX(&conv));
  library.impl("_conv_no_grad", TORCH_BOX(&conv));
}

}  // namespace im2col
