// A real FFT of vectors, fully unrolled, with twiddles computed at compile time.
#pragma once

#include "simd/vec.h"

namespace im2col {
namespace {

// cos(2 pi k / n), by its series.
constexpr Real cosine(int k, int n) {
  const double angle = 2 * 3.14159265358979323846 * k / n;
  double sum = 1, term = 1;
  for (int i = 2; i < 60; i += 2) sum += term *= -angle * angle / (i * (i - 1));
  return static_cast<Real>(sum);
}

// Bins 0 to kSize / 2. The first and the last are real.
template <int kSize>
struct Spectrum {
  Vec re[kSize / 2 + 1];
  Vec im[kSize / 2 + 1];
};

// The DFT of sample(kFirst), sample(kFirst + kStep), and so on.
template <int kSize, int kFirst = 0, int kStep = 1, class Sample>
IM2COL_INLINE void forward_dft(Sample&& sample, Spectrum<kSize>& x) {
  constexpr int kHalf = kSize / 2, kQuarter = kSize / 4;
  if constexpr (kSize == 2) {
    const Vec a = sample(kFirst), b = sample(kFirst + kStep);
    x.re[0] = a + b, x.re[1] = a - b;
  } else {
    Spectrum<kHalf> even, odd;
    forward_dft<kHalf, kFirst, 2 * kStep>(sample, even);
    forward_dft<kHalf, kFirst + kStep, 2 * kStep>(sample, odd);
    x.re[0] = even.re[0] + odd.re[0], x.re[kHalf] = even.re[0] - odd.re[0];
    x.re[kQuarter] = even.re[kQuarter], x.im[kQuarter] = -odd.re[kQuarter];
    unroll<kQuarter - 1>([&](auto i) IM2COL_LAMBDA {
      constexpr int k = i + 1;
      constexpr Real kCos = cosine(k, kSize), kTan = cosine(kQuarter - k, kSize) / kCos;
      const Vec re = odd.re[k] + kTan * odd.im[k], im = odd.im[k] - kTan * odd.re[k];
      x.re[k] = even.re[k] + kCos * re, x.re[kHalf - k] = even.re[k] - kCos * re;
      x.im[k] = kCos * im + even.im[k], x.im[kHalf - k] = kCos * im - even.im[k];
    });
  }
}

// Calls emit(index, sample) for each sample, which comes out kSize times too large.
template <int kSize, int kFirst = 0, int kStep = 1, class Emit>
IM2COL_INLINE void inverse_dft(const Spectrum<kSize>& x, Emit&& emit) {
  constexpr int kHalf = kSize / 2, kQuarter = kSize / 4;
  if constexpr (kSize == 2) {
    emit(kFirst, x.re[0] + x.re[1]);
    emit(kFirst + kStep, x.re[0] - x.re[1]);
  } else {
    Spectrum<kHalf> even, odd;
    even.re[0] = x.re[0] + x.re[kHalf], odd.re[0] = x.re[0] - x.re[kHalf];
    even.re[kQuarter] = 2 * x.re[kQuarter], odd.re[kQuarter] = -2 * x.im[kQuarter];
    unroll<kQuarter - 1>([&](auto i) IM2COL_LAMBDA {
      constexpr int k = i + 1;
      constexpr Real kCos = cosine(k, kSize), kSin = cosine(kQuarter - k, kSize);
      const Vec re = x.re[k] - x.re[kHalf - k], im = x.im[k] + x.im[kHalf - k];
      even.re[k] = x.re[k] + x.re[kHalf - k], even.im[k] = x.im[k] - x.im[kHalf - k];
      odd.re[k] = kCos * re - kSin * im, odd.im[k] = kCos * im + kSin * re;
    });
    inverse_dft<kHalf, kFirst, 2 * kStep>(even, emit);
    inverse_dft<kHalf, kFirst + kStep, 2 * kStep>(odd, emit);
  }
}

}  // namespace
}  // namespace im2col
