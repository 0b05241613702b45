// Plain im2col that skips the zeros of its input, as a ReLU leaves them. Positions have their zeros
// in different places, so a register tile is one position by a wide panel, and each FMA loads a
// weight. The terms that are left come in the same order and blocks, so the bits are the GEMM's.
#pragma once

#include <array>

#include "kernels/filter_lanes.h"

namespace im2col {
namespace {

using TermSet = std::uint64_t;
static_assert(kSparseChunk == 8 * sizeof(TermSet));

// One chunk of the sum for each row: c = addend + (carried + a b). A null term is zero. The
// chunk is contiguous in a.
struct SparseProduct : Product {
  const TermSet* nonzeros = nullptr;
  TermSet forced = 0;             // terms that are multiplied even where a is zero
  const Real* carried = nullptr;  // has the panel's pitch, as b does
  Index prefetch_pitch = 0;       // between the runs of a chunk that `prefetch` has for each column
};

template <int kVectors>
void multiply_nonzeros(const SparseProduct& p) {
  constexpr Index kPitch = kVectors * kLanes;
  const Index last_lanes = p.columns - (kVectors - 1) * kLanes,
              runs_in_row = ceil_div(p.columns, p.rows);
  for (Index row = 0, run = 0; row < p.rows; ++row) {
    for (const Index end = min(run + runs_in_row, p.columns); run < end; ++run) {
      for (Index i = 0; i < kSparseChunk; i += kLineReals)
        __builtin_prefetch(p.prefetch + run * p.prefetch_pitch + i, 0, 2);
    }
    Real* c = p.c + row * p.c_pitch;
    if (p.finish != nullptr && p.finish->residual != nullptr) {
      for (Index i = 0; i < kPitch; i += kLineReals)
        __builtin_prefetch(p.finish->residual + (row + 2) * p.c_pitch + i, 0, 2);
    }
    Vec sums[1][kVectors];
    unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
      sums[0][j] = p.carried ? load(p.carried + row * kPitch + j * kLanes) : Vec{};
    });
    const Real *a = p.a + p.a_rows[row], *b = p.b;
    for (TermSet left = p.nonzeros[row] | p.forced; left != 0; left &= left - 1) {
      const Index term = static_cast<unsigned>(__builtin_ctzll(left));
      const Vec x = splat(a[term]);
      const Real* weights = b + term * kPitch;
      keep_in_register(weights);
      unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
        sums[0][j] = fma(x, load(weights + j * kLanes), sums[0][j]);
      });
    }
    if (p.addend != nullptr) {
      const Real* addend = p.addend + row * p.addend_pitch;
      unroll<kVectors>([&](auto j) IM2COL_LAMBDA { sums[0][j] += load(addend + j * kLanes); });
    }
    if (p.finish != nullptr) p.finish->apply(sums, 0, row * p.c_pitch, p.c_pitch, last_lanes);
    unroll<kVectors - 1>([&](auto j) IM2COL_LAMBDA { store(c + j * kLanes, sums[0][j]); });
    store_first(c + (kVectors - 1) * kLanes, sums[0][kVectors - 1], last_lanes);
  }
}

IM2COL_INLINE TermSet find_nonzeros(const Real* values, Index count) {
  TermSet found = 0;
  if (count == kSparseChunk) {
    unroll<kSparseChunk / kLanes>([&](auto i) IM2COL_LAMBDA {
      found |= TermSet{nonzero_lanes(load(values + i * kLanes))} << i * kLanes;
    });
    return found;
  }
  for (Index i = 0; i < count; i += kLanes)
    found |= TermSet{nonzero_lanes(load_first(values + i, min(count - i, kLanes)))} << i;
  return found;
}

