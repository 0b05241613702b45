// Transforms a panel of weights for the tiles, into [point][slice][channel][filter]. The transposed
// map takes the gradients of those back to the taps.
#pragma once

#include "kernels/pack.h"
#include "kernels/transforms.h"

namespace im2col {
namespace {

// The order of the slices in a sum. By whether they are full along (y, x), they come as
// (yes, no), (yes, yes), (no, yes), (no, no), so that the slices which a point needs are a range.
class SliceOrder {
 public:
  explicit SliceOrder(const Algorithm& a) : y_(a.y), x_(a.x) {}

  Index rank(Index y, Index x) const {
    const Index short_x = x_.slices - x_.full_slices;
    if (x < x_.full_slices) return y_.full_slices * short_x + y * x_.full_slices + x;
    return (y < y_.full_slices ? 0 : y_.slices * x_.full_slices) + y * short_x + x - x_.full_slices;
  }
  Index begin(Index x_point) const { return x_point == x_.points - 1 ? rank(0, 0) : 0; }
  Index end(Index y_point, Index x_point) const {
    if (y_point == y_.points - 1) return y_.full_slices * x_.slices;
    return x_point == x_.points - 1 ? rank(y_.slices, 0) : y_.slices * x_.slices;
  }

 private:
  const AxisTiling& y_;
  const AxisTiling& x_;
};

class TileWeights {
 public:
  TileWeights(const Job& job, char* scratch, const Panel& panel, Transforms transforms)
      : job_(job),
        g_(job.geometry),
        a_(job.algorithm),
        panel_(panel),
        transforms_(transforms),
        pitch_(job.schedule.panel_filters),
        plain_(buffer(scratch, job.schedule.workspace.plain_weights)),
        half_(buffer(scratch, job.schedule.workspace.half_weights)) {}

  // Channels [first, first + count).
  void transform(Index first, Index count, Real* to) const {
    for (Index done = 0, channels; done < count; done += channels) {
      channels = min(job_.schedule.transposed_channels, count - done);
      pack_terms(job_, panel_, (first + done) * g_.taps(), channels * g_.taps(), plain_);
      transform_terms(plain_, channels, count, to + done * pitch_);
    }
  }

  // From a whole plain panel.
  void transform_all(Real* plain, Real* to) const {
    const Index step = job_.schedule.transposed_channels;
    for (Index done = 0; done < g_.channels; done += step) {
      transform_terms(plain + done * g_.taps() * pitch_, min(step, g_.channels - done), g_.channels,
                      to + done * pitch_);
    }
  }

  // Adds to `plain`, which has a row for each term.
  void add_gradient(Real* transformed, Real* plain) const {
    for (Index done = 0, channels; done < g_.channels; done += channels) {
      channels = min(job_.schedule.transposed_channels, g_.channels - done);
      for_each_slice(plain_, channels, g_.channels, transformed + done * pitch_,
                     [&](const Pass& y, const Pass& x) {
                       transforms_.x.weight_gradient(x.reversed());
                       if (a_.y.tile != kNoTile) transforms_.y.weight_gradient(y.reversed());
                     });
      for (Index i = 0; i < channels * g_.taps() * pitch_; i += kLanes, plain += kLanes)
        store(plain, load(plain) + load(plain_ + i));
    }
  }

 private:
  void transform_terms(Real* plain, Index channels, Index slice_rows, Real* to) const {
    for_each_slice(plain, channels, slice_rows, to, [&](const Pass& y, const Pass& x) {
      if (a_.y.tile != kNoTile) transforms_.y.weight(y);
      transforms_.x.weight(x);
    });
  }

  // Calls body(pass along y, pass along x), which lead from `plain` to `transformed`.
  template <class Body>
  void for_each_slice(Real* plain, Index channels, Index slice_rows, Real* transformed,
                      Body body) const {
    const Index point = job_.schedule.packed_point;
    for (Index y = 0; y < a_.y.slices; ++y) {
      for (Index x = 0; x < a_.x.slices; ++x) {
        const Index y_tap = a_.y.first_tap(y, g_.y), x_tap = a_.x.first_tap(x, g_.x);
        const Index y_taps = min(ceil_div(g_.y.kernel - y_tap, g_.y.stride), a_.y.taps);
        const Index x_taps = min(ceil_div(g_.x.kernel - x_tap, g_.x.stride), a_.x.taps);
        const Index row = x_taps * pitch_;
        const Walk taps{plain + (y_tap * g_.x.kernel + x_tap) * pitch_, g_.x.stride * pitch_,
                        g_.taps() * pitch_};
        body({.from = {taps.data, g_.y.stride * g_.x.kernel * pitch_, taps.outer, taps.element},
              .to = {half_, row, a_.y.points * row, pitch_},
              .outer = channels,
              .inner = x_taps,
              .vectors = panel_.vectors(),
              .taps = a_.y.taps,
              .present_taps = y_taps},
             {.from = a_.y.tile == kNoTile ? taps : Walk{half_, pitch_, a_.y.points * row, row},
              .to = {transformed + SliceOrder(a_).rank(y, x) * slice_rows * pitch_, point, pitch_,
                     a_.x.points * point},
              .outer = channels,
              .inner = a_.y.points,
              .vectors = panel_.vectors(),
              .taps = a_.x.taps,
              .present_taps = x_taps});
      }
    }
  }

  const Job& job_;
  const Geometry& g_;
  const Algorithm& a_;
  const Panel& panel_;
  Transforms transforms_;
  Index pitch_;
  Real* plain_;
  Real* half_;
};

}  // namespace
}  // namespace im2col
