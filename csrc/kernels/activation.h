// The activations, a vector at a time. Each passes NaN on, as PyTorch's do.
#pragma once

#include "kernels/job.h"
#include "simd/vec.h"

namespace im2col {
namespace {

IM2COL_INLINE Vec bounded(Vec x, float low, float high) {
  x = splat(low) > x ? splat(low) : x;
  return splat(high) < x ? splat(high) : x;
}
IM2COL_INLINE Vec absolute(Vec x) { return as_floats(magnitude(x)); }

template <int kCount>
IM2COL_INLINE Vec polynomial(Vec x, const float (&highest_first)[kCount]) {
  Vec sum = splat(highest_first[0]);
  unroll<kCount - 1>([&](auto i) IM2COL_LAMBDA { sum = fma(sum, x, splat(highest_first[i + 1])); });
  return sum;
}

// exp(x) = scale * (1 + fraction), for x <= 0. Results below the normal range become zero.
struct Exponential {
  Vec scale;
  Vec fraction;

  IM2COL_INLINE explicit Exponential(Vec x) {
    constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    x = splat(-88) > x ? splat(-88) : x;
    const Vec rounded = fma(x, splat(kLog2E), splat(kRounder));
    const Vec power = rounded - kRounder;
    const Vec r = fma(power, splat(-kLn2Low), fma(power, splat(-kLn2High), x));
    scale = as_floats((as_bits(rounded) & 0xff) << 23);
    fraction =
        fma(r * r, polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f}), r);
  }
  IM2COL_INLINE Vec value() const { return fma(scale, fraction, scale); }
  IM2COL_INLINE Vec minus_one() const { return fma(scale, fraction, scale - 1); }
};

IM2COL_INLINE Vec sigmoid(Vec x) {
  const Vec e = Exponential(-absolute(x)).value();
  return (x < 0 ? e : splat(1)) / (1 + e);
}

IM2COL_INLINE Vec tanh(Vec x) {
  const Vec e = Exponential(-2 * absolute(x)).minus_one();
  return as_floats(magnitude(e / (2 + e)) | (as_bits(x) ^ magnitude(x)));
}

// With erfc from Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7.
IM2COL_INLINE Vec gelu(Vec x) {
  const Vec t = 1 / fma(absolute(x), splat(0.3275911f * 0.70710678f), splat(1));
  const Vec tail =
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) *
      (0.5f * t) * Exponential(-0.5f * x * x).value();
  return x * (x < 0 ? tail : 1 - tail);
}

IM2COL_INLINE Vec gelu_tanh(Vec x) {
  constexpr float kTwiceSqrt2OverPi = 1.59576912f;
  return x * sigmoid(kTwiceSqrt2OverPi * fma(0.044715f * x * x, x, x));
}

// Applies the activation in place, to `rows` rows that start `pitch` apart.
void activate(const Activation& activation, float* data, Index pitch, Index rows, Index columns) {
  if (pitch == columns) columns *= rows, rows = 1;
  const auto apply = [=](auto function) {
    for (float* row = data; row != data + rows * pitch; row += pitch) {
      for (Index i = 0; i < columns; i += kLanes) {
        const Index count = min(columns - i, kLanes);
        store_first(row + i, function(load_first(row + i, count)), count);
      }
    }
  };
  const float alpha = activation.alpha, beta = activation.beta;
  switch (activation.kind) {
    case Activation::kClamp:
      return apply([=](Vec x) { return bounded(x, alpha, beta); });
    case Activation::kLeakyRelu:
      return apply([=](Vec x) { return x > 0 ? x : x * alpha; });
    case Activation::kElu:
      return apply(
          [=](Vec x) { return x > 0 ? x : alpha * Exponential(-absolute(x)).minus_one(); });
    case Activation::kGelu:
      return apply([](Vec x) { return gelu(x); });
    case Activation::kGeluTanh:
      return apply([](Vec x) { return gelu_tanh(x); });
    case Activation::kSilu:
      return apply([](Vec x) { return x * sigmoid(x); });
    case Activation::kTanh:
      return apply([](Vec x) { return tanh(x); });
    case Activation::kSigmoid:
      return apply([](Vec x) { return sigmoid(x); });
    case Activation::kNone:
    case Activation::kCount:
      return;
  }
}

}  // namespace
}  // namespace im2col
