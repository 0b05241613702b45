// What NEON and the portable build share: vectors of 4 floats, with no masks.
#pragma once

#include "plan/arithmetic.h"

namespace im2col {
namespace {

using Real = float;
constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Bits = std::int32_t __attribute__((vector_size(16)));

using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
IM2COL_INLINE Bits widen(Bytes bytes) { return __builtin_convertvector(bytes, Bits); }
IM2COL_INLINE Bytes narrow(Bits v) { return __builtin_convertvector(v, Bytes); }

IM2COL_INLINE Bits low_bytes(Bits a, Bits b, Bits c, Bits d) {
  const auto word = [](Bits v) { return __builtin_bit_cast(std::int32_t, narrow(v)); };
  return Bits{word(a), word(b), word(c), word(d)};
}

using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
IM2COL_INLINE Bits widen(Shorts shorts) { return __builtin_convertvector(shorts, Bits); }
IM2COL_INLINE Shorts to_shorts(Bits v) { return __builtin_convertvector(v, Shorts); }

}  // namespace
}  // namespace im2col

#include "simd/unmasked.h"
#include "simd/unmasked_narrow.h"
