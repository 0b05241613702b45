// What all the ops share: checked access to tensors, the output, and running the engine.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstring>
#include <optional>

#include "engine/engine.h"

namespace im2col {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline Sizes as_span(torch::headeronly::IntHeaderOnlyArrayRef values) {
  return {values.data(), values.size()};
}

// Throws unless the tensor is on the CPU, and all its elements lie in its storage.
const void* data_of(const Tensor& tensor, const char* name);

// Throws unless `input` has a floating-point type that the kernels take, and `tensor` the same.
void require_floats(const Tensor& input, const Tensor& tensor, const char* name);

template <class T>
T read_bytes(const Tensor& tensor, const char* name) {
  constexpr Index kWords = sizeof(T) / 8;
  require(tensor.scalar_type() == ScalarType::Long && tensor.numel() == kWords &&
              tensor.is_contiguous(),
          name, " must be ", kWords, " contiguous int64, got shape ", as_span(tensor.sizes()));
  T value;
  std::memcpy(&value, data_of(tensor, name), sizeof value);
  return value;
}

struct Destination {
  std::optional<bool> channels_innermost;  // if unset, the memory format is aten's
  OptionalTensor residual;
  Arena* arena = nullptr;  // if set, the output only borrows its memory
};

// A convolution that is ready to run, and the tensors that were made for it.
struct Prepared {
  Convolution convolution;
  Tensor output;
  OptionalTensor residual;
};

// torch's threads, as a `ThreadPool`.
void torch_pool(Index count, const std::function<void(Index)>& body);
Index thread_count();

// One convolution. The output has the input's dtype.
class Call {
 public:
  // Fills in the shapes of `arguments`, and validates them. `weight_channels_last` is for a weight
  // whose channels are its last dimension.
  Call(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
       const Arguments& arguments, bool weight_channels_last = false);
  Call(const Call&) = delete;

  // Runs it into a new tensor.
  Tensor run(Request request, const OptionalTensor& snapshot, const Destination& to = {});
  Prepared prepare(Request request, const OptionalTensor& snapshot, const Destination& to);

  Problem problem;
  OptionalTensor weight_nudges;  // a packed weight is stale once they change too

 private:
  const Tensor& input_;
  const Tensor& weight_;
  Arguments arguments_;
  Index weight_sizes_[4] = {};
  Index weight_strides_[4] = {};
};

struct ParameterGradients {
  Tensor weight;
  OptionalTensor bias;  // only if it is wanted, and falls out of the weight's
};

// `arguments` has the weight's shape, and `gradient` is that of the output.
ParameterGradients parameter_gradients(const Tensor& input, const Tensor& gradient,
                                       Arguments arguments, Index algorithm, bool wants_bias);

}  // namespace im2col
