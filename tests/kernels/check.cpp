// Checks the engine against plain loops, without torch, so that it runs under sanitizers and
// emulators. Every tensor is a heap block of exactly its size.
//
//   check CASES   on the instruction set that the engine picks
//   check         lists this CPU's instruction sets
#include <algorithm>
#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <thread>

#include "engine/engine.h"
#include "engine/views.h"

namespace im2col {
namespace {

using List = std::vector<Index>;

std::mt19937 generator;  // NOLINT: the cases must repeat
template <class T = Index>
T pick(std::initializer_list<std::type_identity_t<T>> choices) {
  return choices.begin()[generator() % choices.size()];
}

// Small integers, which every type holds exactly.
class Tensor {
 public:
  Tensor(const List& sizes, Dtype dtype, bool channels_last) : dtype_(dtype) {
    strides_ = channels_last ? channels_last_strides({.input = sizes, .stride = List(2)}, sizes)
                             : contiguous_strides(sizes);
    const Index count = sizes[0] * sizes[1] * sizes[2] * sizes[3];
    bytes_ = std::make_unique<char[]>(count * bytes_of(dtype));
    // Bytes take seven bits, eight, or only their extremes. So do a few outliers among them.
    const auto pick_step = [&] { return dtype == Dtype::kByte ? pick({9, 9, 18, 300}) : 1; };
    const Index usual = pick_step(), rare = pick_step();
    for (Index i = 0; i < count; ++i) {
      const Index step = generator() % 16 == 0 ? rare : usual;
      set(i, static_cast<int>(clamp((static_cast<Index>(generator() % 15) - 7) * step, -128, 127)));
    }
  }

  void thin_out(Index count) {
    for (Index i = 0; i < count; ++i) {
      if (generator() % 16 > 0) set(i, 0);
    }
  }

  bool is_signed = true;  // how bytes are read

  const void* data() const { return bytes_.get(); }
  Sizes strides() const { return strides_; }
  View view() const { return {data(), dtype_, strides_[0], strides_[1], strides_[2], strides_[3]}; }
  Index offset(Index a, Index b, Index c, Index d) const {
    return a * strides_[0] + b * strides_[1] + c * strides_[2] + d * strides_[3];
  }

