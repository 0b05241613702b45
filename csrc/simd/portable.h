// Whatever the compiler's baseline offers. Assumes 16 registers, as SSE2 has.
#pragma once

#include "simd/unmasked.h"

namespace im2col {
namespace {

constexpr int kAccumulators = 12;
constexpr int kPanelVectors = 2;

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

constexpr bool kSignedInput = false;
constexpr int kWordChannels = 2;
// A product of a uint8 and an int8 just fits 16 bits.
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  using Halves = std::int16_t __attribute__((vector_size(sizeof(Bits))));
  using Unsigned = std::uint32_t __attribute__((vector_size(sizeof(Bits))));
  const Bits products = (Bits)((Halves)a * (Halves)b);
  return (Bits)((Unsigned)sum + (Unsigned)((products << 16 >> 16) + (products >> 16)));
}

}  // namespace
}  // namespace im2col
