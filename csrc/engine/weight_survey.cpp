#include "engine/weight_survey.h"

#include <algorithm>
#include <cmath>

namespace im2col {
namespace {

// A weight with gaps in its memory is not read.
bool all_are_small(const Problem& p) {
  const Geometry& g = p.geometry;
  const View& w = p.weight;
  const Index filters = g.groups * g.filters;
  const Index span = (filters - 1) * w.image + (g.channels - 1) * w.channel +
                     (g.y.kernel - 1) * w.y + (g.x.kernel - 1) * w.x + 1;
  const std::uint8_t* levels = w.at<std::uint8_t>();
  const std::uint8_t lowest = p.quantization->weight_signed ? -64 : 64;
  bool small = span <= filters * g.depth();
  constexpr Index kChunk = 1024;  // the loop over one vectorises
  for (Index first = 0; small && first < span; first += kChunk) {
    std::uint8_t largest = 0;
    for (Index i = first; i < min(first + kChunk, span); ++i)
      largest = std::max<std::uint8_t>(largest, levels[i] - lowest);
    small = largest <= 128;
  }
  return small;
}

// The share of one filter's pairs of channels whose levels add up to over 128, either way.
double share_of_large_pairs(const Problem& p, Index filter) {
  const Geometry& g = p.geometry;
  const Quantization& q = *p.quantization;
  const View w = p.weight.moved(filter * p.weight.image);
  const Index first_channel = filter / g.filters * g.channels;
  const auto for_each_pair = [&](auto body) {
    const auto value = [&](Index offset, Index c) -> float {
      offset += c * w.channel;
      if (q.of_floats) return *w.at<float>(offset) / q.input_multipliers[first_channel + c];
      return static_cast<std::int8_t>(*w.at<std::uint8_t>(offset) ^ (q.weight_signed ? 0 : 0x80));
    };
    for (Index tap = 0; tap < g.taps(); ++tap) {
      const Index offset = tap / g.x.kernel * w.y + tap % g.x.kernel * w.x;
      for (Index c = 0; c + 1 < g.channels; c += 2) body(value(offset, c), value(offset, c + 1));
    }
  };
  float limit = q.of_floats ? 0 : 128;  // packing gives a float filter's largest weight level 127
  if (q.of_floats)
    for_each_pair([&](float a, float b) { limit = std::max({limit, std::abs(a), std::abs(b)}); });
  Index large = 0, pairs = 0;
  for_each_pair([&](float a, float b) { large += std::abs(a + b) > limit, ++pairs; });
  return pairs > 0 ? 1. * large / pairs : 1;
}

}  // namespace

WeightSurvey survey_weights(const Problem& p) {
  if (!p.quantization->of_floats && all_are_small(p))
    return {.all_small = true, .large_pairs_percent = 0};
  const Index filters = p.geometry.groups * p.geometry.filters, samples = clamp(filters / 64, 1, 8);
  double share = 0;
  for (Index i = 0; i < samples; ++i) share += share_of_large_pairs(p, i * filters / samples);
  return {.large_pairs_percent = static_cast<int>(std::lround(100 * share / samples))};
}

}  // namespace im2col
