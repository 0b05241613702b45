// From tensors' sizes and strides to the kernels' 4-D views, and the strides of a new output.
#pragma once

#include <vector>

#include "kernels/job.h"

namespace im2col {

// For the input or the output.
template <class T>
View<T> activation_view(T* data, Sizes strides, const Arguments& a) {
  const Index y = a.first_spatial_dim(), x = y + a.spatial_rank() - 1;
  return {data, a.batched() ? strides[0] : 0, strides[a.channel_dim()], x > y ? strides[y] : 0,
          strides[x]};
}

inline View<const float> weight_view(const float* data, Sizes strides) {
  return {data, strides[0], strides[1], strides.size() == 4 ? strides[2] : 0, strides.back()};
}

std::vector<Index> contiguous_strides(Sizes sizes);

// The memory format that aten's convolution gives. The fake kernel has the same rule.
std::vector<Index> output_strides(const Arguments& arguments, Sizes input_strides,
                                  Sizes weight_strides, Sizes output_sizes);

}  // namespace im2col
