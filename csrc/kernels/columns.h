// Products with positions along the lanes. A block's rows are laid end to end, and the results
// between them are dropped.
#pragma once

#include "kernels/gemm.h"
#include "kernels/scatter.h"

namespace im2col {
namespace {

// Far enough ahead to hide memory, with many channels open at once.
constexpr Index kPrefetchColumns = 2 * kPanelFloats;

// The products that a block is cut into, and where their results go.
struct BlockLines {
  bool in_place;
  Index count;
  Index columns;
  Index pitch;  // between filters
  Index line;   // between rows of outputs

  BlockLines(const Job& job, const Block& block, bool can_store) {
    const Schedule& s = job.schedule;
    const bool direct = can_store && job.output.x == 1;
    const bool is_one_run =
        (block.y.tiles == 1 || s.staged.y == block.x.tiles) && outputs_are_one_run(job, block);
    // Lines that fill their vectors well are multiplied one by one, which saves copying them.
    const bool by_line = direct && !is_one_run &&
                         block.x.tiles > (s.runs_along_rows ? 1 : 2) * kLanes &&
                         8 * round_up(block.x.tiles, kLanes) <= 9 * s.staged.y;
    in_place = direct && (is_one_run || by_line);
    count = by_line ? block.y.tiles : 1;
    columns = (block.y.tiles - count) * s.staged.y + block.x.tiles;
    pitch = in_place ? job.output.channel : s.result_pitch;
    line = by_line ? job.output.y : s.staged.y;
  }

  BlockStrides strides() const { return {.channel = pitch, .y_band = line, .x_band = 1, .x = 1}; }
};

// A product of any width, whose results have the type `result`.
void multiply_columns(const Job& job, char* scratch, Product p, Dtype result = kRealDtype) {
  const Index widest = widest_product(p.rows), block = job.algorithm.sum_block;
  const Index* terms = p.b_depth;
  for (Index left = p.columns, done; left > 0; left -= done) {
    p.repeats = job.schedule.runs_along_rows ? max(left / widest - (left % widest != 0), 1) : 1;
    // The last two products share their columns, so that neither is narrow.
    p.columns = left <= widest ? left : min(round_up(ceil_div(left, 2), kLanes), widest);
    multiply(p, block, buffer(scratch, job.schedule.workspace.partial), widest,
             [&](Product& part, Index term) {
               part.b_depth = terms + term;
               // The next block of the sum, or else the start of later columns.
               const bool last = term + part.depth == p.depth;
               part.prefetch_floats =
                   last ? (p.depth <= block ? kPrefetchColumns : p.columns) - *part.b_depth
                        : part.b_depth[part.depth] - *part.b_depth;
             });
    done = p.columns * p.repeats;
    p.b += done, p.c = View{p.c, result}.moved(done).at<Real>();
  }
}

}  // namespace
}  // namespace im2col
