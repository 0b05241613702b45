// The activations, a vector at a time. Each passes NaN on, as PyTorch's do.
#pragma once

#include <cmath>

#include "kernels/job.h"
#include "simd/vec.h"

namespace im2col {
namespace {

IM2COL_INLINE Vec bounded(Vec x, Real low, Real high) {
  x = splat(low) > x ? splat(low) : x;
  return splat(high) < x ? splat(high) : x;
}
IM2COL_INLINE Vec absolute(Vec x) { return as_floats(magnitude(x)); }

template <int kCount>
IM2COL_INLINE Vec polynomial(Vec x, const Real (&highest_first)[kCount]) {
  Vec sum = splat(highest_first[0]);
  unroll<kCount - 1>([&](auto i) IM2COL_LAMBDA { sum = fma(sum, x, splat(highest_first[i + 1])); });
  return sum;
}

#ifdef IM2COL_FLOAT64
// The C library is the only thing accurate enough.
IM2COL_INLINE Vec each_lane(double (*function)(double), Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
  return x;
}
IM2COL_INLINE Vec exp(Vec x) { return each_lane(::exp, x); }
IM2COL_INLINE Vec expm1(Vec x) { return each_lane(::expm1, x); }
IM2COL_INLINE Vec normal_tail(Vec x) { return each_lane(::erfc, absolute(x) * M_SQRT1_2) / 2; }
#else
// exp(x) = scale * (1 + fraction), for x <= 0. Results below the normal range become zero.
struct Exponential {
  Vec scale;
  Vec fraction;

  IM2COL_INLINE explicit Exponential(Vec x) {
    constexpr Real kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    constexpr Real kRounder = 0x1.8p23f + 127;
    x = splat(-88) > x ? splat(-88) : x;
    const Vec rounded = fma(x, splat(kLog2E), splat(kRounder));
    const Vec power = rounded - kRounder;
    const Vec r = fma(power, splat(-kLn2Low), fma(power, splat(-kLn2High), x));
    scale = as_floats((as_bits(rounded) & 0xff) << 23);
    fraction =
        fma(r * r, polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f}), r);
  }
};

IM2COL_INLINE Vec exp(Vec x) {
  const Exponential e(x);
  return fma(e.scale, e.fraction, e.scale);
}
IM2COL_INLINE Vec expm1(Vec x) {
  const Exponential e(x);
  return fma(e.scale, e.fraction, e.scale - 1);
}

// The normal distribution beyond |x|, by Abramowitz and Stegun's 7.1.26: within 1.5e-7.
IM2COL_INLINE Vec normal_tail(Vec x) {
  const Vec t = 1 / fma(absolute(x), splat(0.3275911f * 0.70710678f), splat(1));
  return polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) *
         (0.5f * t) * exp(-0.5f * x * x);
}
#endif

IM2COL_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp(-absolute(x));
  return (x < 0 ? e : splat(1)) / (1 + e);
}

IM2COL_INLINE Vec tanh(Vec x) {
  const Vec e = expm1(-2 * absolute(x));
  return as_floats(magnitude(e / (2 + e)) | (as_bits(x) ^ magnitude(x)));
}

IM2COL_INLINE Vec gelu(Vec x) {
  const Vec tail = normal_tail(x);
  return x * (x < 0 ? tail : 1 - tail);
}

IM2COL_INLINE Vec gelu_tanh(Vec x) {
  constexpr Real kTwiceSqrt2OverPi = M_2_SQRTPI * M_SQRT2, kCubic = 0.044715;
  return x * sigmoid(kTwiceSqrt2OverPi * fma(kCubic * x * x, x, x));
}

// Calls apply(function), so that a loop is compiled for each kind.
template <class Apply>
IM2COL_INLINE void with_activation(const Activation& activation, Apply apply) {
  const Real alpha = activation.alpha, beta = activation.beta;
  switch (activation.kind) {
    case Activation::kClamp:
      return apply([=](Vec x) { return bounded(x, alpha, beta); });
    case Activation::kLeakyRelu:
      return apply([=](Vec x) { return x > 0 ? x : x * alpha; });
    case Activation::kElu:
      return apply([=](Vec x) { return x > 0 ? x : alpha * expm1(-absolute(x)); });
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
      return apply([](Vec x) { return x; });
  }
}

// In place, on a buffer that has room for a last whole vector.
void activate(const Activation& activation, Real* data, Index count) {
  if (activation.kind == Activation::kNone) return;
  with_activation(activation, [=](auto function) {
    for (Index i = 0; i < count; i += kLanes) store(data + i, function(load(data + i)));
  });
}

}  // namespace
}  // namespace im2col
