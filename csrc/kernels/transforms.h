// The three linear maps of each tile, along one axis, with channels or filters along the lanes, and
// the transposes of two of them, which weight gradients need.
// A 2-D tile is two such passes. Each map reads with get(i) and writes with put(i, value).
#pragma once

#include "kernels/dft.h"
#include "plan/tiles.h"

namespace im2col {
namespace {

struct IdentityTile {
  IM2COL_INLINE static void input(auto get, auto put, Index) { put(0, get(0)); }
  IM2COL_INLINE static void weight(auto get, auto put, Index) { put(0, get(0)); }
  IM2COL_INLINE static void output(auto get, auto put, Index) { put(0, get(0)); }
  IM2COL_INLINE static void output_gradient(auto get, auto put, Index) { put(0, get(0)); }
  IM2COL_INLINE static void weight_gradient(auto get, auto put, Index) { put(0, get(0)); }
};

// Applies a tile's matrices to vectors of any type.
template <int kTile, WinogradMatrices (*kMakeMatrices)(Tile)>
struct WinogradMaps {
  static constexpr int kInputs = kTiles[kTile].inputs, kTaps = kTiles[kTile].taps;
  static constexpr WinogradMatrices kMatrices = kMakeMatrices(kTiles[kTile]);
  static constexpr int kOutputs = kInputs - kTaps + 1;

  // The sum of kCoefficient(j) * values[j], with no work for zeros and ones.
  template <int kCount, auto kCoefficient, class V>
  IM2COL_INLINE static V combine(const V* values) {
    using Element = std::remove_cvref_t<decltype(values[0][0])>;
    using Number = std::conditional_t<std::is_integral_v<Element>, Index, double>;
    constexpr int kStart = [] {
      int start = -1;
      for (int j = 0; j < kCount; ++j) {
        if (kCoefficient(j) == 1 || (start < 0 && kCoefficient(j) != 0)) start = j;
      }
      return start;
    }();
    V sum = static_cast<Element>(static_cast<Number>(kCoefficient(kStart))) * values[kStart];
    unroll<kCount>([&](auto j) IM2COL_LAMBDA {
      constexpr auto kFactor = static_cast<Element>(static_cast<Number>(kCoefficient(j)));
      if constexpr (j != kStart && kFactor != 0) sum += kFactor * values[j];
    });
    return sum;
  }

  using Map = WinogradMatrices::Map;
  static constexpr int kEven = 0, kOdd = 1, kAll = 2;
  template <Map kMap, int kPoint, int kParity>
  static constexpr double entry(int j) {
    return kParity != kAll && j % 2 != kParity ? 0 : (kMatrices.*kMap)[kPoint][j];
  }

  // From kCount values to the points.
  template <Map kMap, int kCount>
  IM2COL_INLINE static void evaluate(auto get, auto put) {
    decltype(get(0)) values[kCount];
    unroll<kCount>([&](auto j) IM2COL_LAMBDA { values[j] = get(j); });
    unroll<kInputs>([&](auto point) IM2COL_LAMBDA {
      if constexpr (point >= 2 * kMatrices.pairs) {
        put(point, combine<kCount, entry<kMap, point, kAll>>(values));
      } else if constexpr (point % 2 == 0) {
        const auto even = combine<kCount, entry<kMap, point, kEven>>(values);
        const auto odd = combine<kCount, entry<kMap, point, kOdd>>(values);
        put(point, even + odd), put(point + 1, even - odd);
      }
    });
  }

  // For points whose pairs have been replaced by their sum and their difference.
  template <Map kMap, int kValue>
  static constexpr double transposed_entry(int point) {
    if (point >= 2 * kMatrices.pairs) return (kMatrices.*kMap)[point][kValue];
    return point % 2 == kValue % 2 ? (kMatrices.*kMap)[point / 2 * 2][kValue] : 0;
  }

  // From the points to kCount values.
  template <Map kMap, int kCount>
  IM2COL_INLINE static void interpolate(auto get, auto put) {
    decltype(get(std::integral_constant<int, 0>{})) values[kInputs];
    unroll<kInputs>([&](auto point) IM2COL_LAMBDA {
      values[point] = get(point);
      if constexpr (point < 2 * kMatrices.pairs && point % 2 == 1) {
        const auto plus = values[point - 1], minus = values[point];
        values[point - 1] = plus + minus, values[point] = plus - minus;
      }
    });
    unroll<kCount>(
        [&](auto i) IM2COL_LAMBDA { put(i, combine<kInputs, transposed_entry<kMap, i>>(values)); });
  }
};

template <int kTile>
struct WinogradTile {
  using Maps = WinogradMaps<kTile, winograd_matrices>;

