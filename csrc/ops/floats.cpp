#include "ops/floats.h"

namespace im2col {
namespace {

Activation make_activation(const char* name, Index kind, double alpha, double beta) {
  require(kind >= 0 && kind < Activation::kCount, name, " is unknown: ", kind);
  return {static_cast<Activation::Kind>(kind), alpha, beta};
}

View channel_values(const Problem& problem, const Tensor& input, const OptionalTensor& values,
                    const char* name) {
  if (!values) return {};
  require_floats(input, *values, name);
  const Index channels = problem.geometry.groups * problem.geometry.filters;
  const Sizes sizes = as_span(values->sizes());
  require(sizes.size() == 1 && sizes[0] == channels, name, " must have shape [", channels,
          "], got ", sizes);
  return {
      .data = data_of(*values, name), .dtype = problem.input.dtype, .channel = values->stride(0)};
}

}  // namespace

void set_up_floats(Problem& problem, const Tensor& input, const Tensor& weight,
                   const OptionalTensor& bias, Index activation, double alpha, double beta) {
  require_floats(input, weight, "weight");
  problem.bias = channel_values(problem, input, bias, "bias");
  problem.activation = make_activation("activation", activation, alpha, beta);
}

void set_up_neighbours(Problem& problem, const Tensor& input, const OptionalTensor& scale,
                       Index input_activation, double alpha, double beta) {
  problem.scale = channel_values(problem, input, scale, "scale");
  problem.input_activation = make_activation("input_activation", input_activation, alpha, beta);
}

}  // namespace im2col
