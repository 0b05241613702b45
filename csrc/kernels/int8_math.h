// The GEMM's arithmetic on words of int8 channels.
//
// dot(sum, a, b) adds to each lane the products of its kWordChannels integers. Those of b are
// signed. Those of a are signed if kSignedInput, and below 256. If kDotTakesShorts, both may be any
// int16. If kDotSaturates, each pair of b must add up to within -128 to 128.
#pragma once

#include "kernels/large_pairs.h"

namespace im2col {
namespace {

constexpr int unzipped_word(int lane) { return lane % (kLanes / 4) * 4 + lane / (kLanes / 4); }

// Stores up to four vectors of sums, which hold `count` of them, as levels.
template <int kVectors, class Scale>
IM2COL_INLINE void store_level_row(const Requantizer& requantize, const Bits* sums, Scale scale,
                                   std::uint8_t* to, Index count) {
  Bits rounded[4] = {};
  unroll<kVectors>([&](auto j)
                       IM2COL_LAMBDA { rounded[j] = requantize.round((Words)sums[j], scale(j)); });
  const Bits zipped = requantize.levels(rounded);
  const Bits bytes = shuffle<unzipped_word>(zipped, zipped);
  if (kVectors != 3 && count == kVectors * kLanes) {
    __builtin_memcpy(to, &bytes, kVectors * kLanes);
  } else {
    store_bytes(to, bytes, count);
  }
}

// Sums wrap around, so they end up right whenever the final result fits.
struct Int8Math {
  using Lanes = Bits;
  IM2COL_INLINE static Vec load_b(const float* row, int j) { return FloatMath::load_b(row, j); }
  IM2COL_INLINE static Bits broadcast(const float* from) { return splat_bits(from); }
  IM2COL_INLINE static Bits multiply_add(Bits a, Bits b, Bits sum) { return dot(sum, a, b); }
  IM2COL_INLINE static Bits add(Bits a, Bits b) { return (Bits)((Words)a + (Words)b); }
  IM2COL_INLINE static Vec to_reals(Bits sums) { return to_floats((Words)sums); }

  // Where a multiply and its add are two instructions, gcc puts off the adds and spills.
  template <int kVectors>
  IM2COL_INLINE static void end_row(Bits (&sums)[kVectors]) {
    if constexpr (kDotTakesShorts || kDotSaturates)
      unroll<kVectors>([&](auto j) IM2COL_LAMBDA { compute_here(sums[j]); });
  }

  template <int kRows, int kVectors>
  IM2COL_INLINE static void store_levels(const Finish& finish, const Bits (&sums)[kRows][kVectors],
                                         std::uint8_t* to, Index pitch, Index columns) {
    const Requantizer requantize = *finish.levels;
    const float* scales = finish.scale;
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      store_level_row<kVectors>(
          requantize, sums[i], [&](int j) IM2COL_LAMBDA { return load(scales + j * kLanes); }, to,
          columns);
      to += pitch;
    });
  }
};

using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec))));

// For `Algorithm::folds_weights`: two vectors of weights are the low and the high bytes of one.
struct FoldedInt8Math : Int8Math {
  IM2COL_INLINE static Vec fold(Vec low, Vec high) {
    return (Vec)(((Halves)low & 0xff) | (Halves)high << 8);
  }
  IM2COL_INLINE static Vec load_b(const float* row, int j) {
    const auto both = (Halves)load(row + j / 2 * kLanes);
    return (Vec)((SignedHalves)(j % 2 ? both : both << 8) >> 8);
  }
};

// With positions along the lanes, the weights are broadcast, and each row has its own scale.
struct Int8RowMath : Int8Math {
  IM2COL_INLINE static Bits multiply_add(Bits a, Bits b, Bits sum) { return dot(sum, b, a); }

  template <int kRows, int kVectors>
  IM2COL_INLINE static void store_rows(const Finish& finish, Bits (&sums)[kRows][kVectors],
                                       const Product& p, Index row, Index column) {
    if constexpr (kDotSaturates) finish.large_pairs->add(sums, row, p.b + column);
    const Index pitch = p.c_pitch, columns = p.columns;
    const float* scales = finish.scale + row;
    if (finish.levels == nullptr) {
      const float* shifts = finish.shift + row;
      float* to = p.c + row * pitch + column;
      return unroll<kRows>([&](auto i) IM2COL_LAMBDA {
        const Vec scale = splat(scales[i]), shift = splat(shifts[i]);
        unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
          const Vec x = fma(to_reals(sums[i][j]), scale, shift);
          j < kVectors - 1 ? store(to + j * kLanes, x)
                           : store_first(to + j * kLanes, x, columns - j * kLanes);
        });
        to += pitch;
      });
    }
    const Requantizer requantize = *finish.levels;
    auto* to = reinterpret_cast<std::uint8_t*>(p.c) + row * pitch + column;
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      const Vec scale = splat(scales[i]);
      unroll<ceil_div(kVectors, 4)>([&](auto part) IM2COL_LAMBDA {
        constexpr int kFirst = 4 * part;
        store_level_row<min(kVectors - kFirst, 4)>(
            requantize, sums[i] + kFirst, [&](int) IM2COL_LAMBDA { return scale; },
            to + kFirst * kLanes, kFirst + 4 < kVectors ? 4 * kLanes : columns - kFirst * kLanes);
      });
      to += pitch;
    });
  }
};

}  // namespace
}  // namespace im2col
