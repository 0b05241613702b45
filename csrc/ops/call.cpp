#include "ops/call.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>

#include "engine/views.h"
#include "ops/snapshot.h"

namespace im2col {
namespace {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
std::atomic<bool> threads_lost = false;

Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::BFloat16:
      return Dtype::kBfloat16;
    case ScalarType::Half:
      return Dtype::kFloat16;
    default:
      return Dtype::kByte;  // or a type that the op goes on to refuse
  }
}

Tensor empty_strided(Sizes sizes, Sizes strides, const Tensor& like, Arena* arena = nullptr) {
  AtenTensorHandle handle;
  std::int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  if (arena != nullptr) {
    Index bytes = like.element_size();
    for (Index size : sizes)
      require(!__builtin_mul_overflow(bytes, size, &bytes),
              "could not allocate an output of shape ", sizes);
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
        arena->take(bytes), sizes.size(), sizes.data(), strides.data(), 0, dtype,
        aoti_torch_device_type_cpu(), 0, &handle));
    return Tensor(handle);
  }
  require(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                   aoti_torch_device_type_cpu(), 0, &handle) == AOTI_TORCH_SUCCESS,
          "could not allocate an output of shape ", sizes);
  Tensor tensor(handle);
  advise_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

// Strides do not matter where there is only one element.
bool same_layout(const Tensor& a, const Tensor& b) {
  for (Index dim = 0; dim < a.dim(); ++dim) {
    if (a.sizes()[dim] > 1 && a.strides()[dim] != b.strides()[dim]) return false;
  }
  return true;
}

// What an op's `snapshot` tensor holds.
struct SnapshotKey {
  Index number;
  Index evicted;
};

// Marks the request as frozen, unless it returns null.
std::shared_ptr<PackedForms> packed_forms(const Tensor& key, const Tensor& weight,
                                          const OptionalTensor& nudges, Request& request) {
  const auto [number, evicted] = read_bytes<SnapshotKey>(key, "snapshot");
  const auto snapshot = Snapshot::find(number);
  auto forms = snapshot ? snapshot->forms_for(weight, nudges) : nullptr;
  request.frozen = forms != nullptr, request.evicted = request.frozen && evicted;
  return forms;
}

}  // namespace

Index thread_count() { return threads_lost ? 1 : torch::stable::get_num_threads(); }

void torch_pool(Index count, const std::function<void(Index)>& body) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { threads_lost = true; });
  torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) body(i);
  });
}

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

void require_floats(const Tensor& input, const Tensor& tensor, const char* name) {
  const ScalarType dtype = input.scalar_type(), other = tensor.scalar_type();
  require(dtype_of(input) != Dtype::kByte,
          "input must have dtype float32, float64, bfloat16 or float16, got ", dtype);
  require(other == dtype, name, " must have the input's dtype ", dtype, ", got ", other);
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
  const Dtype dtype = dtype_of(input);
  problem.input =
      activation_view(data_of(input, "input"), dtype, as_span(input.strides()), arguments_);
  set_weight(problem, data_of(weight, "weight"), dtype, {weight_strides_, rank});
}

Tensor Call::run(Request request, const OptionalTensor& snapshot, const Destination& to) {
  Prepared prepared = prepare(request, snapshot, to);
  run_whole(prepared.convolution, thread_count(), torch_pool);
  return std::move(prepared.output);
}

Prepared Call::prepare(Request request, const OptionalTensor& snapshot, const Destination& to) {
  const auto& [channels_innermost, residual, arena] = to;
  const std::vector<Index> sizes = output_sizes(arguments_, problem.geometry);
  const std::vector<Index> strides =
      !channels_innermost   ? output_strides(arguments_, as_span(input_.strides()),
                                             {weight_strides_, arguments_.weight.size()}, sizes)
      : *channels_innermost ? channels_last_strides(arguments_, sizes)
                            : contiguous_strides(sizes);
  Tensor output = empty_strided(sizes, strides, input_, arena);
  if (problem.geometry.batch == 0) return {{problem}, std::move(output)};
  const Dtype dtype = problem.input.dtype;
  problem.output = activation_view(output.mutable_data_ptr(), dtype, strides, arguments_);

  std::optional<Tensor> addend = residual;
  if (addend) {
    require_floats(input_, *addend, "residual");
    require(std::ranges::equal(addend->sizes(), sizes) && bytes_of(dtype) >= 4 &&
                !arguments_.transposed(),
            "residual needs the output's shape ", Sizes(sizes),
            ", 32 bits or more, and no transposition, got shape ", as_span(addend->sizes()));
    data_of(*addend, "residual");
    if (!same_layout(*addend, output)) {
      addend = empty_strided(sizes, strides, input_);
      torch::stable::copy_(*addend, *residual);
    }
    problem.residual = {addend->const_data_ptr(), dtype};
  }

  auto forms = snapshot ? packed_forms(*snapshot, weight_, weight_nudges, request) : nullptr;
  return {{problem, request, std::move(forms)}, std::move(output), std::move(addend)};
}

ParameterGradients parameter_gradients(const Tensor& input, const Tensor& gradient,
                                       Arguments arguments, Index algorithm, bool wants_bias) {
  require_floats(input, gradient, "gradient");
  arguments.input = as_span(input.sizes());
  Problem p{.geometry = validate(arguments)};
  const std::vector<Index> sizes = output_sizes(arguments, p.geometry),
                           strides = contiguous_strides(arguments.weight);
  require(std::ranges::equal(gradient.sizes(), sizes), "gradient must have the output's shape ",
          Sizes(sizes), ", got ", as_span(gradient.sizes()));
  const Dtype dtype = dtype_of(input);
  p.input = activation_view(data_of(input, "input"), dtype, as_span(input.strides()), arguments);
  p.output =
      activation_view(data_of(gradient, "gradient"), dtype, as_span(gradient.strides()), arguments);
  ParameterGradients result{empty_strided(arguments.weight, strides, input)};
  if (input.numel() == 0) return {torch::stable::zero_(result.weight)};
  set_weight(p, result.weight.mutable_data_ptr(), dtype, strides);
  if (wants_bias) {
    constexpr Index kStride[] = {1};
    result.bias = empty_strided(arguments.weight.first(1), kStride, input);
    p.bias = {.data = result.bias->mutable_data_ptr(), .dtype = dtype, .channel = 1};
  }
  if (!run_weight_gradient(p, algorithm, thread_count(), torch_pool)) result.bias.reset();
  return result;
}

}  // namespace im2col
