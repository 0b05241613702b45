// An int8 depthwise layer, on a whole vector of channels at a time. Neighbouring taps are zipped
// into words, so that the dot product takes several at once. Channels stay in the order of
// `zipped_byte` until the levels are packed, which undoes it.
#pragma once

#include "kernels/word_staging.h"

namespace im2col {
namespace {

// Channels that fill at most half a vector are there twice, for two rows of outputs.
bool holds_two_rows(const Panel& panel, Index first) {
  return 2 * (panel.filters - first) <= kVectorBytes;
}

// The filter of the panel that each of a vector's sums belongs to.
Index filter_at(const Panel& panel, Index first, Index place) {
  const Index byte = zipped_byte(place / kLanes, place % kLanes);
  return first + (holds_two_rows(panel, first) ? byte % (kVectorBytes / 2) : byte);
}

// A slab is packed a vector of bytes at a time. Each has four vectors for every term, and the same
// of ones, for summing the inputs. Then come what the zero points add, and the weight's, negated.
void pack_byte_stencil(const Job& job, const Panel& panel) {
  const Geometry& g = job.geometry;
  const Quantization& q = *job.quantization;
  const WordWindow window(g, job.algorithm);
  const Index size = window.terms() * kVectorBytes;
  const std::uint32_t input_zero = dot_zero_point(q);
  auto* packed = reinterpret_cast<std::uint32_t*>(panel.packed);
  fill_matrix({panel.packed, 0, 1}, 1, job.schedule.packed_panel);
  for (Index first = 0; first < panel.filters;
       first += kVectorBytes, packed += window.rows() * kVectorBytes) {
    for (Index place = 0; place < kVectorBytes; ++place) {
      const Index local = filter_at(panel, first, place), group = panel.first + local;
      if (local >= panel.filters) continue;
      const std::int32_t zero = q.weight_zero_points ? q.weight_zero_points[group] : 0;
      const std::uint8_t* bytes = job.weight.at<std::uint8_t>(group * job.weight.image);
      std::uint32_t total = 0;
      for (Index y = 0; y < g.y.kernel; ++y) {
        for (Index x = 0; x < g.x.kernel; ++x) {
          const std::int32_t level = static_cast<std::int8_t>(
              bytes[y * job.weight.y + x * job.weight.x] ^ (q.weight_signed ? 0 : 0x80));
          const bool down = job.algorithm.words_down;
          const Index term =
              down ? y / kWordChannels * g.x.kernel + x : y * window.columns + x / kWordChannels;
          const int shift = (down ? y : x) % kWordChannels * kChannelBits;
          packed[term * kVectorBytes + place] |= (level & kChannelMask) << shift;
          packed[size + term * kVectorBytes + place] |= 1u << shift;
          total += level - zero;
        }
      }
      packed[2 * size + place] = -total * input_zero;
      packed[2 * size + kVectorBytes + place] = -zero;
    }
  }
}

// The first half of a vector, in the low half of each 128 bits.
constexpr int spread_halves(int lane) { return lane / 4 * 2 + lane % 2; }

class ByteStencilDriver {
 public:
  ByteStencilDriver(const Job& job, char* scratch)
      : zeros_(Words{} + (job.quantization->input_zero_point & 0xff) * 0x01010101u),
        job_(job),
        g_(job.geometry),
        q_(*job.quantization),
        s_(job.schedule),
        scratch_(scratch),
        window_(g_, job.algorithm),
        line_(window_.items(s_.stencil_run) * kVectorBytes) {
    const View& in = job.input;
    input_end_ = in.at<std::uint8_t>((g_.batch - 1) * in.image +
                                     (g_.groups / job.input_repeats - 1) * in.channel +
                                     (g_.y.input - 1) * in.y + (g_.x.input - 1) * in.x + 1);
    Index* offset = buffer<Index>(scratch, s_.workspace.depth_offsets);
    for (Index line = 0; line < window_.lines; ++line) {
      for (Index column = 0; column < window_.columns; ++column)
        *offset++ = line * line_ + column * window_.column_items * kVectorBytes;
    }
  }

  void stage(const Block&) {}