  double operator[](Index i) const {
    const View v = view();
    if (dtype_ == Dtype::kFloat64) return *v.at<double>(i);
    if (dtype_ == Dtype::kFloat32) return *v.at<float>(i);
    if (dtype_ == Dtype::kByte) return is_signed ? *v.at<std::int8_t>(i) : *v.at<std::uint8_t>(i);
    const std::uint32_t bits = *v.at<std::uint16_t>(i);
    if (dtype_ == Dtype::kBfloat16) return __builtin_bit_cast(float, bits << 16);
    return __builtin_bit_cast(float, (bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112;
  }

 private:
  void set(Index i, int value) {
    const View v = view();
    const auto bits = [](float x) { return __builtin_bit_cast(std::uint32_t, x); };
    const auto x = static_cast<float>(value);
    if (dtype_ == Dtype::kFloat64) *v.at<double>(i) = value;
    if (dtype_ == Dtype::kFloat32) *v.at<float>(i) = x;
    if (dtype_ == Dtype::kByte) *v.at<std::int8_t>(i) = static_cast<std::int8_t>(value);
    if (dtype_ == Dtype::kBfloat16) *v.at<std::uint16_t>(i) = bits(x) >> 16;
    if (dtype_ == Dtype::kFloat16)
      *v.at<std::uint16_t>(i) = (bits(x) >> 16 & 0x8000) | (bits(x * 0x1p-112f) >> 13 & 0x7fff);
  }

  Dtype dtype_;
  List strides_;
  std::unique_ptr<char[]> bytes_;
};

struct Case {
  Dtype dtype = pick<Dtype>({Dtype::kFloat32, Dtype::kFloat32, Dtype::kFloat32, Dtype::kFloat64,
                             Dtype::kBfloat16, Dtype::kFloat16, Dtype::kByte, Dtype::kByte});
  bool transposed = dtype != Dtype::kByte && pick({0, 0, 1});
  bool is_sparse = dtype == Dtype::kFloat32 && pick({0, 1});  // and large enough to skip zeros
  Index groups = is_sparse ? pick({1, 2}) : pick({1, 1, 1, 2, 20, 70});
  List input, weight, stride, padding, dilation, output_padding;

  Case() {
    const auto width = [&] {
      return groups > 2 ? pick({1, 1, 1, 2}) : pick({1, 2, 3, 8, 16, 17, 32, 48, 65});
    };
    const Index channels = is_sparse ? pick({16, 64, 70}) : width(),
                filters = is_sparse ? pick({64, 90, 130}) : width(),
                shape = pick({0, 1, 2});  // flat, square or any
    input = {pick({1, 2}), groups * channels};
    weight = transposed ? List{groups * channels, filters} : List{groups * filters, channels};
    for (const bool is_y : {true, false}) {
      const bool flat = shape == 0 && is_y, repeats = shape == 1 && !is_y;
      weight.push_back(flat      ? 1
                       : repeats ? weight[2]
                                 : pick({1, 2, 3, 3, 3, 4, 7, shape == 0 ? 13 : 5}));
      stride.push_back(flat ? 1 : repeats ? stride[0] : pick({1, 1, 1, 2, 2, 3, 4}));
      dilation.push_back(repeats ? dilation[0] : pick({1, 1, 1, 3}));
      const Index window = (weight.back() - 1) * dilation.back(), pad = pick({0, window / 2});
      padding.insert(padding.end(), {pad, pick({pad, pad, 0})});
      input.push_back(
          flat ? 1 : pick({1, 2, 9, 18, shape == 0 ? 300 : 33}) + (transposed ? 0 : window));
      if (transposed) output_padding.push_back(pick({0, stride.back() - 1}));
    }
  }

  Arguments arguments() const {
    return {input, weight, {}, stride, padding, dilation, groups, 0, false, output_padding};
  }
};

// Calls body(input offset, weight offset, output offset) for each product.
template <class Body>
void for_each_product(const Geometry& g, const Tensor& x, const Tensor& w, const Tensor& y,
                      Body body) {
  struct Link {
    Index input, tap, output;
  };
  const auto links = [&](const Axis& axis) {
    std::vector<Link> found;
    for (Index near = 0; near < (g.transposed ? axis.input : axis.output); ++near) {
      for (Index tap = 0; tap < axis.kernel; ++tap) {
        const Index far = near * axis.stride + tap * axis.dilation - axis.pad_before;
        if (far >= 0 && far < (g.transposed ? axis.output : axis.input))
          found.push_back(g.transposed ? Link{near, tap, far} : Link{far, tap, near});
      }
    }
    return found;
  };
  const std::vector<Link> rows = links(g.y), columns = links(g.x);
  for (Index n = 0; n < g.batch; ++n) {
    for (Index filter = 0; filter < g.groups * g.filters; ++filter) {
      for (Index c = 0; c < g.channels; ++c) {
        const Index channel = filter / g.filters * g.channels + c;
        const Index first = g.transposed ? channel : filter,
                    second = g.transposed ? filter % g.filters : c;
        for (const Link& row : rows) {
          for (const Link& column : columns) {
            body(x.offset(n, channel, row.input, column.input),
                 w.offset(first, second, row.tap, column.tap),
                 y.offset(n, filter, row.output, column.output));
          }
        }
      }
    }
  }
}

bool matches(const Tensor& actual, const std::vector<double>& expected, Dtype dtype) {
  double largest = 49;
  for (double value : expected) largest = std::max(largest, std::abs(value));
  const double summing = dtype == Dtype::kByte ? 0 : dtype == Dtype::kFloat64 ? 1e-14 : 5e-6;
  const double rounding = dtype == Dtype::kBfloat16  ? 0x1p-8
                          : dtype == Dtype::kFloat16 ? 0x1p-11
                                                     : 0;
  for (Index i = 0; i < std::ssize(expected); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <=
          summing * largest + rounding * std::abs(expected[i])))
      return false;
  }
  return true;
}

// The workers take turns, so the first one steals all the others' units.
void run_in_turn(Index count, const std::function<void(Index)>& body) {
  for (Index i = 0; i < count; ++i) body(i);
}

// The planner uses few of the int8 tiles on layers this small.
Index pick_tiles(const Problem& p) {
  for (int attempts = 30; attempts > 0; --attempts) {
    const auto tile = [] { return static_cast<int>(generator() % kTileCount); };
    const Index algorithm = force_tiles(pick<int>({kNoTile, tile()}), tile());
    try {
      for_each_job(p, {algorithm, true}, 1, [](Job&) {});
      return algorithm;
    } catch (const std::runtime_error&) {  // NOLINT: it does not apply, so try another
    }
  }
  return kAutoAlgorithm;
}

// Returns what went wrong, or null.
const char* check(const Case& c, Problem p) {
  const Geometry& g = p.geometry;
  const List sizes = output_sizes(c.arguments(), g);
  Tensor x(c.input, c.dtype, pick({0, 1})), w(c.weight, c.dtype, pick({0, 0, 1})),
      y(sizes, c.dtype, pick({0, 1}));
  const Tensor bias({1, sizes[1], 1, 1}, c.dtype, false);
  if (c.is_sparse) x.thin_out(c.input[0] * c.input[1] * c.input[2] * c.input[3]);
  p.input = x.view(), p.output = y.view();
  set_weight(p, w.data(), c.dtype, w.strides());

  const bool int8 = c.dtype == Dtype::kByte, is_signed = !int8 || pick({0, 1});
  x.is_signed = y.is_signed = is_signed;
  const std::vector<float> scales(sizes[1], 0x1p-10f);
  const std::vector<std::int32_t> zero_points(sizes[1],
                                              static_cast<std::int32_t>(int8 * pick({0, 0, -5})));
  const Quantization q{.input_signed = is_signed,
                       .weight_signed = true,
                       .input_zero_point = int8 * 9,
                       .weight_zero_points = zero_points[0] ? zero_points.data() : nullptr,
                       .scales = scales.data(),
                       .output_multiplier = 1,
                       .output_zero_point = is_signed ? 0 : 128,
                       .low = -128,
                       .high = 127};
  if (int8) p.quantization = &q;
  if (!int8) p.bias = bias.view();

  std::vector<double> expected(sizes[0] * sizes[1] * sizes[2] * sizes[3]);
  for_each_product(g, x, w, y, [&](Index i, Index k, Index o) {
    expected[o] += (x[i] - q.input_zero_point) * (w[k] - zero_points[0]);
  });
  for (Index o = 0; o < std::ssize(expected); ++o) {
    expected[o] =
        int8 ? std::clamp<double>(std::nearbyint(static_cast<float>(expected[o]) * scales[0]), -128,
                                  127) +
                   q.output_zero_point
             : expected[o] + bias[o / y.strides()[1] % sizes[1]];
  }
  const bool forces_tiles = int8 && pick({0, 1});
  const Index algorithm = forces_tiles  ? pick_tiles(p)
                          : c.is_sparse ? kIm2colAlgorithm
                                        : kAutoAlgorithm;
  const Request request =
      make_request(c.dtype, algorithm, pick({0, 1}), forces_tiles || pick({0, 1}));
  run_whole({p, request, request.frozen ? std::make_shared<PackedForms>() : nullptr}, pick({1, 3}),
            run_in_turn);
  if (!matches(y, expected, c.dtype)) return "output";
  if (int8 || c.transposed || c.is_sparse) return nullptr;

  const Tensor gradient(sizes, c.dtype, pick({0, 1}));
  p.output = gradient.view();
  expected.assign(c.weight[0] * g.depth(), 0);
  for_each_product(g, x, w, gradient,
                   [&](Index i, Index k, Index o) { expected[k] += x[i] * gradient[o]; });
  const bool has_bias = run_weight_gradient(p, kAutoAlgorithm, pick({1, 3}), run_in_turn);
  if (!matches(w, expected, c.dtype)) return "weight gradient";
  expected.assign(sizes[1], 0);
  for (Index o = 0; o < sizes[0] * sizes[1] * sizes[2] * sizes[3]; ++o)
    expected[o / gradient.strides()[1] % sizes[1]] += gradient[o];
  return !has_bias || matches(bias, expected, c.dtype) ? nullptr : "bias gradient";
}

int run(Index cases) {
  constexpr double kMaxProducts = 3e6;
  for (Index done = 0; done < cases;) {
    const Case c;
    const Problem problem{.geometry = validate(c.arguments())};
    const double products = multiplications(problem.geometry, {});
    if (c.is_sparse ? products < kMaxProducts || products > 2 * kMaxProducts
                    : products > kMaxProducts)
      continue;
    const char* wrong = nullptr;
    // A new thread has new scratch memory, of just the size that this case asks for.
    std::thread([&] { wrong = check(c, problem); }).join();
    if (wrong != nullptr) {
      std::cout << "wrong " << wrong << " in case " << done << ": dtype "
                << static_cast<int>(c.dtype) << ", input " << Sizes(c.input) << ", weight "
                << Sizes(c.weight) << ", stride " << Sizes(c.stride) << ", transposed "
                << c.transposed << '\n';
      return 1;
    }
    ++done;
  }
  std::cout << machine().instruction_set << ": " << cases << " cases pass\n";
  return 0;
}

}  // namespace
}  // namespace im2col

int main(int count, char** arguments) {
  if (count > 1) return im2col::run(std::stoll(arguments[1]));
  for (const std::string& name : im2col::supported_instruction_sets()) std::cout << name << '\n';
}
