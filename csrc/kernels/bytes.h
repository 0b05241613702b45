// Moves whole vectors of bytes: interleaving, transposing, and the way out to an int8 tensor.
#pragma once

#include "kernels/scatter.h"

namespace im2col {
namespace {

constexpr Index kVectorBytes = sizeof(Words);

IM2COL_INLINE Words load_words(const std::uint8_t* from) {
  Words words;
  __builtin_memcpy(&words, from, sizeof words);
  return words;
}

// Within each 128 bits, the low (kHalf = 0) or high elements of a and b, in turn.
template <int kElementBytes, int kHalf>
constexpr int zipped_element(int i) {
  constexpr int kRun = 16 / kElementBytes;
  return i / kRun * kRun + kHalf * kRun / 2 + i % kRun / 2 + i % 2 * kVectorBytes / kElementBytes;
}

template <class T, int kHalf>
IM2COL_INLINE Words zip(Words a, Words b) {
  typedef T Elements __attribute__((vector_size(sizeof(Words))));
  return (Words)shuffle<zipped_element<sizeof(T), kHalf>>((Elements)a, (Elements)b);
}

// Makes each byte of four vectors a word, with a byte from each. `zipped_byte` says which.
IM2COL_INLINE void zip_bytes(Words (&v)[4]) {
  const Words a = zip<std::uint8_t, 0>(v[0], v[1]), b = zip<std::uint8_t, 0>(v[2], v[3]);
  const Words c = zip<std::uint8_t, 1>(v[0], v[1]), d = zip<std::uint8_t, 1>(v[2], v[3]);
  v[0] = zip<std::uint16_t, 0>(a, b), v[1] = zip<std::uint16_t, 1>(a, b);
  v[2] = zip<std::uint16_t, 0>(c, d), v[3] = zip<std::uint16_t, 1>(c, d);
}

constexpr Index zipped_byte(Index vector, Index lane) {
  return lane / 4 * 16 + 4 * vector + lane % 4;
}

// to[column][row] = row_of(row)[column], for at most a vector of columns. Asks for up to three rows
// too many.
template <class RowOf>
void transpose_bytes(RowOf row_of, std::uint8_t* to, Index to_pitch, Index rows, Index columns) {
  Vec squares[4][kLanes];
  for (Index first = 0; first < rows; first += kVectorBytes) {
    const Index count = min(rows - first, kVectorBytes);
    for (Index k = 0; k < kLanes; ++k) {
      Words r[4] = {};
      if (4 * k < count) {
        unroll<4>([&](auto i) IM2COL_LAMBDA { r[i] = row_of(first + 4 * k + i); });
        zip_bytes(r);
      }
      unroll<4>([&](auto j) IM2COL_LAMBDA { squares[j][k] = (Vec)r[j]; });
    }
    for (Index j = 0; j < min(ceil_div(columns, 4), 4); ++j) {
      Vec square[kLanes];
      unroll<kLanes>([&](auto k) IM2COL_LAMBDA { square[k] = squares[j][k]; });
      transpose(square);
      std::uint8_t* line = to + 4 * j * to_pitch + first;
      unroll<kLanes>([&](auto i) IM2COL_LAMBDA {
        if (zipped_byte(j, i) >= columns) return;
        store_bytes(line, as_bits(square[i]), count);
        __builtin_prefetch(line + 4 * kLineBytes, 1, 2);
        line += (zipped_byte(0, i + 1) - zipped_byte(0, i)) * to_pitch;
      });
    }
  }
}

auto rows_of(const std::uint8_t* first, Index pitch) {
  return [=](Index row) IM2COL_LAMBDA { return load_words(first + row * pitch); };
}

// Brings a block's levels to the output, which is dense. Reads past the ends of their rows.
void scatter_levels(const Job& job, const Block& block, const Panel& panel, Index filters,
                    const std::uint8_t* levels, const BlockStrides& from) {
  const View& out = job.output;
  for_each_output_run(job, block, from, [&](const OutputRun& run) {
    const std::uint8_t* source = levels + run.buffer;
    std::uint8_t* to = out.at<std::uint8_t>(run.tensor + panel.first * out.channel);
    if (job.schedule.lanes != Lanes::kPositions) {
      return transpose_bytes(rows_of(source, from.x), to, out.channel, run.count, filters);
    }
    for (Index i = 0; i < run.count; i += kVectorBytes) {
      const Index count = min(run.count - i, kVectorBytes);
      if (out.x != 1) {
        transpose_bytes(rows_of(source + i, from.channel), to + i * out.x, out.x, filters, count);
        continue;
      }
      for (Index filter = 0; filter < filters; ++filter)
        store_bytes(to + filter * out.channel + i,
                    (Bits)load_words(source + filter * from.channel + i), count);
    }
  });
}

}  // namespace
}  // namespace im2col
