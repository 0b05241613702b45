// Vector operations that every instruction set shares, in the compilers' vector extensions.
// Include one instruction set's header first. Besides floats, it provides:
//  - load_first and store_first of bytes, each of which is the low byte of a lane;
//  - dot(sum, a, b), which adds to each lane the products of its kWordChannels integers. Those of b
//    are signed. Those of a are signed if kSignedInput, and below 256.
#pragma once

#include <type_traits>
#include <utility>

#include "plan/arithmetic.h"

#define IM2COL_LAMBDA __attribute__((always_inline))

namespace im2col {
namespace {

using Words = std::uint32_t __attribute__((vector_size(sizeof(Vec))));  // wraps around

IM2COL_INLINE Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
IM2COL_INLINE void store(float* to, Vec v) {
  // Not memcpy, which may alias the integers that a caller's loop holds in memory.
  using Unaligned = float __attribute__((vector_size(sizeof(Vec)), aligned(alignof(float))));
  *reinterpret_cast<Unaligned*>(to) = v;
}
IM2COL_INLINE Vec load(const std::uint8_t* from) { return load_first(from, kLanes); }
IM2COL_INLINE void store(std::uint8_t* to, Vec v) { store_first(to, v, kLanes); }
IM2COL_INLINE Vec splat(float value) { return value - Vec{}; }
IM2COL_INLINE Bits as_bits(Vec v) { return (Bits)v; }
IM2COL_INLINE Vec as_floats(Bits v) { return (Vec)v; }
IM2COL_INLINE Bits larger(Bits a, Bits b) { return a > b ? a : b; }

// Orders magnitudes as integers, which puts NaN above infinity.
IM2COL_INLINE Bits magnitude(Vec v) { return as_bits(v) & 0x7fffffff; }
constexpr std::int32_t kInfinityBits = 0x7f800000;

// Calls body(i) for each i < kCount, with i as a constant expression.
template <int kCount, class Body>
IM2COL_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) IM2COL_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Lane i of the result is lane kPick(i) of a and b laid end to end.
template <auto kPick, class V>
IM2COL_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) IM2COL_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kPick(I)...);
#else
    return __builtin_shuffle(a, b, Bits{kPick(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

IM2COL_INLINE Bits lane_numbers() {
  Bits numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The even (kHalf = 0) or odd runs of kRun lanes.
template <int kRun, int kHalf>
constexpr int alternate(int lane) {
  return (lane / kRun * 2 + kHalf) * kRun + lane % kRun;
}

// Within each 128 bits, the low (kHalf = 0) or high runs of kRun lanes of a and b, in turn.
template <int kRun, int kHalf>
constexpr int unpack(int lane) {
  const int run = lane % 4 / kRun;
  return lane / 4 * 4 + 2 * kHalf + run / 2 + lane % kRun + run % 2 * kLanes;
}

IM2COL_INLINE void transpose(Vec (&rows)[kLanes]) {
  unroll<kLanes / 4>([&](auto quad) IM2COL_LAMBDA {
    Vec* r = rows + 4 * quad;
    const Vec a = shuffle<unpack<1, 0>>(r[0], r[1]), b = shuffle<unpack<1, 1>>(r[0], r[1]);
    const Vec c = shuffle<unpack<1, 0>>(r[2], r[3]), d = shuffle<unpack<1, 1>>(r[2], r[3]);
    r[0] = shuffle<unpack<2, 0>>(a, c), r[1] = shuffle<unpack<2, 1>>(a, c);
    r[2] = shuffle<unpack<2, 0>>(b, d), r[3] = shuffle<unpack<2, 1>>(b, d);
  });
  unroll<kLanes / 8>([&](auto stage) IM2COL_LAMBDA {
    constexpr int kDistance = 4 << stage;
    unroll<kLanes / 2>([&](auto pair) IM2COL_LAMBDA {
      const int low = alternate<kDistance, 0>(pair);
      const Vec a = rows[low], b = rows[low + kDistance];
      rows[low] = shuffle<alternate<4, 0>>(a, b);
      rows[low + kDistance] = shuffle<alternate<4, 1>>(a, b);
    });
  });
}

// Lane i of the result is the largest lane of rows[i]. Overwrites the rows.
template <int kRows = kLanes>
IM2COL_INLINE Bits row_maxima(Bits* rows) {
  if constexpr (kRows == 1) {
    return rows[0];
  } else {
    unroll<kRows / 2>([&](auto i) IM2COL_LAMBDA {
      const Bits a = rows[2 * i], b = rows[2 * i + 1];
      rows[i] = larger(shuffle<alternate<1, 0>>(a, b), shuffle<alternate<1, 1>>(a, b));
    });
    return row_maxima<kRows / 2>(rows);
  }
}

IM2COL_INLINE std::int32_t largest_lane(Bits v) {
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    v = larger(shuffle<alternate<1, 0>>(v, v), shuffle<alternate<1, 1>>(v, v));
  }
  return v[0];
}

}  // namespace
}  // namespace im2col
