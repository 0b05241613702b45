// The cost model: estimates, in cycles of a core that starts two vector FMAs in each.
#pragma once

#include <cstdlib>

#include "plan/algorithm.h"
#include "plan/schedule.h"

namespace im2col {

inline Index knob(const char* name, Index fallback) {  // TUNING
  const char* value = std::getenv(name);
  return value ? std::atol(value) : fallback;
}

double packed_bytes(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu);

double estimate_cycles(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu,
                       bool frozen);

// The cheaper way to run plain im2col between these layouts. Both give the same bits.
Lanes choose_lanes(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu,
                   Layouts layouts);

}  // namespace im2col
