// Lays weights out for the GEMM, with filters along the lanes: transposed, and for tiles also
// transformed. The same code packs a whole weight ahead, or one chunk just before its use.
#pragma once

#include "kernels/copy.h"
#include "kernels/transforms.h"
#include "kernels/unit.h"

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

class WeightPacker {
 public:
  WeightPacker(const Job& job, char* scratch)
      : job_(job),
        g_(job.geometry),
        pitch_(job.schedule.panel_filters),
        plain_(buffer(scratch, job.schedule.workspace.plain_weights)),
        half_(buffer(scratch, job.schedule.workspace.half_weights)) {}

  void pack_panel(const Panel& panel) const {
    if (job_.algorithm.tiled()) return transform(panel, 0, g_.channels, panel.packed);
    if (job_.algorithm.taps_outermost) return transpose_by_tap(panel, panel.packed);
    transpose(panel, 0, g_.depth(), panel.packed);
  }

  // Terms [first, first + count) of the plain sum, a row for each.
  void transpose(const Panel& panel, Index first, Index count, float* to) const {
    const View<const float>& w = job_.weight;
    const float* from = w.data + panel.first * w.image;
    const Index taps = g_.taps();
    zero_spare_lanes(panel, count, to);
    if (taps_are_contiguous() && (g_.channels == 1 || w.channel == taps)) {
      return copy_matrix({from + first, 1, w.image}, {to, pitch_, 1}, count, panel.filters);
    }
    for (Index i = 0; i < min(count, taps); ++i) {
      const Index offset = (first + i) / taps * w.channel + tap_offset((first + i) % taps);
      copy_matrix({from + offset, w.channel, w.image}, {to + i * pitch_, taps * pitch_, 1},
                  ceil_div(count - i, taps), panel.filters);
    }
  }

  // Channels [first, first + count), as [point][slice][channel][filter].
  void transform(const Panel& panel, Index first, Index count, float* to) const {
    const Algorithm& a = job_.algorithm;
    const Index step = job_.schedule.transposed_channels;
    for (Index done = 0; done < count; done += step) {
      const Index channels = min(step, count - done);
      transpose(panel, (first + done) * g_.taps(), channels * g_.taps(), plain_);
      for (Index y = 0; y < a.y.slices; ++y) {
        for (Index x = 0; x < a.x.slices; ++x) {
          const Index row = SliceOrder(a).rank(y, x) * count + done;
          transform_slice(panel, channels, a.y.first_tap(y, g_.y), a.x.first_tap(x, g_.x),
                          to + row * pitch_);
        }
      }
    }
  }

 private:
  bool taps_are_contiguous() const {
    const View<const float>& w = job_.weight;
    return (g_.x.kernel == 1 || w.x == 1) && (g_.y.kernel == 1 || w.y == g_.x.kernel);
  }

  Index tap_offset(Index tap) const {
    return tap / g_.x.kernel * job_.weight.y + tap % g_.x.kernel * job_.weight.x;
  }

  void zero_spare_lanes(const Panel& panel, Index rows, float* to) const {
    if (panel.filters % kLanes == 0) return;
    zero_matrix({to + (panel.vectors() - 1) * kLanes, pitch_, 1}, rows, kLanes);
  }

  // The whole plain sum, with taps outermost.
  void transpose_by_tap(const Panel& panel, float* to) const {
    const View<const float>& w = job_.weight;
    const float* from = w.data + panel.first * w.image;
    const Index tap_pitch = g_.channels * pitch_;
    zero_spare_lanes(panel, g_.depth(), to);
    if (taps_are_contiguous()) {
      for (Index c = 0; c < g_.channels; ++c) {
        copy_matrix({from + c * w.channel, 1, w.image}, {to + c * pitch_, tap_pitch, 1}, g_.taps(),
                    panel.filters);
      }
    } else {
      for (Index tap = 0; tap < g_.taps(); ++tap) {
        copy_matrix({from + tap_offset(tap), w.channel, w.image}, {to + tap * tap_pitch, pitch_, 1},
                    g_.channels, panel.filters);
      }
    }
  }

  void transform_slice(const Panel& panel, Index channels, Index y_tap, Index x_tap,
                       float* to) const {
    const Algorithm& a = job_.algorithm;
    const Index point = job_.schedule.packed_point;
    const Index y_taps = min(ceil_div(g_.y.kernel - y_tap, g_.y.stride), a.y.taps);
    const Index x_taps = min(ceil_div(g_.x.kernel - x_tap, g_.x.stride), a.x.taps);
    Walk<const float> from{plain_ + (y_tap * g_.x.kernel + x_tap) * pitch_, g_.x.stride * pitch_,
                           g_.taps() * pitch_};
    if (a.y.tile != kNoTile) {
      const Index row = x_taps * pitch_;
      transform_of(a.y).weight(
          {.from = {from.data, g_.y.stride * g_.x.kernel * pitch_, from.outer, from.element},
           .to = {half_, row, a.y.points * row, pitch_},
           .outer = channels,
           .inner = x_taps,
           .vectors = panel.vectors(),
           .taps = a.y.taps,
           .present_taps = y_taps});
      from = {half_, pitch_, a.y.points * row, row};
    }
    transform_of(a.x).weight({.from = from,
                              .to = {to, point, pitch_, a.x.points * point},
                              .outer = channels,
                              .inner = a.y.points,
                              .vectors = panel.vectors(),
                              .taps = a.x.taps,
                              .present_taps = x_taps});
  }

  const Job& job_;
  const Geometry& g_;
  Index pitch_;
  float* plain_;
  float* half_;
};

}  // namespace
}  // namespace im2col
