// im2col for one block: copies the input positions that the block reads into a padded buffer.
// Each position is copied once, and a table of offsets stands in for the matrix's repeats.
#pragma once

#include "kernels/activation.h"
#include "kernels/copy.h"
#include "kernels/unit.h"

namespace im2col {
namespace {

constexpr Index kZeroPosition = -1;

// The input position that a padded one repeats, or kZeroPosition.
Index source_position(Index position, const Axis& axis, PaddingMode mode) {
  if (position >= 0 && position < axis.input) return position;
  if (mode == PaddingMode::kZeros || position >= axis.input + axis.pad_after) return kZeroPosition;
  const Index last = axis.input - 1;
  if (mode == PaddingMode::kReplicate) return clamp(position, 0, last);
  if (mode == PaddingMode::kReflect) return position < 0 ? -position : 2 * last - position;
  return position < 0 ? position + axis.input : position - axis.input;
}

// Bands that touch each other, in the tensor and in the buffer, are copied as one run.
Lattice merge_bands(Lattice l, Index band_stride, Index item_stride) {
  if (l.band_step != l.run * l.step || band_stride != l.run * item_stride) return l;
  return {.first = l.first, .run = l.size(), .step = l.step};
}

struct Items {
  Index begin;
  Index end;

  Index size() const { return end - begin; }
};

// Which of `count` positions, `step` apart, lie inside the input.
Items items_inside(Index first, Index step, Index count, const Axis& axis) {
  const Index begin = min(ceil_div(max(-first, 0), step), count);
  return {begin, clamp(ceil_div(max(axis.input - first, 0), step), begin, count)};
}

// Both matrices have a row for each position and a column for each channel.
template <class Reader>
void gather_run(const Geometry& g, const Reader& reader,
                Matrix<const typename Reader::Element> line, Matrix<Real> to, Index first,
                Index count, Index step, Items inside) {
  const auto [begin, end] = inside;
  const auto target = [&](Index i) {
    return Matrix<Real>{to.data + i * to.row, to.row, to.column};
  };
  const auto copy = [&](Index i, Index position, Index items) {
    const Index row = items > 1 ? line.row * step : line.row;
    reader.copy({line.data + position * line.row, row, line.column}, target(i), items);
  };
  const auto pad = [&](Index i, Index stop) {
    for (; i < stop; ++i) {
      const Index position = source_position(first + i * step, g.x, g.padding_mode);
      if (position == kZeroPosition) return reader.pad(target(i), stop - i);
      copy(i, position, 1);
    }
  };
  pad(0, begin);
  if (begin < end) copy(begin, first + begin * step, end - begin);
  pad(end, count);
}

Index first_input(const Job& job, const Block& block) {
  return block.image * job.input.image + block.group * job.tensor_channels * job.input.channel;
}

// Says where a block's channels start, and how to copy them or fill in their padding.
template <class T>
struct FloatReader {
  using Element = T;
  const T* first;
  Index channels;

