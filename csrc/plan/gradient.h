// How a weight gradient is cut up. A unit sums one chunk of channels and filters over one partition
// of the positions, in a fixed order. The partitions' sums are then added in order.
#pragma once

#include "plan/schedule.h"

namespace im2col {

struct GradientPlan {
  Geometry chunk;  // one group's chunk, or one slab of a depthwise layer
  Algorithm algorithm;
  Schedule schedule;  // of the chunk

  Index slabs = 1;
  Index channel_chunks = 1;
  Index filter_chunks = 1;
  Index partitions = 1;
  Index threads = 1;

  Index panel_floats = 0;  // of one panel's plain sums, with a last row for the bias
  // Byte offsets into scratch memory, of buffers with a part for each panel.
  Index recent = 0;
  Index totals = 0;
  Index errors = 0;
  Index transformed_sums = 0;

  IM2COL_INLINE Index chunks() const { return slabs * channel_chunks * filter_chunks; }
  IM2COL_INLINE Index chunk_floats() const { return schedule.panels * panel_floats; }
};

GradientPlan plan_gradient(const Geometry& geometry, const Cpu& cpu, Layouts layouts, Index request,
                           Index threads);

}  // namespace im2col
