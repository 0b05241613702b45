// Packs a panel of weights as words of signed channels, in the order of the sum. A float weight is
// quantized here, for each filter, after taking on the scales of the input's channels.
#pragma once

#include "kernels/int8_math.h"
#include "kernels/pack.h"
#include "kernels/words.h"

namespace im2col {
namespace {

constexpr std::uint32_t kChannelMask = (1u << kChannelBits) - 1;

// The place in the sum of one word of one tap.
Index term_of(const Job& job, Index tap, Index word) {
  const Geometry& g = job.geometry;
  return job.algorithm.taps_outermost ? tap * g.channels + word : word * g.taps() + tap;
}

// Joins the channels of one word, for each filter. `bytes` has a row for every kRowBytes bytes of a
// filter, and the channels are `step` bytes apart from byte `first` on. `zero_points` may be null.
template <int kRowBytes>
IM2COL_INLINE void join_channels(const float* bytes, Index first, Index step, Index channels,
                                 std::uint32_t flips, const float* zero_points, Index pitch,
                                 Index filters, float* to) {
  for (Index i = 0; i < filters; i += kLanes) {
    const Bits zeros =
        zero_points ? as_bits(load_first(zero_points + i, min(filters - i, kLanes))) : Bits{};
    Words word{};
    unroll<kWordChannels>([&](auto k) IM2COL_LAMBDA {
      if (k >= channels) return;
      const std::uint64_t byte = first + k * step;
      const Words row = (Words)load(bytes + byte / kRowBytes * pitch + i) ^ flips;
      const Bits level = (Bits)(row << static_cast<int>(24 - byte % kRowBytes * 8)) >> 24;
      word |= ((Words)(level - zeros) & kChannelMask) << k * kChannelBits;
    });
    store(to + i, (Vec)word);
  }
}

// Transposes the weight, a chunk of channels at a time, and then joins them. If it can, it moves
// four bytes as one.
void pack_levels(const Job& job, char* scratch, const Panel& panel, Index pitch) {
  const View& w = job.weight;
  const Index taps = job.geometry.taps();
  const bool all_taps = has_contiguous_filters(job) && 4 * taps <= kTransposedLevels;
  const Index rows = all_taps ? taps : 1, step = all_taps ? 1 : w.channel,
              chunk = kTransposedLevels / rows / 4 * 4;
  const std::uint32_t flips = job.quantization->weight_signed ? 0 : 0x80808080;
  const float* zero_points =
      kDotTakesShorts && job.algorithm.centres_weights
          ? reinterpret_cast<const float*>(job.quantization->weight_zero_points) + panel.first
          : nullptr;
  const Index word_pitch = term_of(job, 0, 1) * pitch;
  float* bytes = buffer(scratch, job.schedule.workspace.plain_weights);
  for (Index first = 0; first < job.tensor_channels; first += chunk) {
    const Index channels = min(job.tensor_channels - first, chunk), count = channels * rows;
    for (Index tap = 0; tap < taps; tap += rows) {
      const View from = w.moved(panel.first * w.image + first * w.channel + tap_offset(job, tap));
      const bool in_words =
          step == 1 && (count | w.image | reinterpret_cast<std::intptr_t>(from.data)) % 4 == 0;
      if (in_words) {
        copy_matrix({from.at<float>(), 1, w.image / 4}, {bytes, pitch, 1}, count / 4,
                    panel.filters);
      } else {
        copy_matrix<float, std::uint8_t>({from.at<std::uint8_t>(), step, w.image},
                                         {bytes, pitch, 1}, count, panel.filters);
      }
      for (Index row = 0; row < rows; ++row) {
        float* to = panel.packed + term_of(job, tap + row, first / kWordChannels) * pitch;
        for (Index c = 0; c < channels; c += kWordChannels, to += word_pitch) {
          if (!in_words) {
            join_channels<1>(bytes, c * rows + row, rows, channels - c, flips, zero_points, pitch,
                             panel.filters, to);
          } else if (rows > 1 || kWordChannels < 4) {
            join_channels<4>(bytes, c * rows + row, rows, channels - c, flips, zero_points, pitch,
                             panel.filters, to);
          } else {
            for (Index i = 0; i < panel.filters; i += kLanes)
              store(to + i, (Vec)((Words)load(bytes + c / 4 * pitch + i) ^ flips));
          }
        }
      }
    }
  }
}

// Writes one filter's column of the panel. `level(offset, channel, tap)` gives a weight as an int8.
template <class Level>
IM2COL_INLINE void pack_filter(const Job& job, float* to, Index pitch, Level level) {
  const Geometry& g = job.geometry;
  const View w = job.weight;
  const Index channels = job.tensor_channels;
  for (Index tap = 0; tap < g.taps(); ++tap) {
    const Index offset = tap_offset(job, tap);
    for (Index c = 0; c < channels; c += kWordChannels) {
      std::uint32_t word = 0;
      for (Index i = 0; i < min(channels - c, kWordChannels); ++i)
        word |= (level(offset + (c + i) * w.channel, c + i, tap) & kChannelMask)
                << i * kChannelBits;
      to[term_of(job, tap, c / kWordChannels) * pitch] = as_float(word);
    }
  }
}

// Returns the filter's scale, which is NaN if a weight is not finite.
float quantize_filter(const Job& job, Index filter, float* to, Index pitch) {
  const float* weights = job.weight.at<float>(filter * job.weight.image);
  const float* multipliers =
      job.quantization->input_multipliers + filter / job.geometry.filters * job.tensor_channels;
  float largest = 0, poison = 0;
  pack_filter(job, to, pitch, [&](Index offset, Index channel, Index) {
    const float size = __builtin_fabsf(weights[offset] / multipliers[channel]);
    largest = size > largest ? size : largest;
    poison += size * 0;
    return 0;
  });
  const float scale = largest / 127 + poison;
  if (!(scale > 0)) return scale;
  const View& nudges = job.quantization->weight_nudges;
  pack_filter(job, to, pitch, [&](Index offset, Index channel, Index tap) {
    const float exact = weights[offset] / multipliers[channel] / scale;
    Index level = round_to_integer(bounded(splat(exact), -127, 127))[0];
    if (nudges.data != nullptr) {
      const Index term = channel * job.geometry.taps() + tap;
      level += ((exact > 0) - (exact < 0)) *
               *nudges.at<std::int8_t>(filter * nudges.image + term * nudges.x);
    }
    return static_cast<std::int32_t>(clamp(level, -127, 127));
  });
  return scale;
}

// Covers the `joined_depth` terms. Calls body(term, the term that its first tap had, taps).
template <class Body>
void for_each_joined_term(const Job& job, Body body) {
  const Index columns = job.geometry.x.kernel, step = job.algorithm.word_taps;
  Index term = 0;
  for (Index y = 0; y < job.geometry.y.kernel; ++y) {
    for (Index x = 0; x < columns; x += step) body(term++, y * columns + x, min(columns - x, step));
  }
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

void pack_along_lanes(const Job& job, char* scratch, Index group, const Panel& panel, Index pitch) {
  const Quantization& q = *job.quantization;
  const Schedule& s = job.schedule;
  const Geometry& g = job.geometry;
  float *padding_sums = panel.packed + g.depth() * pitch, *scales = padding_sums + g.taps() * pitch;
  fill_matrix({panel.packed + (panel.vectors() - 1) * kLanes, pitch, 1}, int8_panel_rows(g),
              kLanes);
  if (q.of_floats) {
    for (Index i = 0; i < panel.filters; ++i)
      scales[i] = quantize_filter(job, panel.first + i, panel.packed + i, pitch);
  } else {
    pack_levels(job, scratch, panel, pitch);
  }

  // What the input's zero points add to every sum is the sum over a window of padding.
  const bool lanewise = s.lanes == Lanes::kGroups;
  float* padding = buffer(scratch, s.workspace.padding);
  fill_padding_words(job, group, lanewise ? panel.filters : 1, padding);
  for (Index first = 0; first < panel.filters; first += kLanes) {
    Bits sum{};
    for (Index tap = 0; tap < g.taps(); ++tap) {
      for (Index word = 0; word < g.channels; ++word) {
        const Bits zeros =
            lanewise ? as_bits(load(padding + first)) : Int8Math::broadcast(padding + word);
        const Bits weights = as_bits(load(panel.packed + term_of(job, tap, word) * pitch + first));
        sum = kDotSaturates ? dot(dot(sum, zeros & kFirstOfEachPair, weights),
                                  zeros & ~kFirstOfEachPair, weights)
                            : dot(sum, zeros, weights);
      }
      store(padding_sums + tap * pitch + first, as_floats(sum));
    }
  }
  if (job.algorithm.word_taps == 1) return;
  for_each_joined_term(job, [&](Index term, Index first, Index taps) {
    join_taps(job, panel.packed + first * pitch, pitch, taps, panel.filters,
              panel.packed + term * pitch);
  });
}

// With filters along the lanes, a panel of any form ends with these rows and one of scales.
float* sums_over_padding(const Job& job, const Panel& panel, Index up_to_tap) {
  const Schedule& s = job.schedule;
  return panel.packed + s.packed_panel - (job.geometry.taps() + 1 - up_to_tap) * s.panel_filters;
}

// Tiled and folded panels start from this. It writes their last rows, and returns the plain terms.
float* pack_into_scratch(const Job& job, char* scratch, Index group, const Panel& panel) {
  const Geometry& g = job.geometry;
  const Index pitch = job.schedule.panel_filters;
  Panel plain = panel;
  plain.packed = buffer(scratch, job.schedule.workspace.weight_chunk);
  pack_along_lanes(job, scratch, group, plain, pitch);
  __builtin_memcpy(sums_over_padding(job, panel, 0), plain.packed + g.depth() * pitch,
                   (g.taps() + 1) * pitch * sizeof(float));
  return plain.packed;
}

void pack_folded(const Job& job, char* scratch, Index group, const Panel& panel) {
  const float* from = pack_into_scratch(job, scratch, group, panel);
  for (Index i = 0, end = job.geometry.depth() * job.schedule.panel_filters; i < end;
       i += 2 * kLanes)
    store(panel.packed + i / 2, FoldedInt8Math::fold(load(from + i), load(from + i + kLanes)));
}

// With positions along the lanes, each filter is a row: the transpose of the form above.
void pack_in_rows(const Job& job, char* scratch, Index group, const Panel& panel) {
  const Schedule& s = job.schedule;
  const Index row = int8_panel_rows(job.geometry);
  Panel part = panel;
  part.packed = buffer(scratch, s.workspace.matrix);
  const Index groups = min(s.slab_groups, job.geometry.groups - group);
  for (Index i = 0; i < groups; ++i) {
    for (Index done = 0; done < panel.filters; done += kPanelFloats) {
      const Index first = i * panel.filters + done;
      part.first = panel.first + first, part.filters = min(panel.filters - done, kPanelFloats);
      pack_along_lanes(job, scratch, group + i, part, kPanelFloats);
      copy_matrix({part.packed, 1, kPanelFloats}, {panel.packed + first * row, row, 1},
                  part.filters, row);
    }
  }
  if (kDotSaturates) {
    LargePairs(job, panel)
        .take_from(panel.packed, row, groups * panel.filters,
                   joined_depth(job.geometry, job.algorithm));
  }
}

}  // namespace
}  // namespace im2col
