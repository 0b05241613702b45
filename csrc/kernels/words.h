// Reads an input into words: 32 bits that hold kWordChannels of its channels, in the form that
// `dot` takes. A depthwise layer has one channel in each word. Channels past the last are zero.
#pragma once

#include "kernels/bytes.h"
#include "kernels/levels.h"

namespace im2col {
namespace {

constexpr int kChannelBits = 32 / kWordChannels;

IM2COL_INLINE float as_float(std::uint32_t word) { return __builtin_bit_cast(float, word); }

// Flipping a byte's top bit moves it between int8 and uint8, and its zero point with it.
std::int32_t input_flip(const Quantization& q) { return q.input_signed != kSignedInput ? 0x80 : 0; }

// The input's zero point, as the dot product reads it.
std::int32_t dot_zero_point(const Quantization& q) {
  return q.input_zero_point + (input_flip(q) == 0 ? 0 : kSignedInput ? -128 : 128);
}

// The words that stand for real zeros, in the groups from `group` on.
void fill_padding_words(const Job& job, Index group, Index groups, float* words) {
  const Quantization& q = *job.quantization;
  const Index channels = job.tensor_channels, flip = input_flip(q);
  for (Index first = group * channels; groups > 0; --groups, first += channels) {
    for (Index c = 0; c < channels; c += kWordChannels) {
      std::uint32_t word = 0;
      for (Index i = 0; i < min(channels - c, kWordChannels); ++i) {
        const std::int32_t zero =
            q.of_floats ? static_cast<std::int32_t>(q.input_zero_points[first + c + i])
                        : q.input_zero_point;
        word |= static_cast<std::uint32_t>((zero & 0xff) ^ flip) << i * kChannelBits;
      }
      *words++ = as_float(word);
    }
  }
}

template <int kRoundUp>
constexpr int pixel_word(int lane) {
  return (3 * lane + kRoundUp) / 4;
}

// Lane i is the word that starts at byte 3i.
IM2COL_INLINE Words load_pixels(const std::uint8_t* from) {
  const Words words = load_words(from), bits = (Words)lane_numbers() * 24 % 32;
  return shuffle<pixel_word<0>>(words, words) >> bits | shuffle<pixel_word<3>>(words, words)
                                                            << (-bits % 32);
}

// Zipping works within 128 bits, so give each of those a part of both halves of the vector.
constexpr int before_zipping(int lane) {
  return lane / 4 * 2 + lane % 2 + lane % 4 / 2 * kLanes / 2;
}

// Words of two channels widen each byte to 16 bits.
template <int kPerWord>
IM2COL_INLINE void store_as_words(float* to, Words bytes) {
  if (kPerWord == 4) return store(to, (Vec)bytes);
  bytes = shuffle<before_zipping>(bytes, bytes);
  store(to, (Vec)zip<std::uint8_t, 0>(bytes, Words{}));
  store(to + kLanes, (Vec)zip<std::uint8_t, 1>(bytes, Words{}));
}

template <class T, int kPerWord>
class WordReader {
 public:
  using Element = T;
  const T* first;

  WordReader(const Job& job, const Block& block, char* scratch)
      : first(job.input.at<T>(first_input(job, block))),
        channels_(block.groups * job.tensor_channels),
        words_(ceil_div(channels_, kPerWord)),
        flip_(input_flip(*job.quantization)),
        padding_(buffer(scratch, job.schedule.workspace.padding)),
        turned_(buffer(scratch, job.schedule.workspace.matrix)) {
    if (!kQuantizes) return;
    multipliers_ = job.quantization->input_multipliers + block.group * job.tensor_channels;
    zero_points_ = job.quantization->input_zero_points + block.group * job.tensor_channels;
  }

  void copy(Matrix<const T> from, Matrix<float> to, Index positions) const {
    if (from.column == 1 && channels_ > 1) {
      return to.column == 1 || words_ == 1 ? copy_along_channels(from, to, positions)
                                           : copy_turning(from, to, positions);
    }
    if (from.row == 1) return copy_along_positions<1>(from, to, positions);
    if (from.row == 2) return copy_along_positions<2>(from, to, positions);
    copy_along_positions<0>(from, to, positions);
  }

  void pad(Matrix<float> to, Index positions) const {
    if (to.row != 1) return copy_rows<1, float>({padding_, 0, 1}, to, positions, words_);
    for (Index word = 0; word < words_; ++word, to.data += to.column) {
      for (Index i = 0; i < positions; i += kLanes)
        store_first(to.data + i, as_floats(splat_bits(padding_ + word)),
                    min(positions - i, kLanes));
    }
  }

 private:
  static constexpr bool kQuantizes = std::is_same_v<T, float>,
                        kMovesBytes = !kQuantizes && kPerWord > 1;

  // Values out of range saturate, and NaN becomes the lowest level.
  IM2COL_INLINE static Bits quantize(Vec x, Vec multiplier, Vec zero_point) {
    const Vec scaled = x * multiplier, low = -zero_point, high = 255 - zero_point;
    const Vec above = scaled > low ? scaled : low;
    return round_to_integer(above < high ? above : high) + round_to_integer(zero_point);
  }

