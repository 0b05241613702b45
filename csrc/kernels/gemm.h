// The one GEMM: c = addend + a b. Elements of a are broadcast, and found through tables of offsets,
// so a can be any view of anything. Rows of b are loaded as whole vectors.
//
// Every element is the same chain of FMAs whatever the register tile, so bits follow only the
// order of the sum and its blocks.
#pragma once

#include "kernels/lookahead.h"

namespace im2col {
namespace {

constexpr Index kPanelFloats = kPanelVectors * kLanes;

enum class Form {
  kPitchedB,   // row k of b is at b + k * b_pitch
  kIndexedB,   // row k of b is at b + b_depth[k]
  kLanewiseA,  // as kPitchedB, but a is not broadcast: column j reads the j-th float from a[i][k]
};

struct Product;

// MR. Each row holds a general register.
constexpr int max_rows(int vectors) { return min(kAccumulators / vectors, 8); }

// One form and one kind of arithmetic, for each shape of register tile.
struct Microkernels {
  void (*by_shape[2 * kPanelVectors][max_rows(1)])(const Product&, Index, Index, Index) = {};
  bool exact = false;  // then the order of a sum does not matter
};

struct Product {
  const Microkernels* kernels;
  Index rows = 0;
  Index columns = 0;  // at most widest_product(rows)
  Index depth = 0;
  Index repeats = 1;  // for kIndexedB: so many such products, side by side in b and c. Their sums
                      // must be one block.

  // a[i][k] is at a + a_rows[i] + a_depth[k].
  const Real* a = nullptr;
  const Index* a_rows = nullptr;
  const Index* a_depth = nullptr;

  const Real* b = nullptr;
  const Index* b_depth = nullptr;
  Index b_pitch = 0;

  // Null for zero. A pitch of 0 adds one row to all; kOnePerRow adds addend[i] to all of row i.
  static constexpr Index kOnePerRow = -1;
  const Real* addend = nullptr;
  Index addend_pitch = 0;

  Real* c = nullptr;
  Index c_pitch = 0;
  const Finish* finish = nullptr;  // in floating point, only for kPitchedB

