// The ops: their schemas, and from their arguments to a `Call`.
#include <torch/csrc/stable/library.h>

#include "ops/call.h"
#include "ops/quantization.h"

namespace im2col {
namespace {

using List = std::vector<Index>;
using OptionalTensor = std::optional<Tensor>;

void set_up_floats(Problem& problem, const Tensor& input, const Tensor& weight,
                   const OptionalTensor& bias, Index activation, double alpha, double beta) {
  require_float32(input, "input");
  require_float32(weight, "weight");
  if (bias) {
    require_float32(*bias, "bias");
    problem.bias = static_cast<const float*>(data_of(*bias, "bias"));
    problem.bias_stride = bias->stride(0);
  }
  require(activation >= 0 && activation < Activation::kCount,
          "activation is unknown: ", activation);
  problem.activation = {static_cast<Activation::Kind>(activation), static_cast<float>(alpha),
                        static_cast<float>(beta)};
}

Tensor conv(Tensor input, Tensor weight, OptionalTensor bias, List stride, List padding,
            List dilation, Index groups, Index padding_mode, bool channels_last, Index activation,
            double alpha, double beta, Index algorithm, OptionalTensor snapshot) {
  Call call(input, weight, bias,
            {{}, {}, {}, stride, padding, dilation, groups, padding_mode, channels_last});
  set_up_floats(call.problem, input, weight, bias, activation, alpha, beta);
  return call.run(algorithm, snapshot);
}

// `conv`'s settings as the bytes of one tensor, which Python passes in a third of the time.
struct PackedSettings {
  Index rank, stride[2], padding[4], dilation[2], groups, padding_mode, channels_last, activation;
  double alpha, beta;
  Index algorithm;

  Arguments arguments() const {
    const size_t n = rank == 1 ? 1 : 2;
    return {{},
            {},
            {},
            {stride, n},
            {padding, 2 * n},
            {dilation, n},
            groups,
            padding_mode,
            channels_last != 0};
  }
};

Tensor conv_eager(Tensor input, Tensor weight, OptionalTensor bias, Tensor settings,
                  OptionalTensor snapshot) {
  const auto s = read_bytes<PackedSettings>(settings, "settings");
  Call call(input, weight, bias, s.arguments());
  set_up_floats(call.problem, input, weight, bias, s.activation, s.alpha, s.beta);
  return call.run(s.algorithm, snapshot);
}

Tensor conv_in_int8(Tensor input, Tensor weight, OptionalTensor bias, Tensor input_scale,
                    Tensor input_zero_point, List stride, List padding, List dilation, Index groups,
                    Index padding_mode, bool channels_last, Index activation, double alpha,
                    double beta, OptionalTensor snapshot) {
  Call call(input, weight, bias,
            {{}, {}, {}, stride, padding, dilation, groups, padding_mode, channels_last});
  set_up_floats(call.problem, input, weight, bias, activation, alpha, beta);
  const QuantizationParameters parameters(call.problem, input_scale, input_zero_point);
  call.problem.quantization = parameters.get();
  return call.run(kAutoAlgorithm, snapshot);
}

Tensor run_quantized(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                     const Int8Arguments& numbers, const Arguments& arguments,
                     const OptionalTensor& snapshot) {
  Call call(input, weight, bias, arguments, arguments.channels_last);
  const QuantizationParameters parameters(call.problem, input, weight, bias, numbers);
  call.problem.quantization = parameters.get();
  return call.run(kAutoAlgorithm, snapshot);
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

STABLE_TORCH_LIBRARY(torch_im2col, library) {
  // `conv` gets autograd rules in Python. The next two have none, which makes them cheaper to call.
  // The eager ops never appear in a graph.
  library.def("conv(" IM2COL_TENSORS IM2COL_SIZES IM2COL_OPTIONS "int algorithm=0, " IM2COL_END);
  library.def("_conv_no_grad(" IM2COL_TENSORS IM2COL_SIZES IM2COL_OPTIONS
              "int algorithm=0, " IM2COL_END);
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
  library.impl("_conv_eager", TORCH_BOX(&conv_eager));
  library.impl("conv_in_int8", TORCH_BOX(&conv_in_int8));
  library.impl("quantized_conv", TORCH_BOX(&quantized_conv));
  library.impl("_quantized_conv_eager", TORCH_BOX(&quantized_conv_eager));
}

}  // namespace im2col
