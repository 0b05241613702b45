// From exact sums to the levels of an int8 output.
#pragma once

#include "kernels/activation.h"

namespace im2col {
namespace {

// Rounds half to even, for magnitudes under 2^22.
IM2COL_INLINE Bits round_to_integer(Vec x) {
  constexpr float kRounder = 0x1.8p23f;
  return as_bits(x + kRounder) - as_bits(splat(kRounder));
}

IM2COL_INLINE Vec to_floats(Words sums) { return __builtin_convertvector((Bits)sums, Vec); }

// Each lane's low byte is its level.
IM2COL_INLINE Vec to_levels(Words sums, Vec scales, const Quantization& q) {
  // Clamping first changes nothing, as the bounds are integers, and keeps the rounding valid.
  const Vec scaled = bounded(to_floats(sums) * scales * q.output_multiplier, q.low, q.high);
  return as_floats(round_to_integer(scaled) + q.output_zero_point);
}

}  // namespace
}  // namespace im2col
