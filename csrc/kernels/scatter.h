// The way out: a block's results go to the output tensor, less those past its edges.
#pragma once

#include "kernels/epilogue.h"

namespace im2col {
namespace {

// The offset of a block's first output, for a panel that has no phases.
Index first_output(const Job& job, const Block& block, const Panel& panel) {
  const View& out = job.output;
  return block.image * out.image + panel.first * out.channel + block.y.first * out.y +
         block.x.first * out.x;
}

bool can_store_directly(const Job& job) {
  return job.output.dtype == kRealDtype && job.geometry.phases() == 1;
}

// Whether a block of plain outputs is one run of the output tensor, `output.x` apart.
bool outputs_are_one_run(const Job& job, const Block& block) {
  const View& out = job.output;
  const Index line = block.x.tiles * out.x;
  return (block.y.tiles == 1 || out.y == line) &&
         (block.images == 1 || out.image == block.y.tiles * line);
}

// Outputs that follow each other both in a buffer and in the tensor.
struct OutputRun {
  Index buffer;  // offsets, at the first channel of each
  Index tensor;
  Index y;
  Index x;
  Index count;
};

template <class Body>
IM2COL_INLINE void for_each_output_run(const Job& job, const Block& block,
                                       const BlockStrides& strides, Body body) {
  const Geometry& g = job.geometry;
  const View& out = job.output;
  Lattice y = block.y.outputs, x = merge_bands(block.x.outputs, strides.x_band, strides.x);
  Index x_end = g.x.output;
  // Whole rows that follow each other on both sides are one run.
  if (x.bands == 1 && x.run == x_end && y.band_step == 1 && strides.y_band == x.run * strides.x &&
      out.y == x.run * out.x && g.phases() == 1) {
    x_end = x.run *= min(y.bands, g.y.output - y.first);
    y.bands = 1;
  }
  for (Index image = 0; image < block.images; ++image) {
    for (Index y_band = 0; y_band < y.bands; ++y_band) {
      const Index first_row = y.first + y_band * y.band_step;
      for (Index item = 0; item < min(y.run, g.y.output - first_row); ++item) {
        const Index buffer = image * strides.image + y_band * strides.y_band + item * strides.y;
        const Index tensor = (block.image + image) * out.image + (first_row + item) * out.y;
        for (Index x_band = 0; x_band < x.bands; ++x_band) {
          const Index column = x.first + x_band * x.band_step, count = min(x.run, x_end - column);
          if (count <= 0) break;
          body(OutputRun{buffer + x_band * strides.x_band, tensor + column * out.x,
                         first_row + item, column, count});
        }
      }
    }
  }
}

// A vector of results holds kPhases phases of several lines of the output. A square of such vectors
// gives each line a whole vector. Writes outputs [begin, end) of the lines that are not null.
template <int kPhases>
void interleave_phases(const Real* from, Index pitch, Real* const* lines, Index begin, Index end) {
  constexpr int kSide = kLanes / kPhases;
  if constexpr (kSide > 1) {
    constexpr Index kAhead = 16 * kLineReals;  // too many streams for hardware prefetchers
    const Index last_row = (end - 1) / kPhases;
    for (Index first = 0; first < end; first += kLanes) {
      Vec square[kSide];
      unroll<kSide>([&](auto i) IM2COL_LAMBDA {
        square[i] = load(from + min(first / kPhases + i, last_row) * pitch);
      });
      transpose_runs<kPhases>(square);
      const Index low = max(begin - first, 0), high = min(end - first, kLanes);
      unroll<kSide>([&](auto i) IM2COL_LAMBDA {
        if (lines[i] == nullptr) return;
        __builtin_prefetch(lines[i] + first + kAhead, 1, 2);
        store_between(lines[i] + first, square[i], low, high);
      });
    }
  }
}

// Writes one run of positions of a transposed convolution, whose filters are phases.
void scatter_phases(const Job& job, const Panel& panel, Index filters, Matrix<const Real> from,
                    const OutputRun& at) {
  const Geometry& g = job.geometry;
  const View& out = job.output;
  const Phases &y = job.y_phases, &x = job.x_phases;
  const bool over_phases = job.schedule.phases_innermost;
  const Index y_begin = at.y == 0 ? y.first_begin : 0,
              y_end = at.y == g.y.output - 1 ? y.last_end : g.y.phases;
  // Rows [begin, end) have all their phases.
  const Index begin = at.x == 0 && x.first_begin > 0;
  const Index end =
      max(at.count - (at.x + at.count == g.x.output && x.last_end < g.x.phases), begin);
  const auto offset = [&](const FilterRun& run) {
    return at.tensor + run.channel * out.channel + run.y_phase * y.output + run.x_phase * x.output;
  };
  const auto copy = [&](const FilterRun& run, Index row, Index rows, Index skipped, Index count) {
    const Index step = over_phases ? x.output : out.channel;
    if (rows <= 0 || count <= 0) return;
    write({from.data + row * from.row + (run.lane + skipped) * from.column, from.row, from.column},
          out, {offset(run) + row * out.x + skipped * step, out.x, step}, rows, count);
  };
  const auto copy_edge = [&](const FilterRun& run, Index row) {
    const Index low = (at.x + row == 0 ? x.first_begin : 0) - run.x_phase;
    const Index high = (at.x + row == g.x.output - 1 ? x.last_end : g.x.phases) - run.x_phase;
    if (over_phases) return copy(run, row, 1, max(low, 0), min(high, run.count) - max(low, 0));
    if (low <= 0 && high > 0) copy(run, row, 1, 0, run.count);
  };

  const Index phases = g.x.phases;
  const auto interleave = phases == 2   ? interleave_phases<2>
                          : phases == 4 ? interleave_phases<4>
                          : phases == 8 ? interleave_phases<8>
                                        : nullptr;
  const auto is_cropped = [&](const FilterRun& run) {
    return run.y_phase < y_begin || run.y_phase >= y_end;
  };
  if (interleave && over_phases && phases < kLanes && out.dtype == kRealDtype && from.column == 1 &&
      out.x == phases) {
    Real* lines[kLanes] = {};
    Index count = 0;
    const Index trimmed = at.x + at.count == g.x.output ? phases - x.last_end : 0;
    return for_each_filter_run(job, panel.first, filters, [&](const FilterRun& run) {
      lines[count++] = is_cropped(run) ? nullptr : out.at<Real>(offset(run));
      if (count * phases < kLanes && run.lane + phases < filters) return;
      for (Index i = count; i * phases < kLanes; ++i) lines[i] = nullptr;
      interleave(from.data + run.lane / kLanes * kLanes, from.row, lines, begin * x.first_begin,
                 at.count * phases - trimmed);
      count = 0;
    });
  }
  for_each_filter_run(job, panel.first, filters, [&](const FilterRun& run) {
    if (is_cropped(run)) return;
    copy(run, begin, end - begin, 0, run.count);
    if (begin > 0) copy_edge(run, 0);
    if (end < at.count) copy_edge(run, end);
  });
}

void scatter(const Job& job, const Block& block, const Panel& panel, Index filters,
             const Real* result, const BlockStrides& from) {
  const View& out = job.output;
  for_each_output_run(job, block, from, [&](const OutputRun& run) {
    const Matrix<const Real> source{result + run.buffer, from.x, from.channel};
    if (job.geometry.phases() > 1) return scatter_phases(job, panel, filters, source, run);
    write(source, out, {run.tensor + panel.first * out.channel, out.x, out.channel}, run.count,
          filters);
  });
}

// Runs the epilogue on a block's sums, and brings them to the output unless they are there already.
void deliver(const Job& job, char* scratch, const Block& block, const Panel& panel, Index filters,
             Real* sums, const BlockStrides& from) {
  const View& out = job.output;
  const bool in_place = sums != buffer(scratch, job.schedule.workspace.result);
  const Epilogue epilogue(job, scratch, panel.first, filters);
  const bool by_filter = epilogue.runs_along_positions(out.x, out.channel);
  const bool one_pass =
      in_place || (can_store_directly(job) &&
                   (by_filter ? from.x == 1 : from.channel == 1 && out.channel == 1));
  if (epilogue.does_nothing()) {
    if (!in_place) scatter(job, block, panel, filters, sums, from);
  } else if (one_pass || job.residual.data != nullptr) {
    for_each_output_run(job, block, from, [&](const OutputRun& run) {
      const Index offset = run.tensor + panel.first * out.channel;
      Matrix<const Real> source{sums + run.buffer, from.x, from.channel};
      const Matrix<Real> target{out.at<Real>(offset), out.x, out.channel};
      if (!one_pass)
        copy_matrix(source, target, run.count, filters), source = {target.data, out.x, out.channel};
      epilogue.apply(source, target, job.residual.data ? job.residual.at<Real>(offset) : nullptr,
                     run.count);
    });
  } else {
    const Index positions = job.schedule.lanes == Lanes::kPositions
                                ? (block.y.tiles - 1) * from.y_band + block.x.tiles
                                : block.outputs();
    epilogue.apply({sums, from.x, from.channel}, {sums, from.x, from.channel}, nullptr, positions);
    scatter(job, block, panel, filters, sums, from);
  }
}

}  // namespace
}  // namespace im2col
