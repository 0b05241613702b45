// Copies a matrix between any two pairs of strides. Gather, scatter and packing all come down to
// this. It touches no element outside either matrix.
#pragma once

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

// `count` elements that lie kStep apart.
template <int kStep, class T>
IM2COL_INLINE Vec load_spaced(const T* from, Index count) {
  if constexpr (kStep == 1) {
    return load_first(from, count);
  } else {
    const Index span = 2 * count - 1;
    const Vec high = span > kLanes ? load_first(from + kLanes, span - kLanes) : Vec{};
    return shuffle<alternate<1, 0>>(load_first(from, min(span, kLanes)), high);
  }
}

template <int kStep, class To>
void copy_rows(Matrix<const float> from, Matrix<To> to, Index rows, Index columns) {
  const Index whole = columns / kLanes * kLanes;
  for (Index row = 0; row < rows; ++row, from.data += from.row, to.data += to.row) {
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

template <int kStep, bool kWhole, class To>
IM2COL_INLINE void transpose_square(const float* from, Index from_column, To* to, Index to_row,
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
template <int kStep, class To>
void copy_transposing(Matrix<const float> from, Matrix<To> to, Index rows, Index columns) {
  constexpr Index kPrefetchFloats = 4 * kLineFloats;
  const bool along_rows = from.column > to.row;
  const Index stream_stride = max(from.column, to.row);
  const Index outer_end = along_rows ? columns : rows, inner_end = along_rows ? rows : columns;
  // A short first square aligns the rest. Streams a power of two apart evict each other from L1,
  // so a vector that straddled two lines would fetch each of them twice.
  const auto address =
      along_rows ? std::uintptr_t(from.data) / sizeof(float) : std::uintptr_t(to.data) / sizeof(To);
  const bool aligns = kStep == 1 && stream_stride % kLanes == 0 && inner_end > 4 * kLanes;
  // Such streams would evict their prefetched lines too.
  const bool prefetches = inner_end > kPrefetchFloats && stream_stride % kPageFloats != 0;
  const Index lead = kLanes - (aligns ? address % kLanes : 0);
  for (Index outer = 0; outer < outer_end; outer += kLanes) {
    const Index across = min(outer_end - outer, kLanes);
    for (Index inner = 0, along; inner < inner_end; inner += along) {
      along = min(inner_end - inner, inner == 0 ? lead : kLanes);
      const Index row = along_rows ? inner : outer, column = along_rows ? outer : inner;
      const float* source = from.data + row * kStep + column * from.column;
      To* target = to.data + row * to.row + column;
      if (prefetches) {
        const char* ahead = (along_rows ? (const char*)source : (const char*)target) +
                            kPrefetchFloats * sizeof(float);
        const Index stride = stream_stride * (along_rows ? sizeof(float) : sizeof(To));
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

// To bytes, it copies the low byte of each float's bits.
template <class To = float>
void copy_matrix(Matrix<const float> from, Matrix<std::type_identity_t<To>> to, Index rows,
                 Index columns) {
  if (to.row == 1 && (to.column != 1 || columns == 1)) {
    return copy_matrix<To>(from.transposed(), {to.data, columns == 1 ? 0 : to.column, 1}, columns,
                           rows);
  }
  if (to.column == 1) {
    if (from.column == 1) return copy_rows<1>(from, to, rows, columns);
    if (from.row == 1 && rows > 2) return copy_transposing<1>(from, to, rows, columns);
    if (from.column == 2) return copy_rows<2>(from, to, rows, columns);
    if (from.row == 2 && rows > 2) return copy_transposing<2>(from, to, rows, columns);
  }
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      const float value = from.data[row * from.row + column * from.column];
      using Same = std::conditional_t<std::is_same_v<To, float>, float, std::uint32_t>;
      to.data[row * to.row + column * to.column] = __builtin_bit_cast(Same, value);
    }
  }
}

void zero_matrix(Matrix<float> to, Index rows, Index columns) {
  if (to.column != 1) return zero_matrix(to.transposed(), columns, rows);
  for (Index row = 0; row < rows; ++row, to.data += to.row) {
    for (Index i = 0; i < columns; i += kLanes) {
      store_first(to.data + i, Vec{}, min(columns - i, kLanes));
    }
  }
}

}  // namespace
}  // namespace im2col
