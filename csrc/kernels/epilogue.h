// What follows the sum: activation(sum * scale + shift + residual). With no scale, the GEMM has
// already added the bias.
#pragma once

#include "kernels/gather.h"

namespace im2col {
namespace {

// One value for each of `count` filters, then zeros up to a whole vector.
void load_for_filters(const Job& job, const View& values, Index first, Index count, Real* to) {
  if (values.data == nullptr) return fill_matrix({to, 0, 1}, 1, round_up(count, kLanes));
  store(to + (count - 1) / kLanes * kLanes, Vec{});
  if (job.geometry.phases() == 1)
    return read(values, {first * values.channel, 0, values.channel}, {to, 0, 1}, 1, count);
  for_each_filter_run(job, first, count, [&](const FilterRun& run) {
    const Index step = job.schedule.phases_innermost ? 0 : values.channel;
    read(values, {run.channel * values.channel, 0, step}, {to + run.lane, 0, 1}, 1, run.count);
  });
}

// What the sums start from.
Real* load_bias(const Job& job, char* scratch, Index first, Index count) {
  Real* bias = buffer(scratch, job.schedule.workspace.bias);
  load_for_filters(job, job.scale.data == nullptr ? job.bias : View{}, first, count, bias);
  return bias;
}

class LargePairs;
class Requantizer;

// An epilogue that is light enough for a microkernel to run in its registers, with filters along
// the lanes. The residual has the strides of the kernel's results.
struct Finish {
  const Real* scale;
  const Real* shift;
  const Real* residual = nullptr;
  Real low = -std::numeric_limits<Real>::infinity();
  Real high = std::numeric_limits<Real>::infinity();
  // If set, integer sums are scaled to levels, and the results are bytes.
  const Requantizer* levels = nullptr;
  const LargePairs* large_pairs = nullptr;  // the terms that integer sums still lack

  // On a register tile, whose first vector has this filter and offset.
  template <int kRows, int kVectors>
  IM2COL_INLINE void apply(Vec (&x)[kRows][kVectors], Index filter, Index offset, Index pitch,
                           Index last_lanes) const {
    if (scale != nullptr) {
      unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
        const Vec factor = load(scale + filter + j * kLanes),
                  term = load(shift + filter + j * kLanes);
        unroll<kRows>([&](auto i) IM2COL_LAMBDA { x[i][j] = fma(x[i][j], factor, term); });
      });
    }
    if (residual != nullptr) {
      const Real* from = residual + offset;
      unroll<kRows>([&](auto i) IM2COL_LAMBDA {
        unroll<kVectors>([&](auto j) IM2COL_LAMBDA {
          x[i][j] += load_first(from + j * kLanes, j == kVectors - 1 ? last_lanes : kLanes);
        });
        from += pitch;
      });
    }
    unroll<kRows * kVectors>([&](auto i) IM2COL_LAMBDA {
      x[i / kVectors][i % kVectors] = bounded(x[i / kVectors][i % kVectors], low, high);
    });
  }
};

class Epilogue {
 public:
  Epilogue(const Job& job, char* scratch, Index first, Index filters)
      : job_(job), filters_(filters) {
    if (job.scale.data == nullptr) return;
    scale_ = buffer(scratch, job.schedule.workspace.scale);
    shift_ = buffer(scratch, job.schedule.workspace.shift);
    load_for_filters(job, job.scale, first, filters, scale_);
    load_for_filters(job, job.bias, first, filters, shift_);
  }

  bool does_nothing() const {
    return job_.activation.kind == Activation::kNone && scale_ == nullptr &&
           job_.residual.data == nullptr;
  }

  bool is_light() const { return !does_nothing() && job_.activation.kind <= Activation::kClamp; }

  // For results that go straight to this offset of the output.
  Finish in_registers(Index offset) const {
    Finish finish{scale_, shift_, job_.residual.data ? job_.residual.at<Real>(offset) : nullptr};
    const Activation& a = job_.activation;
    if (a.kind == Activation::kClamp) finish.low = a.alpha, finish.high = a.beta;
    return finish;
  }

  // Whether neighbouring floats of a matrix, with a row for each position, are one filter's.
  bool runs_along_positions(Index row, Index column) const {
    return row == 1 && (column != 1 || filters_ == 1);
  }

  // The matrices may be the same, and must run the same way. `residual` has the strides of `to`.
  void apply(Matrix<const Real> from, Matrix<Real> to, const Real* residual,
             Index positions) const {
    const bool by_filter = runs_along_positions(to.row, to.column);
    if (by_filter) from = from.transposed(), to = to.transposed();
    Index lines = by_filter ? filters_ : positions, length = by_filter ? positions : filters_;
    if (scale_ == nullptr && from.row == length && to.row == length) length *= lines, lines = 1;
    with_activation(job_.activation, [=, scale = scale_, shift = shift_](auto function) {
      for (Index line = 0; line < lines; ++line) {
        const auto finish = [&](Index i, Index count) IM2COL_LAMBDA {
          const auto get = [&](const Real* data) IM2COL_LAMBDA {
            return count == kLanes ? load(data + i) : load_first(data + i, count);
          };
          Vec x = get(from.data + line * from.row);
          if (scale != nullptr) {
            x = by_filter ? fma(x, splat(scale[line]), splat(shift[line]))
                          : fma(x, load(scale + i), load(shift + i));
          }
          if (residual != nullptr) x += get(residual + line * to.row);
          x = function(x);
          Real* target = to.data + line * to.row + i;
          count == kLanes ? store(target, x) : store_first(target, x, count);
        };
        Index i = 0;
        for (; i + kLanes <= length; i += kLanes) finish(i, kLanes);
        if (i < length) finish(i, length - i);
      }
    });
  }

 private:
  const Job& job_;
  Index filters_;
  Real* scale_ = nullptr;
  Real* shift_ = nullptr;
};

}  // namespace
}  // namespace im2col
