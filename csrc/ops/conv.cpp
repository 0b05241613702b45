// The ops: their schemas, and from their arguments to a `Call`.
#include <torch/csrc/stable/library.h>

#include "ops/chain.h"
#include "ops/floats.h"
#include "ops/quantization.h"

namespace im2col {
namespace {

using List = std::vector<Index>;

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

Tensor run_packed(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                  const PackedSettings& s, const OptionalTensor& snapshot) {
  Call call(input, weight, bias, s.arguments());
  set_up_floats(call.problem, input, weight, bias, s.activation, s.alpha, s.beta);
  return call.run(make_request(call.problem.input.dtype, s.algorithm, s.fast_math), snapshot);
}

Tensor conv_eager(Tensor input, Tensor weight, OptionalTensor bias, Tensor settings,
                  OptionalTensor snapshot) {
  return run_packed(input, weight, bias, read_bytes<PackedSettings>(settings, "settings"),
                    snapshot);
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
  set_up_neighbours(p, input, scale, input_activation, input_alpha, input_beta);
  return call.run(make_request(p.input.dtype, algorithm, fast_math), snapshot,
                  {channels_innermost && !channels_last, residual});
}

Tensor conv_weight_gradient(Tensor input, Tensor gradient, List weight_shape, List stride,
                            List padding, List dilation, Index groups, bool channels_last,
                            Index algorithm) {
  return parameter_gradients(
             input, gradient,
             {{}, weight_shape, {}, stride, padding, dilation, groups, 0, channels_last}, algorithm,
             false)
      .weight;
}

// The whole backward pass of an ordinary convolution. The bias's gradient is None if it would
// take a pass of its own.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> conv_backward_eager(
    Tensor gradient, Tensor input, Tensor weight, Tensor settings, bool of_input, bool of_weight,
    bool of_bias) {
  auto s = read_bytes<PackedSettings>(settings, "settings");
  require(!s.transposed && !s.padding_mode && !s.activation,
          "settings must have no transposition, padding mode or activation");
  Arguments arguments = s.arguments();
  arguments.input = as_span(input.sizes()), arguments.weight = as_span(weight.sizes());
  std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> results;
  auto& [input_gradient, weight_gradient, bias_gradient] = results;
  if (of_weight) {
    auto gradients = parameter_gradients(input, gradient, arguments, s.algorithm, of_bias);
    weight_gradient = std::move(gradients.weight), bias_gradient = std::move(gradients.bias);
  }
  if (of_input) {
    const Geometry g = validate(arguments);
    s.transposed = true;
    s.output_padding[0] = g.y.unread(),
    s.output_padding[arguments.spatial_rank() - 1] = g.x.unread();
    input_gradient = run_packed(gradient, weight, {}, s, {});
  }
  return results;
}

Tensor conv_in_int8(Tensor input, Tensor weight, OptionalTensor bias, Tensor input_scale,
                    Tensor input_zero_point, List stride, List padding, List dilation, Index groups,
                    Index padding_mode, bool channels_last, Index activation, double alpha,
                    double beta, OptionalTensor snapshot, OptionalTensor weight_nudges) {
  Call call(input, weight, bias,
            {{}, {}, {}, stride, padding, dilation, groups, padding_mode, channels_last});
  set_up_floats(call.problem, input, weight, bias, activation, alpha, beta);
  require(call.problem.input.dtype == Dtype::kFloat32, "input must have dtype float32, got ",
          input.scalar_type());
  const QuantizationParameters parameters(call.problem, input_scale, input_zero_point,
                                          weight_nudges);
  call.problem.quantization = parameters.get();
  call.weight_nudges = std::move(weight_nudges);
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
  // `conv` gets autograd rules in Python. The next four have none, which makes them cheaper to
  // call. The eager ops never appear in a graph. Python defines `_conv_fused` and `_conv_chain`.
  library.def("conv(" IM2COL_TENSORS IM2COL_FLOAT_SETTINGS);
  library.def("_conv_no_grad(" IM2COL_TENSORS IM2COL_FLOAT_SETTINGS);
  library.def(
      "_conv_weight_gradient(Tensor input, Tensor gradient, SymInt[] weight_shape, " IM2COL_SIZES
      "bool channels_last, int algorithm) -> Tensor");
  library.def("_conv_eager(" IM2COL_TENSORS "Tensor settings, " IM2COL_END);
  library.def(
      "_conv_backward_eager(Tensor gradient, Tensor input, Tensor weight, Tensor settings, bool "
      "of_input, bool of_weight, bool of_bias) -> (Tensor?, Tensor?, Tensor?)");
  library.def("conv_in_int8(" IM2COL_TENSORS
              "Tensor input_scale, Tensor input_zero_point, " IM2COL_SIZES IM2COL_OPTIONS
              "Tensor? snapshot=None, Tensor? weight_nudges=None) -> Tensor");
  library.def("quantized_conv(" IM2COL_TENSORS IM2COL_NUMBERS IM2COL_SIZES
              "bool channels_last, float low, float high, " IM2COL_END);
  library.def("_quantized_conv_eager(" IM2COL_TENSORS IM2COL_NUMBERS
              "Tensor settings, " IM2COL_END);
}

STABLE_TORCH_LIBRARY_IMPL(torch_im2col, CPU, library) {
  library.impl("conv", TORCH_BOX(&conv));
  library.impl("_conv_no_grad", TORCH_BOX(&conv));
  library.impl("_conv_fused", TORCH_BOX(&conv_fused));
  library.impl("_conv_chain", TORCH_BOX(&conv_chain));
  library.impl("_conv_weight_gradient", TORCH_BOX(&conv_weight_gradient));
  library.impl("_conv_eager", TORCH_BOX(&conv_eager));
  library.impl("_conv_backward_eager", TORCH_BOX(&conv_backward_eager));
  library.impl("conv_in_int8", TORCH_BOX(&conv_in_int8));
  library.impl("quantized_conv", TORCH_BOX(&quantized_conv));
  library.impl("_quantized_conv_eager", TORCH_BOX(&quantized_conv_eager));
}

}  // namespace im2col