  // Memory that is needed next, fetched a little with each step of the sum.
  const Real* prefetch = nullptr;
  Index prefetch_floats = 0;
  Index c_ahead = 0;               // if not 0, columns of c this far on are fetched too
  Lookahead* lookahead = nullptr;  // replaces `prefetch` while it has runs left
};

// A product with few rows takes twice the columns, to have enough independent sums.
constexpr Index widest_product(Index rows) {
  return rows <= max_rows(2 * kPanelVectors) ? 2 * kPanelFloats : kPanelFloats;
}

struct FloatMath {
  using Lanes = Vec;
  IM2COL_INLINE static Vec broadcast(const Real* from) { return splat(*from); }
  IM2COL_INLINE static Vec load_b(const Real* row, int j) { return load(row + j * kLanes); }
  IM2COL_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
  IM2COL_INLINE static Vec add(Vec a, Vec b) { return a + b; }
  IM2COL_INLINE static Vec to_reals(Vec sums) { return sums; }
};

// The microkernel, on `tiles` register tiles of kRows x kVectors from `first_row` down.
template <int kRows, int kVectors, Form kForm, class Math>
void multiply_tiles(const Product& p, Index first_row, Index tiles, Index prefetch_step) {
  using V = typename Math::Lanes;
  constexpr bool kIndexedB = kForm == Form::kIndexedB, kExact = std::is_same_v<V, Bits>;
  const Index depth = p.depth, b_pitch = p.b_pitch, addend_pitch = p.addend_pitch,
              c_pitch = p.c_pitch, last_lanes = p.columns - (kVectors - 1) * kLanes;
  const Real* prefetch = p.prefetch + first_row / kRows * depth * prefetch_step;
  const Index width = p.repeats * kVectors * kLanes;
  const auto advance = [&](Index& row, Index& column) IM2COL_LAMBDA {
    if (!kIndexedB || (column += kVectors * kLanes) == width) column = 0, row += kRows, --tiles;
  };
  for (Index row = first_row, column = 0; tiles > 0; advance(row, column)) {
    const Real* a[kRows];
    V sums[kRows][kVectors];
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      a[i] = p.a + p.a_rows[row + i];
      unroll<kVectors>([&](auto j) IM2COL_LAMBDA { sums[i][j] = V{}; });
    });
    const Real* b_row = p.b + column;
    const Index *a_depth = p.a_depth, *b_depth = p.b_depth, *const end = a_depth + depth;
    const Finish* const finish = kForm == Form::kPitchedB || kExact ? p.finish : nullptr;
    if (!kExact && finish != nullptr) {
      for (const Real* next : {static_cast<const Real*>(p.c), finish->residual}) {
        if (next == nullptr) break;
        next += row * c_pitch;
        for (Index i = 0; i < kRows; ++i, next += c_pitch) {
          keep_in_register(next);
          for (Index j = 0; j < kVectors * kLanes; j += kLineReals)
            __builtin_prefetch(next + j, 1, 2);
        }
      }
    }
    if (kIndexedB && p.c_ahead > 0) {
      const Real* c = p.c + row * c_pitch + column + p.c_ahead;
      for (int i = 0; i < kRows; ++i, c += c_pitch) {
        for (int j = 0; j < kVectors * kLanes; j += kLineReals) __builtin_prefetch(c + j, 1, 2);
      }
    }
    // The tiles share out the lines of b that come next. Short tiles are few, so they take two.
    constexpr Index kLines = ceil_div(kVectors * kLanes, kLineReals),
                    kTurns = kRows < 6 ? ceil_div(kLines, 2) : kLines;
    const Index ahead = p.prefetch_floats + tiles % kTurns * kLineReals;
    const auto accumulate = [&](const Index* stop, auto masks_tail) IM2COL_LAMBDA {
      const Index second = prefetch_step / 2;
      do {
        const Real* b = kIndexedB ? b_row + *b_depth++ : b_row;
        const Index offset = *a_depth++;
        const auto b_vector = [&](int j) IM2COL_LAMBDA {
          return (V)(masks_tail && j == kVectors - 1 ? load_first(b + j * kLanes, last_lanes)
                                                     : Math::load_b(b, j));
        };
        if constexpr (kIndexedB) {
          __builtin_prefetch(b + ahead, 0, 2);
          if (kTurns < kLines) __builtin_prefetch(b + ahead + kTurns * kLineReals, 0, 2);
        } else if constexpr (kForm == Form::kPitchedB) {
          __builtin_prefetch(prefetch, 0, 2);
          if constexpr (kVectors * kLanes > 2 * kLineReals) {
            __builtin_prefetch(prefetch + second, 0, 2);
          }
          prefetch += prefetch_step;
        }
        if constexpr (!kIndexedB) b_row += b_pitch;
        if constexpr (kIndexedB && kRows < kVectors) {
          V column[kRows];
          unroll<kRows>([&](auto i) IM2COL_LAMBDA { column[i] = Math::broadcast(a[i] + offset); });
          unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
            const V v = b_vector(j);
            unroll<kRows>([&](auto i) IM2COL_LAMBDA {
              sums[i][j] = Math::multiply_add(column[i], v, sums[i][j]);
            });
          });
        } else {
          V v[kVectors];
          unroll<kVectors>([&](auto j) IM2COL_LAMBDA { v[j] = b_vector(j); });
          unroll<kRows>([&](auto i) IM2COL_LAMBDA {
            const Real* from = a[i] + offset;
            unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
              const V element =
                  kForm == Form::kLanewiseA ? (V)load(from + j * kLanes) : Math::broadcast(from);
              sums[i][j] = Math::multiply_add(element, v[j], sums[i][j]);
            });
            if constexpr (kExact && kForm != Form::kPitchedB) Math::end_row(sums[i]);
          });
        }
      } while (a_depth != stop);
    };
    // An indexed b may be the user's tensor, which must not be read past its end.
    if (kIndexedB && last_lanes < kLanes) {
      accumulate(end, std::bool_constant<kIndexedB>{});
    } else {
      do {
        const Index* stop = end;
        if (kForm == Form::kPitchedB && p.lookahead != nullptr) {
          const Run run = p.lookahead->next(end - a_depth);
          prefetch = run.data, prefetch_step = run.step, stop = a_depth + run.steps;
        }
        accumulate(stop, std::false_type{});
      } while (a_depth != end);
    }

    if (kIndexedB && addend_pitch == Product::kOnePerRow) {
      unroll<kRows>([&](auto i) IM2COL_LAMBDA {
        unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
          sums[i][j] = Math::add(sums[i][j], Math::broadcast(p.addend + row + i));
        });
      });
    } else if (p.addend != nullptr) {
      const Real* addend = p.addend + row * addend_pitch;
      unroll<kRows>([&](auto i) IM2COL_LAMBDA {
        unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
          sums[i][j] = Math::add(sums[i][j], (V)load(addend + j * kLanes));
        });
        addend += addend_pitch;
      });
    }
    if constexpr (kExact && kIndexedB) {
      if (finish != nullptr) {
        Math::store_rows(*finish, sums, p, row, column);
        continue;
      }
    } else if constexpr (kExact) {
      if (finish != nullptr && finish->levels != nullptr) {
        Math::store_levels(*finish, sums, reinterpret_cast<std::uint8_t*>(p.c) + row * c_pitch,
                           c_pitch, p.columns);
        continue;
      }
    }
    Vec results[kRows][kVectors];
    unroll<kRows * kVectors>([&](auto i) IM2COL_LAMBDA {
      const V sum = sums[i / kVectors][i % kVectors];
      results[i / kVectors][i % kVectors] =
          kExact && !kIndexedB && finish != nullptr ? Math::to_reals(sum) : (Vec)sum;
    });
    if (!kIndexedB && finish != nullptr)
      p.finish->apply(results, 0, row * c_pitch, c_pitch, last_lanes);
    Real* c = p.c + row * c_pitch + column;
    unroll<kRows>([&](auto i) IM2COL_LAMBDA {
      unroll<kVectors - 1>([&](auto j) IM2COL_LAMBDA { store(c + j * kLanes, results[i][j]); });
      Real* last = c + (kVectors - 1) * kLanes;
      last_lanes == kLanes ? store(last, results[i][kVectors - 1])
                           : store_first(last, results[i][kVectors - 1], last_lanes);
      c += c_pitch;
      keep_in_register(c);
    });
  }
}

