// AVX-512 (F, BW, DQ, VL): 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

#include "plan/arithmetic.h"

namespace im2col {
namespace {

using Real = float;
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
constexpr int kPanelVectors = 4;
using Vec = float __attribute__((vector_size(64)));
using Bits = std::int32_t __attribute__((vector_size(64)));

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

#define IM2COL_SKIPS_ZEROS
constexpr int kSparseVectors = 8;
IM2COL_INLINE unsigned nonzero_lanes(Vec v) { return _mm512_cmpneq_ps_mask(v, Vec{}); }

using Mask = __mmask16;
IM2COL_INLINE Mask first_lanes(Index count) { return (1u << count) - 1; }
IM2COL_INLINE Mask lanes_between(Index begin, Index end) {
  return ((1u << end) - 1) & -(1u << begin);
}
IM2COL_INLINE Vec load_masked(const float* from, Mask mask) {
  return _mm512_maskz_loadu_ps(mask, from);
}
IM2COL_INLINE Vec load_first(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
IM2COL_INLINE void store_first(float* to, Vec v, Index count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}

#define IM2COL_TWO_SOURCE_PERMUTE
IM2COL_INLINE Vec permute(Vec a, Vec b, Bits lanes) {
  return _mm512_permutex2var_ps(a, (__m512i)lanes, b);
}

#define IM2COL_MASKED_STORES
IM2COL_INLINE void store_masked(float* to, Vec v, Mask mask) { _mm512_mask_storeu_ps(to, mask, v); }

IM2COL_INLINE Vec load_first(const std::uint8_t* from, Index count) {
  return (Vec)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(first_lanes(count), from));
}
IM2COL_INLINE void store_first(std::uint8_t* to, Vec v, Index count) {
  _mm_mask_storeu_epi8(to, first_lanes(count), _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v));
}

// The lanes' low bytes. Each 128 bits hold those of a, b, c and d in turn.
IM2COL_INLINE Bits low_bytes(Bits a, Bits b, Bits c, Bits d) {
  constexpr __mmask64 kFirstWords = 0x000f000f000f000f;
  const __m512i picks = _mm512_set1_epi32(0x0c080400);
  __m512i bytes = _mm512_shuffle_epi8((__m512i)a, picks);
  bytes = _mm512_mask_shuffle_epi8(bytes, kFirstWords << 4, (__m512i)b, picks);
  bytes = _mm512_mask_shuffle_epi8(bytes, kFirstWords << 8, (__m512i)c, picks);
  return (Bits)_mm512_mask_shuffle_epi8(bytes, kFirstWords << 12, (__m512i)d, picks);
}
IM2COL_INLINE void store_bytes(void* to, Bits v, Index count) {
  _mm512_mask_storeu_epi8(to, ~0ull >> (64 - count), (__m512i)v);
}

using Shorts = __m256i;
IM2COL_INLINE Shorts load_shorts(const void* from, Index count) {
  return _mm256_maskz_loadu_epi16(first_lanes(count), from);
}
IM2COL_INLINE void store_shorts(void* to, Shorts v, Index count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count), v);
}
IM2COL_INLINE Bits widen(Shorts v) { return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, v); }
IM2COL_INLINE Shorts to_shorts(Bits v) { return _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)v); }
IM2COL_INLINE Vec from_float16(Shorts v) { return _mm512_maskz_cvtph_ps(0xffff, v); }
IM2COL_INLINE Shorts to_float16(Vec v) {
  return _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
}

#ifdef __AVX512BF16__

// The floats of `low`, then of `high`, as bfloat16.
IM2COL_INLINE Vec join_bfloat16(Vec low, Vec high) { return (Vec)_mm512_cvtne2ps_pbh(high, low); }
IM2COL_INLINE Vec dot_bfloat16(Vec sum, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

constexpr bool kSignedInput = false;
#ifdef __AVX512VNNI__
constexpr int kWordChannels = 4;
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  return (Bits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#else
constexpr int kWordChannels = 2;  // the 8-bit multiply saturates
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  return (Bits)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b));
}
#endif
constexpr bool kDotTakesShorts = kWordChannels == 2;
constexpr bool kDotSaturates = false;

}  // namespace
}  // namespace im2col
