// From tensors' sizes and strides to the kernels' 4-D views, and the strides of a new output.
#pragma once

#include <vector>

#include "kernels/job.h"

namespace im2col {

// For the input or the output.
inline View activation_view(const void* data, Dtype dtype, Sizes strides, const Arguments& a) {
  const Index y = a.first_spatial_dim(), x = y + a.spatial_rank() - 1;
  return {data,
          dtype,
          a.batched() ? strides[0] : 0,
          strides[a.channel_dim()],
          x > y ? strides[y] : 0,
          strides[x]};
}

// The problem's geometry must be set already.
inline void set_weight(Problem& p, const void* data, Dtype dtype, Sizes strides) {
  const Geometry& g = p.geometry;
  p.weight = {data,
              dtype,
              strides[g.transposed],
              strides[!g.transposed],
              strides.size() == 4 ? strides[2] : 0,
              strides.back()};
  p.weight_group = (g.transposed ? g.channels : g.filters) * strides[0];
}

std::vector<Index> contiguous_strides(Sizes sizes);

std::vector<Index> channels_last_strides(const Arguments& arguments, Sizes sizes);

// The memory format that aten's convolution gives. The fake kernel has the same rule.
std::vector<Index> output_strides(const Arguments& arguments, Sizes input_strides,
                                  Sizes weight_strides, Sizes output_sizes);

}  // namespace im2col
