#include "plan/geometry.h"

#include <algorithm>

namespace im2col {
namespace {

// No length or element count may pass this, which leaves the planner's products room in 64 bits.
constexpr Index kMaxSize = Index{1} << 48;

bool at_least(Sizes sizes, Index bound) {
  return std::ranges::all_of(sizes, [=](Index size) { return size >= bound; });
}

bool product_fits(Sizes sizes) {
  double product = 1;
  for (Index size : sizes) product *= static_cast<double>(max(size, 1));
  return product <= kMaxSize;
}

void check_options(const Arguments& a) {
  const Index rank = a.spatial_rank();
  require(rank == 1 || rank == 2, "stride must have 1 or 2 values, got ", a.stride);
  require(std::ssize(a.dilation) == rank, "dilation must have ", rank, " values, got ", a.dilation);
  require(std::ssize(a.padding) == 2 * rank, "padding must have ", 2 * rank,
          " values (before and after each dimension), got ", a.padding);
  require(at_least(a.stride, 1), "stride must be at least 1, got ", a.stride);
  require(at_least(a.dilation, 1), "dilation must be at least 1, got ", a.dilation);
  require(at_least(a.padding, 0), "padding must not be negative, got ", a.padding);
  if (a.transposed()) {
    require(std::ssize(a.output_padding) == rank, "output_padding must have ", rank,
            " values, got ", a.output_padding);
    for (Index dim = 0; dim < rank; ++dim) {
      require(
          a.output_padding[dim] >= 0 && a.output_padding[dim] < max(a.stride[dim], a.dilation[dim]),
          "output_padding must be at least 0, and smaller than stride ", a.stride, " or dilation ",
          a.dilation, ", got ", a.output_padding);
    }
    require(a.padding_mode == 0, "padding_mode of a transposed convolution must be zeros, got ",
            a.padding_mode);
  }
  require(a.groups >= 1, "groups must be at least 1, got ", a.groups);
  require(a.padding_mode >= 0 && a.padding_mode <= static_cast<Index>(PaddingMode::kCircular),
          "padding_mode is unknown: ", a.padding_mode);
}

void check_shapes(const Arguments& a) {
  const Index rank = a.spatial_rank();
  require(a.batched() || std::ssize(a.input) == rank + 1, "input of conv", rank, "d must be ",
          rank + 1, "D (unbatched) or ", rank + 2, "D (batched), got shape ", a.input);
  require(std::ssize(a.weight) == rank + 2, "weight of conv", rank, "d must be ", rank + 2,
          "D, got shape ", a.weight);
  require(at_least(a.input, 0), "input must not have a negative size, got shape ", a.input);
  require(a.weight[0] >= 1 && a.weight[1] >= a.transposed() && at_least(a.weight.subspan(2), 1),
          "weight must have channels and a kernel of at least 1, got shape ", a.weight);
  require(product_fits(a.input), "input is too large: shape ", a.input);
  require(product_fits(a.weight), "weight is too large: shape ", a.weight);
  require(a.weight[0] % a.groups == 0, "groups=", a.groups, " must divide the ",
          a.transposed() ? "input" : "output", " channels of weight, whose shape is ", a.weight);
  const Index channels = a.input[a.channel_dim()], grouped = a.weight[1] * a.groups;
  const Index inputs = a.transposed() ? a.weight[0] : grouped,
              outputs = a.transposed() ? grouped : a.weight[0];
  require(channels == inputs, "input of shape ", a.input, " has ", channels,
          " channels, but weight of shape ", a.weight, " with groups=", a.groups, " expects ",
          inputs);
  if (a.bias) {
    require(a.bias->size() == 1 && (*a.bias)[0] == outputs, "bias must have shape [", outputs,
            "] to match weight of shape ", a.weight, ", got ", *a.bias);
  }
}

Index transposed_length(const Arguments& a, const Axis& axis, Index dim) {
  require(axis.stride <= kMaxSize / max(axis.input - 1, 1), "stride is too large: ", a.stride);
  require(a.dilation[dim] <= kMaxSize / axis.kernel, "dilation is too large: ", a.dilation);
  const Index length = (axis.input - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1 +
                       a.output_padding[dim] - axis.pad_before - axis.pad_after;
  require(length > 0, "padding ", a.padding, " leaves no output, for input ", a.input,
          " and weight ", a.weight);
  return length;
}

Axis make_axis(const Arguments& a, Index dim, bool no_images) {
  Axis axis{.input = a.input[a.first_spatial_dim() + dim],
            .kernel = a.weight[2 + dim],
            .stride = a.stride[dim],
            .dilation = a.weight[2 + dim] == 1 ? 1 : a.dilation[dim],
            .pad_before = a.padding[2 * dim],
            .pad_after = a.padding[2 * dim + 1]};
  require(axis.input > 0 || no_images, "input must not have a length of 0, got shape ", a.input);
  const Index widest_pad = max(axis.pad_before, axis.pad_after);
  require(widest_pad <= kMaxSize, "padding is too large: ", a.padding);
  if (a.transposed()) {
    axis.output = transposed_length(a, axis, dim);
    return axis;
  }
  const auto mode = static_cast<PaddingMode>(a.padding_mode);
  require(mode != PaddingMode::kReflect || widest_pad < axis.input, "reflect padding ", a.padding,
          " must be shorter than the input, whose shape is ", a.input);
  require(mode != PaddingMode::kCircular || widest_pad <= axis.input, "circular padding ",
          a.padding, " must not be longer than the input, whose shape is ", a.input);

  const Index padded = axis.input + axis.pad_before + axis.pad_after;
  require(padded > 0 && axis.kernel - 1 <= (padded - 1) / axis.dilation, "the kernel of weight ",
          a.weight, " with dilation ", a.dilation, " is longer than input ", a.input,
          " with padding ", a.padding);
  axis.output = (padded - 1 - (axis.kernel - 1) * axis.dilation) / axis.stride + 1;
  if (axis.output == 1) axis.stride = 1;
  return axis;
}

}  // namespace

Geometry validate(const Arguments& a) {
  check_options(a);
  check_shapes(a);
  Geometry g;
  g.batch = a.batched() ? a.input[0] : 1;
  g.groups = a.groups;
  g.channels = a.weight[1];
  g.filters = a.weight[0] / a.groups;
  g.transposed = a.transposed();
  if (g.transposed) std::swap(g.channels, g.filters);
  g.padding_mode = static_cast<PaddingMode>(a.padding_mode);
  if (a.spatial_rank() == 2) g.y = make_axis(a, 0, g.batch == 0);
  g.x = make_axis(a, a.spatial_rank() - 1, g.batch == 0);
  const Index output[] = {g.batch, g.groups * g.filters, g.y.output, g.x.output};
  require(product_fits(output), "the output is too large: input ", a.input, ", weight ", a.weight,
          ", padding ", a.padding);
  return g;
}

std::vector<Index> output_sizes(const Arguments& a, const Geometry& g) {
  std::vector<Index> sizes(a.input.begin(), a.input.end());
  sizes[a.channel_dim()] = g.groups * g.filters;
  sizes[a.first_spatial_dim()] = g.y.output;
  sizes[a.first_spatial_dim() + a.spatial_rank() - 1] = g.x.output;
  return sizes;
}

std::ostream& operator<<(std::ostream& stream, Sizes sizes) {
  stream << '[';
  for (size_t i = 0; i < sizes.size(); ++i) stream << (i ? ", " : "") << sizes[i];
  return stream << ']';
}

}  // namespace im2col