  void compute(const Block& block, const Panel& panel) {
    zip_parameters(panel);
    const bool in_place = job_.output.channel == 1;
    const BlockStrides rows = block.output_rows(kVectorBytes);
    const View out = in_place ? job_.output.moved(first_output(job_, block, panel))
                              : View{buffer(scratch_, s_.workspace.result),
                                     Dtype::kByte,
                                     rows.image,
                                     1,
                                     rows.y_band,
                                     rows.x};
    const Index run = even_piece(block.x.tiles, s_.stencil_run);
    for (Index image = 0; image < block.images; ++image) {
      const View in =
          s_.gathers ? gather_bytes(block, block.image + image)
                     : job_.input.moved((block.image + image) * job_.input.image + block.group);
      for (Index y = 0; y < block.y.tiles; ++y) {
        for (Index x = 0; x < block.x.tiles; x += run) {
          const Index count = min(block.x.tiles - x, run);
          for (Index first = 0; first < block.groups; first += kVectorBytes) {
            const bool pairs = holds_two_rows(panel, first);
            if (pairs && y % 2 == 1) continue;
            const bool has_two = pairs && y + 1 < block.y.tiles;
            const Index top = block.y.inputs.first + y * g_.y.stride,
                        left = block.x.inputs.first + x * g_.x.stride;
            has_two ? zip_lines<2>(in.moved(first), top, left, window_.items(count))
                    : zip_lines<1>(in.moved(first), top, left, window_.items(count));
            sum_run(panel, first,
                    out.at<std::uint8_t>(image * out.image + y * out.y + x * out.x + first), out.x,
                    has_two * out.y, count);
          }
        }
      }
    }
    if (!in_place) scatter_levels(job_, block, panel, block.groups, out.at<std::uint8_t>(), rows);
  }

 private:
  // A whole vector, or as much of one as lies in the input tensor.
  IM2COL_INLINE Words load_input(const std::uint8_t* from) const {
    if (input_end_ - from >= kVectorBytes) [[likely]]
      return load_words(from);
    Words words{};
    __builtin_memcpy(&words, from, input_end_ - from);
    return words;
  }

  // The part of one image that a block reads, with a vector of channels for each position.
  View gather_bytes(const Block& block, Index image) const {
    const View& in = job_.input;
    const Lattice &y = block.y.inputs, &x = block.x.inputs;
    const Index top = max(y.first, 0), left = max(x.first, 0), repeats = job_.input_repeats;
    Index height = min(y.first + y.run, g_.y.input) - top,
          width = max(min(x.first + x.run, g_.x.input) - left, 0);
    const View staged{buffer(scratch_, s_.workspace.staged),
                      Dtype::kByte,
                      0,
                      1,
                      width * kVectorBytes,
                      kVectorBytes};
    if (in.y == width * in.x && height > 0) width *= std::exchange(height, 1);
    Index channels[kVectorBytes];
    for (Index i = 0; i < kVectorBytes; ++i) {
      const Index group = block.group + min(i, block.groups - 1);
      channels[i] = (repeats == 1 ? group : group / repeats) * in.channel;
    }
    for (Index row = 0; row < height; ++row) {
      const auto* from = in.at<std::uint8_t>(image * in.image + (top + row) * in.y + left * in.x);
      auto* to = staged.at<std::uint8_t>(row * staged.y);
      for (Index i = 0, done; i < width;
           i += done, from += done * in.x, to += done * kVectorBytes) {
        done = in.x == 1 ? min(width - i, kVectorBytes) : 1;
        if (in.x == 1) {
          transpose_bytes([&](Index c) IM2COL_LAMBDA { return load_input(from + channels[c]); }, to,
                          kVectorBytes, block.groups, done);
        } else if (in.channel == 1 && repeats == 2) {
          const Words bytes = load_input(from + channels[0]),
                      halves = shuffle<spread_halves>(bytes, bytes);
          store(reinterpret_cast<float*>(to), (Vec)zip<std::uint8_t, 0>(halves, halves));
        } else {
          for (Index c = 0; c < block.groups; ++c) to[c] = from[channels[c]];
        }
      }
    }
    return staged.moved(-top * staged.y - left * staged.x);
  }

