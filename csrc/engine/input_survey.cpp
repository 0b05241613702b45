#include "engine/input_survey.h"

namespace im2col {

int sample_nonzero_percent(const Problem& p) {
  // A dense input shows in the first few, and costs no more than those.
  constexpr int kFirstSamples = 16, kSamples = 200;
  const Geometry& g = p.geometry;
  const View& in = p.input;
  const Activation& before = p.input_activation;
  const bool rectifies = before.kind == Activation::kClamp && before.alpha == 0;
  // Multiples of irrational numbers cover each axis evenly, and fall in step with no pattern.
  const auto spread = [](std::uint32_t sample, std::uint32_t fraction, Index size) {
    return static_cast<Index>(0x1p-32 * static_cast<std::uint32_t>(sample * fraction) * size);
  };
  int nonzeros = 0;
  for (int i = 1; i <= kSamples; ++i) {
    const float x = *in.at<float>(spread(i, 0xa54ff53a, g.batch) * in.image +
                                  spread(i, 0x9e3779b9, g.groups * g.channels) * in.channel +
                                  spread(i, 0x6a09e667, g.x.input) * in.x +
                                  spread(i, 0xbb67ae85, g.y.input) * in.y);
    nonzeros += rectifies ? x > 0 : x != 0;
    if (i == kFirstSamples && nonzeros == i) return 100;
  }
  return static_cast<int>((20 * nonzeros + kSamples / 2) / kSamples * 5);
}

}  // namespace im2col
