// Partial loads and stores in plain C++. Include it after `Real`, `kLanes` and `Vec`.
#pragma once

namespace im2col {
namespace {

struct Mask {
  Index begin;
  Index end;
};
IM2COL_INLINE Mask lanes_between(Index begin, Index end) { return {begin, end}; }

IM2COL_INLINE Vec load_masked(const Real* from, Mask mask) {
  Vec v{};
  if (mask.end - mask.begin == kLanes) [[likely]] {
    __builtin_memcpy(&v, from, sizeof v);
    return v;
  }
  Real lanes[kLanes] = {};
  for (Index i = mask.begin; i < mask.end; ++i) lanes[i % kLanes] = from[i];
  __builtin_memcpy(&v, lanes, sizeof v);
  return v;
}
IM2COL_INLINE Vec load_first(const Real* from, Index count) {
  return load_masked(from, {0, count});
}
IM2COL_INLINE void store_first(Real* to, Vec v, Index count) {
  if (count == kLanes) return void(__builtin_memcpy(to, &v, sizeof v));
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = v[i];
  }
}

}  // namespace
}  // namespace im2col
