// Skips the products with padding, which a wide or dilated kernel over a small input is full of.
// The sum is cut into pieces of one tap or one row of taps. Each is multiplied only where it meets
// the input. Elsewhere its sum is the same for all outputs, and packing has made it.
#pragma once

#include "kernels/pack_int8.h"

namespace im2col {
namespace {

class PiecewiseSum {
 public:
  PiecewiseSum() = default;

  // Chooses the cheapest cut for this block, which may be none.
  PiecewiseSum(const Job& job, const Block& block) : job_(&job), block_(&block) {
    // What a piece costs besides its terms, in steps of the sum. A tap's runs are short.
    constexpr double kRowSteps = 4, kTapSteps = 8;
    const Geometry& g = job.geometry;
    if (g.padding_mode != PaddingMode::kZeros || g.channels * g.x.kernel < 4 * kRowSteps) return;
    const auto share_inside = [](const Axis& axis, const Extent& extent) {
      Index count = 0;
      for (Index tap = 0; tap < axis.kernel && axis.padded(); ++tap)
        count += inside(axis, extent, tap).size();
      return axis.padded() ? 1. * count / (axis.kernel * extent.tiles) : 1;
    };
    const double y = share_inside(g.y, block.y), x = share_inside(g.x, block.x);
    const double by_row = y * g.depth() + (g.y.kernel + 1) * kRowSteps,
                 by_tap = y * x * g.depth() + (g.taps() + 1) * kTapSteps;
    if (by_row < g.depth()) piece_taps_ = g.x.kernel;
    if (by_tap < g.depth() && by_tap < by_row) piece_taps_ = 1;
  }

  bool pays() const { return piece_taps_ > 0; }

  // `whole` has the block's rows and all the terms. Adds them to `sums`, which have a panel's
  // pitch.
  void add(const Product& whole, const Panel& panel, float* sums) const {
    const Geometry& g = job_->geometry;
    for (Index tap = 0; tap < g.taps(); tap += piece_taps_) {
      const Items lines = inside(g.y, block_->y, tap / g.x.kernel);
      const Items columns =
          piece_taps_ == 1 ? inside(g.x, block_->x, tap % g.x.kernel) : Items{0, block_->x.tiles};
      add_products(whole, panel, tap, lines, columns, sums);
      Index done = 0;
      for_each_run(lines, columns, [&](Index first, Index count) {
        add_padding(panel, tap, {done, first}, sums);
        done = first + count;
      });
      add_padding(panel, tap, {done, whole.rows}, sums);
    }
  }

 private:
  // The block's outputs for which this tap meets the input.
  static Items inside(const Axis& axis, const Extent& extent, Index tap) {
    return items_inside(extent.inputs.first + tap * axis.dilation, axis.stride, extent.tiles, axis);
  }

  // Covers a rectangle of each image. Calls body(first row of the product, rows).
  template <class Body>
  void for_each_run(Items lines, Items columns, Body body) const {
    const Index width = block_->x.tiles, joined = columns.size() == width ? lines.size() : 1;
    for (Index image = 0; image < block_->images && columns.size() > 0; ++image) {
      for (Index y = lines.begin; y < lines.end; y += joined)
        body((image * block_->y.tiles + y) * width + columns.begin, joined * columns.size());
    }
  }

  void add_products(const Product& whole, const Panel& panel, Index tap, Items lines, Items columns,
                    float* sums) const {
    const Index pitch = job_->schedule.panel_filters, channels = job_->geometry.channels;
    const Index end = (tap + piece_taps_) * channels,
                step = even_piece(piece_taps_ * channels, job_->algorithm.sum_block);
    const Index rows = block_->images * lines.size() * columns.size();
    Product p = whole;
    p.columns = panel.filters, p.c_pitch = p.addend_pitch = pitch;
    for (Index term = tap * channels; term < end && rows > 0; term += step) {
      p.depth = min(end - term, step), p.a_depth = whole.a_depth + term;
      select_packed(p, panel.packed, term);
      const Index share = ceil_div(p.prefetch_floats, rows);
      for_each_run(lines, columns, [&](Index first, Index count) {
        p.rows = count, p.a_rows = whole.a_rows + first, p.addend = p.c = sums + first * pitch;
        p.prefetch_floats = count * share;
        multiply_block(p);
        p.prefetch += p.prefetch_floats;
      });
    }
  }

  void add_padding(const Panel& panel, Index tap, Items rows, float* sums) const {
    const Index pitch = job_->schedule.panel_filters;
    const float* totals = sums_over_padding(*job_, panel, tap);
    for (Index i = 0; i < panel.filters && rows.size() > 0; i += kLanes) {
      const Words piece = (Words)load(totals + (piece_taps_ - 1) * pitch + i) -
                          (tap > 0 ? (Words)load(totals - pitch + i) : Words{});
      for (Index row = rows.begin; row < rows.end; ++row)
        store(sums + row * pitch + i, (Vec)((Words)load(sums + row * pitch + i) + piece));
    }
  }

  const Job* job_ = nullptr;
  const Block* block_ = nullptr;
  Index piece_taps_ = 0;
};

}  // namespace
}  // namespace im2col