// What FilterLanesDriver does differently to skip zeros.
struct SparseTerms : PlainTerms {
  // Finds each window's nonzero terms, for all the panels.
  static void join(const Job& job, char* scratch, const Block& block, const Real* input) {
    const Workspace& w = job.schedule.workspace;
    const Index rows = block.outputs(), depth = job.geometry.depth();
    const Index* terms = buffer<Index>(scratch, w.depth_offsets);
    Index* windows = buffer<Index>(scratch, w.row_offsets);
    const bool copies = job.schedule.builds_matrix;
    for (Index row = 0; row < rows; ++row) {
      const Real* window = input + windows[row];
      if (copies) windows[row] = row * kSparseChunk;
      for (Index first = 0; first < depth; first += kSparseChunk) {
        const Index count = min(depth - first, kSparseChunk),
                    at = first / kSparseChunk * rows + row;
        const Real* values = window + terms[first];
        if (copies) {
          Real* copy = buffer(scratch, w.matrix) + at * kSparseChunk;
          for (Index i = 0; i < count; ++i) copy[i] = window[terms[first + i]];
          values = copy;
        }
        buffer<TermSet>(scratch, w.nonzeros)[at] = find_nonzeros(values, count);
      }
    }
  }

  static void multiply(const Job& job, char* scratch, const Panel& panel, const Product& whole) {
    static constexpr auto kByWidth = []<int... I>(std::integer_sequence<int, I...>) {
      return std::array{multiply_nonzeros<I + 1>...};
    }(std::make_integer_sequence<int, kSparseVectors>{});
    const Workspace& w = job.schedule.workspace;
    const Index depth = job.geometry.depth(), block = job.algorithm.sum_block, pitch = panel.pitch;
    Real *total = buffer(scratch, w.partial), *carried = buffer(scratch, w.carried);
    SparseProduct p{whole};
    p.nonzeros = buffer<TermSet>(scratch, w.nonzeros);
    for (Index first = 0; first < depth; first += kSparseChunk, p.nonzeros += p.rows) {
      const Index terms = min(kSparseChunk, depth - first), end = first + terms;
      const bool is_last = end == depth, ends_block = is_last || end % block == 0;
      select_weights(job, scratch, panel, first, terms, p);
      // Zero times such a weight is NaN. Looking also brings the chunk into L1.
      p.forced = is_finite(p.b, terms * pitch) ? 0 : ~TermSet{} >> (kSparseChunk - terms);
      p.a = job.schedule.builds_matrix ? buffer(scratch, w.matrix) + first * p.rows
                                       : whole.a + buffer<Index>(scratch, w.depth_offsets)[first];
      p.carried = first % block > 0 ? carried : nullptr;
      p.addend = !ends_block ? nullptr : first < block ? buffer(scratch, w.bias) : total;
      p.addend_pitch = first < block ? 0 : pitch;
      p.c = is_last ? whole.c : ends_block ? total : carried;
      p.c_pitch = is_last ? whole.c_pitch : pitch;
      p.columns = is_last ? panel.filters : pitch;
      p.finish = is_last ? whole.finish : nullptr;
      kByWidth[panel.vectors() - 1](p);
    }
  }

 private:
  // Points p at a packed chunk, and at the next one to prefetch.
  static void select_weights(const Job& job, char* scratch, const Panel& panel, Index first,
                             Index terms, SparseProduct& p) {
    if (panel.packed != nullptr) {
      p.b = panel.packed + first * panel.pitch;
      p.prefetch = p.b + terms * panel.pitch, p.prefetch_pitch = kSparseChunk;
      return;
    }
    Real* chunk = buffer(scratch, job.schedule.workspace.weight_chunk);
    pack_terms(job, panel, first, terms, chunk);
    p.b = chunk;
    const Index next = (first + terms) % job.geometry.depth(),
                filter = panel.first + (next == 0) * panel.filters;
    p.prefetch = job.weight.at<Real>(filter_offset(job, filter) + next);
    p.prefetch_pitch = job.weight.image;
  }
};

}  // namespace
}  // namespace im2col
