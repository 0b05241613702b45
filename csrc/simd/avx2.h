// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include "plan/arithmetic.h"

namespace im2col {
namespace {

using Real = float;
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
constexpr int kPanelVectors = 2;
using Vec = float __attribute__((vector_size(32)));
using Bits = std::int32_t __attribute__((vector_size(32)));

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

#define IM2COL_SKIPS_ZEROS
constexpr int kSparseVectors = 12;
IM2COL_INLINE unsigned nonzero_lanes(Vec v) { return _mm256_movemask_ps((Vec)(v != 0)); }

using Mask = __m256i;
IM2COL_INLINE Mask first_lanes(Index count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
IM2COL_INLINE Mask lanes_between(Index begin, Index end) {
  return _mm256_andnot_si256(first_lanes(begin), first_lanes(end));
}
IM2COL_INLINE Vec load_masked(const float* from, Mask mask) {
  return _mm256_maskload_ps(from, mask);
}
IM2COL_INLINE Vec load_first(const float* from, Index count) {
  if (__builtin_constant_p(count) && count == kLanes) return _mm256_loadu_ps(from);
  return _mm256_maskload_ps(from, first_lanes(count));
}
IM2COL_INLINE void store_first(float* to, Vec v, Index count) {
  // Masked stores are microcoded on AMD's cores before Zen 4, so store in pieces.
  if (count == kLanes) return _mm256_storeu_ps(to, v);
  __m128 part = _mm256_castps256_ps128(v);
  if (count & 4) _mm_storeu_ps(to, part), part = _mm256_extractf128_ps(v, 1), to += 4;
  if (count & 2)
    _mm_storeu_si64(to, _mm_castps_si128(part)), part = _mm_movehl_ps(part, part), to += 2;
  if (count & 1) _mm_store_ss(to, part);
}

using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
IM2COL_INLINE Bits widen(Bytes bytes) {
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes));
}
IM2COL_INLINE Bytes narrow(Bits v) {
  const Bits halves = (Bits)_mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m256i joined = _mm256_permutevar8x32_epi32((__m256i)halves, (__m256i)Bits{0, 4});
  return (Bytes)_mm_cvtsi128_si64(_mm256_castsi256_si128(joined));
}

IM2COL_INLINE Bits low_bytes(Bits a, Bits b, Bits c, Bits d) {
  const auto pick = [](Bits v) {
    return _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  };
  return (Bits)_mm256_blend_epi32(_mm256_blend_epi32(pick(a), pick(b), 0x22),
                                  _mm256_blend_epi32(pick(c), pick(d), 0x88), 0xcc);
}

using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
IM2COL_INLINE Bits widen(Shorts v) { return (Bits)_mm256_cvtepu16_epi32((__m128i)v); }
IM2COL_INLINE Shorts to_shorts(Bits v) {
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                  _mm256_extracti128_si256((__m256i)v, 1));
}
IM2COL_INLINE Vec from_float16(Shorts v) { return _mm256_cvtph_ps((__m128i)v); }
IM2COL_INLINE Shorts to_float16(Vec v) {
  return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

constexpr bool kSignedInput = false;
#ifdef __AVXVNNI__
constexpr int kWordChannels = 4;
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  return (Bits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#elif defined(IM2COL_SMALL_WEIGHTS)
constexpr int kWordChannels = 4;
// Each pair of products is summed in 16 bits.
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  return (Bits)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#else
constexpr int kWordChannels = 2;  // the 8-bit multiply saturates
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  return (Bits)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
}
#endif
constexpr bool kDotTakesShorts = kWordChannels == 2;
#ifdef IM2COL_SMALL_WEIGHTS
constexpr bool kDotSaturates = true;
#else
constexpr bool kDotSaturates = false;
#endif

}  // namespace
}  // namespace im2col

#include "simd/unmasked_narrow.h"
