// Loads and stores of a byte or a short for each lane, for instruction sets that cannot mask those.
// Include it after `Bytes`, `Shorts`, `widen` and `narrow`.
#pragma once

namespace im2col {
namespace {

template <class V>
IM2COL_INLINE V load_elements(const void* from, Index count) {
  V v{};
  if (count == kLanes) return __builtin_memcpy(&v, from, sizeof v), v;
  for (int i = 0; i < kLanes; ++i) {
    auto element = v[i];
    if (i < count)
      __builtin_memcpy(&element, (const char*)from + i * sizeof element, sizeof element);
    v[i] = element;
  }
  return v;
}

template <class V>
IM2COL_INLINE void store_elements(void* to, V v, Index count) {
  if (count == kLanes) return void(__builtin_memcpy(to, &v, sizeof v));
  for (int i = 0; i < kLanes; ++i) {
    const auto element = v[i];
    if (i < count) __builtin_memcpy((char*)to + i * sizeof element, &element, sizeof element);
  }
}

IM2COL_INLINE Vec load_first(const std::uint8_t* from, Index count) {
  return (Vec)widen(load_elements<Bytes>(from, count));
}
IM2COL_INLINE void store_first(std::uint8_t* to, Vec v, Index count) {
  store_elements(to, narrow((Bits)v), count);
}
IM2COL_INLINE void store_bytes(void* to, Bits v, Index count) {
  count == sizeof v ? __builtin_memcpy(to, &v, sizeof v) : __builtin_memcpy(to, &v, count);
}
IM2COL_INLINE Shorts load_shorts(const void* from, Index count) {
  return load_elements<Shorts>(from, count);
}
IM2COL_INLINE void store_shorts(void* to, Shorts v, Index count) { store_elements(to, v, count); }

}  // namespace
}  // namespace im2col
