// The entry points of one instruction set. Everything behind them has internal linkage.
#pragma once

#include "kernels/depth_lanes.h"
#include "kernels/depthwise.h"
#include "kernels/filter_lanes.h"
#include "kernels/position_lanes.h"
#include "kernels/tiled.h"
#include "kernels/weight_gradient.h"
#ifndef IM2COL_FLOAT64
#include "kernels/quantized.h"
#endif
#ifdef IM2COL_BFLOAT16_DOT
#include "kernels/bfloat16.h"
#endif

namespace im2col {
namespace {

void pack_panel(const Job& job, char* scratch, Index group, const Panel& panel) {
  const Geometry& g = job.geometry;
  const Algorithm& a = job.algorithm;
#ifndef IM2COL_FLOAT64
  if (a.int8()) return pack_int8_panel(job, group, panel, scratch);
#endif
#ifdef IM2COL_BFLOAT16_DOT
  if (a.sum == Sum::kBfloat16) return pack_bfloat16_panel(job, scratch, panel);
#endif
  if (a.tiled()) return TileWeights(job, scratch, panel).transform(0, g.channels, panel.packed);
  if (job.schedule.lanes == Lanes::kPositions) {
    return pack_filter_rows(job, panel.first,
                            min(job.schedule.slab_groups, g.groups - group) * panel.filters,
                            panel.packed);
  }
  a.taps_outermost ? pack_by_tap(job, panel, panel.packed)
                   : pack_terms(job, panel, 0, g.depth(), panel.packed);
}

void pack(const Job& job, char* scratch, UnitQueue& units) {
  const Schedule& s = job.schedule;
  for (Index unit; units.next(unit);) {
    const Index group = unit / s.panels * s.slab_groups;
    pack_panel(job, scratch, group, Panel(job, group, unit % s.panels));
  }
}

// A thread's units mostly follow each other, so it stages a block once for all of its panels.
template <class Driver>
void drive(const Job& job, char* scratch, UnitQueue& units) {
  const Schedule& s = job.schedule;
  Driver driver(job, scratch);
  Index staged = -1;
  Block block;
  for (Index unit; units.next(unit);) {
    if (unit / s.panels != staged) {
      staged = unit / s.panels;
      block = Block(job, staged);
      driver.stage(block);
    }
    driver.compute(block, Panel(job, block.group, unit % s.panels));
  }
}

void convolve(const Job& job, char* scratch, UnitQueue& units) {
  const Algorithm& a = job.algorithm;
#ifndef IM2COL_FLOAT64
  if (a.int8()) return drive<QuantizedDriver>(job, scratch, units);
#endif
#ifdef IM2COL_BFLOAT16_DOT
  if (a.sum == Sum::kBfloat16) return drive<FilterLanesDriver<Bfloat16Terms>>(job, scratch, units);
#endif
  if (a.tiled()) return drive<TiledDriver>(job, scratch, units);
  if (a.sum == Sum::kStencil) return drive<DepthwiseDriver>(job, scratch, units);
  if (a.sum == Sum::kDots) return drive<DepthLanesDriver>(job, scratch, units);
  if (job.schedule.lanes == Lanes::kPositions)
    return drive<PositionLanesDriver>(job, scratch, units);
  drive<FilterLanesDriver<PlainTerms>>(job, scratch, units);
}

template <class Math>
double spin(Index rounds) {
  using V = typename Math::Lanes;
  volatile Real opaque = 0.5f;
  const V half = (V)splat(opaque);
  V sums[kAccumulators];
  unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA { sums[i] = (V)splat(opaque); });
  for (Index round = 0; round < rounds; ++round) {
    unroll<kAccumulators>([&](auto i)
                              IM2COL_LAMBDA { sums[i] = Math::multiply_add(half, half, sums[i]); });
  }
  unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA { opaque = ((Vec)sums[i])[0]; });
  return static_cast<double>(rounds) * kAccumulators * kLanes;
}

double spin_fmas(Index rounds, [[maybe_unused]] bool int8) {
#ifndef IM2COL_FLOAT64
  if (int8) return spin<Int8Math>(rounds) * kWordChannels;
#endif
  return spin<FloatMath>(rounds);
}

constexpr Cpu kCpu{
    .lanes = kLanes,
    .panel_floats = kPanelFloats,
#ifndef IM2COL_FLOAT64
    .word_channels = kWordChannels,
#endif
#ifdef IM2COL_BFLOAT16_DOT
    .multiplies_bfloat16 = true,
#endif
    .real_bytes = sizeof(Real),
};

constexpr KernelTable kKernels{kCpu, pack, convolve, sum_gradient, join_partitions, spin_fmas};

}  // namespace
}  // namespace im2col
