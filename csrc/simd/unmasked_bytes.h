// Loads and stores of one byte for each lane, for instruction sets that cannot mask bytes.
// Include it after `Bytes`, `widen` and `narrow`.
#pragma once

namespace im2col {
namespace {

IM2COL_INLINE Vec load_first(const std::uint8_t* from, Index count) {
  Bytes bytes{};
  if (count == kLanes) {
    __builtin_memcpy(&bytes, from, kLanes);
  } else {
    for (int i = 0; i < kLanes; ++i) bytes[i] = i < count ? from[i] : 0;
  }
  return (Vec)widen(bytes);
}
IM2COL_INLINE void store_first(std::uint8_t* to, Vec v, Index count) {
  const Bytes bytes = narrow((Bits)v);
  if (count == kLanes) return void(__builtin_memcpy(to, &bytes, kLanes));
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = bytes[i];
  }
}

}  // namespace
}  // namespace im2col
