// Moves a panel of weights between the tensor and the GEMM's layout, which has a row for each term
// of the plain sum and filters along the lanes.
#pragma once

#include "kernels/copy.h"
#include "kernels/unit.h"

namespace im2col {
namespace {

Index tap_offset(const Job& job, Index tap) {
  return tap / job.geometry.x.kernel * job.weight.y + tap % job.geometry.x.kernel * job.weight.x;
}

// 1 or -1 if each tap follows the last in memory, forwards or backwards, and else 0.
Index tap_direction(const Job& job) {
  const Geometry& g = job.geometry;
  const View& w = job.weight;
  const Index step = g.x.kernel > 1 ? w.x : g.y.kernel > 1 ? w.y : 1;
  return step * step == 1 && (g.y.kernel == 1 || w.y == step * g.x.kernel) ? step : 0;
}

// Whether each filter's terms follow each other in memory.
bool has_contiguous_filters(const Job& job) {
  return tap_direction(job) == 1 &&
         (job.tensor_channels == 1 || job.weight.channel == job.geometry.taps());
}

// Covers terms [first, first + count) of a panel that has no phases, with matrices that are quick
// to copy. Calls body(region of the weight, its first term less `first`, step between terms,
// terms).
template <class Body>
IM2COL_INLINE void for_each_weight_region(const Job& job, const Panel& panel, Index first,
                                          Index count, Body body) {
  const View& w = job.weight;
  const Index taps = job.geometry.taps(), origin = filter_offset(job, panel.first),
              direction = tap_direction(job);
  if (has_contiguous_filters(job)) return body(Region{origin + first, 1, w.image}, 0, 1, count);
  if (direction != 0 && taps > 4 && w.channel != 1) {
    for (Index done = 0, terms; done < count; done += terms) {
      const Index tap = (first + done) % taps;
      terms = min(taps - tap, count - done);
      const Index lowest = direction > 0 ? 0 : terms - 1;
      body(Region{origin + (first + done) / taps * w.channel + (tap + lowest) * direction, 1,
                  w.image},
           done + lowest, direction, terms);
    }
    return;
  }
  for (Index i = 0; i < min(count, taps); ++i) {
    const Index offset = (first + i) / taps * w.channel + tap_offset(job, (first + i) % taps);
    body(Region{origin + offset, w.channel, w.image}, i, taps, ceil_div(count - i, taps));
  }
}

void zero_spare_lanes(const Panel& panel, Index rows, Real* to) {
  if (panel.filters % kLanes == 0) return;
  fill_matrix({to + (panel.vectors() - 1) * kLanes, panel.pitch, 1}, rows, kLanes);
}

// A term at a time, since a panel's runs are neighbours in the weight and its channels are not.
template <class T>
void pack_phases(const Job& job, const Panel& panel, Index first, Index count, Real* to) {
  FilterRun runs[kPanelVectors * kLanes];
  FilterRun* end = runs;
  for_each_filter_run(job, panel.first, panel.filters, [&](const FilterRun& run) { *end++ = run; });
  const Index taps = job.geometry.taps(), step = run_weight_step(job),
              channel_stride = job.weight.channel;
  const Index pitch = panel.pitch;
  constexpr Index kPrefetchedChannels = 16 * kLineReals / (kPanelVectors * kLanes);
  for (Index term = first; term < first + count; ++term, to += pitch) {
    const T* from = job.weight.at<T>(term / taps * channel_stride + tap_offset(job, term % taps));
    for (const FilterRun* run = runs; run != end; ++run) {
      const T* source = from + run->weight;
      __builtin_prefetch(source + kPrefetchedChannels * channel_stride);
      if (step == 1 && run->count <= kLanes) {
        // The next run overwrites the spare lanes.
        const Vec v = load_first(source, run->count);
        run->lane + kLanes <= pitch ? store(to + run->lane, v)
                                    : store_first(to + run->lane, v, run->count);
      } else {
        copy_matrix<Real, T>({source, 0, step}, {to + run->lane, 0, 1}, 1, run->count);
      }
    }
  }
}

// Terms [first, first + count) of the plain sum.
void pack_terms(const Job& job, const Panel& panel, Index first, Index count, Real* to) {
  const Index pitch = panel.pitch;
  zero_spare_lanes(panel, count, to);
  if (job.geometry.phases() > 1) {
    return with_element(job.weight.dtype,
                        [&]<class T>(T) { pack_phases<T>(job, panel, first, count, to); });
  }
  for_each_weight_region(
      job, panel, first, count, [&](Region from, Index term, Index step, Index terms) {
        read(job.weight, from, {to + term * pitch, step * pitch, 1}, terms, panel.filters);
      });
}

void unpack_terms(const Job& job, const Panel& panel, const Real* from) {
  const Index pitch = panel.pitch;
  for_each_weight_region(
      job, panel, 0, job.geometry.depth(), [&](Region to, Index term, Index step, Index terms) {
        write({from + term * pitch, step * pitch, 1}, job.weight, to, terms, panel.filters);
      });
}

// The whole plain sum, with taps outermost.
void pack_by_tap(const Job& job, const Panel& panel, Real* to) {
  const Geometry& g = job.geometry;
  const View& w = job.weight;
  const Index origin = filter_offset(job, panel.first), pitch = panel.pitch,
              tap_pitch = g.channels * pitch;
  zero_spare_lanes(panel, g.depth(), to);
  if (tap_direction(job) == 1) {
    for (Index c = 0; c < g.channels; ++c) {
      read(w, {origin + c * w.channel, 1, w.image}, {to + c * pitch, tap_pitch, 1}, g.taps(),
           panel.filters);
    }
  } else {
    for (Index tap = 0; tap < g.taps(); ++tap) {
      read(w, {origin + tap_offset(job, tap), w.channel, w.image}, {to + tap * tap_pitch, pitch, 1},
           g.channels, panel.filters);
    }
  }
}

// A row for each filter, for kernels that broadcast weights or load them along their terms.
void pack_filter_rows(const Job& job, Index first, Index count, Real* to) {
  const Geometry& g = job.geometry;
  const View& w = job.weight;
  const Index step = run_weight_step(job);
  for_each_filter_run(job, first, count, [&](const FilterRun& run) {
    Real* rows = to + run.lane * g.depth();
    if (has_contiguous_filters(job)) {
      return read(w, {run.weight, step, 1}, {rows, g.depth(), 1}, run.count, g.depth());
    }
    for (Index tap = 0; tap < g.taps(); ++tap) {
      for (Index i = 0; i < run.count; ++i) {
        read(w, {run.weight + i * step + tap_offset(job, tap), 0, w.channel},
             {rows + i * g.depth() + tap, 0, g.taps()}, 1, g.channels);
      }
    }
  });
}

}  // namespace
}  // namespace im2col
