// The entry points of one instruction set. Everything behind them has internal linkage.
#pragma once

#include "kernels/filter_lanes.h"
#include "kernels/position_lanes.h"
#include "kernels/tiled.h"

namespace im2col {
namespace {

void pack(const Job& job, char* scratch, UnitQueue& units) {
  const Schedule& s = job.schedule;
  const WeightPacker packer(job, scratch);
  for (Index unit; units.next(unit);) {
    packer.pack_panel(Panel(job, unit / s.panels, unit % s.panels));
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
  if (job.algorithm.tiled()) return drive<TiledDriver>(job, scratch, units);
  if (job.schedule.lanes != Lanes::kPositions) return drive<FilterLanesDriver>(job, scratch, units);
  drive<PositionLanesDriver>(job, scratch, units);
}

double spin_fmas(Index rounds) {
  volatile float opaque = 0.5f;
  const Vec half = splat(opaque);
  Vec sums[kAccumulators];
  unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA { sums[i] = splat(opaque); });
  for (Index round = 0; round < rounds; ++round) {
    unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA { sums[i] = fma(half, half, sums[i]); });
  }
  unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA { opaque = sums[i][0]; });
  return static_cast<double>(rounds) * kAccumulators * kLanes;
}

constexpr KernelTable kKernels{kLanes, kPanelFloats, pack, convolve, spin_fmas};

}  // namespace
}  // namespace im2col
