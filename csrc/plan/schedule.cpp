#include "plan/schedule.h"

#include <numeric>

#include "plan/cost.h"

namespace im2col {
namespace {

// The most that one block's staged or transformed input may take.
constexpr Index kMaxBlockBytes = 4 << 20;
// Waking a thread costs about as much as this many vector FMAs.
constexpr double kFmasPerThread = 12000;
// Sampling an input costs about a hundredth of this many.
constexpr double kMinSparseFmas = 200000;
// Hardware prefetchers keep up with a packed weight of this size, as it stays in the last cache.
constexpr Index kMaxHardwarePrefetchedBytes = 8 << 20;

// Terms of the plain weight that are transposed, and wait in L1, before each transform.
constexpr Index kTransposedTerms = 64;
// A sum this short ends before its results have been stored, unless their lines were prefetched.
constexpr Index kMaxMemoryBoundDepth = 192;
constexpr Index kMaxStoreBoundDepth = 64;
// With groups along the lanes: enough that the halo is small, few enough to stay in L2.
constexpr Index kDepthwiseBlockInputs = 1024;
constexpr Index kWideSlabGroups = 1024;
// The byte stencil's zipped lines stay in L1.
constexpr Index kZippedBytes = 16 << 10;
// A stencil that copies nothing has units of about this many outputs.
constexpr Index kStencilUnitOutputs = 16384;
// Dot products take filters in register tiles, whose heights all divide this.
constexpr Index kDotPanelGrain = 48;
// With more blocks than this, a short last one does not matter.
constexpr Index kMaxEvenBlocks = 64;
constexpr Index kMaxUnsharedPanels = 4, kMinSplitRows = 40;
constexpr Index kGradientBlockRows = 256;
// With positions along the lanes, a panel's filters are rows of the GEMM.
constexpr Index kPanelRows = 192;
constexpr Index kMaxBlockPositions = 1024;

// Cuts `count` into pieces of whole vectors, as few as `widest` allows and evenly.
Index even_width(Index count, Index widest, const Cpu& cpu) {
  return even_piece(ceil_div(count, cpu.lanes), widest / cpu.lanes) * cpu.lanes;
}

// Then blocks are large, so that the weights are read few times and threads split the filters.
bool weights_outgrow_l2(const Geometry& g, const Cpu& cpu) {
  return g.filters > cpu.panel_floats && g.filters * g.depth() * cpu.real_bytes >= cpu.l2_bytes / 2;
}

// The input positions that `outputs` neighbouring outputs read, as one run.
void stage_densely(AxisSchedule& s, const Axis& axis, Index outputs) {
  s.staged = {.run = (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1};
  s.phases = 1;
  s.tap_shift = axis.dilation;
  s.output_shift = axis.stride;
}

// The same positions sorted by phase, so that neighbouring outputs read neighbouring items. If the
// taps lie far apart, each one gets a band: that is im2col in its textbook form.
void stage_by_phase(AxisSchedule& s, const Axis& axis, Index outputs, bool joins_taps) {
  const Index common = std::gcd(axis.stride, axis.dilation);
  s.tap_shift = axis.dilation / common;
  s.phases = s.tap_shift > outputs ? axis.kernel : min(axis.stride / common, axis.kernel);
  // Taps that share a word must lie evenly spaced.
  if (joins_taps && s.phases > 1) s.phases = axis.kernel;
  s.output_shift = 1;
  s.staged = {.bands = s.phases,
              .band_step = axis.dilation,
              .run = outputs + (axis.kernel - 1) / s.phases * s.tap_shift,
              .step = axis.stride};
}

void stage_tiles(AxisSchedule& s, const Axis& axis, const AxisTiling& t) {
  s.staged = {.bands = (s.block_tiles * t.outputs - 1) * axis.stride + t.padded_kernel(axis),
              .band_step = t.spacing,
              .run = s.block_residues};
  s.phases = 1;
  s.tap_shift = s.block_residues;
  s.output_shift = axis.stride * s.block_residues;
}

class Scheduler {
 public:
  Scheduler(const Geometry& g, const Algorithm& a, const Cpu& cpu, Layouts layouts, Lanes lanes)
      : g_(g), a_(a), cpu_(cpu), layouts_(layouts) {
    s_.lanes = lanes;
    s_.gathers = needs_gather(g, a, cpu, lanes, layouts);
    s_.phases_innermost = g.x.phases > 1 && !layouts.output_channels_last;
  }

  Schedule for_outputs(Index threads) {
    const double weights = static_cast<double>(g_.groups) * g_.filters * g_.depth();
    const double outputs = static_cast<double>(g_.positions()) * g_.groups * g_.filters;
    s_.threads =
        useful_threads(multiplications(g_, a_) / cpu_.lanes + weights / 4 + outputs / 4, threads);
    return finished(a_.sum == Sum::kStencil             ? shape_stencil()
                    : a_.sum == Sum::kByteStencil       ? shape_byte_stencil()
                    : s_.lanes == Lanes::kFilters       ? shape_filter_lanes()
                    : s_.lanes == Lanes::kSparseFilters ? shape_sparse_filter_lanes()
                    : s_.lanes == Lanes::kGroups        ? shape_group_lanes()
                    : s_.lanes == Lanes::kPositions     ? shape_position_lanes()
                                                        : shape_depth_lanes());
  }

  Schedule for_weight_gradient() {
    if (s_.lanes == Lanes::kGroups) s_.slab_groups = panel_width(g_.groups, cpu_);
    s_.panel_filters = panel_width(g_.groups * g_.filters, cpu_);
    return finished(a_.tiled() ? block_rows(g_, a_, cpu_) : kGradientBlockRows);
  }

 private:
  Schedule finished(Index rows) {
    s_.slabs = ceil_div(g_.groups, s_.slab_groups);
    s_.panels = ceil_div(g_.filters, s_.panel_filters);
    choose_blocks(max(rows, 1));
    s_.threads = min(s_.threads, s_.units());
    // Staged padding can be skipped too, if it holds zeros.
    s_.skips_padding = !s_.gathers || (a_.sum == Sum::kStencil && s_.lanes == Lanes::kGroups &&
                                       g_.padding_mode == PaddingMode::kZeros);
    s_.stages_planes = s_.gathers && s_.skips_padding && layouts_.input_rows_touch &&
                       s_.x.blocks() == 1 && is_dense(s_.y) && is_dense(s_.x) &&
                       g_.x.pad_before < s_.x.staged.size() &&
                       s_.x.staged.size() + g_.x.stride > g_.x.input;
    lay_out_buffers();
    return s_;
  }

  bool activations_outgrow_l2() const {
    return static_cast<double>(g_.positions()) * g_.groups *
               (g_.channels * g_.inputs_per_output() + g_.filters) * cpu_.real_bytes >
           4 * cpu_.l2_bytes;
  }

  // Each of these shapes the slabs and panels, and returns the rows that a block should hold.
  Index shape_filter_lanes() {
    s_.panel_filters = round_up(panel_width(g_.filters, cpu_), (1 + a_.folds_weights) * cpu_.lanes);
    s_.packs_ahead = a_.packs_ahead;
    s_.looks_ahead = !a_.int8() && !layouts_.converts_weight && activations_outgrow_l2() &&
                     packed_bytes(g_, a_, cpu_) / g_.groups <= kMaxHardwarePrefetchedBytes;
    s_.fetches_weights = !a_.packs_ahead && weights_outgrow_l2(g_, cpu_);
    // Bytes make short runs, so a short sum takes longer ones.
    if (a_.int8() && !a_.tiled() && g_.depth() <= 32) return 2 * kMaxBlockPositions;
    const Index rows = block_rows(g_, a_, cpu_);
    // Read in place, each channel is a stream of its own, and short streams are slow.
    return !s_.gathers && !layouts_.input_channels_last ? max(rows, kMaxBlockPositions / 2) : rows;
  }

  Index shape_sparse_filter_lanes() {
    s_.panel_filters = sparse_panel_width(g_.filters, cpu_);
    s_.packs_ahead = a_.packs_ahead;
    s_.builds_matrix = !has_contiguous_chunks(g_, a_);
    return min(max(block_rows(g_, a_, cpu_), kMinSparseRows),
               kMaxBlockBytes / (g_.depth() * cpu_.real_bytes));
  }

  Index shape_group_lanes() {
    s_.packs_ahead = a_.int8() || (a_.sum == Sum::kStencil && a_.packs_ahead);
    s_.slab_groups = panel_width(g_.groups, cpu_);
    // A small or sliding window waits for memory, which is faster in long runs.
    if (a_.sum == Sum::kStencil && !s_.gathers && s_.stores_in_place &&
        (g_.taps() <= kMaxMemoryBoundTaps || s_.slides)) {
      s_.slab_groups = even_width(g_.groups, kWideSlabGroups, cpu_);
    }
    s_.panel_filters = s_.slab_groups;
    return kDepthwiseBlockInputs / g_.inputs_per_output();
  }

  Index shape_position_lanes() {
    s_.panel_filters = min(even_piece(ceil_div(g_.filters, 6), kPanelRows / 6) * 6, g_.filters);
    s_.packs_ahead = layouts_.converts_weight || a_.int8();
    // A short sum waits for its stores, which are faster along a few rows than across all. But
    // the input is then read in a burst, which only pays if it is small or the tiles are narrow.
    s_.runs_along_rows = g_.depth() <= min(kMaxStoreBoundDepth, a_.sum_block) &&
                         (s_.gathers || 4 * g_.channels <= cpu_.lanes || cpu_.has_narrow_tiles());
    s_.looks_ahead =
        !layouts_.of_levels && activations_outgrow_l2() && g_.depth() <= kMaxMemoryBoundDepth;
    if (s_.panel_filters == g_.filters) s_.slab_groups = groups_gathered_together(g_, cpu_);
    if (!s_.gathers && weights_outgrow_l2(g_, cpu_)) return kMaxBlockPositions;
    const Index position_bytes =
        s_.slab_groups * g_.channels * g_.inputs_per_output() * cpu_.real_bytes;
    return clamp(cpu_.l2_bytes / 8 / position_bytes, cpu_.panel_floats * (s_.gathers ? 2 : 4),
                 kMaxBlockPositions);
  }

  // In short rows the general stencil wins, as it skips padding.
  bool slides_large_window() const {
    const Axis &y = g_.y, &x = g_.x;
    const bool many_registers = cpu_.panel_floats == 4 * cpu_.lanes;
    return s_.lanes == Lanes::kGroups && cpu_.real_bytes == 4 && y.kernel == x.kernel &&
           y.stride == x.stride && y.dilation * x.dilation == 1 &&
           (x.kernel == 5 ? x.stride <= 2 : x.kernel == 7 && x.stride == 1 && many_registers) &&
           x.output * x.stride >= (many_registers ? 2 : 4) * x.kernel;
  }

  // A narrow vector uses part of each line that the other stencils load, and their many streams
  // conflict in L1. Sharing loads repays that only if each input has many uses.
  bool suits_pixel_stencil() const {
    return s_.lanes == Lanes::kGroups && cpu_.has_narrow_tiles() && !s_.gathers &&
           s_.stores_in_place &&
           g_.taps() <= min(kMaxMemoryBoundTaps, 9 * g_.inputs_per_output() / 2) &&
           g_.groups >= (g_.taps() <= 4 ? 4 : 8) * cpu_.lanes;
  }

  Index shape_stencil() {
    const Index step = layouts_.output_step;
    s_.slides = g_.slides_3x3() || slides_large_window();
    s_.looks_ahead = !s_.gathers && activations_outgrow_l2();
    // A step of 2 is one phase of a transposed convolution.
    s_.stores_in_place = s_.lanes == Lanes::kGroups
                             ? step > 0 && layouts_.output_channels_last
                             : step == 1 || (step == 2 && !layouts_.has_epilogue && g_.y != Axis{});
    s_.by_pixel = suits_pixel_stencil();
    if (s_.lanes == Lanes::kGroups) return shape_group_lanes();
    s_.packs_ahead = a_.packs_ahead && layouts_.converts_weight;
    const bool in_place = !s_.gathers && s_.stores_in_place;
    const Index rows =
        in_place ? kStencilUnitOutputs : 4 * kDepthwiseBlockInputs / g_.inputs_per_output();
    const Index planes = in_place ? kStencilUnitOutputs / (g_.y.output * g_.x.output) : cpu_.lanes;
    // A packed form must not follow the threads.
    s_.slab_groups = even_piece(
        g_.groups, s_.packs_ahead ? planes : min(planes, ceil_div(g_.groups, s_.threads)));
    return rows;
  }

  Index shape_byte_stencil() {
    const WordWindow window(g_, a_);
    const Index bytes = 4 * cpu_.lanes;
    const bool in_place = !s_.gathers && layouts_.output_channels_last;
    s_.packs_ahead = true;
    s_.panel_filters = s_.slab_groups =
        in_place ? even_piece(ceil_div(g_.groups, bytes), kWideSlabGroups / bytes) * bytes : bytes;
    s_.stencil_run = max(kZippedBytes / (4 * bytes * window.lines * window.output_items),
                         max(2 * window.items(1), 4));
    return 4 * kDepthwiseBlockInputs / (g_.y.stride * g_.x.stride);
  }

  Index shape_depth_lanes() {
    s_.panel_filters =
        min(round_up(ceil_div(g_.filters, 4 * s_.threads), kDotPanelGrain), 4 * kDotPanelGrain);
    return g_.positions();
  }

  void choose_blocks(Index rows) {
    cut(rows);
    while (rows > 1 && staged_floats() * cpu_.real_bytes > kMaxBlockBytes) cut(rows /= 2);
    // With few positions, a second block costs another read of the weights.
    if (s_.lanes == Lanes::kDepth ||
        (g_.positions() <= kMaxShortPositions && s_.panels >= s_.threads))
      return;
    // Threads that shared a small plane of bytes would write to the same cache lines.
    if (a_.sum == Sum::kByteStencil && !layouts_.output_channels_last && s_.slabs >= 2 * s_.threads)
      return;
    // Smaller blocks, while they leave a thread idle for over a twentieth of the time.
    const Index min_rows = s_.lanes == Lanes::kPositions ? cpu_.lanes : a_.tiled() ? 4 : 12;
    // Threads that share a block each stage it, and read what the others wrote in the last layer.
    const auto shares_blocks = [&] {
      return s_.slabs * s_.blocks() < s_.threads && s_.packs_ahead &&
             s_.panels <= kMaxUnsharedPanels && rows_in_block() >= kMinSplitRows;
    };
    while ((round_up(s_.units(), s_.threads) * 100 > s_.units() * 105 || shares_blocks()) &&
           rows > min_rows) {
      cut(rows = max(min(rows, rows_in_block()) * 3 / 4, 1));
    }
  }

  Index rows_in_block() const {
    return s_.block_images * tiles_in_block(s_.y) * tiles_in_block(s_.x);
  }

  static bool is_dense(const AxisSchedule& s) { return s.staged.bands == 1 && s.staged.step == 1; }

  static Index tiles_in_block(const AxisSchedule& s) { return s.block_tiles * s.block_residues; }

  // Fills a block with about `rows` tiles: along x first, then y, then over images.
  void cut(Index rows) {
    const bool position_lanes = s_.lanes == Lanes::kPositions;
    // A stencil reuses its inputs down a column, so its blocks need height.
    const Index height =
        a_.sum == Sum::kStencil || a_.sum == Sum::kByteStencil
            ? clamp(g_.y.output, 1, min(kStencilRows * min(g_.y.dilation, kStencilRows), rows))
            : 1;
    cut_axis(s_.x, g_.x, a_.x, rows / height, position_lanes ? cpu_.panel_floats : 1);
    rows = s_.x.blocks() > 1 ? height : rows / tiles_in_block(s_.x);
    cut_axis(s_.y, g_.y, a_.y, rows, 1);
    rows = s_.y.blocks() > 1 || position_lanes ? 1 : rows / tiles_in_block(s_.y);
    s_.block_images = even_piece(g_.batch, rows);
    s_.image_blocks = ceil_div(g_.batch, s_.block_images);
  }

  void cut_axis(AxisSchedule& s, const Axis& axis, const AxisTiling& t, Index rows, Index grain) {
    const Index residues = min(t.spacing, axis.output);
    const Index tiles = ceil_div(axis.output, t.outputs * t.spacing);
    s.block_residues = even_piece(residues, rows);
    s.residue_blocks = ceil_div(residues, s.block_residues);
    s.block_tiles = even_piece(tiles, (rows + s.block_residues / 2) / s.block_residues);
    if (rows >= grain) s.block_tiles = min(round_up(s.block_tiles, grain), tiles);
    s.tile_blocks = ceil_div(tiles, s.block_tiles);
    s.even = grain == 1 && s.tile_blocks <= kMaxEvenBlocks;
    if (a_.tiled()) return stage_tiles(s, axis, t);

    AxisSchedule dense = s;
    stage_densely(dense, axis, s.block_tiles);
    stage_by_phase(s, axis, s.block_tiles, &s == &s_.x && a_.word_taps > 1);
    const bool dense_is_compact = 2 * dense.staged.size() <= 3 * s.staged.size();
    // A stencil picks every other input itself.
    const bool along_lanes = s_.lanes == Lanes::kPositions &&
                             (a_.sum != Sum::kStencil || (&s == &s_.x && axis.stride > 2));
    const bool slides = a_.sum == Sum::kByteStencil || s_.slides;
    if (!s_.gathers || slides || (!along_lanes && dense_is_compact)) s = dense;
  }

  Index channel_pitch() const {
    constexpr Index kMinConflictingChannels = 128;
    if (a_.sum == Sum::kByteStencil) return cpu_.lanes;
    if (s_.lanes == Lanes::kGroups) return s_.slab_groups;
    if (g_.channels >= kMinConflictingChannels) return odd_pitch(g_.channels);
    return a_.tiled() || g_.channels > cpu_.lanes ? round_up(g_.channels, cpu_.lanes) : g_.channels;
  }

  // The guard takes a block's positions to be evenly spaced.
  Index line_pitch() const {
    if (s_.stages_planes) return g_.x.input * channel_pitch();
    const Index floats = s_.x.staged.size() * channel_pitch();
    return a_.tiled() ? floats : odd_pitch(floats);
  }

  Index staged_floats() const {
    if (!s_.gathers) return 0;
    const Index lines = s_.block_images * s_.y.staged.size();
    if (s_.lanes != Lanes::kPositions)
      return lines * line_pitch() + s_.stages_planes * g_.x.pad_before * channel_pitch();
    return s_.slab_groups * g_.channels * odd_pitch(lines * s_.x.staged.size());
  }

  Index reserve(Index floats) { return s_.workspace.reserve(floats, cpu_.real_bytes); }
  Index reserve(Index count, Index item_bytes) { return s_.workspace.reserve(count, item_bytes); }

  void lay_out_buffers() {
    const Lattice &y = s_.y.staged, &x = s_.x.staged;
    BlockStrides& staged = s_.staged;
    Workspace& w = s_.workspace;
    s_.staged_positions = s_.block_images * y.size() * x.size();
    s_.staged_floats = staged_floats();
    s_.block_outputs = rows_in_block() * a_.y.outputs * a_.x.outputs;
    if (a_.sum == Sum::kByteStencil) return lay_out_byte_stencil_buffers();
    const Index packed_rows = a_.int8()                  ? int8_panel_rows(g_)
                              : a_.sum == Sum::kBfloat16 ? g_.depth() / 2
                                                         : g_.depth();
    Index result_floats;
    if (s_.lanes != Lanes::kPositions) {
      staged.channel = 1;
      staged.x = channel_pitch();
      staged.x_band = x.run * staged.x;
      staged.y = line_pitch();
      staged.y_band = y.run * staged.y;
      staged.image = y.size() * staged.y;
      s_.result_pitch = s_.panel_filters;
      result_floats = s_.block_outputs * s_.result_pitch;
      s_.packed_panel =
          packed_rows * s_.panel_filters - a_.folds_weights * g_.depth() * s_.panel_filters / 2;
      w.row_offsets = reserve(s_.block_outputs, sizeof(Index));
    } else {
      staged.x = 1;
      staged.y = x.run;
      staged.x_band = y.run * staged.y;
      staged.y_band = x.bands * staged.x_band;
      staged.channel = odd_pitch(s_.staged_positions);
      const Index line = a_.sum == Sum::kStencil ? s_.x.block_tiles : staged.y;
      s_.result_pitch = odd_pitch((s_.y.block_tiles - 1) * line + s_.x.block_tiles);
      s_.packed_panel = s_.slab_groups * s_.panel_filters * packed_rows;
      // Room for a list of large pairs, which at worst has all of them.
      if (a_.word_channels > cpu_.word_channels)
        s_.packed_panel += s_.slab_groups * s_.panel_filters * (2 * g_.depth() + 1) + kLineFloats;
      result_floats = s_.slab_groups * s_.panel_filters * s_.result_pitch;
      w.row_offsets = reserve(s_.panel_filters + g_.depth(), sizeof(Index));
    }
    w.depth_offsets = reserve(g_.depth(), sizeof(Index));
    const Index filters =
        s_.lanes == Lanes::kGroups ? s_.panel_filters : s_.slab_groups * s_.panel_filters;
    w.bias = reserve(filters);
    w.scale = reserve(filters);
    w.shift = reserve(filters);
    // Joining taps reads ahead by a band for each.
    w.staged = reserve(s_.staged_floats + (a_.word_taps - 1) * staged.x_band);
    w.result = reserve(result_floats);
    w.partial = reserve(s_.lanes != Lanes::kPositions ? result_floats
                                                      : s_.panel_filters * 2 * cpu_.panel_floats);
    if (a_.int8()) {
      w.padding = reserve(s_.slab_groups * g_.channels);
      w.plain_weights = reserve(kTransposedLevels * max(s_.panel_filters, cpu_.panel_floats));
      if (s_.lanes != Lanes::kPositions) {
        w.input_sums = reserve(result_floats);
      } else {
        w.matrix = reserve(max(kTransposedPositions * s_.slab_groups * g_.channels,
                               packed_rows * cpu_.panel_floats));
      }
    }
    Index chunk_floats =
        (a_.int8() ? (a_.tiled() || a_.folds_weights) * packed_rows : a_.sum_block) * filters;
    if (a_.sum == Sum::kBfloat16)
      w.plain_weights = reserve(2 * (a_.sum_block + 2 * g_.taps()) * filters);
    if (s_.lanes == Lanes::kSparseFilters) {
      w.nonzeros = reserve(s_.block_outputs * ceil_div(g_.depth(), kSparseChunk), kSparseChunk / 8);
      w.carried = reserve(result_floats);
      w.matrix = reserve(s_.builds_matrix * s_.block_outputs * round_up(g_.depth(), kSparseChunk));
    }
    if (a_.sum == Sum::kDots) {
      w.matrix = reserve(s_.block_outputs * odd_pitch(g_.depth()));
      chunk_floats = kDotRows * g_.depth();
    }
    if (a_.tiled()) {
      lay_out_tile_buffers();
      if (!a_.packs_ahead) chunk_floats = max(chunk_floats, a_.points() * s_.packed_point);
    }
    w.weight_chunk = reserve(chunk_floats);
  }

  void lay_out_byte_stencil_buffers() {
    const WordWindow window(g_, a_);
    Workspace& w = s_.workspace;
    s_.stencil_run = min(s_.stencil_run, s_.x.block_tiles);
    s_.packed_panel = window.rows() * s_.slab_groups;
    w.depth_offsets = reserve(window.terms(), sizeof(Index));
    w.bias = reserve(s_.slab_groups);
    w.scale = reserve(s_.slab_groups);
    w.shift = reserve(s_.slab_groups);
    w.matrix = reserve(window.lines * window.items(s_.stencil_run) * 4 * cpu_.lanes);
    // The spare taps of a word read on past the last window.
    w.staged = reserve(s_.staged_floats + a_.word_taps * g_.x.dilation * cpu_.lanes);
    w.result = reserve(s_.block_outputs * cpu_.lanes);
  }

  void lay_out_tile_buffers() {
    Workspace& w = s_.workspace;
    const Index tiles = rows_in_block();
    const Index slice_floats = round_up(g_.channels, cpu_.lanes);
    s_.transformed_pitch = a_.slices() * slice_floats;
    if (s_.transformed_pitch >= 128) s_.transformed_pitch = odd_pitch(s_.transformed_pitch);
    s_.transformed_point = odd_pitch(tiles * s_.transformed_pitch);
    s_.products_point = odd_pitch(tiles * s_.panel_filters);
    s_.packed_point = odd_pitch(a_.chunk_channels * a_.slices() * s_.panel_filters);
    s_.packed_panel = a_.points() * s_.packed_point +
                      a_.int8() * (int8_panel_rows(g_) - g_.depth()) * s_.panel_filters;
    s_.transposed_channels = clamp(kTransposedTerms / g_.taps(), 1, a_.chunk_channels);

    w.transformed = reserve(a_.points() * s_.transformed_point);
    w.products = reserve(max(a_.points() * s_.products_point, s_.block_outputs * s_.panel_filters));
    const Index output_row = tiles_in_block(s_.x) * a_.x.outputs * s_.panel_filters;
    w.half_transformed =
        reserve(a_.y.tile == kNoTile ? 0 : a_.y.points * odd_pitch(max(s_.staged.y, output_row)));
    if (!a_.int8())
      w.plain_weights = reserve(s_.transposed_channels * g_.taps() * s_.panel_filters);
    w.half_weights = reserve(s_.transposed_channels * a_.y.points * a_.x.taps * s_.panel_filters);
    w.tile_offsets = reserve(tiles, sizeof(Index));
    w.chunk_offsets = reserve(a_.chunk_channels * a_.slices(), sizeof(Index));
    w.peaks = reserve(4 * round_up(s_.staged_positions + cpu_.lanes, kLineFloats));
    w.exceptions = reserve(s_.block_outputs + round_up(s_.block_outputs, 8) / 8, sizeof(Index));
  }

  const Geometry& g_;
  const Algorithm& a_;
  const Cpu& cpu_;
  Layouts layouts_;
  Schedule s_;
};

}  // namespace

Index panel_width(Index filters, const Cpu& cpu) {
  return even_width(filters, cpu.panel_floats, cpu);
}

Index sparse_panel_width(Index filters, const Cpu& cpu) {
  return even_width(filters, cpu.sparse_panel_floats, cpu);
}

bool has_contiguous_chunks(const Geometry& g, const Algorithm& a) {
  return g.taps() == 1 || (a.taps_outermost && g.channels % kSparseChunk == 0);
}

bool may_skip_zeros(const Geometry& g, const Algorithm& a, const Cpu& cpu) {
  return cpu.sparse_panel_floats > 0 && a.sum == Sum::kProducts && !a.tiled() && g.phases() == 1 &&
         g.filters >= 4 * cpu.lanes && g.channels >= kLineFloats && g.y.input * g.x.input > 0 &&
         g.depth() <= kBlocksInStretch * a.sum_block &&
         multiplications(g, a) >= kMinSparseFmas * cpu.lanes;
}

Index groups_gathered_together(const Geometry& g, const Cpu& cpu) {
  return g.spare_channels ? 1 : clamp(cpu.lanes / g.channels, 1, g.groups);
}

bool has_many_narrow_panels(const Geometry& g, const Cpu& cpu) {
  return cpu.has_narrow_tiles() && g.filters > 4 * cpu.panel_floats;
}

bool needs_gather(const Geometry& g, const Algorithm& a, const Cpu& cpu, Lanes lanes,
                  Layouts layouts) {
  if (a.sum == Sum::kByteStencil) return !layouts.reads_levels;
  if (layouts.reads_levels && a.word_channels == 4)
    return lanes != Lanes::kFilters || g.y.padded() || g.x.padded();
  if (layouts.converts_input) return true;
  if (a.sum == Sum::kStencil) {
    if (g.padding_mode != PaddingMode::kZeros) return true;
    return lanes == Lanes::kGroups ? !layouts.input_channels_last
                                   : layouts.input_row_stride == 0 || g.x.stride > 2;
  }
  if (g.y.padded() || g.x.padded()) return true;
  if (a.sum == Sum::kDots) return false;
  if (a.tiled() || a.sum != Sum::kProducts || lanes == Lanes::kGroups) return true;
  if (lanes == Lanes::kSparseFilters) return !layouts.input_channels_last;
  if (lanes == Lanes::kFilters && layouts.input_channels_last) return false;
  if (lanes == Lanes::kPositions && (g.y != Axis{} || g.x.stride > 1)) return true;
  if (layouts.input_row_stride == 0 || a.taps_outermost || g.y.stride > 1) return true;
  if (lanes == Lanes::kFilters && has_many_narrow_panels(g, cpu)) return true;
  // Channels a whole number of pages apart compete for a few of the caches' sets.
  return layouts.input_row_stride % kPageFloats == 0 && g.channels > 4 * cpu.panel_floats;
}

Index block_rows(const Geometry& g, const Algorithm& a, const Cpu& cpu) {
  if (a.block_rows > 0) return a.block_rows;
  const Index panel = panel_width(g.filters, cpu);
  if (!a.tiled()) {
    const Index row_bytes = (g.channels * g.inputs_per_output() + panel) * cpu.real_bytes;
    const bool keeps_input_in_l2 = cpu.has_narrow_tiles() && a.packs_ahead;
    if (weights_outgrow_l2(g, cpu) && g.positions() <= kMaxBlockPositions && !keeps_input_in_l2)
      return clamp(kMaxBlockBytes / row_bytes, 96, kMaxBlockPositions);
    return clamp(cpu.l2_bytes / 2 / row_bytes, a.packs_ahead ? 96 : 256, 512);
  }
  // A block's products should stay in L2, but it needs enough rows to hide reading the weights
  // again, and more if it also packs them.
  const Index fit = cpu.l2_bytes / 2 / (a.points() * panel * cpu.real_bytes);
  const Index wanted = a.packs_ahead ? clamp(fit, 48, 96) : clamp(fit, 56, 192);
  const Index row_bytes =
      a.points() * (a.slices() * round_up(g.channels, cpu.lanes) + 2 * panel) * cpu.real_bytes;
  return clamp(kMaxBlockBytes / row_bytes, 1, wanted);
}

Schedule make_schedule(const Geometry& g, const Algorithm& a, const Cpu& cpu, Layouts layouts,
                       Index threads) {
  return Scheduler(g, a, cpu, layouts, choose_lanes(g, a, cpu, layouts)).for_outputs(threads);
}

Schedule make_gradient_blocks(const Geometry& g, const Algorithm& a, const Cpu& cpu,
                              Layouts layouts) {
  return Scheduler(g, a, cpu, layouts, g.groups > 1 ? Lanes::kGroups : Lanes::kFilters)
      .for_weight_gradient();
}

Index useful_threads(double fmas, Index threads) {
  return fmas >= kFmasPerThread * threads ? threads : max(fmas / kFmasPerThread, 1);
}

}  // namespace im2col
