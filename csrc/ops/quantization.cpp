#include "ops/quantization.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <string_view>

namespace im2col {
namespace {

struct Range {
  double low;
  double high;
  const char* meaning;
};
constexpr Range kInt8{-128, 127, "within int8's -128 to 127"};
constexpr Range kUint8{0, 255, "within uint8's 0 to 255"};
constexpr Range kInt32{INT32_MIN, INT32_MAX, "within int32"};
// Normal numbers, so that the reciprocal is finite too.
constexpr Range kScale{FLT_MIN, FLT_MAX, "a positive, finite float32"};

bool is_signed(const Tensor& tensor, const char* name) {
  const ScalarType dtype = tensor.scalar_type();
  require(dtype == ScalarType::Char || dtype == ScalarType::Byte, name,
          " must have dtype int8 or uint8, got ", dtype);
  return dtype == ScalarType::Char;
}

// Writes `count` values, from a tensor that has either that many or one for all.
template <class T>
void read(const Tensor& tensor, const char* name, const Range& range, Index count, T* values) {
  const Index given = tensor.numel();
  require(given == 1 || (given == count && tensor.dim() == 1), name, " must have one value",
          count > 1 ? ", or one for each channel" : "", " (", count, "), got shape ",
          as_span(tensor.sizes()));
  const Index stride = given == 1 ? 1 : tensor.stride(0);
  const void* data = data_of(tensor, name);
  const auto convert = [&]<class Stored>(Stored) {
    const Stored* stored = static_cast<const Stored*>(data);
    using Wide = std::common_type_t<Stored, std::int32_t>;
    const bool is_integer = std::is_integral_v<Wide>;
    const Wide low = is_integer ? std::ceil(range.low) : range.low;
    const Wide high = is_integer ? std::min<double>(range.high, INT32_MAX) : range.high;
    // Free of branches, so that it vectorises: this runs on every call.
    const auto copy = [=](auto step) {
      int all_valid = 1;
      for (Index i = 0; i < given; ++i)
        all_valid &= (stored[i * step] >= low) & (stored[i * step] <= high);
      for (Index i = 0; i < (all_valid ? given : 0); ++i)
        values[i] = static_cast<T>(stored[i * step]);
      return all_valid;
    };
    const bool all_valid = stride == 1 ? copy(std::true_type{}) : copy(stride);
    for (Index i = 0; i < (all_valid ? 0 : given); ++i) {
      const Wide value = stored[i * stride];
      require(value >= low && value <= high, name, " must be ", range.meaning, ", got ", value);
    }
    std::fill(values + given, values + count, T{values[0]});
  };
  const ScalarType dtype = tensor.scalar_type();
  const bool wants_floats = &range == &kScale;
  if (wants_floats && dtype == ScalarType::Float) return convert(float{});
  if (wants_floats && dtype == ScalarType::Double) return convert(double{});
  if (dtype == ScalarType::Int) return convert(std::int32_t{});
  if (dtype == ScalarType::Long) return convert(std::int64_t{});
  if (dtype == ScalarType::Byte) return convert(std::uint8_t{});
  require(dtype == ScalarType::Char, name, " must have dtype ",
          wants_floats ? "float32 or float64" : "int8, uint8, int32 or int64", ", got ", dtype);
  convert(std::int8_t{});
}

template <class T>
T read_one(const Tensor& tensor, const char* name, const Range& range) {
  T value{};
  read(tensor, name, range, 1, &value);
  return value;
}

template <class T>
std::vector<T> read(const Tensor& tensor, const char* name, Index count, const Range& range) {
  std::vector<T> values(count);
  read(tensor, name, range, count, values.data());
  return values;
}

template <class T>
std::uint64_t hash(const std::vector<T>& values) {
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

}  // namespace

QuantizationParameters::QuantizationParameters(const Problem& problem, const Tensor& input,
                                               const Tensor& weight,
                                               const std::optional<Tensor>& bias,
                                               const Int8Arguments& numbers) {
  const auto& [input_zero_point, weight_zero_point, bias_scale, output_scale, output_zero_point,
               low, high] = numbers;
  const Index filters = problem.geometry.groups * problem.geometry.filters;
  require(problem.geometry.channels > 0, "input must have channels, got shape ",
          as_span(input.sizes()));
  q_.input_signed = is_signed(input, "input");
  q_.weight_signed = is_signed(weight, "weight");
  const Range& levels = q_.input_signed ? kInt8 : kUint8;
  q_.input_zero_point = read_one<std::int32_t>(input_zero_point, "input_zero_point", levels);
  q_.output_zero_point = read_one<std::int32_t>(output_zero_point, "output_zero_point", levels);
  q_.output_multiplier = 1 / read_one<double>(output_scale, "output_scale", kScale);
  scales_ = read<float>(bias_scale, "bias_scale", filters, kScale);
  q_.scales = scales_.data();
  if (bias) {
    require(bias->scalar_type() == ScalarType::Int, "bias must have dtype int32, got ",
            bias->scalar_type());
    bias_ = read<std::int32_t>(*bias, "bias", filters, kInt32);
    q_.bias = bias_.data();
  }
  weight_zero_points_ = read<std::int32_t>(weight_zero_point, "weight_zero_point", filters,
                                           q_.weight_signed ? kInt8 : kUint8);
  std::int32_t any = 0;
  for (std::int32_t& zero_point : weight_zero_points_)
    any |= zero_point -= q_.weight_signed ? 0 : 128;
  if (any) q_.weight_zero_points = weight_zero_points_.data();

  require(low <= high, "activation must have its lower bound first, got ", low, " and ", high);
  const auto level = [&](float bound) {
    return std::clamp<double>(std::nearbyint(bound * q_.output_multiplier),
                              levels.low - q_.output_zero_point,
                              levels.high - q_.output_zero_point);
  };
  q_.low = level(low), q_.high = level(high);
  q_.fingerprint = q_.input_zero_point * 4 + q_.input_signed * 2 + q_.weight_signed;
  if (any) q_.fingerprint += hash(weight_zero_points_);
  require_sums_fit(problem);
}

QuantizationParameters::QuantizationParameters(const Problem& problem, const Tensor& input_scale,
                                               const Tensor& input_zero_point,
                                               const OptionalTensor& weight_nudges) {
  const Geometry& g = problem.geometry;
  require(g.channels > 0 && g.depth() <= INT32_MAX / (255 * 127), "weight has ", g.depth(),
          " terms in each sum, which int32 cannot hold, or none");
  scales_ = read<float>(input_scale, "input_scale", g.groups * g.channels, kScale);
  for (float& scale : scales_) scale = 1 / scale;
  input_zero_points_ =
      read<float>(input_zero_point, "input_zero_point", g.groups * g.channels, kUint8);
  q_ = {.of_floats = true,
        .input_multipliers = scales_.data(),
        .input_zero_points = input_zero_points_.data(),
        .fingerprint = hash(scales_) * 3 + hash(input_zero_points_)};
  if (!weight_nudges) return;
  const Tensor& nudges = *weight_nudges;
  const Index shape[] = {g.groups * g.filters, g.depth()};
  require(nudges.scalar_type() == ScalarType::Char && std::ranges::equal(nudges.sizes(), shape),
          "weight_nudges must have dtype int8 and shape ", Sizes(shape), ", got ",
          nudges.scalar_type(), " and ", as_span(nudges.sizes()));
  q_.weight_nudges = {.data = data_of(nudges, "weight_nudges"),
                      .dtype = Dtype::kByte,
                      .image = nudges.stride(0),
                      .x = nudges.stride(1)};
}

// No input may take a sum past int32. The weights are only read if their count cannot settle it.
void QuantizationParameters::require_sums_fit(const Problem& problem) const {
  const Geometry& g = problem.geometry;
  const View& w = problem.weight;
  const Index zero_point = q_.input_zero_point + (q_.input_signed ? 128 : 0);
  std::int32_t bias_bound = 0;
  for (std::int32_t bias : bias_) bias_bound |= bias < 0 ? ~bias : bias;
  if (min(g.depth(), INT32_MAX) * 255 * 255 + bias_bound < INT32_MAX) return;
  for (Index filter = 0; filter < g.groups * g.filters; ++filter) {
    const Index bias = q_.bias ? q_.bias[filter] : 0;
    Index above = 0, below = 0;
    for (Index term = 0; term < g.depth(); ++term) {
      const Index offset = filter * w.image + term / g.taps() * w.channel +
                           term / g.x.kernel % g.y.kernel * w.y + term % g.x.kernel * w.x;
      const auto level =
          static_cast<std::int8_t>(*w.at<std::uint8_t>(offset) ^ (q_.weight_signed ? 0 : 0x80));
      const Index value = level - weight_zero_points_[filter];
      (value > 0 ? above : below) += std::abs(value);
    }
    const Index highest = bias + above * (255 - zero_point) + below * zero_point;
    const Index lowest = bias - above * zero_point - below * (255 - zero_point);
    require(highest <= INT32_MAX && lowest >= INT32_MIN,
            "the sum of weight and bias for output channel ", filter,
            " could pass int32: it ranges from ", lowest, " to ", highest);
  }
}

}  // namespace im2col
