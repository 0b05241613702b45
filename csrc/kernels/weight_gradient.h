// The gradient of the weight: the same gather, with the GEMM summing over positions. Its rows are
// the terms of the forward sum, and its lanes are filters.
#pragma once

#include <optional>

#include "kernels/gemm.h"
#include "kernels/scatter.h"
#include "kernels/tile_block.h"

namespace im2col {
namespace {

// One chunk of the gradient, as a job whose channels, filters and groups start at 0.
Job make_chunk(const GradientJob& whole, Index number) {
  const Geometry& g = whole.geometry;
  const GradientPlan& plan = whole.plan;
  const Index filter = number % plan.filter_chunks * plan.chunk.filters;
  number /= plan.filter_chunks;
  const Index channel = number % plan.channel_chunks * plan.chunk.channels;
  const Index group = number / plan.channel_chunks * plan.chunk.groups;
  Job job = whole;
  job.geometry.groups = min(plan.chunk.groups, g.groups - group);
  job.geometry.channels = min(plan.chunk.channels, g.channels - channel);
  job.geometry.filters = min(plan.chunk.filters, g.filters - filter);
  job.schedule.panels = ceil_div(job.geometry.filters, job.schedule.panel_filters);
  job.input = job.input.moved((group * g.channels + channel) * job.input.channel);
  job.output = job.output.moved((group * g.filters + filter) * job.output.channel);
  job.weight = job.weight.moved(group * job.weight_group + filter * job.weight.image +
                                channel * job.weight.channel);
  job.bias = job.bias.data != nullptr && channel == 0
                 ? job.bias.moved((group * g.filters + filter) * job.bias.channel)
                 : View{};
  return job;
}

// The floats of one panel's sums that a chunk uses.
Index summed_floats(const Job& chunk) {
  return (chunk.geometry.depth() + (chunk.bias.data != nullptr)) * chunk.schedule.panel_filters;
}

void write_gradients(const Job& chunk, const Panel& panel, const Real* sums) {
  unpack_terms(chunk, panel, sums);
  if (chunk.bias.data == nullptr) return;
  const Index step = chunk.bias.channel;
  write({sums + chunk.geometry.depth() * chunk.schedule.panel_filters, 0, 1}, chunk.bias,
        {panel.first * step, 0, step}, 1, panel.filters);
}

class GradientSummer {
 public:
  GradientSummer(const Job& chunk, const GradientPlan& plan, char* scratch)
      : job_(chunk),
        plan_(plan),
        s_(chunk.schedule),
        w_(s_.workspace),
        scratch_(scratch),
        pitch_(s_.panel_filters) {
    fill_input_offsets(job_, buffer<Index>(scratch, w_.depth_offsets));
    if (job_.algorithm.tiled()) tiles_.emplace(job_, scratch, transforms_of(job_.algorithm));
  }

  // Returns the sums over blocks [begin, end), a panel after another.
  const Real* sum(Index begin, Index end) {
    const Real* sums = sum(begin, end, tiles_.has_value());
    // Overflow is sticky, so finite sums have met none, and no NaN or Inf has spread in a tile.
    for (Index i = 0; tiles_ && i < s_.panels; ++i) {
      if (!is_finite(sums + i * plan_.panel_floats, job_.geometry.depth() * pitch_))
        return sum(begin, end, false);
    }
    return sums;
  }

 private:
  // Blocks that are summed plainly before they join the compensated totals.
  static constexpr Index kRecentBlocks = 8;

  const Real* sum(Index begin, Index end, bool with_tiles) {
    Real* recent = buffer(scratch_, plan_.recent);
    for (Index first = begin; first < end; first += kRecentBlocks) {
      if (tiles_) fill_matrix({recent, 0, 1}, 1, s_.panels * plan_.panel_floats);
      for (Index number = first; number < min(first + kRecentBlocks, end); ++number) {
        add_block(Block(job_, number), number == first, with_tiles);
      }
      for (Index i = 0; with_tiles && i < s_.panels; ++i) {
        Panel panel(job_, 0, i);
        panel.filters = pitch_;
        TileWeights(job_, scratch_, panel, transforms_of(job_.algorithm))
            .add_gradient(transformed_sums(i), recent + i * plan_.panel_floats);
      }
      if (end - begin <= kRecentBlocks) return recent;
      add_to_totals(first == begin);
    }
    return buffer(scratch_, plan_.totals);
  }

