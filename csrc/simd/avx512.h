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

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

IM2COL_INLINE __mmask16 first_lanes(Index count) { return (1u << count) - 1; }
IM2COL_INLINE Vec load_first(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
IM2COL_INLINE void store_first(float* to, Vec v, Index count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}

}  // namespace
}  // namespace im2col
