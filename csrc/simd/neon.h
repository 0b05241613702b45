// NEON on 64-bit Arm: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#include "simd/four_floats.h"

namespace im2col {
namespace {

constexpr int kAccumulators = 24;
constexpr int kPanelVectors = 4;

IM2COL_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

IM2COL_INLINE Vec from_float16(Shorts v) { return vcvt_f32_f16((float16x4_t)v); }
IM2COL_INLINE Shorts to_float16(Vec v) { return (Shorts)vcvt_f16_f32(v); }

constexpr bool kDotTakesShorts = false;
constexpr bool kDotSaturates = false;
#ifdef __ARM_FEATURE_DOTPROD
constexpr bool kSignedInput = true;
constexpr int kWordChannels = 4;
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b);
}
#else
constexpr bool kSignedInput = false;
constexpr int kWordChannels = 2;
// A product of a uint8 and an int8 just fits 16 bits.
IM2COL_INLINE Bits dot(Bits sum, Bits a, Bits b) {
  return vpadalq_s16(sum, vmulq_s16((int16x8_t)a, (int16x8_t)b));
}
#endif

}  // namespace
}  // namespace im2col
