// The ops: their schemas, and from their arguments to a `Call`.
#include <torch/csrc/stable/library.h>

#include "ops/call.h"
#include "ops/quantization.h"

namespace im2col {
namespace {

using List = std::vector<Index>;
using OptionalTensor = std::optional<Tensor>;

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

void set_up_floats(Problem& problem, const Tensor& input, const Tensor& weight,
                   const OptionalTensor& bias, Index activation, double alpha, double beta) {
  require_floats(input, weight, "weight");
  problem.bias = channel_values(problem, input, bias, "bias");
  problem.activation = make_activation("activation", activation, alpha, beta);
}

Tensor conv(Tensor input, Tensor weight, OptionalTensor bias, List stride, List padding,
            List dilation, Index groups, Index padding_mode, bool channels_last, Index activation,
            double alpha, double beta, Index algorithm, bool fast_math, List output_padding,
            OptionalTensor snapshot) {
  Call call(
      input, weight, bias,
      {{}, {}, {}, stride, padding, dilation, groups, padding_mode, channels_last, output_padding});
  set_up_floats(call.problem, input, weight, bias, activation, alpha, beta);
  return call.run(make_request(call.problem.input.dtype, algorithm, fast_math), snapshot);
}

// `conv`'s settings as the bytes of one tensor, which Python passes in a third of the time.
struct PackedSettings {
  Index rank, stride[2], padding[4], dilation[2], groups, padding_mode, channels_last, activation;
  double alpha, beta;
  Index algorithm, fast_math, transposed, output_padding[2];

