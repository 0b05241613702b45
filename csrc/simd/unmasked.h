// Vectors of 4 floats, for instruction sets that cannot mask a load or a store.
#pragma once

#include "plan/arithmetic.h"

namespace im2col {
namespace {

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Bits = std::int32_t __attribute__((vector_size(16)));

IM2COL_INLINE Vec load_first(const float* from, Index count) {
  if (count == kLanes) return Vec{from[0], from[1], from[2], from[3]};
  return Vec{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
IM2COL_INLINE void store_first(float* to, Vec v, Index count) {
  if (count == kLanes) return void(__builtin_memcpy(to, &v, sizeof v));
  if (count > 0) to[0] = v[0];
  if (count > 1) to[1] = v[1];
  if (count > 2) to[2] = v[2];
}

using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
IM2COL_INLINE Bits widen(Bytes bytes) { return __builtin_convertvector(bytes, Bits); }
IM2COL_INLINE Bytes narrow(Bits v) { return __builtin_convertvector(v, Bytes); }

}  // namespace
}  // namespace im2col

#include "simd/unmasked_bytes.h"
