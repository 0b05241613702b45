// Whatever the compiler's baseline offers. Assumes 16 registers, as SSE2 has.
#pragma once

#include "simd/unmasked.h"

namespace im2col {
namespace {

constexpr int kAccumulators = 12;
constexpr int kPanelVectors = 2;

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

}  // namespace
}  // namespace im2col
