// The floating-point entry points of one instruction set. Everything behind them has internal
// linkage.
#pragma once

#include "kernels/depth_lanes.h"
#include "kernels/depthwise.h"
#include "kernels/driving.h"
#include "kernels/filter_lanes.h"
#include "kernels/position_lanes.h"
#include "kernels/tiled.h"
#include "kernels/weight_gradient.h"
#ifdef IM2COL_SKIPS_ZEROS
#include "kernels/sparse_filter_lanes.h"
#endif

namespace im2col {
namespace {

#ifndef IM2COL_SKIPS_ZEROS
constexpr int kSparseVectors = 0;
#endif

void pack_panel(const Job& job, char* scratch, Index group, const Panel& panel) {
  const Geometry& g = job.geometry;
  const Algorithm& a = job.algorithm;

  if (a.tiled())
    return TileWeights(job, scratch, panel, transforms_of(a))
        .transform(0, g.channels, panel.packed);
  if (job.schedule.lanes == Lanes::kPositions) {
    return pack_filter_rows(job, panel.first,
                            min(job.schedule.slab_groups, g.groups - group) * panel.filters,
                            panel.packed);
  }
  a.taps_outermost ? pack_by_tap(job, panel, panel.packed)
                   : pack_terms(job, panel, 0, g.depth(), panel.packed);
}

void convolve(const Job& job, char* scratch, UnitQueue& units) {
  const Algorithm& a = job.algorithm;

  if (a.tiled()) return drive<TiledDriver>(job, scratch, units);
  if (a.sum == Sum::kStencil) return drive<DepthwiseDriver>(job, scratch, units);
  if (a.sum == Sum::kDots) return drive<DepthLanesDriver>(job, scratch, units);
  if (job.schedule.lanes == Lanes::kPositions)
    return drive<PositionLanesDriver>(job, scratch, units);
#ifdef IM2COL_SKIPS_ZEROS
  if (job.schedule.lanes == Lanes::kSparseFilters)
    return drive<FilterLanesDriver<SparseTerms>>(job, scratch, units);
#endif
  drive<FilterLanesDriver<PlainTerms>>(job, scratch, units);
}

constexpr FloatKernels kFloatKernels{{pack<pack_panel>, convolve, spin<FloatMath>, 1},
                                     kLanes,
                                     kPanelFloats,
                                     kSparseVectors * kLanes,
                                     sizeof(Real),
                                     sum_gradient,
                                     join_partitions};

}  // namespace
}  // namespace im2col
