// Integer helpers for sizes. They are always inlined, so that the linker can never pick a copy
// that was compiled for another instruction set.
#pragma once

#include <cstdint>

#define IM2COL_INLINE [[gnu::always_inline]] inline

namespace im2col {

using Index = std::int64_t;

IM2COL_INLINE constexpr Index min(Index a, Index b) { return a < b ? a : b; }
IM2COL_INLINE constexpr Index max(Index a, Index b) { return a < b ? b : a; }
IM2COL_INLINE constexpr Index clamp(Index a, Index low, Index high) {
  return min(max(a, low), high);
}
IM2COL_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
IM2COL_INLINE constexpr Index floor_div(Index a, Index b) { return a / b - (a % b < 0); }
IM2COL_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The size that cuts `total` into as few pieces as `limit` does, but evenly.
IM2COL_INLINE constexpr Index even_piece(Index total, Index limit) {
  return ceil_div(total, ceil_div(total, max(limit, 1)));
}

constexpr Index kLineBytes = 64;
constexpr Index kLineFloats = kLineBytes / sizeof(float);
constexpr Index kPageFloats = 4096 / sizeof(float);

// A row pitch of an odd number of cache lines, which spreads rows over all the cache's sets.
IM2COL_INLINE constexpr Index odd_pitch(Index floats) {
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

}  // namespace im2col
