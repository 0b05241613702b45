// NEON on 64-bit Arm: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#include "simd/unmasked.h"

namespace im2col {
namespace {

constexpr int kAccumulators = 24;
constexpr int kPanelVectors = 4;

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

}  // namespace
}  // namespace im2col
