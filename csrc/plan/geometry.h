// The shape of one convolution, and the checks that user arguments pass to become one.
#pragma once

#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "plan/arithmetic.h"

namespace im2col {

enum class Dtype { kFloat32, kFloat64, kBfloat16, kFloat16, kByte };

IM2COL_INLINE constexpr Index bytes_of(Dtype dtype) {
  return dtype == Dtype::kFloat64   ? 8
         : dtype == Dtype::kFloat32 ? 4
         : dtype == Dtype::kByte    ? 1
                                    : 2;
}

enum class PaddingMode { kZeros, kReflect, kReplicate, kCircular };

struct Axis {
  Index input = 1;
  Index kernel = 1;
  Index stride = 1;
  Index dilation = 1;
  Index pad_before = 0;
  Index pad_after = 0;
  Index output = 1;
  Index phases = 1;  // neighbouring outputs of a transposed convolution that each position makes

  IM2COL_INLINE bool padded() const { return pad_before + pad_after > 0; }
  // The positions after the last window.
  IM2COL_INLINE Index unread() const {
    return input + pad_before + pad_after - (kernel - 1) * dilation - 1 - (output - 1) * stride;
  }
  // Whether a stencil should run it as `dilation` undilated axes, whose windows share their loads.
  IM2COL_INLINE bool interleaves() const {
    return stride == 1 && dilation > 1 && dilation <= 16 && output >= 4 * dilation;
  }
  IM2COL_INLINE bool pointwise() const { return kernel == 1 && stride == 1 && !padded(); }
  bool operator==(const Axis&) const = default;
};

// A 1-D convolution has the default `y`.
struct Geometry {
  Index batch = 1;
  Index groups = 1;
  Index channels = 1;  // input channels per group
  Index filters = 1;   // output channels per group, times the phases of both axes
  Axis y;
  Axis x;
  PaddingMode padding_mode = PaddingMode::kZeros;
  bool shares_words = false;    // each of `channels` is a word of several int8 channels
  bool spare_channels = false;  // and the last word of a group is not full
  // A part of a transposed convolution: its weight has the filters inside the channels.
  bool transposed = false;

  IM2COL_INLINE Index phases() const { return y.phases * x.phases; }

  IM2COL_INLINE bool depthwise() const { return channels == 1 && filters == 1 && !shares_words; }
  IM2COL_INLINE bool plain_3x3() const {
    return y.kernel == 3 && x.kernel == 3 && y.dilation * x.dilation == 1 && y.stride == x.stride &&
           x.stride <= 2;
  }
  IM2COL_INLINE bool slides_3x3() const {
    return plain_3x3() || (y.kernel == 3 && x.kernel == 3 && y.interleaves() && x.interleaves());
  }
  IM2COL_INLINE Index taps() const { return y.kernel * x.kernel; }
  IM2COL_INLINE Index depth() const { return channels * taps(); }
  IM2COL_INLINE Index positions() const { return batch * y.output * x.output; }
  IM2COL_INLINE Index inputs_per_output() const {
    return min(y.stride, y.kernel) * min(x.stride, x.kernel);
  }
  bool operator==(const Geometry&) const = default;
};

using Sizes = std::span<const Index>;

// A call as the user made it.
struct Arguments {
  Sizes input;
  Sizes weight;
  std::optional<Sizes> bias;
  Sizes stride;   // one for each spatial dimension
  Sizes padding;  // before and after, for each spatial dimension
  Sizes dilation;
  Index groups = 1;
  Index padding_mode = 0;
  bool channels_last = false;  // the order of the input's dimensions, not its strides
  Sizes output_padding;        // empty unless the convolution is transposed

  bool transposed() const { return !output_padding.empty(); }
  Index spatial_rank() const { return std::ssize(stride); }
  bool batched() const { return std::ssize(input) == spatial_rank() + 2; }
  Index channel_dim() const { return channels_last ? std::ssize(input) - 1 : batched(); }
  Index first_spatial_dim() const { return batched() + !channels_last; }
};

// Throws std::runtime_error, naming the argument and its value, if the call makes no sense.
// A transposed convolution's axes hold its own arguments, until `split_transposed` replaces them.
Geometry validate(const Arguments& arguments);

std::vector<Index> output_sizes(const Arguments& arguments, const Geometry& geometry);

std::ostream& operator<<(std::ostream& stream, Sizes sizes);

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) [[likely]] {
    return;
  }
  std::ostringstream stream;
  (stream << ... << message);
  throw std::runtime_error(stream.str());
}

}  // namespace im2col
