// The pipeline in int8. With x and w as the GEMM reads them, and n terms in the sum,
//   sum((x - x0)(w - w0)) = sum(x w) - sum(x0 w) - w0 (sum(x) - n x0).
// The second sum is made while packing. The third is one more GEMM, against ones.
#pragma once

#include "kernels/driving.h"
#include "kernels/filter_lanes.h"
#include "kernels/pack_int8.h"

namespace im2col {
namespace {

class QuantizedDriver {
 public:
  QuantizedDriver(const Job& job, char* scratch)
      : job_(job),
        q_(*job.quantization),
        s_(job.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        lanewise_(s_.lanes == Lanes::kGroups) {
    fill_input_offsets(job, buffer<Index>(scratch, w_.depth_offsets));
  }

  void stage(const Block& block) {
    if (block.group != padding_group_) {
      fill_padding_words(job_, block.group, block.groups, buffer(scratch_, w_.padding));
      padding_group_ = block.group;
    }
    q_.of_floats ? gather_words<float>(block) : gather_words<std::uint8_t>(block);
    fill_window_offsets(job_, block, buffer<Index>(scratch_, w_.row_offsets));
    if (q_.weight_zero_points != nullptr) sum_inputs(block);
  }

  void compute(const Block& block, const Panel& panel) {
    const Index pitch = s_.result_pitch, rows = block.outputs();
    const float* padding_sums = panel.packed + job_.geometry.depth() * s_.panel_filters;
    float* result = buffer(scratch_, w_.result);
    start_sums(panel, padding_sums);
    const bool is_one_run = !q_.of_floats && outputs_are_one_run(job_, block);
    if (is_one_run && job_.output.channel == 1) {
      std::uint8_t* output = job_.output.at<std::uint8_t>(first_output(job_, block, panel));
      return multiply_in_chunks(block, panel, [&](Index first, Index count) {
        requantize(panel, first, count, output + first * job_.output.x, job_.output.x);
      });
    }
    if (is_one_run && job_.output.x == 1 && rows >= kMinJoinedRows) {
      multiply_in_chunks(block, panel, [&](Index first, Index count) {
        requantize(panel, first, count, result, pitch);
        join_positions(panel, count, buffer(scratch_, w_.joined) + first / 4 * pitch);
      });
      return scatter_joined(block, panel);
    }
    multiply_plain(job_, scratch_, panel, panel.packed, product(block, result));
    if (q_.of_floats) {
      dequantize(panel, padding_sums + s_.panel_filters, rows, result);
      return deliver(job_, scratch_, block, panel, panel.filters, result, block.output_rows(pitch));
    }
    requantize(panel, 0, rows, result, pitch);
    scatter(job_, block, panel, panel.filters, result, block.output_rows(pitch));
  }

 private:
  static constexpr Index kMinJoinedRows = 24;
  // Short sums are finished a few rows at a time, while they are still in L1.
  static constexpr Index kChunkRows = 48, kMaxChunkedDepth = 96;

  template <class Finish>
  void multiply_in_chunks(const Block& block, const Panel& panel, Finish finish) const {
    Product p = product(block, buffer(scratch_, w_.result));
    const Index rows = p.rows, chunk = job_.geometry.depth() > kMaxChunkedDepth ? rows : kChunkRows;
    for (Index first = 0; first < rows; first += chunk, p.a_rows += p.rows) {
      p.rows = min(rows - first, chunk);
      multiply_plain(job_, scratch_, panel, panel.packed, p);
      finish(first, p.rows);
    }
  }

  // Four positions in each word leave a quarter as much to transpose.
  void join_positions(const Panel& panel, Index rows, float* to) const {
    const Index pitch = s_.result_pitch, columns = panel.filters;
    const float* levels = buffer(scratch_, w_.result);
    for (Index row = 0; row < rows; row += 4, to += pitch) {
      for (Index i = 0; i < columns; i += kLanes) {
        Words joined{};
        unroll<4>([&](auto byte) IM2COL_LAMBDA {
          joined |= ((Words)load(levels + min(row + byte, rows - 1) * pitch + i) & 0xff)
                    << 8 * byte;
        });
        store(to + i, (Vec)joined);
      }
    }
  }

  void scatter_joined(const Block& block, const Panel& panel) const {
    const Index rows = block.outputs(), words = ceil_div(rows, 4),
                line_pitch = round_up(words, kLanes);
    float* lines = buffer(scratch_, w_.result);
    std::uint8_t* output = job_.output.at<std::uint8_t>(first_output(job_, block, panel));
    const Index stride = job_.output.channel;
    for (Index first = 0; first < panel.filters; first += kLanes) {
      const Index count = min(panel.filters - first, kLanes);
      copy_matrix({buffer(scratch_, w_.joined) + first, s_.result_pitch, 1}, {lines, 1, line_pitch},
                  words, count);
      for (Index i = 0; i < count; ++i, output += stride) {
        __builtin_memcpy(output, lines + i * line_pitch, rows);
      }
    }
  }

  template <class T>
  void gather_words(const Block& block) const {
    const float* padding = buffer(scratch_, w_.padding);
    float* staged = buffer(scratch_, w_.staged);
    if (lanewise_) return gather(job_, block, WordReader<T, 1>(job_, block, padding), staged);
    gather(job_, block, WordReader<T, kWordChannels>(job_, block, padding), staged);
  }

  Product product(const Block& block, float* sums) const {
    return {.kernels = panel_kernels<Int8Math>(s_),
            .rows = block.outputs(),
            .a = buffer(scratch_, w_.staged),
            .a_rows = buffer<Index>(scratch_, w_.row_offsets),
            .c = sums,
            .c_pitch = s_.result_pitch};
  }

  void sum_inputs(const Block& block) const {
    float ones[kPanelFloats];
    for (float& one : ones) one = as_float(kWordChannels == 4 ? 0x01010101 : 0x00010001);
    Product p = product(block, buffer(scratch_, w_.input_sums));
    p.columns = lanewise_ ? round_up(block.groups, kLanes) : kLanes;
    p.depth = job_.geometry.depth();
    p.a_depth = buffer<Index>(scratch_, w_.depth_offsets);
    p.b = p.prefetch = ones;
    multiply_block(p);
  }

  // Lanes [first, first + kLanes) of one of the arrays that have a value for each filter.
  template <class T>
  static Vec for_filters(const T* values, const Panel& panel, Index first) {
    if (values == nullptr) return Vec{};
    return load_first(reinterpret_cast<const float*>(values) + panel.first + first,
                      min(panel.filters - first, kLanes));
  }

  // All the terms that do not depend on the position.
  void start_sums(const Panel& panel, const float* padding_sums) const {
    const std::int32_t shift = kSignedInput ? -128 : 128;
    const std::uint32_t zero_point = q_.input_zero_point + (input_flip(q_) ? shift : 0);
    const std::uint32_t zeros_sum = zero_point * (job_.int8_channels * job_.geometry.taps());
    for (Index i = 0; i < panel.filters; i += kLanes) {
      const Words start = (Words)for_filters(q_.bias, panel, i) - (Words)load(padding_sums + i) +
                          (Words)for_filters(q_.weight_zero_points, panel, i) * zeros_sum;
      store(buffer(scratch_, w_.bias) + i, (Vec)start);
    }
  }

  void dequantize(const Panel& panel, const float* scales, Index rows, float* sums) const {
    const float* bias = load_bias(job_, scratch_, panel.first, panel.filters);
    const Index pitch = s_.result_pitch, columns = panel.filters;
    for (; rows > 0; --rows, sums += pitch) {
      for (Index i = 0; i < columns; i += kLanes) {
        store(sums + i, fma(to_floats((Words)load(sums + i)), load(scales + i), load(bias + i)));
      }
    }
  }

  template <class T>
  void requantize(const Panel& panel, Index first_row, Index rows, T* to, Index to_pitch) const {
    const float* sums = buffer(scratch_, w_.result);
    Vec scales[kPanelVectors];
    Words zero_points[kPanelVectors];
    for (Index v = 0; v < panel.vectors(); ++v) {
      scales[v] = for_filters(q_.scales, panel, v * kLanes);
      zero_points[v] = (Words)for_filters(q_.weight_zero_points, panel, v * kLanes);
    }
    const Quantization q = q_;
    const Index pitch = s_.result_pitch, columns = panel.filters,
                sums_step = lanewise_ ? kLanes : 0;
    const float* input_sums = buffer(scratch_, w_.input_sums) + first_row * pitch;
    const auto convert = [&](auto has_zero_points) {
      for (; rows > 0; --rows, sums += pitch, input_sums += pitch, to += to_pitch) {
        unroll<kPanelVectors>([&](auto v) IM2COL_LAMBDA {
          const Index count = columns - v * kLanes;
          if (count <= 0) return;
          Words sum = (Words)load(sums + v * kLanes);
          if (has_zero_points) sum -= zero_points[v] * (Words)load(input_sums + v * sums_step);
          const Vec levels = to_levels(sum, scales[v], q);
          count >= kLanes ? store(to + v * kLanes, levels)
                          : store_first(to + v * kLanes, levels, count);
        });
      }
    };
    q.weight_zero_points != nullptr ? convert(std::true_type{}) : convert(std::false_type{});
  }

  const Job& job_;
  const Quantization& q_;
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  bool lanewise_;
  Index padding_group_ = -1;
};

constexpr Kernels kInt8Kernels{pack<pack_int8_panel>, drive<QuantizedDriver>, spin<Int8Math>,
                               kWordChannels};

}  // namespace
}  // namespace im2col