  IM2COL_INLINE static void input(auto get, auto put, Index) {
    Maps::template evaluate<&WinogradMatrices::input, Maps::kInputs>(get, put);
  }
  IM2COL_INLINE static void weight(auto get, auto put, Index) {
    Maps::template evaluate<&WinogradMatrices::weight, Maps::kTaps>(get, put);
  }
  IM2COL_INLINE static void output(auto get, auto put, Index) {
    Maps::template interpolate<&WinogradMatrices::output, Maps::kOutputs>(get, put);
  }
  IM2COL_INLINE static void output_gradient(auto get, auto put, Index) {
    Maps::template evaluate<&WinogradMatrices::output, Maps::kOutputs>(get, put);
  }
  IM2COL_INLINE static void weight_gradient(auto get, auto put, Index) {
    Maps::template interpolate<&WinogradMatrices::weight, Maps::kTaps>(get, put);
  }
};

// Points: the two real bins; three for each complex bin, where (a + ib)(c + id) comes from
// (a + b)c, a(d - c) and b(c + d); then what the first and the last tap miss by wrapping around.
template <int kTile>
struct DftTile {
  static constexpr int kSize = kTiles[kTile].inputs - 2, kHalf = kSize / 2;
  static constexpr int kFirstTap = kTiles[kTile].points() - 2, kLastTap = kFirstTap + 1;

  IM2COL_INLINE static void input(auto get, auto put, Index) {
    Spectrum<kSize> x;
    put(kFirstTap, get(0) - get(kSize)), put(kLastTap, get(kSize + 1) - get(1));
    forward_dft<kSize, 1>(get, x);
    put(0, x.re[0]), put(1, x.re[kHalf]);
    unroll<kHalf - 1>([&](auto i) IM2COL_LAMBDA {
      const Vec a = x.re[i + 1], b = x.im[i + 1];
      put(3 * i + 2, a + b), put(3 * i + 3, a), put(3 * i + 4, b);
    });
  }

  IM2COL_INLINE static void weight(auto get, auto put, Index taps) {
    Spectrum<kSize> w;
    put(kFirstTap, get(0)), put(kLastTap, get(taps - 1));
    forward_dft<kSize>([&](int i) IM2COL_LAMBDA { return get(i) * (1.f / kSize); }, w);
    put(0, w.re[0]), put(1, w.re[kHalf]);
    unroll<kHalf - 1>([&](auto i) IM2COL_LAMBDA {
      const Vec c = w.re[i + 1], d = -w.im[i + 1];  // conjugate, as this is a correlation
      put(3 * i + 2, c), put(3 * i + 3, d - c), put(3 * i + 4, c + d);
    });
  }

  IM2COL_INLINE static void output(auto get, auto put, Index taps) {
    Spectrum<kSize> y;
    y.re[0] = get(0), y.re[kHalf] = get(1);
    unroll<kHalf - 1>([&](auto i) IM2COL_LAMBDA {
      const Vec shared = get(3 * i + 2);
      y.im[i + 1] = shared + get(3 * i + 3), y.re[i + 1] = shared - get(3 * i + 4);
    });
    const Index last = kSize + 1 - taps;
    inverse_dft<kSize>(y, [&](int i, Vec sample) IM2COL_LAMBDA {
      if (i == kSize - 1) put(0, sample + get(kFirstTap));
      if (i < last) put(i + 1, sample);
      if (i == last) put(i + 1, sample + get(kLastTap));
    });
  }

  // These two leave out a factor of 2 and of 1/2 in the complex bins, which cancel.
  IM2COL_INLINE static void output_gradient(auto get, auto put, Index taps) {
    const Index last = kSize + 1 - taps;
    Spectrum<kSize> y;
    put(kFirstTap, get(0)), put(kLastTap, get(last + 1));
    forward_dft<kSize>(
        [&](int i) IM2COL_LAMBDA {
          const Vec sample = i <= last ? get(i + 1) : Vec{};
          return i == kSize - 1 ? sample + get(0) : sample;
        },
        y);
    put(0, y.re[0]), put(1, y.re[kHalf]);
    unroll<kHalf - 1>([&](auto i) IM2COL_LAMBDA {
      put(3 * i + 2, y.im[i + 1] + y.re[i + 1]), put(3 * i + 3, y.im[i + 1]),
          put(3 * i + 4, -y.re[i + 1]);
    });
  }