template <Form kForm, class Math, int kRows = 1, int kVectors = 1>
constexpr Microkernels make_microkernels() {
  constexpr bool kWide = kVectors > kPanelVectors;
  Microkernels table{.exact = std::is_same_v<typename Math::Lanes, Bits>};
  if constexpr (kRows < max_rows(kWide ? 2 * kPanelVectors : kVectors)) {
    table = make_microkernels<kForm, Math, kRows + 1, kVectors>();
  } else if constexpr (kVectors < (kForm == Form::kIndexedB ? 2 : 1) * kPanelVectors) {
    table = make_microkernels<kForm, Math, 1, kVectors + 1>();
  }
  table.by_shape[kVectors - 1][kRows - 1] = multiply_tiles<kRows, kVectors, kForm, Math>;
  return table;
}

template <Form kForm, class Math = FloatMath>
constexpr Microkernels kMicrokernels = make_microkernels<kForm, Math>();

// With filters or groups along the lanes.
template <class Math = FloatMath>
const Microkernels* panel_kernels(const Schedule& s) {
  return s.lanes == Lanes::kGroups ? &kMicrokernels<Form::kLanewiseA, Math>
                                   : &kMicrokernels<Form::kPitchedB, Math>;
}

// One block of the sum. Rows are shared out evenly, since a short register tile runs slowly.
void multiply_block(const Product& p) {
  const unsigned vectors = ceil_div(p.columns, kLanes), rows = p.rows;
  const auto& by_rows = p.kernels->by_shape[vectors - 1];
  const unsigned tallest = max_rows(vectors), tiles = (rows + tallest - 1) / tallest;
  const unsigned height = rows / tiles, taller = rows % tiles;
  const unsigned steps = tiles * p.depth;
  const Index step = min((unsigned(p.prefetch_floats) + steps - 1) / steps, 2 * kLineReals);
  if (taller > 0) by_rows[height](p, 0, taller, step);
  by_rows[height - 1](p, taller * (height + 1), tiles - taller, step);
}

// A whole sum, in blocks of `block` terms that each start from zero. Very long sums get a third
// level, so that the error never grows with more than a few dozen additions.
// `select(p, first)` points b at the terms from `first` on. `partial` holds whole vectors. Only a
// sum of one stretch may have a `finish`.
template <class SelectB>
IM2COL_INLINE void multiply(const Product& whole, Index block, Real* partial, Index partial_pitch,
                            SelectB select) {
  const Index stretch = whole.kernels->exact ? whole.depth : kBlocksInStretch * block;
  Product p = whole;
  for (Index begin = 0; begin < whole.depth; begin += stretch) {
    const Index end = min(begin + stretch, whole.depth);
    for (Index first = begin; first < end; first += block) {
      const bool finishes = first + block >= end && begin == 0;
      p.depth = min(block, end - first);
      p.a_depth = whole.a_depth + first;
      p.c = finishes ? whole.c : partial;
      p.c_pitch = finishes ? whole.c_pitch : partial_pitch;
      p.finish = finishes ? whole.finish : nullptr;
      select(p, first);
      multiply_block(p);
      p.addend = partial;
      p.addend_pitch = partial_pitch;
    }
    for (Index row = 0; begin > 0 && row < whole.rows; ++row) {
      for (Index i = 0; i < whole.columns; i += kLanes) {
        Real* c = whole.c + row * whole.c_pitch + i;
        const Index count = min(whole.columns - i, kLanes);
        store_first(c, load_first(c, count) + load(partial + row * partial_pitch + i), count);
      }
    }
    p.addend = nullptr;
  }
}

// Points p at packed rows, and at the rows after them to prefetch.
IM2COL_INLINE void select_packed(Product& p, const Real* packed, Index first) {
  p.b = packed + first * p.b_pitch;
  p.prefetch = p.b + p.depth * p.b_pitch;
  p.prefetch_floats = p.depth * p.b_pitch;
}

}  // namespace
}  // namespace im2col
