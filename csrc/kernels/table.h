// The entry points of one instruction set. Everything behind them has internal linkage.
#pragma once

#include "kernels/filter_lanes.h"
#include "kernels/position_lanes.h"
#include "kernels/quantized.h"
#include "kernels/tiled.h"

namespace im2col {
namespace {

void pack(const Job& job, char* scratch, UnitQueue& units) {
  const Schedule& s = job.schedule;
  const WeightPacker packer(job, scratch);
  for (Index unit; units.next(unit);) {
    const Index group = unit / s.panels * s.slab_groups;
    const Panel panel(job, group, unit % s.panels);
    job.algorithm.int8 ? pack_int8_panel(job, group, panel, scratch) : packer.pack_panel(panel);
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
  if (job.algorithm.int8) return drive<QuantizedDriver>(job, scratch, units);
  if (job.algorithm.tiled()) return drive<TiledDriver>(job, scratch, units);
  if (job.schedule.lanes != Lanes::kPositions) return drive<FilterLanesDriver>(job, scratch, units);
  drive<PositionLanesDriver>(job, scratch, units);
}

template <class Math>
double spin(Index rounds) {
  using V = typename Math::Lanes;
  volatile float opaque = 0.5f;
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

double spin_fmas(Index rounds, bool int8) {
  return int8 ? spin<Int8Math>(rounds) * kWordChannels : spin<FloatMath>(rounds);
}

constexpr KernelTable kKernels{kLanes, kPanelFloats, kWordChannels, pack, convolve, spin_fmas};

}  // namespace
}  // namespace im2col
