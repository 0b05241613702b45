// AVX2 with FMA: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include "plan/arithmetic.h"

namespace im2col {
namespace {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
constexpr int kPanelVectors = 2;
using Vec = float __attribute__((vector_size(32)));

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

IM2COL_INLINE __m256i first_lanes(Index count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
IM2COL_INLINE Vec load_first(const float* from, Index count) {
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

}  // namespace
}  // namespace im2col
