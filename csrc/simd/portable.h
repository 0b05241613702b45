// Whatever the compiler's baseline offers. Assumes 16 registers, as SSE2 has.
#pragma once

#include "simd/four_floats.h"

namespace im2col {
namespace {

constexpr int kAccumulators = 12;
constexpr int kPanelVectors = 2;

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// float16's exponent has a bias of 15, which is 112 less than float32's.
constexpr std::int32_t kRebias = 112 << 23;

IM2COL_INLINE Vec from_float16(Shorts shorts) {
  const Bits bits = widen(shorts), size = bits & 0x7fff;
  const Bits normal = (size << 13) + kRebias + ((size >= 0x7c00) & kRebias);
  const Bits subnormal = (Bits)(__builtin_convertvector(size, Vec) * 0x1p-24f);
  return (Vec)((size < 0x400 ? subnormal : normal) | ((bits >= 0x8000) & INT32_MIN));
}

IM2COL_INLINE Shorts to_float16(Vec v) {
  const Bits size = (Bits)v & INT32_MAX;
  // The last place of a half is float16's smallest step, so adding one rounds.
  const Bits subnormal = (Bits)((Vec)size + 0.5f) & 0x7ff;
  const Bits normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits beyond = 0x7c00 | ((size > 0x7f800000) & 0x200);
  return to_shorts(((Vec)size < 0x1p-14f ? subnormal
                    : normal < 0x7c00    ? normal
                                         : beyond) |
                   (((Bits)v < 0) & 0x8000));
}

constexpr bool kSignedInput = false;
constexpr bool kDotTakesShorts = false;
constexpr bool kDotSaturates = false;
constexpr int kWordChannels = 2;
// A product of a uint8 and an int8 just fits 16 bits.
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  using Halves = std::uint16_t __attribute__((vector_size(sizeof(Bits))));
  using Unsigned = std::uint32_t __attribute__((vector_size(sizeof(Bits))));
  const Bits products = (Bits)((Halves)a * (Halves)b);
  return (Bits)((Unsigned)sum + (Unsigned)((products << 16 >> 16) + (products >> 16)));
}

}  // namespace
}  // namespace im2col