  Arguments arguments() const {
    const size_t n = rank == 1 ? 1 : 2;
    return {.stride = {stride, n},
            .padding = {padding, 2 * n},
            .dilation = {dilation, n},
            .groups = groups,
            .padding_mode = padding_mode,
            .channels_last = channels_last != 0,
            .output_padding = {output_padding, transposed ? n : 0}};
  }
};

Tensor conv_eager(Tensor input, Tensor weight, OptionalTensor bias, Tensor settings,
                  OptionalTensor snapshot) {
  const auto s = read_bytes<PackedSettings>(settings, "settings");
  Call call(input, weight, bias, s.arguments());
  set_up_floats(call.problem, input, weight, bias, s.activation, s.alpha, s.beta);
  return call.run(make_request(call.problem.input.dtype, s.algorithm, s.fast_math), snapshot);
}

Tensor conv_fused(Tensor input, Tensor weight, OptionalTensor bias, OptionalTensor scale,
                  OptionalTensor residual, Index input_activation, double input_alpha,
                  double input_beta, bool channels_innermost, List stride, List padding,
                  List dilation, Index groups, Index padding_mode, bool channels_last,
                  Index activation, double alpha, double beta, Index algorithm, bool fast_math,
                  List output_padding, OptionalTensor snapshot) {
  Call call(
      input, weight, bias,
      {{}, {}, {}, stride, padding, dilation, groups, padding_mode, channels_last, output_padding});
  Problem& p = call.problem;
  set_up_floats(p, input, weight, bias, activation, alpha, beta);
  p.scale = channel_values(p, input, scale, "scale");
  p.input_activation =
      make_activation("input_activation", input_activation, input_alpha, input_beta);
  return call.run(make_request(p.input.dtype, algorithm, fast_math), snapshot,
                  channels_innermost && !channels_last, residual);
}

Tensor conv_weight_gradient(Tensor input, Tensor gradient, List weight_shape, List stride,
                            List padding, List dilation, Index groups, bool channels_last,
                            Index algorithm) {
  return weight_gradient(
      input, gradient, {{}, weight_shape, {}, stride, padding, dilation, groups, 0, channels_last},
      algorithm);
}

Tensor conv_in_int8(Tensor input, Tensor weight, OptionalTensor bias, Tensor input_scale,
                    Tensor input_zero_point, List stride, List padding, List dilation, Index groups,
                    Index padding_mode, bool channels_last, Index activation, double alpha,
                    double beta, OptionalTensor snapshot) {
  Call call(input, weight, bias,
            {{}, {}, {}, stride, padding, dilation, groups, padding_mode, channels_last});
  set_up_floats(call.problem, input, weight, bias, activation, alpha, beta);
  require(call.problem.input.dtype == Dtype::kFloat32, "input must have dtype float32, got ",
          input.scalar_type());
  const QuantizationParameters parameters(call.problem, input_scale, input_zero_point);
  call.problem.quantization = parameters.get();
  return call.run({}, snapshot);
}

Tensor run_quantized(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                     const Int8Arguments& numbers, const Arguments& arguments,
                     const OptionalTensor& snapshot) {
  Call call(input, weight, bias, arguments, arguments.channels_last);
  const QuantizationParameters parameters(call.problem, input, weight, bias, numbers);
  call.problem.quantization = parameters.get();
  return call.run({}, snapshot);
}

Tensor quantized_conv(Tensor input, Tensor weight, OptionalTensor bias, Tensor input_zero_point,
                      Tensor weight_zero_point, Tensor bias_scale, Tensor output_scale,
                      Tensor output_zero_point, List stride, List padding, List dilation,
                      Index groups, bool channels_last, double low, double high,
                      OptionalTensor snapshot) {
  return run_quantized(
      input, weight, bias,
      {input_zero_point, weight_zero_point, bias_scale, output_scale, output_zero_point, low, high},
      {{}, {}, {}, stride, padding, dilation, groups, 0, channels_last}, snapshot);
}

// `alpha` and `beta` are the bounds.
Tensor quantized_conv_eager(Tensor input, Tensor weight, OptionalTensor bias,
                            Tensor input_zero_point, Tensor weight_zero_point, Tensor bias_scale,
                            Tensor output_scale, Tensor output_zero_point, Tensor settings,
                            OptionalTensor snapshot) {
  const auto s = read_bytes<PackedSettings>(settings, "settings");
  require(!s.transposed, "settings must not be those of a transposed convolution");
  return run_quantized(input, weight, bias,
                       {input_zero_point, weight_zero_point, bias_scale, output_scale,
                        output_zero_point, s.alpha, s.beta},
                       s.arguments(), snapshot);
}

}  // namespace

// Exported programs store these schemas: only ever add arguments, at the end, with defaults.
#define IM2COL_TENSORS "Tensor input, Tensor weight, Tensor? bias, "
#define IM2COL_SIZES "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
#define IM2COL_OPTIONS                                                                      \
  "int padding_mode=0, bool channels_last=False, int activation=0, float alpha=0.0, float " \
  "beta=0.0, "
#define IM2COL_NUMBERS                                                                          \
  "Tensor input_zero_point, Tensor weight_zero_point, Tensor bias_scale, Tensor output_scale, " \
  "Tensor output_zero_point, "
#define IM2COL_END "Tensor? snapshot=None) -> Tensor"
// A convolution is transposed if it has an output padding, even of zeros.
#define IM2COL_FLOAT_SETTINGS \
  IM2COL_SIZES IM2COL_OPTIONS \
      "int algorithm=0, bool fast_math=False, SymInt[] output_padding=[], " IM2COL_END

STABLE_TORCH_LIBRARY(torch_im2col, library) {
  // `conv` gets autograd rules in Python. The next three have none, which makes them cheaper to
  // call. The eager ops never appear in a graph. Python defines `_conv_fused`.
  library.def("conv(" IM2COL_TENSORS IM2COL_FLOAT_SETTINGS);
  library.def("_conv_no_grad(" IM2COL_TENSORS IM2COL_FLOAT_SETTINGS);
  library.def(
      "_conv_weight_gradient(Tensor input, Tensor gradient, SymInt[] weight_shape, " IM2COL_SIZES
      "bool channels_last, int algorithm) -> Tensor");
  library.def("_conv_eager(" IM2COL_TENSORS "Tensor settings, " IM2COL_END);
  library.def(
      "conv_in_int8(" IM2COL_TENSORS
      "Tensor input_scale, Tensor input_zero_point, " IM2COL_SIZES IM2COL_OPTIONS IM2COL_END);
  library.def("quantized_conv(" IM2COL_TENSORS IM2COL_NUMBERS IM2COL_SIZES
              "bool channels_last, float low, float high, " IM2COL_END);
  library.def("_quantized_conv_eager(" IM2COL_TENSORS IM2COL_NUMBERS
              "Tensor settings, " IM2COL_END);
}

STABLE_TORCH_LIBRARY_IMPL(torch_im2col, CPU, library) {
  library.impl("conv", TORCH_BOX(&conv));
  library.impl("_conv_no_grad", TORCH_BOX(&conv));
  library.impl("_conv_fused", TORCH_BOX(&conv_fused));
  library.impl("_conv_weight_gradient", TORCH_BOX(&conv_weight_gradient));
  library.impl("_conv_eager", TORCH_BOX(&conv_eager));
  library.impl("conv_in_int8", TORCH_BOX(&conv_in_int8));
  library.impl("quantized_conv", TORCH_BOX(&quantized_conv));
  library.impl("_quantized_conv_eager", TORCH_BOX(&quantized_conv_eager));
}

}  // namespace im2col