  void zip_parameters(const Panel& panel) const {
    float* plain = buffer(scratch_, s_.workspace.shift);
    const auto zip_values = [&](const void* values, float* to) {
      load_for_filters(job_, {.data = values, .channel = 1}, panel.first, panel.filters, plain);
      for (Index first = 0; first < panel.filters; first += kVectorBytes) {
        for (Index place = 0; place < kVectorBytes; place += 4)
          __builtin_memcpy(to + first + place, plain + filter_at(panel, first, place),
                           4 * sizeof(float));
      }
    };
    zip_values(q_.scales, buffer(scratch_, s_.workspace.scale));
    zip_values(q_.bias, buffer(scratch_, s_.workspace.bias));
  }

  // The words for a run of outputs whose first window starts at this row and column of `in`.
  template <int kRows>
  [[gnu::noinline]] void zip_lines(const View& in, Index top, Index left, Index items) const {
    const bool down = job_.algorithm.words_down;
    const Index step = window_.step, width = g_.x.input,
                last_tap = (down ? g_.y.kernel : g_.x.kernel) - 1;
    const Index next_row = g_.y.input > 1 ? kRows * g_.y.stride * in.y : items * step * in.x;
    const Index tap_columns = down ? 0 : g_.x.dilation;
    const Words flips = Words{} + input_flip(q_) * 0x01010101u;
    // Between these, every tap is inside the row.
    const Index begin = clamp(ceil_div(-left, step), 0, items);
    const Index inside =
        clamp(ceil_div(width - left - min(kWordChannels - 1, last_tap) * tap_columns, step), begin,
              items);
    for (Index line = 0; line < window_.lines; ++line) {
      constexpr int kSources = kRows * kWordChannels;
      const std::uint8_t* from[kSources];
      Index steps[kSources], columns[kSources], end = inside;
      unroll<kSources>([&](auto i) IM2COL_LAMBDA {
        const Index tap = min(down * line * kWordChannels + i % kWordChannels, last_tap),
                    row =
                        top + i / kWordChannels * g_.y.stride + (down ? tap : line) * g_.y.dilation;
        const bool is_real = row >= 0 && row < g_.y.input;
        columns[i] = left + tap * tap_columns;
        steps[i] = is_real ? step * in.x : 0;
        from[i] = is_real ? in.at<std::uint8_t>(row * in.y + columns[i] * in.x)
                          : reinterpret_cast<const std::uint8_t*>(&zeros_);
        while (is_real && !s_.gathers && end > begin &&
               input_end_ - (from[i] + (end - 1) * steps[i]) < kVectorBytes)
          --end;
      });
      float* to = buffer(scratch_, s_.workspace.matrix) + line * line_;
      const auto zip_items = [&](Index first, Index stop, auto bytes_of) IM2COL_LAMBDA {
        for (Index item = first; item < stop; ++item, to += kVectorBytes) {
          Words v[4] = {};
          unroll<kWordChannels>([&](auto i) IM2COL_LAMBDA {
            Words bytes = bytes_of(i, item);
            if constexpr (kRows == 2)
              bytes = shuffle<alternate<kLanes / 2, 0>>(bytes, bytes_of(i + kWordChannels, item));
            v[i * 4 / kWordChannels] = flips ^ bytes;  // which also stops gcc from loading it twice
            if (i == 1 || i == 2) __builtin_prefetch(from[i] + next_row, 0, 2);
          });
          unroll<kSources>([&](auto i) IM2COL_LAMBDA { from[i] += steps[i]; });
          zip_bytes(v);
          unroll<4>([&](auto j) IM2COL_LAMBDA { store(to + j * kLanes, (Vec)v[j]); });
        }
      };

      const auto plain = [&](int i, Index) IM2COL_LAMBDA { return load_words(from[i]); };
      const auto checked = [&](int i, Index item) IM2COL_LAMBDA {
        const Index column = columns[i] + item * step;
        const bool is_padding = column < 0 || column >= width ||
                                from[i] == reinterpret_cast<const std::uint8_t*>(&zeros_);
        return is_padding ? zeros_ : s_.gathers ? load_words(from[i]) : load_input(from[i]);
      };
      zip_items(0, begin, checked);
      zip_items(begin, end, plain);
      zip_items(end, items, checked);
    }
  }

