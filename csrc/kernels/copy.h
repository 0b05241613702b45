// Copies a matrix between any two pairs of strides, converting its type. Gather, scatter and
// packing all come down to this. It touches no element outside either matrix.
#pragma once

#include "kernels/job.h"
#include "simd/vec.h"

namespace im2col {
namespace {

template <class T>
struct Matrix {
  T* data;
  Index row;  // strides
  Index column;

  Matrix transposed() const { return {data, column, row}; }
};

// Goes with a masked access to a tensor. Zen's prefetchers ignore those, which makes a stream of
// them four times as slow, but they follow this.
IM2COL_INLINE void touch(const void* line) { __builtin_prefetch(line); }

// Takes every kStep-th element of vector number kPart, after those that the earlier ones gave.
template <int kStep, int kPart>
constexpr int spaced_lane(int lane) {
  const int element = lane * kStep;
  if (element / kLanes == kPart) return kLanes + element % kLanes;
  return kPart == 1 && element < kLanes ? element : lane;
}

// `count` elements that lie kStep apart.
template <int kStep, class T>
IM2COL_INLINE Vec load_spaced(const T* from, Index count) {
  if (kStep == 1) return load_first(from, count);
  const Index span = (count - 1) * kStep + 1;
  Vec v = load_first(from, min(span, kLanes));
  unroll<kStep - 1>([&](auto i) IM2COL_LAMBDA {
    constexpr int kFirst = (i + 1) * kLanes;
    if (i == kStep - 2) touch(from + kFirst);
    const Vec part = span > kFirst ? load_first(from + kFirst, min(span - kFirst, kLanes)) : Vec{};
    v = shuffle<spaced_lane<kStep, i + 1>>(v, part);
  });
  return v;
}

template <int kStep, class From, class To>
void copy_rows(Matrix<const From> from, Matrix<To> to, Index rows, Index columns) {
  const Index whole = columns / kLanes * kLanes;
  // Hardware prefetchers lose short rows that lie far apart.
  constexpr Index kRowsAhead = 12;
  const Index fetched =
      kStep == 1 && from.row >= 2 * columns && rows >= 4 && columns <= 8 * kLineReals ? columns : 0;
  for (Index row = 0; row < rows; ++row, from.data += from.row, to.data += to.row) {
    for (Index i = 0; i < fetched; i += kLineBytes / sizeof(From))
      __builtin_prefetch(from.data + kRowsAhead * from.row + i, 0, 2);
    for (Index i = 0; i < whole; i += kLanes) {
      store(to.data + i,
            kStep == 1 ? load(from.data + i) : load_spaced<kStep>(from.data + i * kStep, kLanes));
    }
    if (whole < columns) {
      const Index rest = columns - whole;
      store_first(to.data + whole, load_spaced<kStep>(from.data + whole * kStep, rest), rest);
    }
  }
}

template <int kHalf>
constexpr int zipped_lane(int lane) {
  return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
}

IM2COL_INLINE void store_between(Real* to, Vec v, Index begin, Index end) {
#ifdef IM2COL_MASKED_STORES
  store_masked(to, v, lanes_between(begin, end));
#else
  if (begin == 0) return store_first(to, v, end);
  for (int lane = 1; lane < kLanes; ++lane) {
    if (lane >= begin && lane < end) to[lane] = v[lane];
  }
#endif
}

// `count` lanes, to every other element.
IM2COL_INLINE void store_alternately(Real* to, Vec v, Index count) {
#ifdef IM2COL_MASKED_STORES
  constexpr Mask kEven = 0x5555;
  store_masked(to, shuffle<zipped_lane<0>>(v, v), kEven & lanes_between(0, min(2 * count, kLanes)));
  store_masked(to + kLanes, shuffle<zipped_lane<1>>(v, v),
               kEven & lanes_between(0, max(2 * count - kLanes, 0)));
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[2 * lane] = v[lane];
  }
#endif
}

// Takes into vector number kPart of the zipped rows its elements of column kColumn.
template <int kColumns, int kPart, int kColumn>
constexpr int zipped_column(int lane) {
  const int element = kPart * kLanes + lane, row = element / kColumns;
  return element % kColumns == kColumn ? kLanes + row : kColumn == 1 ? row : lane;
}

// A few contiguous columns, into rows that follow each other.
template <int kColumns, class From, class To>
void copy_zipping(const From* from, Index from_column, To* to, Index rows) {
  for (Index row = 0; row < rows; row += kLanes, to += kColumns * kLanes) {
    const Index count = min(rows - row, kLanes);
    Vec columns[kColumns];
    unroll<kColumns>([&](auto i) IM2COL_LAMBDA {
      touch(from + i * from_column + row);
      columns[i] = load_first(from + i * from_column + row, count);
    });
    unroll<kColumns>([&]<int kPart>(std::integral_constant<int, kPart>) IM2COL_LAMBDA {
      Vec v = columns[0];
      unroll<kColumns - 1>([&](auto i) IM2COL_LAMBDA {
        v = shuffle<zipped_column<kColumns, kPart, i + 1>>(v, columns[i + 1]);
      });
      const Index left = kColumns * count - kPart * kLanes;
      if (left > 0) store_first(to + kPart * kLanes, v, min(left, kLanes));
    });
  }
}

template <int kStep, bool kWhole, class From, class To>
IM2COL_INLINE void transpose_square(const From* from, Index from_column, To* to, Index to_row,
                                    Index rows, Index columns) {
  Vec square[kLanes];
  unroll<kLanes>([&](auto i) IM2COL_LAMBDA {
    if (kWhole && kStep == 1) {
      square[i] = load(from);
    } else {
      square[i] = i < columns ? load_spaced<kStep>(from, rows) : Vec{};
    }
    from += from_column;
  });
  transpose(square);
  unroll<kLanes>([&](auto i) IM2COL_LAMBDA {
    if (kWhole) {
      store(to, square[i]);
    } else if (i < rows) {
      store_first(to, square[i], columns);
    }
    to += to_row;
  });
}

// Walks along the side with the wider stride, so that only kLanes distant streams are open.
template <int kStep, class From, class To>
void copy_transposing(Matrix<const From> from, Matrix<To> to, Index rows, Index columns) {
  constexpr Index kPrefetchFloats = 4 * kLineReals;
  const bool along_rows = from.column > to.row;
  const Index stream_stride = max(from.column, to.row);
  const Index outer_end = along_rows ? columns : rows, inner_end = along_rows ? rows : columns;
  // A short first square aligns the rest. Streams a power of two apart evict each other from L1,
  // so a vector that straddled two lines would fetch each of them twice.
  const auto address =
      along_rows ? std::uintptr_t(from.data) / sizeof(From) : std::uintptr_t(to.data) / sizeof(To);
  const bool aligns = kStep == 1 && stream_stride % kLanes == 0 && inner_end > 4 * kLanes;
  // Such streams would evict their prefetched lines too. Past a plane's short row come its next
  // ones.
  const bool prefetches = (inner_end > kPrefetchFloats || stream_stride > kPageFloats / 2) &&
                          stream_stride % kPageFloats != 0;
  const Index lead = kLanes - (aligns ? address % kLanes : 0);
  for (Index outer = 0; outer < outer_end; outer += kLanes) {
    const Index across = min(outer_end - outer, kLanes);
    for (Index inner = 0, along; inner < inner_end; inner += along) {
      along = min(inner_end - inner, inner == 0 ? lead : kLanes);
      const Index row = along_rows ? inner : outer, column = along_rows ? outer : inner;
      const From* source = from.data + row * kStep + column * from.column;
      To* target = to.data + row * to.row + column;
      if (prefetches) {
        const char* ahead = (along_rows ? (const char*)source : (const char*)target) +
                            kPrefetchFloats * sizeof(Real);
        const Index stride = stream_stride * (along_rows ? sizeof(From) : sizeof(To));
        for (Index i = 0; i < across; ++i) __builtin_prefetch(ahead + i * stride, 0, 2);
      }
      if (along == kLanes && across == kLanes) {
        transpose_square<kStep, true>(source, from.column, target, to.row, kLanes, kLanes);
      } else {
        transpose_square<kStep, false>(source, from.column, target, to.row,
                                       along_rows ? along : across, along_rows ? across : along);
      }
    }
  }
}

template <class To = Real, class From = Real>
void copy_matrix(Matrix<const std::type_identity_t<From>> from, Matrix<std::type_identity_t<To>> to,
                 Index rows, Index columns) {
  if (to.row == 1 && (to.column != 1 || columns == 1)) {
    from = {from.data, from.column, from.row}, to = {to.data, columns == 1 ? 0 : to.column, 1};
    std::swap(rows, columns);
  }
  if (to.column == 1) {
    if (from.column == 1) return copy_rows<1>(from, to, rows, columns);
    const Index zipped = from.row == 1 && to.row == columns ? columns : 0;
    if (zipped == 2) return copy_zipping<2>(from.data, from.column, to.data, rows);
    if constexpr (std::is_same_v<From, To> && kLanes > 4) {
      if (zipped == 3) return copy_zipping<3>(from.data, from.column, to.data, rows);
      if (zipped == 4) return copy_zipping<4>(from.data, from.column, to.data, rows);
    }
    if (from.column == 2) return copy_rows<2>(from, to, rows, columns);
    if constexpr (std::is_same_v<To, Real>) {
      if (from.column == 3) return copy_rows<3>(from, to, rows, columns);
      if (from.column == 4) return copy_rows<4>(from, to, rows, columns);
      if (from.row == 2 && rows > 2) return copy_transposing<2>(from, to, rows, columns);
    }
    if (from.row == 1 && rows > 2) return copy_transposing<1>(from, to, rows, columns);
  }
  // The inner loop takes the longer side of a thin matrix, and else the nearer stores.
  if (min(rows, columns) < 4 ? rows > columns : to.row > 0 && to.row < to.column) {
    from = from.transposed(), to = to.transposed(), columns = std::exchange(rows, columns);
  }
  for (Index row = 0; row < rows; ++row, from.data += from.row, to.data += to.row) {
    for (Index column = 0; column < columns; ++column) {
      if constexpr (std::is_same_v<From, To>) {
        to.data[column * to.column] = from.data[column * from.column];
      } else {
        store_first(to.data + column * to.column, load_first(from.data + column * from.column, 1),
                    1);
      }
    }
  }
}

void fill_matrix(Matrix<Real> to, Index rows, Index columns, Real value = 0) {
  if (to.column != 1) return fill_matrix(to.transposed(), columns, rows, value);
  for (Index row = 0; row < rows; ++row, to.data += to.row) {
    for (Index i = 0; i < columns; i += kLanes) {
      store_first(to.data + i, splat(value), min(columns - i, kLanes));
    }
  }
}

constexpr Dtype kRealDtype = sizeof(Real) == 4 ? Dtype::kFloat32 : Dtype::kFloat64;

// Calls body with a value of the floating-point type that `dtype` names.
template <class Body>
IM2COL_INLINE void with_element([[maybe_unused]] Dtype dtype, Body body) {
#ifndef IM2COL_FLOAT64
  if (dtype == Dtype::kBfloat16) return body(Bfloat16{});
  if (dtype == Dtype::kFloat16) return body(Float16{});
#endif
  body(Real{});
}

// A matrix within a tensor.
struct Region {
  Index offset;
  Index row;
  Index column;
};

IM2COL_INLINE void read(const View& view, Region from, Matrix<Real> to, Index rows, Index columns) {
  with_element(view.dtype, [&]<class T>(T) IM2COL_LAMBDA {
    copy_matrix<Real, T>({view.at<T>(from.offset), from.row, from.column}, to, rows, columns);
  });
}

IM2COL_INLINE void write(Matrix<const Real> from, const View& view, Region to, Index rows,
                         Index columns) {
  with_element(view.dtype, [&]<class T>(T) IM2COL_LAMBDA {
    copy_matrix<T>(from, {view.at<T>(to.offset), to.row, to.column}, rows, columns);
  });
}

}  // namespace
}  // namespace im2col