  IM2COL_INLINE static void weight_gradient(auto get, auto put, Index taps) {
    Spectrum<kSize> w;
    w.re[0] = get(0), w.re[kHalf] = get(1);
    unroll<kHalf - 1>([&](auto i) IM2COL_LAMBDA {
      const Vec second = get(3 * i + 3), third = get(3 * i + 4);
      w.re[i + 1] = get(3 * i + 2) - second + third, w.im[i + 1] = -(second + third);
    });
    inverse_dft<kSize>(w, [&](int i, Vec sample) IM2COL_LAMBDA {
      sample *= 1.f / kSize;
      put(i, i == 0 ? sample + get(kFirstTap) : i == taps - 1 ? sample + get(kLastTap) : sample);
    });
  }
};

// One side of a pass: strides between a tile's elements, and between tiles in two nested loops.
struct Walk {
  Real* data;
  Index element;
  Index outer = 0;
  Index inner = 0;
};

struct Pass {
  Walk from;
  Walk to;
  Index outer = 1;
  Index inner = 1;
  Index vectors = 0;
  Index taps = 0;
  Index present_taps = 0;      // weights: the taps after these are zero
  const Real* bias = nullptr;  // outputs: one for each float of `vectors`, or null

  Pass reversed() const {
    Pass pass = *this;
    pass.from = to, pass.to = from;
    return pass;
  }
};

enum class Stage { kInput, kWeight, kOutput, kExactOutput, kOutputGradient, kWeightGradient };

// Returns false if an output is NaN or infinite.
template <class Tile, Stage kStage>
bool run_pass(const Pass& pass) {
  const Pass p = pass;
  Bits largest{};
  for (Index outer = 0; outer < p.outer; ++outer) {
    for (Index inner = 0; inner < p.inner; ++inner) {
      const Real* from = p.from.data + outer * p.from.outer + inner * p.from.inner;
      Real* to = p.to.data + outer * p.to.outer + inner * p.to.inner;
      for (Index v = 0; v < p.vectors; ++v, from += kLanes, to += kLanes) {
        const auto get = [&](Index i) IM2COL_LAMBDA { return load(from + i * p.from.element); };
        const auto put = [&](Index i, Vec x) IM2COL_LAMBDA { store(to + i * p.to.element, x); };
        if constexpr (kStage == Stage::kInput) {
          Tile::input(get, put, p.taps);
        } else if constexpr (kStage == Stage::kWeight) {
          Tile::weight([&](Index i) IM2COL_LAMBDA { return i < p.present_taps ? get(i) : Vec{}; },
                       put, p.taps);
        } else if constexpr (kStage == Stage::kExactOutput) {
          Tile::output(get, put, p.taps);
        } else if constexpr (kStage == Stage::kOutputGradient) {
          Tile::output_gradient(get, put, p.taps);
        } else if constexpr (kStage == Stage::kWeightGradient) {
          Tile::weight_gradient(
              get,
              [&](Index i, Vec x) IM2COL_LAMBDA {
                if (i < p.present_taps) put(i, x);
              },
              p.taps);
        } else {
          const Vec bias = p.bias ? load(p.bias + v * kLanes) : Vec{};
          Vec total{};  // NaN and infinity survive in a sum
          Tile::output(
              get, [&](Index i, Vec x) IM2COL_LAMBDA { total += x, put(i, x + bias); }, p.taps);
          largest = larger(largest, magnitude(total));
        }
      }
    }
  }
  return kStage != Stage::kOutput || largest_lane(largest) < kInfinityBits;
}

struct Transform {
  bool (*input)(const Pass&) = nullptr;
  bool (*weight)(const Pass&) = nullptr;
  bool (*output)(const Pass&) = nullptr;
  bool (*output_gradient)(const Pass&) = nullptr;
  bool (*weight_gradient)(const Pass&) = nullptr;
};

template <int kTile>
struct FloatTransform {
  static constexpr TileKind kKind = kTiles[kTile].kind;
  using T = std::conditional_t<
      kKind == TileKind::kNone, IdentityTile,
      std::conditional_t<kKind == TileKind::kDft, DftTile<kTile>, WinogradTile<kTile>>>;
  static constexpr Transform kPasses{
      run_pass<T, Stage::kInput>, run_pass<T, Stage::kWeight>, run_pass<T, Stage::kOutput>,
      run_pass<T, Stage::kOutputGradient>, run_pass<T, Stage::kWeightGradient>};
};

struct Transforms {
  const Transform& y;
  const Transform& x;
};

template <template <int> class Family = FloatTransform>
Transforms transforms_of(const Algorithm& a) {
  return [&]<int... T>(std::integer_sequence<int, T...>) -> Transforms {
    static constexpr Transform kTransforms[] = {Family<T>::kPasses...};
    return {kTransforms[a.y.tile], kTransforms[a.x.tile]};
  }(std::make_integer_sequence<int, kTileCount>{});
}

}  // namespace
}  // namespace im2col
