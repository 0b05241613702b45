// Plain im2col with the terms of the sum along the lanes. It builds the real matrix, which is small
// for a few positions, and reads each weight once from where it lies.
#pragma once

#include "kernels/pack.h"
#include "kernels/scatter.h"

namespace im2col {
namespace {

struct Dots {
  const void* weights;
  Index weight_pitch;
  Index filters;  // the register tile's other rows repeat the last one
  const Real* matrix;
  Index matrix_pitch;
  Index depth;
  Index block_steps;
  const Real* bias;
  Real* result;  // has a row for each position
  Index result_pitch;
};

constexpr int kMaxDotColumns = 4;
constexpr int dot_rows(int columns) { return min(kAccumulators / columns, kDotRows); }

template <int kColumns, class T>
void multiply_dots(const Dots& d) {
  constexpr int kRows = dot_rows(kColumns), kSums = round_up(kRows * kColumns, kLanes);
  const T* rows[kRows];
  unroll<kRows>([&](auto i) IM2COL_LAMBDA {
    rows[i] = static_cast<const T*>(d.weights) + min(i, d.filters - 1) * d.weight_pitch;
  });
  const Index depth = d.depth, pitch = d.matrix_pitch;
  Vec totals[kSums / kLanes] = {};
  for (Index k = 0; k < depth;) {
    Vec sums[kSums] = {};
    const auto step = [&](auto get) IM2COL_LAMBDA {
      Vec columns[kColumns];
      unroll<kColumns>([&](auto j) IM2COL_LAMBDA { columns[j] = get(d.matrix + j * pitch); });
      unroll<kRows>([&](auto i) IM2COL_LAMBDA {
        const Vec weight = get(rows[i]);
        __builtin_prefetch(rows[i] + k + 4 * kLineReals);
        unroll<kColumns>([&](auto j) IM2COL_LAMBDA {
          sums[j * kRows + i] = fma(weight, columns[j], sums[j * kRows + i]);
        });
      });
    };
    const Index end = min(k + d.block_steps * kLanes, depth);
    for (; k + kLanes <= end; k += kLanes)
      step([&](const auto* row) IM2COL_LAMBDA { return load(row + k); });
    if (k < end) step([&](const auto* row) IM2COL_LAMBDA { return load_first(row + k, end - k); });
    k = end;
    unroll<kSums / kLanes>([&](auto v) IM2COL_LAMBDA {
      totals[v] += fold_rows(sums + v * kLanes, [](Vec a, Vec b) IM2COL_LAMBDA { return a + b; });
    });
  }
  const Real* total = reinterpret_cast<const Real*>(totals);
  for (int j = 0; j < kColumns; ++j) {
    for (Index i = 0; i < min(d.filters, kRows); ++i)
      d.result[j * d.result_pitch + i] = total[j * kRows + i] + d.bias[i];
  }
}

class DepthLanesDriver {
 public:
  DepthLanesDriver(const Job& job, char* scratch)
      : job_(job), s_(job.schedule), scratch_(scratch), depth_(job.geometry.depth()) {
    fill_input_offsets(job, buffer<Index>(scratch, s_.workspace.depth_offsets));
  }

  void stage(const Block& block) {
    const Real* input = stage_input(job_, block, scratch_);
    Index* windows = buffer<Index>(scratch_, s_.workspace.row_offsets);
    fill_window_offsets(job_, block, windows);
    const Index* terms = buffer<Index>(scratch_, s_.workspace.depth_offsets);
    Real* row = buffer(scratch_, s_.workspace.matrix);
    for (Index i = 0; i < block.outputs(); ++i, row += odd_pitch(depth_)) {
      for (Index k = 0, depth = depth_; k < depth; ++k) row[k] = input[windows[i] + terms[k]];
    }
  }

  void compute(const Block& block, const Panel& panel) {
    const View& w = job_.weight;
    const bool in_place = has_contiguous_filters(job_);
    const Index positions = block.outputs(), columns = even_piece(positions, kMaxDotColumns),
                rows = dot_rows(columns);
    const Real* bias = load_bias(job_, scratch_, panel.first, panel.filters);
    Real *result = buffer(scratch_, s_.workspace.result),
         *chunk = buffer(scratch_, s_.workspace.weight_chunk);
    const Index origin = filter_offset(job_, panel.first), pitch = odd_pitch(depth_);
    with_element(in_place ? w.dtype : kRealDtype, [&]<class T>(T) {
      constexpr void (*kKernels[])(const Dots&) = {multiply_dots<1, T>, multiply_dots<2, T>,
                                                   multiply_dots<3, T>, multiply_dots<4, T>};
      for (Index row = 0; row < panel.filters; row += rows) {
        const Index filters = min(rows, panel.filters - row);
        if (!in_place) pack_filter_rows(job_, panel.first + row, filters, chunk);
        for (Index first = 0; first < positions; first += columns) {
          kKernels[min(columns, positions - first) - 1]({
              .weights = in_place ? w.moved(origin + row * w.image).data : chunk,
              .weight_pitch = in_place ? w.image : depth_,
              .filters = filters,
              .matrix = buffer(scratch_, s_.workspace.matrix) + first * pitch,
              .matrix_pitch = pitch,
              .depth = depth_,
              .block_steps = job_.algorithm.sum_block,
              .bias = bias + row,
              .result = result + first * s_.result_pitch + row,
              .result_pitch = s_.result_pitch,
          });
        }
      }
    });
    deliver(job_, scratch_, block, panel, panel.filters, result,
            block.output_rows(s_.result_pitch));
  }

 private:
  const Job& job_;
  const Schedule& s_;
  char* scratch_;
  Index depth_;
};

}  // namespace
}  // namespace im2col
