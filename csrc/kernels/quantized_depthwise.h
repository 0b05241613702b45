// An int8 depthwise layer, through the float stencil. A stencil has at most 256 terms, each within
// 255 x 255, so float32 holds every sum exactly.
#pragma once

#include "kernels/depthwise.h"
#include "kernels/levels.h"

namespace im2col {
namespace {

// A byte that is read as its value.
template <class T>
struct Level {
  T value;
};

template <class T>
IM2COL_INLINE Vec load_first(const Level<T>* from, Index count) {
  const Bits bits = as_bits(load_first(reinterpret_cast<const std::uint8_t*>(from), count));
  return __builtin_convertvector(std::is_signed_v<T> ? (bits ^ 0x80) - 0x80 : bits, Vec);
}

template <class T>
struct LevelReader : FloatReader<Level<T>> {
  float zero_point;

  void pad(Matrix<float> to, Index positions) const {
    fill_matrix(to, positions, this->channels, zero_point);
  }
};

// The weights less their zero points. After them comes what the input's zero point adds to a sum,
// negated.
void pack_level_panel(const Job& job, char*, Index group, const Panel& panel) {
  const Quantization& q = *job.quantization;
  const Schedule& s = job.schedule;
  const Index taps = job.geometry.taps(), groups = min(s.slab_groups, job.geometry.groups - group);
  const bool by_group = s.lanes == Lanes::kGroups;
  fill_matrix({panel.packed, 0, 1}, 1, s.packed_panel);
  for (Index i = 0; i < groups; ++i) {
    const std::int32_t zero_point = q.weight_zero_points ? q.weight_zero_points[group + i] : 0;
    std::int32_t total = 0;
    for (Index tap = 0; tap < taps; ++tap) {
      const std::uint8_t byte =
          *job.weight.at<std::uint8_t>((group + i) * job.weight.image + tap_offset(job, tap));
      const std::int32_t weight =
          static_cast<std::int8_t>(byte ^ (q.weight_signed ? 0 : 0x80)) - zero_point;
      panel.packed[by_group ? tap * s.slab_groups + i : i * taps + tap] =
          static_cast<float>(weight);
      total += weight;
    }
    panel.packed[taps * s.slab_groups + i] = static_cast<float>(-total * q.input_zero_point);
  }
}

class QuantizedDepthwiseDriver : DepthwiseDriver {
 public:
  using DepthwiseDriver::DepthwiseDriver;

  void stage(const Block& block) {
    if (!s_.gathers) return void(input_ = input_in_place(job_, block));
    job_.quantization->input_signed ? gather_levels<std::int8_t>(block)
                                    : gather_levels<std::uint8_t>(block);
  }

  void compute(const Block& block, const Panel& panel) {
    const Quantization& q = *job_.quantization;
    const View& out = job_.output;
    float *scales = buffer(scratch_, s_.workspace.scale),
          *biases = buffer(scratch_, s_.workspace.bias);
    load_for_filters(job_, {.data = q.scales, .channel = 1}, block.group, block.groups, scales);
    load_for_filters(job_, {.data = q.bias, .channel = 1}, block.group, block.groups, biases);
    const auto to_levels = [requantize = Requantizer(q)](Vec sums, Vec bias,
                                                         Vec scale) IM2COL_LAMBDA {
      return as_floats(
          requantize((Words) __builtin_convertvector(sums, Bits) + (Words)bias, scale));
    };
    const float* zero_sums = panel.packed + g_.taps() * s_.slab_groups;
    std::uint8_t* output = out.at<std::uint8_t>(first_output(job_, block, panel));

    const auto slide_over = [&]<class T>(Level<T> zero) {
      Level<T> zeros[kLanes];
      for (Level<T>& level : zeros) level = zero;
      slide(block, panel.packed, zero_sums, output,
            {.image = out.image, .y_band = out.y, .x = out.x}, zeros,
            [=](auto& sums, Index group, Index offset, Index pitch, Index lanes) IM2COL_LAMBDA {
              unroll<sizeof sums / sizeof(Vec)>([&](auto i) IM2COL_LAMBDA {
                store_first(output + offset + i * pitch,
                            to_levels(sums[i][0], load(biases + group), load(scales + group)),
                            lanes);
              });
            });
    };
    if (!s_.gathers) {
      return q.input_signed ? slide_over(Level<std::int8_t>{std::int8_t(q.input_zero_point)})
                            : slide_over(Level<std::uint8_t>{std::uint8_t(q.input_zero_point)});
    }

    float* sums = buffer(scratch_, s_.workspace.result);
    const BlockStrides strides = result_strides(block);
    run(block, panel.packed, zero_sums, sums, strides);
    const Index lines = by_group_ ? block.outputs() : block.groups,
                length = by_group_ ? block.groups : block.outputs();
    const auto requantize = [=, pitch = s_.result_pitch, by_group = by_group_]<class T>(
                                T* to, Index to_pitch) {
      for (Index line = 0; line < lines; ++line, to += to_pitch) {
        const auto convert = [&](auto for_group) IM2COL_LAMBDA {
          const auto levels = [&](Index i) IM2COL_LAMBDA {
            return to_levels(load(sums + line * pitch + i), for_group(biases, i),
                             for_group(scales, i));
          };
          Index i = 0;
          for (; i + kLanes <= length; i += kLanes) store(to + i, levels(i));
          if (i < length) store_first(to + i, levels(i), length - i);
        };
        by_group ? convert([](const float* values, Index i) { return load(values + i); })
                 : convert([&](const float* values, Index) {
                     return (Vec)(Bits{} + __builtin_bit_cast(std::int32_t, values[line]));
                   });
      }
    };
    if (outputs_are_one_run(job_, block) && (by_group_ ? out.channel : out.x) == 1)
      return requantize(output, by_group_ ? out.x : out.channel);
    requantize(sums, s_.result_pitch);
    scatter(job_, block, panel, block.groups, sums, strides);
  }

 private:
  template <class T>
  void gather_levels(const Block& block) {
    float* staged = buffer(scratch_, s_.workspace.staged);
    const auto zero_point = static_cast<float>(job_.quantization->input_zero_point);
    gather(job_, block,
           LevelReader<T>{{job_.input.at<Level<T>>(first_input(job_, block)), block.groups},
                          zero_point},
           staged);
    input_ = staged;
  }
};

}  // namespace
}  // namespace im2col
