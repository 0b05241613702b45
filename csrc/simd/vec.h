// Vector operations that every instruction set shares, in the compilers' vector extensions.
// Include one instruction set's header first. It sets `Real`: the type that sums are made in.
#pragma once

#include <limits>
#include <type_traits>
#include <utility>

#include "plan/arithmetic.h"
#ifndef IM2COL_FLOAT64
#include "simd/halves.h"
#endif

#define IM2COL_LAMBDA __attribute__((always_inline))

namespace im2col {
namespace {

using Lane = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;  // of `Bits`
constexpr Index kLineReals = kLineBytes / sizeof(Real);

IM2COL_INLINE Vec load(const Real* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
IM2COL_INLINE void store(Real* to, Vec v) {
  // Not memcpy, which may alias the integers that a caller's loop holds in memory.
  // A typedef, since clang 14 ignores a lower alignment in an alias.
  typedef Vec Unaligned __attribute__((aligned(alignof(Real))));
  *reinterpret_cast<Unaligned*>(to) = v;
}
// The types that are narrower than `Real`.
template <class T>
IM2COL_INLINE Vec load(const T* from) {
  return load_first(from, kLanes);
}
template <class T>
IM2COL_INLINE void store(T* to, Vec v) {
  store_first(to, v, kLanes);
}
IM2COL_INLINE Vec splat(Real value) { return value - Vec{}; }
IM2COL_INLINE Bits as_bits(Vec v) { return (Bits)v; }
IM2COL_INLINE Vec as_floats(Bits v) { return (Vec)v; }
IM2COL_INLINE Bits larger(Bits a, Bits b) { return a > b ? a : b; }

// Orders magnitudes as integers, which puts NaN above infinity.
IM2COL_INLINE Bits magnitude(Vec v) { return as_bits(v) & std::numeric_limits<Lane>::max(); }
constexpr Lane kInfinityBits = __builtin_bit_cast(Lane, std::numeric_limits<Real>::infinity());

// Calls body(i) for each i < kCount, with i as a constant expression.
template <int kCount, class Body>
IM2COL_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) IM2COL_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Stops gcc 12 from working out every row's address ahead, and spilling them.
template <class T>
IM2COL_INLINE void keep_in_register(T& value) {
  asm("" : "+r"(value));
}

// Or gcc loads it again in each FMA that uses it.
IM2COL_INLINE Vec loaded_once(Vec value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

// No instruction moves across this.
IM2COL_INLINE void compute_here([[maybe_unused]] Bits& value) {
#ifdef __x86_64__
  asm volatile("" : "+v"(value));
#endif
}

// Lane i of the result is lane kPick(i) of a and b laid end to end.
template <auto kPick, class V>
IM2COL_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) IM2COL_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kPick(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kPick(I)...});
#endif
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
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

// Transposes a square whose elements are runs of kRun lanes.
template <int kRun>
IM2COL_INLINE void transpose_runs(Vec* rows) {
  constexpr int kRows = kLanes / kRun;
  unroll<__builtin_ctz(kRows)>([&](auto) IM2COL_LAMBDA {
    Vec next[kRows];
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      next[i] =
          shuffle<alternate<kRun, 2 * i / kRows>>(rows[2 * i % kRows], rows[2 * i % kRows + 1]);
    });
    unroll<kRows>([&](auto i) IM2COL_LAMBDA { rows[i] = next[i]; });
  });
}

// In floats, shuffles within 128 bits are the cheaper ones.
IM2COL_INLINE void transpose(Vec (&rows)[kLanes]) {
  if (sizeof(Real) > 4) return transpose_runs<1>(rows);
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

// Lane i of the result combines all the lanes of rows[i]. Overwrites the rows.
template <int kRows = kLanes, class V, class Combine>
IM2COL_INLINE V fold_rows(V* rows, Combine combine) {
  if constexpr (kRows == 1) {
    return rows[0];
  } else {
    unroll<kRows / 2>([&](auto i) IM2COL_LAMBDA {
      const V a = rows[2 * i], b = rows[2 * i + 1];
      rows[i] = combine(shuffle<alternate<1, 0>>(a, b), shuffle<alternate<1, 1>>(a, b));
    });
    return fold_rows<kRows / 2>(rows, combine);
  }
}

IM2COL_INLINE Lane largest_lane(Bits v) {
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    v = larger(shuffle<alternate<1, 0>>(v, v), shuffle<alternate<1, 1>>(v, v));
  }
  return v[0];
}

bool is_finite(const Real* values, Index count) {
  Bits largest{};
  for (; count >= kLanes; count -= kLanes, values += kLanes)
    largest = larger(largest, magnitude(load(values)));
  if (count > 0) largest = larger(largest, magnitude(load_first(values, count)));
  return largest_lane(largest) < kInfinityBits;
}

}  // namespace
}  // namespace im2col
