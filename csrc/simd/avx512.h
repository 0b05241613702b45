// AVX-512 (F, BW, DQ, VL): 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

#include "plan/arithmetic.h"

namespace im2col {
namespace {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
constexpr int kPanelVectors = 4;
using Vec = float __attribute__((vector_size(64)));
using Bits = std::int32_t __attribute__((vector_size(64)));

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

IM2COL_INLINE __mmask16 first_lanes(Index count) { return (1u << count) - 1; }
IM2COL_INLINE Vec load_first(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
IM2COL_INLINE void store_first(float* to, Vec v, Index count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}

IM2COL_INLINE Vec load_first(const std::uint8_t* from, Index count) {
  return (Vec)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(first_lanes(count), from));
}
IM2COL_INLINE void store_first(std::uint8_t* to, Vec v, Index count) {
  _mm_mask_storeu_epi8(to, first_lanes(count), _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v));
}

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

}  // namespace
}  // namespace im2col
