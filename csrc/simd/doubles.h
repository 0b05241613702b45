// float64, in the widest vectors that the compiler's flags allow.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "plan/arithmetic.h"

#define IM2COL_FLOAT64

namespace im2col {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 8, kAccumulators = 24, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 4, kAccumulators = 12, kPanelVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 2, kAccumulators = 24, kPanelVectors = 4;
#else
constexpr int kLanes = 2, kAccumulators = 12, kPanelVectors = 2;
#endif
using Real = double;
using Vec = double __attribute__((vector_size(8 * kLanes)));
using Bits = std::int64_t __attribute__((vector_size(8 * kLanes)));

// Left to itself, a compiler fuses in some loops and not in others, which would change bits.
IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

}  // namespace
}  // namespace im2col

#include "simd/unmasked.h"
