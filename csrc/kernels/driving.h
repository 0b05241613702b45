// The loops over units that every table of kernels shares.
#pragma once

#include "kernels/gemm.h"

namespace im2col {
namespace {

template <void (*kPackPanel)(const Job& job, char* scratch, Index group, const Panel& panel)>
void pack(const Job& job, char* scratch, UnitQueue& units) {
  const Schedule& s = job.schedule;
  for (Index unit; units.next(unit);) {
    const Index group = unit / s.panels * s.slab_groups;
    kPackPanel(job, scratch, group, Panel(job, group, unit % s.panels));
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

template <class Math>
double spin(Index rounds) {
  using V = typename Math::Lanes;
  volatile Real opaque = 0.5f;
  V half = (V)splat(opaque);
  V sums[kAccumulators];
  unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA { sums[i] = (V)splat(opaque); });
  for (Index round = 0; round < rounds; ++round) {
    unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA {
      half = (V)loaded_once((Vec)half);  // or a multiply that is not fused leaves the loop
      sums[i] = Math::multiply_add(half, half, sums[i]);
    });
  }
  unroll<kAccumulators>([&](auto i) IM2COL_LAMBDA { opaque = ((Vec)sums[i])[0]; });
  return static_cast<double>(rounds) * kAccumulators * kLanes;
}

}  // namespace
}  // namespace im2col
