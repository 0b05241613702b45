#include "engine/views.h"

#include <algorithm>
#include <array>

namespace im2col {
namespace {

struct Dimension {
  Index size;
  Index stride;
};
using Image = std::array<Dimension, 4>;

// Adds the batch and height dimensions that a tensor lacks, with the strides of `unsqueeze`.
Image as_image(Sizes sizes, Sizes strides, bool batched, Index spatial_rank) {
  const auto dim = [&](size_t i) { return Dimension{sizes[i], strides[i]}; };
  const auto unit_before = [](Dimension next) { return Dimension{1, next.size * next.stride}; };
  const Dimension channel = dim(batched), x = dim(sizes.size() - 1);
  return {batched ? dim(0) : unit_before(channel), channel,
          spatial_rank == 2 ? dim(sizes.size() - 2) : unit_before(x), x};
}

// Whether strides rise in the order channel, x, y, image. If only the image stride says so, the
// tensor could be in either format, and counts as channels-first.
bool looks_channels_last(const Image& t) {
  const auto& [image, channel, y, x] = t;
  const auto below = [](Dimension inner, Dimension outer) {
    return inner.size > 0 && inner.size * inner.stride <= outer.stride;
  };
  return channel.stride != 0 && image.size > 0 && below(channel, x) && below(x, y) &&
         below(y, image) && y.size * y.stride != channel.stride;
}

}  // namespace

std::vector<Index> contiguous_strides(Sizes sizes) {
  std::vector<Index> strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * max(sizes[i], 1);
  return strides;
}

std::vector<Index> output_strides(const Arguments& a, Sizes input_strides, Sizes weight_strides,
                                  Sizes output_sizes) {
  const Index rank = a.spatial_rank();
  if (a.channels_last || std::ranges::count(a.input, 0) > 0)
    return contiguous_strides(output_sizes);
  // aten makes a 1-D input contiguous first, so its strides count only if it already is.
  const Image input = as_image(a.input, input_strides, a.batched(), rank);
  const bool input_counts =
      rank == 2 || (input[1].size == 1 && (input[3].size == 1 || input[3].stride == 1) &&
                    (input[0].size == 1 || input[0].stride == input[3].size));
  if (!(input_counts && looks_channels_last(input)) &&
      !looks_channels_last(as_image(a.weight, weight_strides, true, rank))) {
    return contiguous_strides(output_sizes);
  }
  return channels_last_strides(a, output_sizes);
}

std::vector<Index> channels_last_strides(const Arguments& a, Sizes output_sizes) {
  std::vector<Index> sizes(output_sizes.begin(), output_sizes.end());
  std::rotate(sizes.begin() + a.channel_dim(), sizes.begin() + a.channel_dim() + 1, sizes.end());
  std::vector<Index> strides = contiguous_strides(sizes);
  std::rotate(strides.begin() + a.channel_dim(), strides.end() - 1, strides.end());
  return strides;
}

}  // namespace im2col
