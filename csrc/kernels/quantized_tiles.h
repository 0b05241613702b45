// int8 with tiles, where the dot product multiplies whole 16-bit integers. `plan/integer_tiles.h`
// says why the sums stay exact.
#pragma once

#include "kernels/tile_products.h"
#include "kernels/word_staging.h"
#include "plan/integer_tiles.h"

namespace im2col {
namespace {

template <int kTile>
struct IntegerTile {
  static constexpr Tile kShape = kTiles[kTile];
  using Maps = WinogradMaps<kTile, integer_matrices>;

  template <WinogradMatrices::Map kMap, int kCount>
  IM2COL_INLINE static void evaluate(auto get, auto put) {
    Maps::template evaluate<kMap, kCount>([&](int i) IM2COL_LAMBDA { return (Halves)get(i); },
                                          [&](int i, Halves v) IM2COL_LAMBDA { put(i, (Vec)v); });
  }
  IM2COL_INLINE static void input(auto get, auto put, Index) {
    evaluate<&WinogradMatrices::input, kShape.inputs>(get, put);
  }
  IM2COL_INLINE static void weight(auto get, auto put, Index) {
    evaluate<&WinogradMatrices::weight, kShape.taps>(get, put);
  }
  IM2COL_INLINE static void output(auto get, auto put, Index) {
    Maps::template interpolate<&WinogradMatrices::output, Maps::kOutputs>(
        [&](auto point) IM2COL_LAMBDA {
          constexpr std::uint32_t kFactor = point_factor(kShape, decltype(point)::value);
          return (Words)get(point) * kFactor;
        },
        [&](int i, Words v) IM2COL_LAMBDA { put(i, (Vec)v); });
  }
};

template <int kTile>
struct IntegerTransform {
  static constexpr bool kIsWinograd = kTiles[kTile].kind == TileKind::kWinograd;
  using T = std::conditional_t<kIsWinograd, IntegerTile<kTile>, IdentityTile>;
  static constexpr Transform kPasses{run_pass<T, Stage::kInput>, run_pass<T, Stage::kWeight>,
                                     run_pass<T, Stage::kExactOutput>};
};

void pack_tile_words(const Job& job, char* scratch, Index group, const Panel& panel) {
  TileWeights(job, scratch, panel, transforms_of<IntegerTransform>(job.algorithm))
      .transform_all(pack_into_scratch(job, scratch, group, panel), panel.packed);
}

class QuantizedTileDriver : WordStaging {
 public:
  QuantizedTileDriver(const Job& job, char* scratch)
      : WordStaging(job, scratch),
        tiles_(job, scratch, transforms_of<IntegerTransform>(job.algorithm)) {}

  void stage(const Block& block) {
    stage_words(block);
    tiles_.transform_inputs(block);
  }

  void compute(const Block& block, const Panel& panel) {
    multiply_points(job_, scratch_, tiles_, block, panel, panel_kernels<Int8Math>(s_));
    tiles_.transform_outputs(block, panel);

    const Finish finish = make_finish(panel);
    Finisher finisher{.shift = job_.algorithm.output_shift};
    load_starts(panel, finisher.starts);
    for (Index j = 0; j < panel.vectors(); ++j)
      finisher.scales[j] = load(finish.scale + j * kLanes);
    q_.of_floats ? store_floats(block, panel, finisher, finish.shift)
                 : store_levels(block, panel, finisher, *finish.levels);
  }

 private:
  // Undoes the tiles' shift, and adds what the sums start from.
  struct Finisher {
    Index shift;
    Words starts[kPanelVectors] = {};
    Vec scales[kPanelVectors] = {};

    IM2COL_INLINE Bits sum(const float* row, Index j) const {
      return (Bits)((Words)(as_bits(load(row + j * kLanes)) >> static_cast<int>(shift)) +
                    starts[j]);
    }
  };

  void store_floats(const Block& block, const Panel& panel, const Finisher finisher,
                    const float* biases) const {
    float* result = buffer(scratch_, w_.result);
    const Index pitch = s_.result_pitch, end = block.outputs() * pitch;
    for (Index j = 0; j < panel.vectors(); ++j) {
      const Vec bias = load(biases + j * kLanes);
      for (float* row = result; row < result + end; row += pitch)
        store(row + j * kLanes,
              fma(Int8Math::to_reals(finisher.sum(row, j)), finisher.scales[j], bias));
    }
    deliver(job_, scratch_, block, panel, panel.filters, result, block.output_rows(pitch));
  }

  void store_levels(const Block& block, const Panel& panel, const Finisher finisher,
                    const Requantizer requantize) const {
    const View& out = job_.output;
    const BlockStrides rows = block.output_rows(s_.result_pitch);
    const bool in_place = out.channel == 1;
    auto* levels = buffer<std::uint8_t>(scratch_, w_.partial);
    for_each_output_run(job_, block, rows, [&](const OutputRun& run) {
      const float* row = buffer(scratch_, w_.result) + run.buffer;
      std::uint8_t* to =
          in_place ? out.at<std::uint8_t>(run.tensor + panel.first) : levels + run.buffer;
      const Index step = in_place ? out.x : rows.x, filters = panel.filters;
      for (Index left = run.count; left > 0; --left, row += rows.x, to += step) {
        Bits sums[kPanelVectors];
        unroll<kPanelVectors>([&](auto j) IM2COL_LAMBDA { sums[j] = finisher.sum(row, j); });
        store_level_row<kPanelVectors>(
            requantize, sums, [&](int j) IM2COL_LAMBDA { return finisher.scales[j]; }, to, filters);
      }
    });
    if (!in_place) scatter_levels(job_, block, panel, panel.filters, levels, rows);
  }

  TileBlock tiles_;
};

}  // namespace
}  // namespace im2col