  void copy_along_channels(Matrix<const T> from, Matrix<float> to, Index positions) const {
    Index channels = channels_;
    if constexpr (kMovesBytes) {
      if (from.row == channels && kPerWord * to.row == channels)
        channels *= positions, positions = 1;
      const std::uint32_t kept = ~0u >> 8 * (-channels & 3), flips = flip_ * 0x01010101u;
      for (; channels == 3 && from.row == 3 && to.row == words_ && 3 * positions >= 4 * kLanes;
           positions -= kLanes, from.data += 3 * kLanes, to.data += words_ * kLanes) {
        store_as_words<kPerWord>(to.data, (load_pixels(from.data) ^ flips) & kept);
      }
      // A pixel of 2 or 3 bytes is read with the start of the next one.
      for (; channels < 4 && from.row > 1 && positions > 1;
           --positions, from.data += from.row, to.data += to.row) {
        std::uint32_t word;
        __builtin_memcpy(&word, from.data, sizeof word);
        word = (word ^ flips) & kept;
        if (channels > kPerWord) to.data[1] = as_float(word >> 16);
        *to.data = as_float(kPerWord == 4 ? word : (word & 0xff) | (word & 0xff00) << 8);
      }
    }
    const Bits flip = Bits{} + flip_;
    for (; positions > 0; --positions, from.data += from.row, to.data += to.row) {
      Index c = 0;
      if constexpr (kMovesBytes) {
        for (const Words flips = (Words)flip * 0x01010101; c + 4 * kLanes <= channels;
             c += 4 * kLanes) {
          store_as_words<kPerWord>(to.data + c / kPerWord, load_words(from.data + c) ^ flips);
        }
      }
      for (; c < channels; c += kLanes) {
        const Index count = min(channels - c, kLanes), words = ceil_div(count, kPerWord);
        touch(from.data + c);
        const Vec x = load_first(from.data + c, count);
        Bits levels = as_bits(x);
        if constexpr (kQuantizes) {
          levels =
              quantize(x, load_first(multipliers_ + c, count), load_first(zero_points_ + c, count));
        }
        levels ^= flip;
        if (count < kLanes) levels &= lane_numbers() < static_cast<std::int32_t>(count);
        float* target = to.data + c / kPerWord;
        if constexpr (kPerWord == 4) {
          store_first(reinterpret_cast<std::uint8_t*>(target), as_floats(levels), 4 * words);
        } else {
          if constexpr (kPerWord == 2) {
            levels = shuffle<alternate<1, 0>>(levels, levels) |
                     shuffle<alternate<1, 1>>(levels, levels) << 16;
          }
          store_first(target, as_floats(levels), words);
        }
      }
    }
  }

  // From channels last to positions along the lanes.
  void copy_turning(Matrix<const T> from, Matrix<float> to, Index positions) const {
    for (Index begin = 0; begin < positions; begin += kTransposedPositions) {
      const Index count = min(positions - begin, kTransposedPositions);
      copy_along_channels({from.data + begin * from.row, from.row, 1}, {turned_, words_, 1}, count);
      copy_matrix({turned_, words_, 1}, {to.data + begin, 1, to.column}, count, words_);
    }
  }

  // Joins channels into words with positions along the lanes, and then transposes the words if
  // `to` has channels innermost. A kStep of 0 stands for any distance between positions.
  template <int kStep>
  void copy_along_positions(Matrix<const T> from, Matrix<float> to, Index positions) const {
    if (to.row == 1) {
      for (Index word = 0; word < words_; ++word)
        join<kStep>(from.data, from, word * kPerWord, positions, to.data + word * to.column);
      return;
    }
    constexpr Index kChunk = 256, kPitch = odd_pitch(kChunk);
    alignas(kLineBytes) float joined[kLanes * kPitch];
    for (Index word = 0; word < words_; word += kLanes) {
      const Index words = min(words_ - word, kLanes);
      for (Index begin = 0; begin < positions; begin += kChunk) {
        const Index count = min(positions - begin, kChunk);
        for (Index i = 0; i < words; ++i) {
          join<kStep>(from.data + begin * from.row, from, (word + i) * kPerWord, count,
                      joined + i * kPitch);
        }
        copy_matrix({joined, 1, kPitch}, {to.data + begin * to.row + word, to.row, 1}, count,
                    words);
      }
    }
  }

  template <int kStep>
  IM2COL_INLINE void join(const T* data, Matrix<const T> from, Index channel, Index count,
                          float* to) const {
    const Index present = min(channels_ - channel, kPerWord);
    Vec multipliers[kPerWord] = {}, zero_points[kPerWord] = {};
    Words flips{};
    unroll<kPerWord>([&](auto i) IM2COL_LAMBDA {
      if (i >= present) return;
      flips |= static_cast<std::uint32_t>(flip_) << i * kChannelBits;
      if constexpr (kQuantizes) {
        multipliers[i] = splat(multipliers_[channel + i]);
        zero_points[i] = splat(zero_points_[channel + i]);
      }
    });
    data += channel * from.column;
    const auto join_vector = [&](Index lanes, Index present) IM2COL_LAMBDA {
      Words word = flips;
      unroll<kPerWord>([&](auto i) IM2COL_LAMBDA {
        if (i >= present) return;
        const T* source = data + i * from.column;
        Vec x;
        if constexpr (kStep == 0) {
          T picked[kLanes] = {};
          for (Index lane = 0; lane < lanes; ++lane) picked[lane] = source[lane * from.row];
          x = load(picked);
        } else {
          x = load_spaced<kStep>(source, lanes);
        }
        word ^= (Words)(kQuantizes ? quantize(x, multipliers[i], zero_points[i]) : as_bits(x))
                << i * kChannelBits;
      });
      store_first(to, (Vec)word, lanes);
      data += kLanes * from.row, to += kLanes;
    };
    for (; present == kPerWord && count >= kLanes; count -= kLanes) join_vector(kLanes, kPerWord);
    for (; count > 0; count -= kLanes) join_vector(min(count, kLanes), present);
  }

  Index channels_;
  Index words_;
  std::int32_t flip_;
  const float* padding_;
  float* turned_;
  const float* multipliers_ = nullptr;
  const float* zero_points_ = nullptr;
};

}  // namespace
}  // namespace im2col
