// The way out: a block's results go to the output tensor, less those past its edges.
#pragma once

#include "kernels/gather.h"

namespace im2col {
namespace {

template <class T = float>
T* first_output(const Job& job, const Block& block, const Panel& panel) {
  const View<float>& out = job.output;
  return out.as<T>() + block.image * out.image + panel.first * out.channel + block.y.first * out.y +
         block.x.first * out.x;
}

// Whether a block of plain outputs is one run of the output tensor, `output.x` apart.
bool outputs_are_one_run(const Job& job, const Block& block) {
  const View<float>& out = job.output;
  const Index line = block.x.tiles * out.x;
  return (block.y.tiles == 1 || out.y == line) &&
         (block.images == 1 || out.image == block.y.tiles * line);
}

template <class T = float>
void scatter(const Job& job, const Block& block, const Panel& panel, Index filters,
             const float* result, const BlockStrides& from) {
  const Geometry& g = job.geometry;
  const View<float>& out = job.output;
  Lattice y = block.y.outputs, x = merge_bands(block.x.outputs, from.x_band, from.x);
  Index x_end = g.x.output;
  // Whole rows that follow each other on both sides are copied as one.
  if (x.bands == 1 && x.run == x_end && y.band_step == 1 && from.y_band == x.run * from.x &&
      out.y == x.run * out.x) {
    x_end = x.run *= min(y.bands, g.y.output - y.first);
    y.bands = 1;
  }
  for (Index image = 0; image < block.images; ++image) {
    for (Index y_band = 0; y_band < y.bands; ++y_band) {
      const Index row = y_band * y.band_step;
      for (Index item = 0; item < min(y.run, g.y.output - y.first - row); ++item) {
        const float* source = result + image * from.image + y_band * from.y_band + item * from.y;
        T* line = first_output<T>(job, block, panel) + image * out.image + (row + item) * out.y;
        for (Index x_band = 0; x_band < x.bands; ++x_band) {
          const Index column = x_band * x.band_step;
          const Index count = min(x.run, x_end - x.first - column);
          if (count <= 0) break;
          copy_matrix<T>({source + x_band * from.x_band, from.x, from.channel},
                         {line + column * out.x, out.x, out.channel}, count, filters);
        }
      }
    }
  }
}

// The bias of `count` filters, then zeros up to a whole vector.
void load_bias(const Job& job, Index first, Index count, float* to) {
  zero_matrix({to, 0, 1}, 1, round_up(count, kLanes));
  if (job.bias == nullptr) return;
  copy_matrix({job.bias + first * job.bias_stride, 0, job.bias_stride}, {to, 0, 1}, 1, count);
}

}  // namespace
}  // namespace im2col
