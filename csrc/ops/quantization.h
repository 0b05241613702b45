// Checks the scales and zero points that users pass, and holds them as the kernels want them.
#pragma once

#include <vector>

#include "ops/call.h"

namespace im2col {

struct Int8Arguments {
  const Tensor &input_zero_point, &weight_zero_point, &bias_scale, &output_scale,
      &output_zero_point;
  double low, high;  // the output's bounds, in real units
};

class QuantizationParameters {
 public:
  // For int8 and uint8 tensors.
  QuantizationParameters(const Problem& problem, const Tensor& input, const Tensor& weight,
                         const std::optional<Tensor>& bias, const Int8Arguments& numbers);
  // For float tensors, with values for each input channel.
  QuantizationParameters(const Problem& problem, const Tensor& input_scale,
                         const Tensor& input_zero_point, const OptionalTensor& weight_nudges);
  QuantizationParameters(const QuantizationParameters&) = delete;

  const Quantization* get() const { return &q_; }

 private:
  void require_sums_fit(const Problem& problem) const;

  Quantization q_;
  std::vector<std::int32_t> bias_;
  std::vector<std::int32_t> weight_zero_points_;
  std::vector<float> scales_;
  std::vector<float> input_zero_points_;
};

}  // namespace im2col