  void add_block(const Block& block, bool is_first, bool with_tiles) {
    const Real* input = buffer(scratch_, w_.staged);
    Index* windows = buffer<Index>(scratch_, w_.row_offsets);
    Index plain_outputs = block.outputs();
    if (!tiles_) {
      input = stage_input(job_, block, scratch_);
      fill_window_offsets(job_, block, windows);
    } else {
      tiles_->stage(block);
      plain_outputs = list_plain_outputs(block, with_tiles);
    }
    for (Index i = 0; i < s_.panels; ++i) {
      Panel panel(job_, 0, i);
      Real* gradients = gather_gradients(block, panel);
      panel.filters = pitch_;
      Product p{.kernels = tiles_ ? &kMicrokernels<Form::kIndexedB> : panel_kernels(s_),
                .rows = job_.geometry.depth(),
                .depth = plain_outputs,
                .a = input,
                .a_rows = buffer<Index>(scratch_, w_.depth_offsets),
                .a_depth = windows,
                .b_depth = buffer<Index>(scratch_, w_.exceptions),
                .c = buffer(scratch_, plan_.recent) + i * plan_.panel_floats};
      accumulate(p, gradients, is_first && !tiles_);
      if (job_.bias.data != nullptr)
        add_rows(gradients, block.outputs(), p.c + p.rows * pitch_, is_first);
      if (with_tiles) add_tiles(block, panel, transformed_sums(i), is_first);
    }
  }

  // Adds them up in short runs, which keeps the rounding small, and adds that to `sum` or sets it.
  void add_rows(const Real* rows, Index count, Real* sum, bool sets) const {
    constexpr Index kRun = 32;
    for (Index i = 0; i < pitch_; i += kLanes) {
      Vec total{};
      for (Index first = 0; first < count; first += kRun) {
        Vec run{};
        for (Index row = first; row < min(first + kRun, count); ++row)
          run += load(rows + row * pitch_ + i);
        total += run;
      }
      store(sum + i, sets ? total : load(sum + i) + total);
    }
  }

  // The outputs that the guard rejects, or all of them.
  Index list_plain_outputs(const Block& block, bool with_tiles) const {
    Index *windows = buffer<Index>(scratch_, w_.row_offsets),
          *rows = buffer<Index>(scratch_, w_.exceptions);
    Index count = 0;
    for (Index output = 0; (!with_tiles || tiles_->has_exceptions()) && output < block.outputs();
         ++output) {
      if (with_tiles && tiles_->verdict(output) != Verdict::kRedo) continue;
      rows[count] = output * pitch_;
      windows[count] = tiles_->window(block, output);
      count += windows[count] >= 0;
    }
    return count;
  }

  // A row for each output of the block, with zeros past the tensor's edges.
  Real* gather_gradients(const Block& block, const Panel& panel) const {
    const Geometry& g = job_.geometry;
    const View& out = job_.output;
    Real* rows = buffer(scratch_, w_.result);
    const auto overhangs = [](const Lattice& l, const Axis& axis) {
      return l.first + (l.bands - 1) * l.band_step + l.run > axis.output;
    };
    if (panel.filters < pitch_ || overhangs(block.y.outputs, g.y) ||
        overhangs(block.x.outputs, g.x)) {
      fill_matrix({rows, 0, 1}, 1, block.outputs() * pitch_);
    }
    for_each_output_run(job_, block, block.output_rows(pitch_), [&](const OutputRun& run) {
      read(out, {run.tensor + panel.first * out.channel, out.x, out.channel},
           {rows + run.buffer, pitch_, 1}, run.count, panel.filters);
    });
    return rows;
  }

  void add_tiles(const Block& block, const Panel& panel, Real* sums, bool is_first) {
    const Algorithm& a = job_.algorithm;
    for (Index output = 0; tiles_->has_exceptions() && output < block.outputs(); ++output) {
      if (tiles_->verdict(output) == Verdict::kKeep) continue;
      // Times zero, so that a NaN still shows.
      Real* row = buffer(scratch_, w_.result) + output * pitch_;
      for (Index i = 0; i < pitch_; i += kLanes) store(row + i, load(row + i) * 0);
    }
    tiles_->transform_gradients(block, panel);
    const SliceOrder order(a);
    const Index channels = job_.geometry.channels;
    const Index* terms = tiles_->chunk_offsets(channels);
    for (Index point = 0; point < a.points(); ++point) {
      const Index y_point = point / a.x.points, x_point = point % a.x.points,
                  begin = order.begin(x_point) * channels;
      accumulate({.kernels = panel_kernels(s_),
                  .rows = order.end(y_point, x_point) * channels - begin,
                  .depth = tiles_->tiles(block),
                  .a = buffer(scratch_, w_.transformed) + point * s_.transformed_point,
                  .a_rows = terms + begin,
                  .a_depth = buffer<Index>(scratch_, w_.tile_offsets),
                  .c = sums + point * s_.packed_point + begin * pitch_},
                 buffer(scratch_, w_.products) + point * s_.products_point, is_first);
    }
  }

