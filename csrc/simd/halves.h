// bfloat16 and float16 in memory, as floats in registers. Stores round to nearest, ties to even.
#pragma once

#include "plan/arithmetic.h"

namespace im2col {
namespace {

using Words = std::uint32_t __attribute__((vector_size(sizeof(Vec))));  // wraps around

enum class Bfloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

IM2COL_INLINE Vec load_first(const Bfloat16* from, Index count) {
  return (Vec)((Words)widen(load_shorts(from, count)) << 16);
}
IM2COL_INLINE void store_first(Bfloat16* to, Vec v, Index count) {
  const Words bits = (Words)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_shorts(to, to_shorts(v == v ? (Bits)rounded : Bits{} + 0x7fc0), count);
}

IM2COL_INLINE Vec load_first(const Float16* from, Index count) {
  return from_float16(load_shorts(from, count));
}
IM2COL_INLINE void store_first(Float16* to, Vec v, Index count) {
  store_shorts(to, to_float16(v), count);
}

}  // namespace
}  // namespace im2col