  // The second half of each vector goes `second_row` further on, unless that is 0.
  [[gnu::noinline]] void sum_run(const Panel& panel, Index first, std::uint8_t* to, Index pitch,
                                 Index second_row, Index count) const {
    const Index terms = window_.terms(), groups = min(panel.filters - first, kVectorBytes),
                step = window_.output_items * kVectorBytes;
    const Index* offsets = buffer<Index>(scratch_, s_.workspace.depth_offsets);
    const float *weights = panel.packed + first * window_.rows(),
                *constants = weights + 2 * terms * kVectorBytes;
    const float *words = buffer(scratch_, s_.workspace.matrix),
                *biases = buffer(scratch_, s_.workspace.bias) + first,
                *scales = buffer(scratch_, s_.workspace.scale) + first;
    const bool sums_inputs = q_.weight_zero_points != nullptr;
    const Requantizer requantize(q_);
    const auto tile = [&]<int kOutputs>(std::integral_constant<int, kOutputs>) IM2COL_LAMBDA {
      Bits sums[kOutputs][4] = {};
      const auto add_products = [&](const float* factors) IM2COL_LAMBDA {
        const Index* offset = offsets;
        do {
          const float* inputs = words + *offset;
          Bits factor[4];
          unroll<4>([&](auto j) IM2COL_LAMBDA { factor[j] = as_bits(load(factors + j * kLanes)); });
          unroll<kOutputs>([&](auto i) IM2COL_LAMBDA {
            keep_in_register(inputs);
            unroll<4>([&](auto j) IM2COL_LAMBDA {
              sums[i][j] = dot(sums[i][j], as_bits(load(inputs + j * kLanes)), factor[j]);
            });
            inputs += step;
          });
          factors += kVectorBytes;
        } while (++offset < offsets + terms);
      };
      const auto start = [&](int j) IM2COL_LAMBDA {
        return (Words)load(biases + j * kLanes) + (Words)load(constants + j * kLanes);
      };
      if (sums_inputs) {
        add_products(weights + terms * kVectorBytes);
        unroll<4 * kOutputs>([&](auto n) IM2COL_LAMBDA {
          Bits& sum = sums[n / 4][n % 4];
          sum = (Bits)((Words)sum * (Words)load(constants + kVectorBytes + n % 4 * kLanes) +
                       start(n % 4));
        });
      } else {
        unroll<4 * kOutputs>([&](auto n)
                                 IM2COL_LAMBDA { sums[n / 4][n % 4] = (Bits)start(n % 4); });
      }
      add_products(weights);
      Vec factors[4];
      unroll<4>([&](auto j) IM2COL_LAMBDA { factors[j] = load(scales + j * kLanes); });
      unroll<kOutputs>([&](auto i) IM2COL_LAMBDA {
        Bits rounded[4];
        unroll<4>([&](auto j) IM2COL_LAMBDA {
          rounded[j] = requantize.round((Words)sums[i][j], factors[j]);
        });
        const Bits bytes = requantize.levels(rounded);
        touch(to);
        store_bytes(to, bytes, groups);
        if (second_row != 0)
          store_bytes(to + second_row, shuffle<alternate<kLanes / 2, 1>>(bytes, bytes), groups);
        to += pitch;
      });
      words += kOutputs * step, count -= kOutputs;
    };
    constexpr int kTile = kAccumulators / 6;
    while (count >= kTile) tile(std::integral_constant<int, kTile>{});
    while (count > 0) tile(std::integral_constant<int, 1>{});
  }

  Words zeros_;  // the bytes that stand for padding
  const Job& job_;
  const Geometry& g_;
  const Quantization& q_;
  const Schedule& s_;
  char* scratch_;
  WordWindow window_;
  Index line_;  // words between the lines of a run

  const std::uint8_t* input_end_;
};

}  // namespace
}  // namespace im2col
