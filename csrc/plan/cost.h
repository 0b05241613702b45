// The cost model: estimates, in cycles of a core that starts two vector FMAs in each.
#pragma once

#include "plan/algorithm.h"
#include "plan/schedule.h"

namespace im2col {

double packed_bytes(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu);

double estimate_cycles(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu,
                       Request request);

// With the algorithm that the planner chooses, and with zeros skipped where that pays.
double estimate_float_cycles(const Geometry& geometry, const Cpu& cpu, Request request,
                             int nonzero_percent);

double estimate_gradient_cycles(const Geometry& geometry, const Algorithm& algorithm,
                                const Cpu& cpu);

double estimate_int8_cycles(const Geometry& in_words, const Algorithm& algorithm, const Cpu& cpu,
                            Layouts layouts, Request request);

// For a frozen layer that quantizes its float input and dequantizes its output.
double estimate_int8_cycles(const Geometry& geometry, const Cpu& cpu);

// The cheaper way to run plain im2col between these layouts. All give the same bits.
Lanes choose_lanes(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu,
                   Layouts layouts);

}  // namespace im2col
