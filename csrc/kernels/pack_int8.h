// Packs a panel of weights as words of signed channels, with taps outermost. A float weight is
// quantized here, for each filter, after taking on the scales of the input's channels.
#pragma once

#include "kernels/gemm.h"
#include "kernels/words.h"

namespace im2col {
namespace {

// Writes one filter's column of the panel. `level(offset, channel)` gives a weight as an int8.
template <class Level>
IM2COL_INLINE void pack_filter(const Job& job, float* to, Level level) {
  constexpr std::uint32_t kMask = (1u << kChannelBits) - 1;
  const Geometry& g = job.geometry;
  const View w = job.weight;
  const Index channels = job.tensor_channels, pitch = job.schedule.panel_filters;
  const auto pack_word = [&](Index offset, Index c, Index count) IM2COL_LAMBDA {
    std::uint32_t word = 0;
    for (Index i = 0; i < count; ++i) {
      word |= (level(offset + (c + i) * w.channel, c + i) & kMask) << i * kChannelBits;
    }
    *to = as_float(word);
    to += pitch;
  };
  for (Index y = 0; y < g.y.kernel; ++y) {
    for (Index x = 0; x < g.x.kernel; ++x) {
      Index c = 0;
      for (; c + kWordChannels <= channels; c += kWordChannels)
        pack_word(y * w.y + x * w.x, c, kWordChannels);
      if (c < channels) pack_word(y * w.y + x * w.x, c, channels - c);
    }
  }
}

// Returns the filter's scale, which is NaN if a weight is not finite.
float quantize_filter(const Job& job, Index filter, float* to) {
  const float* weights = job.weight.at<float>(filter * job.weight.image);
  const float* multipliers =
      job.quantization->input_multipliers + filter / job.geometry.filters * job.tensor_channels;
  float largest = 0, poison = 0;
  pack_filter(job, to, [&](Index offset, Index channel) {
    const float size = __builtin_fabsf(weights[offset] / multipliers[channel]);
    largest = size > largest ? size : largest;
    poison += size * 0;
    return 0;
  });
  const float scale = largest / 127 + poison;
  if (!(scale > 0)) return scale;
  pack_filter(job, to, [&](Index offset, Index channel) {
    return round_to_integer(
        bounded(splat(weights[offset] / multipliers[channel] / scale), -127, 127))[0];
  });
  return scale;
}

// The sum's terms once each word holds `word_taps` neighbouring taps. Calls body(term, the term
// that its first tap had, taps), and returns how many there are.
template <class Body>
Index for_each_joined_term(const Job& job, Body body) {
  const Index columns = job.geometry.x.kernel, step = job.algorithm.word_taps;
  Index term = 0;
  for (Index y = 0; y < job.geometry.y.kernel; ++y) {
    for (Index x = 0; x < columns; x += step) body(term++, y * columns + x, min(columns - x, step));
  }
  return term;
}

// Moves into each of `count` words those that lie one, two or three steps on.
void join_taps(const Job& job, const float* from, Index step, Index taps, Index count, float* to) {
  const int bits = job.tensor_channels * kChannelBits;
  for (Index i = 0; i < count; i += kLanes) {
    Words word = (Words)load(from + i);
    for (Index tap = 1; tap < taps; ++tap) word |= (Words)load(from + i + tap * step) << tap * bits;
    store(to + i, (Vec)word);
  }
}

void pack_int8_panel(const Job& job, char* scratch, Index group, const Panel& panel) {
  const Quantization& q = *job.quantization;
  const Schedule& s = job.schedule;
  const Index pitch = s.panel_filters, depth = job.geometry.depth();
  float *padding_sums = panel.packed + depth * pitch, *scales = padding_sums + pitch;
  fill_matrix({panel.packed + (panel.vectors() - 1) * kLanes, pitch, 1}, depth + kInt8PanelRows,
              kLanes);
  for (Index i = 0; i < panel.filters; ++i) {
    if (q.of_floats) {
      scales[i] = quantize_filter(job, panel.first + i, panel.packed + i);
    } else {
      const auto* weights = job.weight.at<std::uint8_t>((panel.first + i) * job.weight.image);
      pack_filter(job, panel.packed + i,
                  [=, flip = q.weight_signed ? 0 : 0x80](Index offset, Index) {
                    return static_cast<std::int8_t>(weights[offset] ^ flip);
                  });
    }
  }

  // What the input's zero points add to every sum is the sum over a window of padding.
  const bool lanewise = s.lanes == Lanes::kGroups;
  float* padding = buffer(scratch, s.workspace.padding);
  fill_padding_words(job, group, lanewise ? panel.filters : 1, padding);
  for (Index first = 0; first < panel.filters; first += kLanes) {
    Bits sum{};
    const float* row = panel.packed + first;
    for (Index tap = 0; tap < job.geometry.taps(); ++tap) {
      for (Index word = 0; word < job.geometry.channels; ++word, row += pitch) {
        const Bits zeros =
            lanewise ? as_bits(load(padding + first)) : Int8Math::broadcast(padding + word);
        sum = dot(sum, zeros, as_bits(load(row)));
      }
    }
    store(padding_sums + first, as_floats(sum));
  }
  if (job.algorithm.word_taps == 1) return;
  for_each_joined_term(job, [&](Index term, Index first, Index taps) {
    join_taps(job, panel.packed + first * pitch, pitch, taps, panel.filters,
              panel.packed + term * pitch);
  });
}

}  // namespace
}  // namespace im2col
