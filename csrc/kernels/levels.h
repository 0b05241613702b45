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

class Requantizer {
 public:
  explicit Requantizer(const Quantization& q)
      : multiplier_(q.output_multiplier),
        low_(q.low),
        high_(q.high),
        zero_point_(q.output_zero_point) {}

  IM2COL_INLINE Bits operator()(Words sums, Vec scales) const {
    // Clamping first changes nothing, as the bounds are integers, and keeps the rounding valid.
    return round_to_integer(bounded(to_floats(sums) * scales * multiplier_, low_, high_)) +
           zero_point_;
  }

 private:
  float multiplier_, low_, high_;
  std::int32_t zero_point_;
};

// to[column][row] = from[row][column], for at most 4 * kLanes columns. Reads whole vectors, and up
// to three rows too many.
void transpose_bytes(const std::uint8_t* from, Index from_pitch, std::uint8_t* to, Index to_pitch,
                     Index rows, Index columns) {
  const auto exchange = [](Words& a, Words& b, int bits, std::uint32_t low) IM2COL_LAMBDA {
    const Words lows = (a & low) | (b << bits & ~low);
    b = (a >> bits & low) | (b & ~low), a = lows;
  };
  // Lane i of squares[j][k] holds rows 4k to 4k + 3 of column 4i + j.
  Vec squares[4][kLanes];
  for (Index first = 0; first < rows; first += 4 * kLanes) {
    const Index count = min(rows - first, 4 * kLanes);
    for (Index k = 0; k < kLanes; ++k, from += 4 * from_pitch) {
      Words r[4] = {};
      if (4 * k < count) {
        unroll<4>([&](auto i) IM2COL_LAMBDA {
          __builtin_memcpy(&r[i], from + i * from_pitch, sizeof r[i]);
        });
        exchange(r[0], r[1], 8, 0x00ff00ff), exchange(r[2], r[3], 8, 0x00ff00ff);
        exchange(r[0], r[2], 16, 0xffff), exchange(r[1], r[3], 16, 0xffff);
      }
      unroll<4>([&](auto j) IM2COL_LAMBDA { squares[j][k] = (Vec)r[j]; });
    }
    for (Index j = 0; j < min(columns, 4); ++j) {
      Vec square[kLanes];
      unroll<kLanes>([&](auto k) IM2COL_LAMBDA { square[k] = squares[j][k]; });
      transpose(square);
      std::uint8_t* line = to + j * to_pitch + first;
      unroll<kLanes>([&](auto i) IM2COL_LAMBDA {
        if (4 * i + j >= columns) return;
        store_bytes(line, as_bits(square[i]), count);
        __builtin_prefetch(line + 4 * kLineBytes, 1, 2);
        line += 4 * to_pitch;
      });
    }
  }
}

}  // namespace
}  // namespace im2col
