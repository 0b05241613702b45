// A block of tiles: its guarded, transformed inputs, and the passes between products and outputs.
#pragma once

#include "kernels/gather.h"
#include "kernels/guard.h"
#include "kernels/tile_weights.h"

namespace im2col {
namespace {

class TileBlock {
 public:
  TileBlock(const Job& job, char* scratch, Transforms transforms)
      : job_(job),
        g_(job.geometry),
        a_(job.algorithm),
        s_(job.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        transforms_(transforms),
        slice_floats_(round_up(g_.channels, kLanes)),
        verdicts_(buffer<Verdict>(scratch, w_.exceptions + s_.block_outputs * sizeof(Index))) {
    const Index tiles = s_.block_outputs / (a_.y.outputs * a_.x.outputs);
    Index* offsets = buffer<Index>(scratch, w_.tile_offsets);
    for (Index tile = 0; tile < tiles; ++tile) offsets[tile] = tile * s_.transformed_pitch;
  }

  Transforms transforms() const { return transforms_; }
  Index tiles(const Block& block) const { return block.outputs() / (a_.y.outputs * a_.x.outputs); }

  void stage(const Block& block) {
    stage_input(job_, block, scratch_);
    has_exceptions_ = Guard(job_, scratch_).judge(block, buffer(scratch_, w_.staged), verdicts_);
    transform_inputs(block);
  }

  void transform_inputs(const Block& block) const {
    Real* staged = buffer(scratch_, w_.staged);
    for_each_tile_row(block, [&](Index first_tile, Index image, Index y_tile, Index y_residue) {
      const Index line = y_tile * a_.y.outputs * s_.y.output_shift + y_residue;
      transform_tile_row(block, staged + image * s_.staged.image + line * s_.staged.y, first_tile);
    });
  }

  bool has_exceptions() const { return has_exceptions_; }
  Verdict verdict(Index output) const {
    return has_exceptions_ ? verdicts_[output] : Verdict::kKeep;
  }

  // Where an output's window starts in the staged input, or -1 if it is past the tensor's edge.
  Index window(const Block& block, Index output) const {
    const Lattice &y = block.y.outputs, &x = block.x.outputs;
    const Index column = output % x.size(), row = output / x.size() % y.size();
    if (x.first + column / x.run * x.band_step + column % x.run >= g_.x.output) return -1;
    if (y.first + row / y.run * y.band_step + row % y.run >= g_.y.output) return -1;
    return output / (x.size() * y.size()) * s_.staged.image +
           (row / y.run * s_.y.output_shift + row % y.run) * s_.staged.y +
           (column / x.run * s_.x.output_shift + column % x.run) * s_.staged.x;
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

  // From the products to the result, with the bias. Returns false if an output is not finite.
  bool transform_outputs(const Block& block, const Panel& panel) const {
    bool finite = true;
    for_each_output_pass(block, panel, [&](const Pass& y, auto for_each_x_pass) {
      const bool last_pass = a_.y.tile == kNoTile;
      for_each_x_pass([&](const Pass& x) { finite &= transforms_.x.output(x) || !last_pass; });
      if (!last_pass) finite &= transforms_.y.output(y);
    });
    return finite;
  }

  // The other way, from the gradients of the outputs to those of the products.
  void transform_gradients(const Block& block, const Panel& panel) const {
    for_each_output_pass(block, panel, [&](const Pass& y, auto for_each_x_pass) {
      if (a_.y.tile != kNoTile) transforms_.y.output_gradient(y.reversed());
      for_each_x_pass([&](const Pass& x) { transforms_.x.output_gradient(x.reversed()); });
    });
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

  void transform_tile_row(const Block& block, Real* staged, Index first_tile) const {
    const BlockStrides& strides = s_.staged;
    const Index y_tap = s_.y.tap_shift * strides.y, columns = s_.x.staged.size();
    const Index pitch = s_.transformed_pitch;
    const Index width = a_.y.tile == kNoTile ? slice_floats_ : min(kPassFloats, slice_floats_);
    for (Index channel = 0; channel < slice_floats_; channel += width) {
      const Index vectors = min(width, slice_floats_ - channel) / kLanes;
      Real* transformed = buffer(scratch_, w_.transformed) + first_tile * pitch + channel;
      for (Index y_slice = 0; y_slice < a_.y.slices; ++y_slice) {
        Real* lines = staged + a_.y.first_tap(y_slice, g_.y) * y_tap + channel;
        Index position = strides.x;
        const Index half_pitch = odd_pitch(columns * width);
        if (a_.y.tile != kNoTile) {
          Real* half = buffer(scratch_, w_.half_transformed);
          transforms_.y.input({.from = {lines, g_.y.stride * y_tap, 0, strides.x},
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
            Real* from = lines + y_point * half_pitch + a_.x.first_tap(x_slice, g_.x) * x_tap;
            Real* to = transformed + y_point * a_.x.points * s_.transformed_point +
                       SliceOrder(a_).rank(y_slice, x_slice) * slice_floats_;
            transforms_.x.input({.from = {from, element, a_.x.outputs * element, position},
                                 .to = {to, s_.transformed_point, block.x.residues * pitch, pitch},
                                 .outer = block.x.tiles,
                                 .inner = block.x.residues,
                                 .vectors = vectors});
          }
        }
      }
    }
  }

  template <class Body>
  void for_each_output_pass(const Block& block, const Panel& panel, Body body) const {
    const BlockStrides rows = block.output_rows(s_.result_pitch);
    const Index pitch = s_.panel_filters, half_pitch = odd_pitch(rows.y);
    const bool one_pass = a_.y.tile == kNoTile;
    const Real* bias = buffer(scratch_, w_.bias);
    for_each_tile_row(block, [&](Index first_tile, Index image, Index y_tile, Index y_residue) {
      Real* result = buffer(scratch_, w_.result) + image * rows.image +
                     y_tile * a_.y.outputs * rows.y_band + y_residue * rows.y;
      Real* lines = one_pass ? result : buffer(scratch_, w_.half_transformed);
      const auto for_each_x_pass = [&](auto run) {
        for (Index y_point = 0; y_point < a_.y.points; ++y_point) {
          Real* products = buffer(scratch_, w_.products) + first_tile * pitch +
                           y_point * a_.x.points * s_.products_point;
          run({.from = {products, s_.products_point, block.x.residues * pitch, pitch},
               .to = {lines + y_point * half_pitch, rows.x_band, a_.x.outputs * rows.x_band,
                      rows.x},
               .outer = block.x.tiles,
               .inner = block.x.residues,
               .vectors = panel.vectors(),
               .taps = a_.x.taps,
               .bias = one_pass ? bias : nullptr});
        }
      };
      body({.from = {lines, half_pitch, 0, rows.x},
            .to = {result, rows.y_band, 0, rows.x},
            .inner = block.x.outputs.size(),
            .vectors = panel.vectors(),
            .taps = a_.y.taps,
            .bias = bias},
           for_each_x_pass);
    });
  }

  const Job& job_;
  const Geometry& g_;
  const Algorithm& a_;
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  Transforms transforms_;
  Index slice_floats_;
  Verdict* verdicts_;
  bool has_exceptions_ = false;
  Index offset_channels_ = 0;
};

}  // namespace
}  // namespace im2col
