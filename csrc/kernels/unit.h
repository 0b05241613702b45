// Turns a unit's number into the positions and filters that it covers.
#pragma once

#include "kernels/job.h"
#include "simd/vec.h"

namespace im2col {
namespace {

// A block's share of one axis.
struct Extent {
  Index first = 0;  // output position
  Index tiles = 0;
  Index residues = 0;
  Lattice inputs;
  Lattice outputs;  // whole tiles, so it may pass the end of the output

  Extent() = default;
  Extent(const Axis& axis, const AxisTiling& t, const AxisSchedule& s, Index block) {
    const Index tile_step = t.outputs * t.spacing, total = ceil_div(axis.output, tile_step);
    const auto start = [&](Index i) {
      return s.even ? i * (total / s.tile_blocks) + i * (total % s.tile_blocks) / s.tile_blocks
                    : min(i * s.block_tiles, total);
    };
    const Index first_tile = start(block / s.residue_blocks);
    const Index first_residue = block % s.residue_blocks * s.block_residues;
    first = first_tile * tile_step + first_residue;
    tiles = start(block / s.residue_blocks + 1) - first_tile;
    residues = min(s.block_residues, min(t.spacing, axis.output) - first_residue);
    inputs = s.staged;
    inputs.first = first * axis.stride - axis.pad_before;
    outputs = {.first = first, .bands = tiles * t.outputs, .band_step = t.spacing, .run = residues};
  }
};

struct Block {
  Index group = 0;
  Index groups = 0;
  Index image = 0;
  Index images = 0;
  Extent y;
  Extent x;

  Block() = default;
  Block(const Job& job, Index number) {
    const Geometry& g = job.geometry;
    const Schedule& s = job.schedule;
    // Slabs of channels-last groups share cache lines and pages, so they follow each other.
    const bool slabs_innermost = s.lanes == Lanes::kGroups;
    group = (slabs_innermost ? number % s.slabs : number / s.blocks()) * s.slab_groups;
    if (slabs_innermost) number /= s.slabs;
    x = Extent(g.x, job.algorithm.x, s.x, number % s.x.blocks());
    number /= s.x.blocks();
    y = Extent(g.y, job.algorithm.y, s.y, number % s.y.blocks());
    number /= s.y.blocks();
    image = number % s.image_blocks * s.block_images;
    images = min(s.block_images, g.batch - image);
    groups = min(s.slab_groups, g.groups - group);
  }

  Index outputs() const { return images * y.outputs.size() * x.outputs.size(); }

  // Strides of a buffer with a row of `pitch` floats for each output.
  BlockStrides output_rows(Index pitch) const {
    const Index line = x.outputs.size() * pitch;
    return {.image = y.outputs.size() * line,
            .channel = 1,
            .y_band = y.residues * line,
            .y = line,
            .x_band = x.residues * pitch,
            .x = pitch};
  }
};

struct Panel {
  Index first;    // counted over all groups
  Index filters;  // with positions along the lanes, of each group
  Index pitch;    // between the terms of its packed weight
  Real* packed;   // null unless the weight is packed ahead

  Panel(const Job& job, Index group, Index number) {
    const Schedule& s = job.schedule;
    first = group * job.geometry.filters + number * s.panel_filters;
    filters = min(s.panel_filters, job.geometry.filters - number * s.panel_filters);
    if (s.lanes == Lanes::kGroups) filters = min(s.slab_groups, job.geometry.groups - group);
    pitch = s.lanes == Lanes::kSparseFilters ? vectors() * kLanes : s.panel_filters;
    packed = s.packs_ahead ? static_cast<Real*>(job.packed) +
                                 (group / s.slab_groups * s.panels + number) * s.packed_panel
                           : nullptr;
  }

  Index vectors() const { return ceil_div(filters, kLanes); }
};

// Filters that follow each other in a panel, and lie evenly spaced in the weight and the output.
struct FilterRun {
  Index lane;  // the first one's place in the panel
  Index count;
  Index channel;  // of the output
  Index weight;   // offset
  Index y_phase;
  Index x_phase;
};

// Covers filters [first, first + count). A run steps over x phases if they are innermost, and over
// channels if not.
template <class Body>
IM2COL_INLINE void for_each_filter_run(const Job& job, Index first, Index count, Body body) {
  const Geometry& g = job.geometry;
  const bool over_phases = job.schedule.phases_innermost;
  const Index channels = g.filters / g.phases(), local = first % g.filters;
  const Index phase = over_phases ? local % g.phases() : local / channels;
  Index group = first / g.filters, channel = over_phases ? local / g.phases() : local % channels;
  Index y = phase / g.x.phases, x = phase % g.x.phases;
  const auto carries = [](Index& digit, Index base) {
    return ++digit == base && (digit = 0, true);
  };
  for (Index lane = 0; lane < count;) {
    const Index length = min(over_phases ? g.x.phases - x : channels - channel, count - lane);
    const Index weight = group * job.weight_group + channel * job.weight.image +
                         y * job.y_phases.weight + x * job.x_phases.weight;
    body(FilterRun{lane, length, group * channels + channel, weight, y, x});
    lane += length;
    (over_phases ? x : channel) = 0;
    group += over_phases ? carries(y, g.y.phases) && carries(channel, channels)
                         : carries(x, g.x.phases) && carries(y, g.y.phases);
  }
}

// The stride in the weight between the filters of a run.
Index run_weight_step(const Job& job) {
  return job.schedule.phases_innermost ? job.x_phases.weight : job.weight.image;
}

// The offset in the weight of a filter that has no phases.
Index filter_offset(const Job& job, Index filter) {
  return filter / job.geometry.filters * job.weight_group +
         filter % job.geometry.filters * job.weight.image;
}

template <class T = Real>
T* buffer(char* scratch, Index offset) {
  return reinterpret_cast<T*>(scratch + offset);
}

}  // namespace
}  // namespace im2col