  // Adds a b to c, or sets it.
  void accumulate(Product p, const Real* b, bool sets) const {
    const Product whole = p;
    const bool indexed = p.kernels == &kMicrokernels<Form::kIndexedB>;
    p.columns = p.b_pitch = p.c_pitch = p.addend_pitch = pitch_;
    for (Index first = 0; first < whole.depth && p.rows > 0; first += p.depth) {
      p.depth = even_piece(whole.depth - first, job_.algorithm.sum_block);
      p.a_depth = whole.a_depth + first;
      p.b = p.prefetch = indexed ? b : b + first * pitch_;
      if (indexed) p.b_depth = whole.b_depth + first;
      p.addend = sets && first == 0 ? nullptr : p.c;
      multiply_block(p);
    }
  }

  // Kahan's sum, so that the error does not grow with the number of blocks.
  void add_to_totals(bool is_first) const {
    const Real* recent = buffer(scratch_, plan_.recent);
    Real *totals = buffer(scratch_, plan_.totals), *errors = buffer(scratch_, plan_.errors);
    for (Index panel = 0; panel < s_.panels; ++panel) {
      const Index first = panel * plan_.panel_floats;
      for (Index i = first, end = first + summed_floats(job_); i < end; i += kLanes) {
        const Vec before = is_first ? Vec{} : load(totals + i);
        const Vec term = is_first ? load(recent + i) : load(recent + i) - load(errors + i),
                  after = before + term;
        store(totals + i, after);
        store(errors + i, magnitude(after) < kInfinityBits ? (after - before) - term : Vec{});
      }
    }
  }

  Real* transformed_sums(Index panel) const {
    return buffer(scratch_, plan_.transformed_sums) + panel * s_.packed_panel;
  }

  const Job& job_;
  const GradientPlan& plan_;
  const Schedule& s_;
  const Workspace& w_;
  char* scratch_;
  Index pitch_;
  std::optional<TileBlock> tiles_;
};

void sum_gradient(const Job& job, char* scratch, UnitQueue& units) {
  const auto& whole = static_cast<const GradientJob&>(job);
  const GradientPlan& plan = whole.plan;
  for (Index unit; units.next(unit);) {
    const Index partition = unit / plan.chunks(), blocks = job.schedule.blocks();
    const Job chunk = make_chunk(whole, unit % plan.chunks());
    const Real* sums =
        GradientSummer(chunk, plan, scratch)
            .sum(blocks * partition / plan.partitions, blocks * (partition + 1) / plan.partitions);
    for (Index i = 0; i < chunk.schedule.panels; ++i, sums += plan.panel_floats) {
      if (plan.partitions == 1) {
        write_gradients(chunk, Panel(chunk, 0, i), sums);
      } else {
        Real* partial =
            static_cast<Real*>(job.packed) + unit * plan.chunk_floats() + i * plan.panel_floats;
        copy_matrix({sums, 0, 1}, {partial, 0, 1}, 1, summed_floats(chunk));
      }
    }
  }
}

void join_partitions(const Job& job, char* scratch, UnitQueue& units) {
  const auto& whole = static_cast<const GradientJob&>(job);
  const GradientPlan& plan = whole.plan;
  Real* totals = buffer(scratch, plan.totals);
  for (Index unit; units.next(unit);) {
    const Job chunk = make_chunk(whole, unit / job.schedule.panels);
    const Index panel = unit % job.schedule.panels;
    if (panel >= chunk.schedule.panels) continue;
    const Real* partials = static_cast<Real*>(job.packed) + unit * plan.panel_floats;
    for (Index i = 0; i < summed_floats(chunk); i += kLanes) {
      Vec total{};
      for (Index partition = 0; partition < plan.partitions; ++partition)
        total += load(partials + partition * plan.chunks() * plan.chunk_floats() + i);
      store(totals + i, total);
    }
    write_gradients(chunk, Panel(chunk, 0, panel), totals);
  }
}

}  // namespace
}  // namespace im2col
