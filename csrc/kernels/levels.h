// From exact sums to the levels of an int8 output.
#pragma once

#include "kernels/activation.h"

namespace im2col {
namespace {

// Adding this rounds half to even, for magnitudes under 2^22, and leaves the integer in the low
// bits.
constexpr float kRounder = 0x1.8p23f;
constexpr auto kRounderBits = __builtin_bit_cast(std::int32_t, kRounder);

IM2COL_INLINE Bits round_to_integer(Vec x) { return as_bits(x + kRounder) - kRounderBits; }

// Unlike `splat`, it keeps a word that is not a float as it is.
IM2COL_INLINE Bits splat_bits(const float* word) {
  return Bits{} + __builtin_bit_cast(std::int32_t, *word);
}

IM2COL_INLINE Vec to_floats(Words sums) { return __builtin_convertvector((Bits)sums, Vec); }

class Requantizer {
 public:
  explicit Requantizer(const Quantization& q)
      : multiplier_(q.output_multiplier),
        low_(q.low),
        high_(q.high),
        zero_points_((q.output_zero_point & 0xff) * 0x01010101u) {}

  // Each lane's low byte is its level, less the zero point.
  IM2COL_INLINE Bits round(Words sums, Vec scales) const {
    // Clamping first changes nothing, as the bounds are integers, and keeps the rounding valid.
    return as_bits(bounded(to_floats(sums) * scales * multiplier_, low_, high_) + kRounder);
  }

  // In the order of `low_bytes`.
  IM2COL_INLINE Bits levels(const Bits (&rounded)[4]) const {
    typedef std::uint8_t Bytes __attribute__((vector_size(sizeof(Bits))));
    return (Bits)((Bytes)low_bytes(rounded[0], rounded[1], rounded[2], rounded[3]) +
                  (Bytes)(Words{} + zero_points_));
  }

 private:
  float multiplier_, low_, high_;
  std::uint32_t zero_points_;
};

}  // namespace
}  // namespace im2col
