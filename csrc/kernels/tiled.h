// The pipeline with tiles: gather, transform, one GEMM for each point, inverse, scatter.
#pragma once

#include "kernels/filter_lanes.h"
#include "kernels/guard.h"

namespace im2col {
namespace {

class TiledDriver {
 public:
  TiledDriver(const Job& job, char* scratch)
      : job_(job),
        g_(job.geometry),
        a_(job.algorithm),
        s_(job.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        slice_floats_(round_up(g_.channels, kLanes)),
        redone_(buffer<Index>(scratch, w_.exceptions)),
        verdicts_(reinterpret_cast<Verdict*>(redone_ + s_.block_outputs)) {
    const Index tiles = s_.block_outputs / (a_.y.outputs * a_.x.outputs);
    Index* offsets = buffer<Index>(scratch, w_.tile_offsets);
    for (Index tile = 0; tile < tiles; ++tile) offsets[tile] = tile * s_.transformed_pitch;
  }

  void stage(const Block& block) {
    const float* staged = stage_input(job_, block, scratch_);
    has_exceptions_ = Guard(job_, scratch_).judge(block, staged, verdicts_);
    for_each_tile_row(block, [&](Index first_tile, Index image, Index y_tile, Index y_residue) {
      const Index line = y_tile * a_.y.outputs * s_.y.output_shift + y_residue;
      transform_inputs(block, staged + image * s_.staged.image + line * s_.staged.y, first_tile);
    });
  }

  void compute(const Block& block, const Panel& panel) {
    load_bias(job_, panel.first, panel.filters, buffer(scratch_, w_.bias));
    multiply_points(block, panel);
    float* result = buffer(scratch_, w_.result);
    const BlockStrides rows = block.output_rows(s_.result_pitch);
    bool finite = true;
    for_each_tile_row(block, [&](Index first_tile, Index image, Index y_tile, Index y_residue) {
      float* to = result + image * rows.image + y_tile * a_.y.outputs * rows.y_band;
      finite &= transform_outputs(block, panel, first_tile, to + y_residue * rows.y, rows);
    });
    if (has_exceptions_ || !finite) repair(block, panel, finite, result);
    activate(job_.activation, result, s_.result_pitch, block.outputs(), panel.vectors() * kLanes);
    scatter(job_, block, panel, panel.filters, result, rows);
  }

 private:
  // Tiles are numbered by image, y tile, y residue, x tile and x residue.
  template <class Body>
  static void for_each_tile_row(const Block& block, Body body) {
    Index first_tile = 0;
    for (Index image = 0; image < block.images; ++image) {
      for (Index y_tile = 0; y_tile < block.y.tiles; ++y_tile) {
        for (Index y_residue = 0; y_residue < block.y.residues; ++y_residue) {
          body(first_tile, image, y_tile, y_residue);
          first_tile += block.x.tiles * block.x.residues;
        }
      }
    }
  }

  // The pass along y covers whole lines, so tiles that overlap along x share it. It takes so many
  // channels at a time, so that its results stay in L1.
  static constexpr Index kPassFloats = 32;

  void transform_inputs(const Block& block, const float* staged, Index first_tile) const {
    const BlockStrides& strides = s_.staged;
    const Index y_tap = s_.y.tap_shift * strides.y, columns = s_.x.staged.size();
    const Index pitch = s_.transformed_pitch;
    const Index width = a_.y.tile == kNoTile ? slice_floats_ : min(kPassFloats, slice_floats_);
    for (Index channel = 0; channel < slice_floats_; channel += width) {
      const Index vectors = min(width, slice_floats_ - channel) / kLanes;
      float* transformed = buffer(scratch_, w_.transformed) + first_tile * pitch + channel;
      for (Index y_slice = 0; y_slice < a_.y.slices; ++y_slice) {
        const float* lines = staged + a_.y.first_tap(y_slice, g_.y) * y_tap + channel;
        Index position = strides.x;
        const Index half_pitch = odd_pitch(columns * width);
        if (a_.y.tile != kNoTile) {
          float* half = buffer(scratch_, w_.half_transformed);
          transform_of(a_.y).input({.from = {lines, g_.y.stride * y_tap, 0, strides.x},
                                    .to = {half, half_pitch, 0, width},
                                    .inner = columns,
                                    .vectors = vectors});
          lines = half, position = width;
        }
        const Index x_tap = s_.x.tap_shift * position, element = g_.x.stride * x_tap;
        // A short slice has no use for the last point.
        const Index y_points = a_.y.points - (y_slice >= a_.y.full_slices);
        for (Index y_point = 0; y_point < y_points; ++y_point) {
          for (Index x_slice = 0; x_slice < a_.x.slices; ++x_slice) {
            const float* from =
                lines + y_point * half_pitch + a_.x.first_tap(x_slice, g_.x) * x_tap;
            float* to = transformed + y_point * a_.x.points * s_.transformed_point +
                        SliceOrder(a_).rank(y_slice, x_slice) * slice_floats_;
            transform_of(a_.x).input(
                {.from = {from, element, a_.x.outputs * element, position},
                 .to = {to, s_.transformed_point, block.x.residues * pitch, pitch},
                 .outer = block.x.tiles,
                 .inner = block.x.residues,
                 .vectors = vectors});
          }
        }
      }
    }
  }

  void multiply_points(const Block& block, const Panel& panel) {
    const Index tiles = block.outputs() / (a_.y.outputs * a_.x.outputs);
    Lookahead lookahead(
        job_, block, panel,
        tiles / max_rows(panel.vectors()) * a_.points() * a_.slices() * g_.channels);
    const SliceOrder order(a_);
    const Index pitch = s_.panel_filters;
    for (Index first = 0; first < g_.channels; first += a_.chunk_channels) {
      const Index channels = min(a_.chunk_channels, g_.channels - first);
      float* weights = panel.packed;
      if (weights == nullptr) {
        weights = buffer(scratch_, w_.weight_chunk);
        WeightPacker(job_, scratch_).transform(panel, first, channels, weights);
      }
      Product p{.rows = tiles,
                .columns = panel.vectors() * kLanes,
                .a = buffer(scratch_, w_.transformed) + first,
                .a_rows = buffer<Index>(scratch_, w_.tile_offsets),
                .b_pitch = pitch,
                .addend_pitch = pitch,
                .c = buffer(scratch_, w_.products),
                .c_pitch = pitch,
                .lookahead = lookahead.empty() ? nullptr : &lookahead};
      const Index* offsets = chunk_offsets(channels);
      for (Index y_point = 0; y_point < a_.y.points; ++y_point) {
        for (Index x_point = 0; x_point < a_.x.points; ++x_point) {
          const Index begin = order.begin(x_point) * channels;
          p.depth = order.end(y_point, x_point) * channels - begin;
          p.a_depth = offsets + begin;
          p.addend = first > 0 ? p.c : nullptr;
          multiply(p, a_.sum_block, buffer(scratch_, w_.partial), pitch,
                   [&](Product& part, Index term)
                       IM2COL_LAMBDA { select_packed(part, weights, begin + term); });
          p.a += s_.transformed_point;
          p.c += s_.products_point;
          weights += s_.packed_point;
        }
      }
    }
  }

  // Where the terms of a chunk of so many channels lie in a transformed tile.
  const Index* chunk_offsets(Index channels) {
    Index* offsets = buffer<Index>(scratch_, w_.chunk_offsets);
    for (Index slice = 0; channels != offset_channels_ && slice < a_.slices(); ++slice) {
      const Index first = slice * slice_floats_;
      for (Index c = 0; c < channels; ++c) offsets[slice * channels + c] = first + c;
    }
    offset_channels_ = channels;
    return offsets;
  }

  bool transform_outputs(const Block& block, const Panel& panel, Index first_tile, float* result,
                         const BlockStrides& rows) const {
    const Index pitch = s_.panel_filters, half_pitch = odd_pitch(rows.y);
    const bool last_pass = a_.y.tile == kNoTile;
    const float* bias = buffer(scratch_, w_.bias);
    float* lines = last_pass ? result : buffer(scratch_, w_.half_transformed);
    bool finite = true;
    for (Index y_point = 0; y_point < a_.y.points; ++y_point) {
      const float* from = buffer(scratch_, w_.products) + first_tile * pitch +
                          y_point * a_.x.points * s_.products_point;
      finite = transform_of(a_.x).output(
          {.from = {from, s_.products_point, block.x.residues * pitch, pitch},
           .to = {lines + y_point * half_pitch, rows.x_band, a_.x.outputs * rows.x_band, rows.x},
           .outer = block.x.tiles,
           .inner = block.x.residues,
           .vectors = panel.vectors(),
           .taps = a_.x.taps,
           .bias = last_pass ? bias : nullptr});
    }
    if (last_pass) return finite;
    return transform_of(a_.y).output({.from = {lines, half_pitch, 0, rows.x},
                                      .to = {result, rows.y_band, 0, rows.x},
                                      .inner = block.x.outputs.size(),
                                      .vectors = panel.vectors(),
                                      .taps = a_.y.taps,
                                      .bias = bias});
  }

  // Replaces the outputs that the guard rejects, and those that are not finite. Overflow is sticky
  // in a linear map, so a finite output has met none.
  void repair(const Block& block, const Panel& panel, bool all_finite, float* result) {
    const Index pitch = s_.result_pitch;
    const Lattice &y = block.y.outputs, &x = block.x.outputs;
    Index* windows = buffer<Index>(scratch_, w_.row_offsets);
    Index count = 0;
    for (Index output = 0; output < block.outputs(); ++output) {
      Verdict verdict = has_exceptions_ ? verdicts_[output] : Verdict::kKeep;
      if (!all_finite && !is_finite(result + output * pitch, panel.filters))
        verdict = Verdict::kRedo;
      if (verdict == Verdict::kSilent) {
        copy_matrix({buffer(scratch_, w_.bias), 0, 1}, {result + output * pitch, 0, 1}, 1,
                    panel.filters);
      } else if (verdict == Verdict::kRedo) {
        const Index column = output % x.size(), row = output / x.size() % y.size();
        if (x.first + column / x.run * x.band_step + column % x.run >= g_.x.output) continue;
        if (y.first + row / y.run * y.band_step + row % y.run >= g_.y.output) continue;
        redone_[count] = output;
        windows[count++] = output / (x.size() * y.size()) * s_.staged.image +
                           (row / y.run * s_.y.output_shift + row % y.run) * s_.staged.y +
                           (column / x.run * s_.x.output_shift + column % x.run) * s_.staged.x;
      }
    }
    if (count == 0) return;
    if (!has_plain_offsets_) {
      fill_input_offsets(job_, buffer<Index>(scratch_, w_.depth_offsets));
      has_plain_offsets_ = true;
    }
    float* sums = buffer(scratch_, w_.products);
    multiply_plain(job_, scratch_, panel, nullptr,
                   {.rows = count,
                    .a = buffer(scratch_, w_.staged),
                    .a_rows = windows,
                    .c = sums,
                    .c_pitch = pitch});
    for (Index i = 0; i < count; ++i) {
      copy_matrix({sums + i * pitch, 0, 1}, {result + redone_[i] * pitch, 0, 1}, 1, panel.filters);
    }
  }

  static bool is_finite(const float* values, Index count) {
    Bits largest{};
    for (Index i = 0; i < count; i += kLanes) {
      largest = larger(largest, magnitude(load_first(values + i, min(count - i, kLanes))));
    }
    return largest_lane(largest) < kInfinityBits;
  }

  const Job& job_;
  const Geometry& g_;
  const Algorithm& a_;
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  Index slice_floats_;
  Index* redone_;
  Verdict* verdicts_;
  bool has_exceptions_ = false;
  bool has_plain_offsets_ = false;
  Index offset_channels_ = 0;
};

}  // namespace
}  // namespace im2col
