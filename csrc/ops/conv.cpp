// The convolution op: checks its tensors, allocates the output, and hands views to the engine.
#include <pthread.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <cstring>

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
template <class T = float>
const T* data_of(const Tensor& tensor, const char* name) {
  Index last = tensor.storage_offset(), storage_bytes = 0;
  const Sizes sizes = as_span(tensor.sizes()), strides = as_span(tensor.strides());
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &storage_bytes));
  require(last < storage_bytes / Index{sizeof(T)}, name, " of shape ", sizes,
          " reaches past its storage of ", storage_bytes, " bytes");
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T read_bytes(const Tensor& tensor, const char* name) {
  constexpr Index kWords = sizeof(T) / sizeof(Index);
  require(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Long && tensor.numel() == kWords &&
              tensor.is_contiguous(),
          name, " must be ", kWords, " contiguous int64 on the CPU, got shape ",
          as_span(tensor.sizes()));
  T value;
  std::memcpy(&value, data_of<Index>(tensor, name), sizeof value);
  return value;
}

std::shared_ptr<PackedForms> packed_forms(const Tensor& number, const Tensor& weight) {
  const auto snapshot = Snapshot::find(read_bytes<Index>(number, "snapshot"));
  return snapshot ? snapshot->forms_for(weight) : nullptr;
}

Tensor convolve(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                Arguments arguments, Index activation, double alpha, double beta, Index algorithm,
                const std::optional<Tensor>& snapshot) {
  arguments.input = as_span(input.sizes());
  arguments.weight = as_span(weight.sizes());
  if (bias) arguments.bias = as_span(bias->sizes());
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

Tensor conv(Tensor input, Tensor weight, std::optional<Tensor> bias, std::vector<Index> stride,
            std::vector<Index> padding, std::vector<Index> dilation, Index groups,
            Index padding_mode, bool channels_last, Index activation, double alpha, double beta,
            Index algorithm, std::optional<Tensor> snapshot) {
  const Arguments arguments{{},       {},     {},           stride,       padding,
                            dilation, groups, padding_mode, channels_last};
  return convolve(input, weight, bias, arguments, activation, alpha, beta, algorithm, snapshot);
}

// `conv`'s settings as the bytes of one tensor, which Python passes in a third of the time.
struct PackedSettings {
  Index rank, stride[2], padding[4], dilation[2], groups, padding_mode, channels_last, activation;
  double alpha, beta;
  Index algorithm;
};

Tensor conv_eager(Tensor input, Tensor weight, std::optional<Tensor> bias, Tensor settings,
                  std::optional<Tensor> snapshot) {
  const auto s = read_bytes<PackedSettings>(settings, "settings");
  const size_t rank = s.rank == 1 ? 1 : 2;
  const Arguments arguments{{},
                            {},
                            {},
                            {s.stride, rank},
                            {s.padding, 2 * rank},
                            {s.dilation, rank},
                            s.groups,
                            s.padding_mode,
                            s.channels_last != 0};
  return convolve(input, weight, bias, arguments, s.activation, s.alpha, s.beta, s.algorithm,
                  snapshot);
}

}  // namespace

// Exported programs store this schema: only ever add arguments, at the end, with defaults.
#define IM2COL_CONV_SCHEMA                                                                         \
  "(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "                \
  "SymInt[] dilation, SymInt groups, int padding_mode=0, bool channels_last=False, "               \
  "int activation=0, float alpha=0.0, float beta=0.0, int algorithm=0, Tensor? snapshot=None) -> " \
  "Tensor"

// `conv` gets autograd rules in Python. The other two have none, which makes them cheaper to call.
// `_conv_eager` never appears in a graph.
STABLE_TORCH_LIBRARY(torch_im2col, library) {
  library.def("conv" IM2COL_CONV_SCHEMA);
  library.def("_conv_no_grad" IM2COL_CONV_SCHEMA);
  library.def(
      "_conv_eager(Tensor input, Tensor weight, Tensor? bias, Tensor settings, Tensor? snapshot) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torch_im2col, CPU, library) {
  library.impl("conv", TORCH_BOX(&conv));
  library.impl("_conv_no_grad", TORCH_BOX(&conv));
  library.impl("_conv_eager", TORCH_BOX(&conv_eager));
}

}  // namespace im2col
