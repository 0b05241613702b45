#include "engine/reductions.h"

#include <bit>
#include <numeric>
#include <utility>

namespace im2col {
namespace {

// A depthwise layer with up to this many filters for each channel runs as so many plain ones.
constexpr Index kMaxSplitMultiplier = 4;

// A sum over no channels is the bias: the same as a sum over one channel of zeros.
void give_a_channel(Problem& p) {
  static constexpr double kZero = 0;
  if (p.geometry.channels > 0) return;
  p.geometry.channels = 1;
  p.input = p.weight = {.data = &kZero, .dtype = p.input.dtype};
  p.weight_group = 0;
}

// Vectors and blocks run along x, so make x long where the two axes are really one.
void lengthen_x(Problem& p) {
  Geometry& g = p.geometry;
  if (g.x == Axis{}) {
    std::swap(g.y, g.x);
    std::swap(p.input.y, p.input.x);
    std::swap(p.weight.y, p.weight.x);
    std::swap(p.output.y, p.output.x);
    std::swap(p.y_phases, p.x_phases);
  } else if (g.y.pointwise() && g.x.pointwise() && g.phases() == 1 && g.y.input == g.y.output &&
             g.x.input == g.x.output && p.input.y == g.x.input * p.input.x &&
             p.output.y == g.x.output * p.output.x) {
    g.x.input = g.x.output *= g.y.output;
    g.y = Axis{};
  }
}

// Pads or crops an input, at stride 1, so that output 0 reads from position `first` on. Returns the
// positions that it drops at the start.
Index place_input(Axis& axis, Index first) {
  const Index dropped = clamp(first, 0, axis.input),
              span = axis.output + (axis.kernel - 1) * axis.dilation;
  axis.pad_before = clamp(-first, 0, span);
  axis.input = min(axis.input - dropped, span - axis.pad_before);
  axis.pad_after = span - axis.pad_before - axis.input;
  return dropped;
}

void reverse_taps(View& weight, Index View::* stride, Index taps) {
  weight = weight.moved((taps - 1) * (weight.*stride));
  weight.*stride = -(weight.*stride);
}

struct AxisOf {
  Axis Geometry::* axis;
  Index View::* stride;
  Phases Problem::* phases;
};
constexpr AxisOf kY{&Geometry::y, &View::y, &Problem::y_phases},
    kX{&Geometry::x, &View::x, &Problem::x_phases};

// Tap t sends input i to output i * stride + t * dilation - padding. Taps that are `period` apart
// reach the same outputs, so each of the first `period` taps starts a phase. The floor of 1
// never binds, and is there for static analysis.
Index period(const Axis& axis) {
  return max(axis.stride / std::gcd(axis.stride, axis.dilation), 1);
}

void split_axis(const Problem& whole, AxisOf of, bool joins_phases, std::vector<Problem>& parts) {
  const Axis& axis = whole.geometry.*of.axis;
  const Index s = axis.stride, step = period(axis), short_from = axis.kernel % step,
              end = min(step, axis.kernel);
  for (Index tap = 0, phases; tap < end; tap += phases) {
    phases = !joins_phases || axis.dilation > 1 ? 1 : (tap < short_from ? short_from : end) - tap;
    const Index origin = tap * axis.dilation - axis.pad_before;
    const Index first = -floor_div(origin + phases - 1, s),
                last = floor_div(axis.output - 1 - origin, s);
    if (last < first) continue;

    Problem& p = parts.emplace_back(whole);
    Axis& part = p.geometry.*of.axis;
    part = {.input = axis.input,
            .kernel = ceil_div(axis.kernel - tap, step),
            .output = last - first + 1,
            .phases = phases};
    if (part.kernel > 1) part.dilation = axis.dilation / (s / step);
    p.geometry.filters *= phases;
    p.input = p.input.moved(place_input(part, first - (part.kernel - 1) * part.dilation) *
                            p.input.*of.stride);
    p.*of.phases = {.weight = p.weight.*of.stride,
                    .output = p.output.*of.stride,
                    .first_begin = max(-(first * s + origin), 0),
                    .last_end = min(axis.output - (last * s + origin), phases)};
    p.weight = p.weight.moved(tap * p.weight.*of.stride);
    if (part.kernel > 1) p.weight.*of.stride *= step;
    reverse_taps(p.weight, of.stride, part.kernel);
    p.output = p.output.moved((first * s + origin) * p.output.*of.stride);
    if (part.output > 1) p.output.*of.stride *= s;
  }
}

}  // namespace

void normalise(Problem& p) {
  give_a_channel(p);
  lengthen_x(p);
  // A panel of groups steps over them as over filters.
  if (p.geometry.filters == 1) p.weight.image = p.weight_group;
}

void split_multiplier(Problem& p) {
  p.input_repeats = std::exchange(p.geometry.filters, 1);
  p.geometry.groups *= p.input_repeats;
  p.weight_group = p.weight.image;
}

void fill_words_with_taps(Problem& p, const Cpu& cpu) {
  Geometry& g = p.geometry;
  View &in = p.input, &w = p.weight;
  const Index channels = g.channels, taps = g.x.kernel, step = g.x.stride * in.x;
  // Fewer channels share words in the kernels, and shorter runs are slow to gather.
  if (channels < 3 || taps < 4) return;
  if (g.groups > 1 || g.x.padded() || g.x.dilation > 1 || g.x.stride < taps) return;
  const auto saves_words = [&](Index new_channels, Index new_taps) {
    return 8 * new_taps * ceil_div(new_channels, cpu.word_channels) <=
           7 * taps * ceil_div(channels, cpu.word_channels);
  };
  const auto is_one_run = [&](const View& v) { return v.channel == 1 && v.x == channels; };
  Axis x{.output = g.x.output};
  if (is_one_run(in) && is_one_run(w) && saves_words(channels * taps, 1)) {
    g.channels *= taps;
  } else if (in.x == 1 && in.channel > 0 && in.channel % step == 0 && saves_words(taps, channels)) {
    // Channels and taps change places.
    g.channels = taps, x.kernel = channels, x.dilation = in.channel / step;
    in.channel = 1;
    std::swap(w.channel, w.x);
  } else {
    return;
  }
  x.input = x.output + (x.kernel - 1) * x.dilation;
  g.x = x, in.x = step;
}

void drop_idle_taps(Problem& p) {
  for (const AxisOf of : {kY, kX}) {
    Axis& axis = p.geometry.*of.axis;
    if (p.geometry.padding_mode != PaddingMode::kZeros) continue;
    const auto idle = [&](Index overhang, Index padding) {
      const Index in_padding = padding / axis.dilation;
      const Index needed = max(in_padding - ceil_div(max(overhang, 0), axis.dilation), 0);
      // Each way to cut the kernel is another packed form of a frozen layer, so there are few.
      return max(in_padding + 1 - static_cast<Index>(std::bit_ceil<std::uint64_t>(needed + 1)), 0);
    };
    const Index before = idle(axis.pad_before - (axis.output - 1) * axis.stride, axis.pad_before);
    const Index after =
        idle((axis.kernel - 1) * axis.dilation + 1 - axis.pad_before - axis.input, axis.pad_after);
    if (before + after >= axis.kernel || 3 * (before + after) < axis.kernel) continue;
    p.weight = p.weight.moved(before * p.weight.*of.stride);
    axis.kernel -= before + after;
    axis.pad_before -= before * axis.dilation;
    axis.pad_after -= after * axis.dilation;
    if (axis.kernel == 1) axis.dilation = 1;
  }
}

std::vector<Problem> split_transposed(const Problem& problem, const Cpu& cpu) {
  const Geometry& g = problem.geometry;
  std::vector<Problem> parts, rows;
  const auto has_gaps = [](const Axis& axis) {
    return min(period(axis), axis.kernel) < axis.stride;
  };
  if (has_gaps(g.y) || has_gaps(g.x)) {
    // Outputs that no tap reaches are the bias.
    Geometry& fill = parts.emplace_back(problem).geometry;
    fill = {.batch = g.batch,
            .channels = 0,
            .filters = g.groups * g.filters,
            .y = {.input = g.y.output, .output = g.y.output},
            .x = {.input = g.x.output, .output = g.x.output}};
  }
  // Joined phases put positions along the lanes, which short rows do not fill.
  const bool joins_phases =
      !g.depthwise() || g.x.input >= 4 * cpu.lanes || g.x.stride > kMaxSplitMultiplier;
  split_axis(problem, kY, joins_phases, rows);
  for (const Problem& row : rows) split_axis(row, kX, joins_phases, parts);
  return parts;
}

std::vector<Problem> split_gradient(const Problem& problem, const Cpu& cpu) {
  const Geometry& g = problem.geometry;
  std::vector<Problem> parts;
  if (g.channels == 1 && g.filters <= kMaxSplitMultiplier && g.groups > g.filters) {
    for (Index filter = 0; filter < g.filters; ++filter) {
      Problem& p = parts.emplace_back(problem);
      p.geometry.filters = 1;
      p.weight = p.weight.moved(filter * p.weight.image);
      p.output = p.output.moved(filter * p.output.channel);
      p.output.channel *= g.filters;
      if (p.bias.data != nullptr) p.bias = p.bias.moved(filter * p.bias.channel);
      p.bias.channel *= g.filters;
    }
    return parts;
  }
  Problem& p = parts.emplace_back(problem);
  // At stride 1 the input and the output's gradient can change places, which puts channels along
  // the lanes.
  const bool pays = 3 * g.filters * ceil_div(g.channels, cpu.lanes) <
                    2 * g.channels * ceil_div(g.filters, cpu.lanes);
  const auto can_swap = [](const Axis& axis) {
    return axis.stride == 1 && axis.input <= 2 * axis.output;
  };
  if (pays && can_swap(g.y) && can_swap(g.x) && g.padding_mode == PaddingMode::kZeros) {
    std::swap(p.input, p.output);
    p.bias = {};
    std::swap(p.geometry.channels, p.geometry.filters);
    std::swap(p.weight.image, p.weight.channel);
    for (const AxisOf of : {kY, kX}) {
      Axis& axis = p.geometry.*of.axis;
      std::swap(axis.input, axis.output);
      p.input =
          p.input.moved(place_input(axis, axis.pad_before - (axis.kernel - 1) * axis.dilation) *
                        p.input.*of.stride);
      reverse_taps(p.weight, of.stride, axis.kernel);
    }
  }
  return parts;
}

}  // namespace im2col