  void copy(Matrix<const T> from, Matrix<Real> to, Index positions) const {
    copy_matrix<Real, T>(from, to, positions, channels);
  }
  void pad(Matrix<Real> to, Index positions) const { fill_matrix(to, positions, channels); }
};

template <class Reader>
void gather(const Job& job, const Block& block, const Reader& reader, Real* staged) {
  const Geometry& g = job.geometry;
  const View& input = job.input;
  const BlockStrides& to = job.schedule.staged;
  const Lattice &y = block.y.inputs, x = merge_bands(block.x.inputs, to.x_band, to.x);
  // The items of a band that lie inside the input. A short line notices these divisions, so those
  // of the first few bands are made once.
  constexpr Index kKnownBands = 8;
  const auto inside = [&](Index band) {
    return items_inside(x.first + band * x.band_step, x.step, x.run, g.x);
  };
  Items known[kKnownBands];
  for (Index band = 0; band < min(x.bands, kKnownBands); ++band) known[band] = inside(band);
  for (Index image = 0; image < block.images; ++image) {
    for (Index y_band = 0; y_band < y.bands; ++y_band) {
      for (Index item = 0; item < y.run; ++item) {
        const Index row =
            source_position(y.first + y_band * y.band_step + item * y.step, g.y, g.padding_mode);
        for (Index x_band = 0; x_band < x.bands; ++x_band) {
          const Matrix<Real> target{
              staged + image * to.image + y_band * to.y_band + item * to.y + x_band * to.x_band,
              to.x, to.channel};
          if (row == kZeroPosition) {
            reader.pad(target, x.run);
          } else {
            const auto* line = reader.first + image * input.image + row * input.y;
            gather_run(g, reader, {line, input.x, input.channel}, target,
                       x.first + x_band * x.band_step, x.run, x.step,
                       x_band < kKnownBands ? known[x_band] : inside(x_band));
          }
        }
      }
    }
  }
}

void gather_planes(const Job& job, const Block& block, Real* staged) {
  const View& input = job.input;
  const BlockStrides& to = job.schedule.staged;
  const Lattice& y = block.y.inputs;
  const Index begin = max(y.first, 0), end = min(y.first + y.run, job.geometry.y.input);
  staged += (begin - y.first) * to.y - block.x.inputs.first * to.x;
  for (Index image = 0; image < block.images && begin < end; ++image, staged += to.image) {
    read(input,
         {first_input(job, block) + image * input.image + begin * input.y, input.x, input.channel},
         {staged, to.x, 1}, (end - begin) * job.geometry.x.input, block.groups);
  }
}

// Where each term of the plain sum lies.
template <class YOffset, class XOffset>
void fill_depth_offsets(const Job& job, Index channel_stride, YOffset y_offset, XOffset x_offset,
                        Index* offsets) {
  const Geometry& g = job.geometry;
  const bool taps_outermost = job.algorithm.taps_outermost;
  const Index channels = g.channels, step = taps_outermost ? 1 : g.taps();
  for (Index y = 0; y < g.y.kernel; ++y) {
    for (Index x = 0; x < g.x.kernel; ++x, offsets += taps_outermost ? channels : 1) {
      const Index offset = y_offset(y) + x_offset(x);
      for (Index c = 0; c < channels; ++c) offsets[c * step] = offset + c * channel_stride;
    }
  }
}

// The GEMM reads a block's input from the staging buffer, or from the tensor where that will do.
BlockStrides input_strides(const Job& job) {
  const View& input = job.input;
  if (job.schedule.gathers) return job.schedule.staged;
  if (job.algorithm.int8())
    return {.image = input.image / 4, .channel = 1, .y = input.y / 4, .x = input.x / 4};
  return {.image = input.image, .channel = input.channel, .y = input.y, .x = input.x};
}

const Real* input_in_place(const Job& job, const Block& block) {
  const View& input = job.input;
  return input
      .moved(first_input(job, block) + block.y.inputs.first * input.y +
             block.x.inputs.first * input.x)
      .at<Real>();
}

const Real* stage_input(const Job& job, const Block& block, char* scratch) {
  if (!job.schedule.gathers) return input_in_place(job, block);
  Real* staged = buffer(scratch, job.schedule.workspace.staged);
  with_element(job.input.dtype, [&]<class T>(T) {
    if (job.schedule.stages_planes) return gather_planes(job, block, staged);
    gather(job, block,
           FloatReader<T>{job.input.at<T>(first_input(job, block)),
                          block.groups * job.geometry.channels},
           staged);
  });
  activate(job.input_activation, staged, job.schedule.staged_floats);
  return staged;
}

// Where the window of each of a block's plain outputs starts.
void fill_window_offsets(const Job& job, const Block& block, Index* offset) {
  const BlockStrides strides = input_strides(job);
  const Index columns = block.x.tiles, x_step = job.schedule.x.output_shift * strides.x;
  for (Index image = 0; image < block.images; ++image) {
    for (Index y = 0; y < block.y.tiles; ++y) {
      const Index line = image * strides.image + y * job.schedule.y.output_shift * strides.y;
      for (Index x = 0; x < columns; ++x) *offset++ = line + x * x_step;
    }
  }
}

// Gives the offset of each tap along one axis.
auto tap_offsets(const AxisSchedule& s, Index band_stride, Index item_stride) {
  return [=, phases = s.phases, shift = s.tap_shift](Index tap) {
    return phases == 1 ? tap * shift * item_stride
                       : tap % phases * band_stride + tap / phases * shift * item_stride;
  };
}

void fill_input_offsets(const Job& job, Index* offsets) {
  const BlockStrides strides = input_strides(job);
  fill_depth_offsets(job, strides.channel, tap_offsets(job.schedule.y, strides.y_band, strides.y),
                     tap_offsets(job.schedule.x, strides.x_band, strides.x), offsets);
}

// Where each term of the plain sum lies in one filter of the weight.
void fill_weight_offsets(const Job& job, const View& w, Index* offsets) {
  fill_depth_offsets(
      job, w.channel, [&](Index y) { return y * w.y; }, [&](Index x) { return x * w.x; }, offsets);
}

}  // namespace
}  // namespace im2col
