#include "plan/cost.h"

#include <algorithm>
#include <cmath>

namespace im2col {
namespace {

// Cycles for each vector.
constexpr double kFma = 0.5;
constexpr double kCopy = 1.5;
constexpr double kConvert = 3;
constexpr double kTranspose = 3.5;
constexpr double kTransformPoint = 2.5;
constexpr double kTransformWeight = 3;
constexpr double kGuardVector = 2.5;
constexpr double kGuardPosition = 6;
constexpr double kDotFma = 0.6;  // it has more loads than the GEMM's
constexpr double kDotEnd = 4;    // adding up the lanes
// Cycles for each element.
constexpr double kCopyElement = 1;
// Starting and storing a register tile costs as much as this many steps of its sum.
constexpr double kSumOverheadSteps = 2;

// And this many more for each chunk of weights, since the sums have left L1 by then.
constexpr double kChunkOverheadSteps = 4;

// With positions along the lanes, a deeper panel of the input falls out of L1. That slows the GEMM
// by one factor, and by another if its vectors straddle cache lines.
constexpr Index kL1PanelRows = 128;
constexpr double kLoneVector = 1.25;  // a tile one vector wide has a load for each FMA
constexpr double kSpilledPanel = 1.025, kSpilledNarrowPanel = 1.3;
constexpr double kStraddlingPanel = 1.1;

// Skipping zeros waits for loads. Not every core has two a cycle of the widest vectors.
constexpr double kSparseLoad = 0.455, kWideSparseLoad = 0.6;
constexpr double kSparseStepLoads = 2.5;  // what finding and broadcasting a term is worth
constexpr double kSparseChunkSteps = 10;  // to start and store a row's sums
constexpr double kSparseFetchRows = 3;    // as long as it takes to bring a chunk to L1
constexpr Index kMinSparseVectors = 8;    // to cover an FMA's latency
constexpr double kFindNonzeros = 2, kFindScatteredNonzeros = 8;

// A stencil, in cycles for each vector of outputs.
constexpr double kStencilFma = 0.6;
constexpr double kStencilColumn = 1.2;  // the masks and straddling loads of one column of taps
constexpr double kUnsharedTap = 2.5;    // in a window too short for its rows to share loads
constexpr double kRowTap = 1;
constexpr double kRowEnd = 12;
constexpr double kStencil3x3 = 7;
constexpr double kStagedPlane = 4.5;  // a transposition to or from L2
constexpr double kGatheredLine = 3;

// int8, in cycles for each vector of words, unless it says otherwise.
constexpr double kShortDot = 0.75;       // a multiply and an add
constexpr double kSmallWeightDot = 1.1;  // two multiplies and an add
// In steps of the sum: a word whose two pairs are large, and looking for any.
constexpr double kLargePairs = 6, kLargePairsOverhead = 2;
constexpr double kIntegerTransformPoint = 2.5;
constexpr double kPointOverheadSteps = 3;
constexpr double kSpilledWords = 1.15;  // as kSpilledNarrowPanel
constexpr double kUnfolding = 1.05;     // slows the GEMM by this factor
constexpr double kJoinLevels = 3;
constexpr double kLoneFinish = 6;       // a vector of sums that shares its store with no other
constexpr double kPickedWords = 60;     // from positions that no shuffle reaches
constexpr double kTransposeLevels = 5;  // for each vector of bytes
constexpr double kWordLine = 12;        // for each line of the input

// Bytes per cycle. A weight is assumed to come from the last cache up to kCachedBytes.
constexpr double kL2Rate = 48;
constexpr double kL3Rate = 20;
constexpr double kMemoryRate = 8;
constexpr double kCachedBytes = 14 << 20;

// Algorithms are priced between these tensors, so that the choice does not follow the layout.
constexpr Layouts kChannelsFirst{.input_row_stride = kLineFloats};

double vectors(Index floats, const Cpu& cpu) { return ceil_div(floats, cpu.lanes); }

double read_cycles(double bytes, const Cpu& cpu) {
  if (2 * bytes <= cpu.l2_bytes) return bytes / kL2Rate;
  const double uncached = std::clamp(bytes / kCachedBytes - 1, 0., 1.);
  return bytes * ((1 - uncached) / kL3Rate + uncached / kMemoryRate);
}

double repeated_read_cycles(double bytes, double times, const Cpu& cpu, Request request) {
  const double read = read_cycles(bytes, cpu);
  return (request.evicted ? bytes / kMemoryRate : read) + (times - 1) * read;
}

// Two activities that prefetching mostly hides behind each other.
double overlapped(double a, double b) { return std::max(a, b) + 0.35 * std::min(a, b); }

double plain_weight_bytes(const Geometry& g, const Cpu& cpu) {
  return static_cast<double>(g.groups) * g.filters * g.depth() * cpu.real_bytes;
}

double packing_cycles(const Geometry& g, const Algorithm& a, const Cpu& cpu) {
  const double transforms = a.tiled() ? a.slices() * a.points() * kTransformWeight : 0;
  return g.groups * g.channels * vectors(g.filters, cpu) * (g.taps() * kTranspose + transforms) +
         read_cycles(plain_weight_bytes(g, cpu), cpu) / 2;
}

double terms_per_step(const Algorithm& a) { return a.sum == Sum::kBfloat16 ? 2 : 1; }

double gemm_cycles(const Geometry& g, const Algorithm& a, const Cpu& cpu) {
  const Index depth = a.tiled() ? a.chunk_channels * a.slices() : g.depth();
  const double chunk_steps = a.tiled() && !a.packs_ahead ? kChunkOverheadSteps : 0;
  return multiplications(g, a) / g.filters / terms_per_step(a) * vectors(g.filters, cpu) * kFma *
         (1 + kSumOverheadSteps / min(depth, a.sum_block) + chunk_steps / depth);
}

double sparse_gemm_cycles(const Geometry& g, const Algorithm& a, const Cpu& cpu, Layouts layouts) {
  const Index width = sparse_panel_width(g.filters, cpu), panels = ceil_div(g.filters, width);
  const double rows = min(g.positions(), kMinSparseRows);
  const double steps = g.depth() * (layouts.nonzero_percent / 100. + kSparseFetchRows / rows) +
                       ceil_div(g.depth(), kSparseChunk) * kSparseChunkSteps;
  const double loads =
      max(ceil_div(g.filters, cpu.lanes), panels * kMinSparseVectors) + panels * kSparseStepLoads;
  return static_cast<double>(g.positions()) * g.groups *
         (steps * loads * (cpu.has_narrow_tiles() ? kSparseLoad : kWideSparseLoad) +
          vectors(g.depth(), cpu) *
              (has_contiguous_chunks(g, a) ? kFindNonzeros : kFindScatteredNonzeros));
}

// Gathering the input and scattering the output.
double move_cycles(double input_vectors, double output_vectors, bool transposes_input,
                   bool transposes_output) {
  return input_vectors * (transposes_input ? kTranspose : kCopy) +
         output_vectors * (transposes_output ? kTranspose : 0);
}

double cycles_with_filter_lanes(const Geometry& g, const Algorithm& a, const Cpu& cpu,
                                Request request, Layouts layouts, Lanes lanes = Lanes::kFilters) {
  const double positions = static_cast<double>(g.positions()) * g.groups;
  // A few channels are zipped, a vector of positions at a time.
  const bool zips = g.channels <= 4 && !layouts.input_channels_last && layouts.output_channels_last;
  const double input_vectors = zips ? 1. * g.channels / cpu.lanes : vectors(g.channels, cpu);
  double cycles = move_cycles(
      needs_gather(g, a, cpu, lanes, layouts) * positions * g.inputs_per_output() * input_vectors,
      positions * vectors(g.filters, cpu), !layouts.input_channels_last,
      !layouts.output_channels_last);
  if (a.sum == Sum::kBfloat16)
    cycles += positions * g.inputs_per_output() * vectors(g.channels, cpu);
  const double rows = g.batch * tile_count(g.y, a.y) * tile_count(g.x, a.x);
  if (a.tiled()) {
    const double y_pass = a.y.tile == kNoTile ? 1 : 1.5;
    cycles += rows * g.groups * a.points() * kTransformPoint * y_pass *
                  (a.slices() * vectors(g.channels, cpu) + vectors(g.filters, cpu)) +
              positions * g.inputs_per_output() *
                  (kGuardPosition + kGuardVector * vectors(g.channels, cpu));
  }
  const double blocks = std::ceil(rows / block_rows(g, a, cpu));
  const double gemm =
      lanes == Lanes::kFilters ? gemm_cycles(g, a, cpu) : sparse_gemm_cycles(g, a, cpu, layouts);
  if (!a.packs_ahead) return cycles + gemm + blocks * packing_cycles(g, a, cpu);
  // Short slices skip their zeros, so not all of the packed weight is read.
  const double used = multiplications(g, a) / (rows * g.groups * g.filters * g.channels *
                                               (a.tiled() ? a.points() * a.slices() : g.taps()));
  const double bytes = packed_bytes(g, a, cpu) * used, read = read_cycles(bytes, cpu);
  return cycles + overlapped(gemm, repeated_read_cycles(bytes, blocks, cpu, request)) +
         (request.frozen ? 0 : packing_cycles(g, a, cpu) + read);
}

double cycles_skipping_zeros(const Geometry& g, const Algorithm& a, const Cpu& cpu, Request request,
                             Layouts layouts) {
  if (layouts.nonzero_percent == 100 || !may_skip_zeros(g, a, cpu)) return HUGE_VAL;
  return cycles_with_filter_lanes(g, a, cpu, request, layouts, Lanes::kSparseFilters);
}

// With positions along the lanes, rows are multiplied with the columns that their windows overhang.
Index overhang(const Geometry& g) {
  return min((g.x.kernel - 1) * g.x.dilation / g.x.stride, g.x.output);
}

double position_vectors(const Geometry& g, const Cpu& cpu) {
  return g.batch * g.groups *
         vectors((g.y.output - 1) * overhang(g) + g.y.output * g.x.output, cpu);
}

double cycles_with_position_lanes(const Geometry& g, const Algorithm& a, const Cpu& cpu,
                                  Layouts layouts) {
  const double columns = position_vectors(g, cpu);
  const bool strided_loads = g.x.stride > 2 && !layouts.input_channels_last;
  const bool gathers = needs_gather(g, a, cpu, Lanes::kPositions, layouts);
  const double input_vectors =
      gathers * columns * g.channels * g.inputs_per_output() * (strided_loads ? cpu.lanes / 2 : 1);
  const bool straddles = g.taps() > 1 || (!gathers && layouts.input_row_stride % cpu.lanes != 0);
  const bool spills = g.channels > kL1PanelRows;
  const double spilled = has_many_narrow_panels(g, cpu) ? kSpilledNarrowPanel : kSpilledPanel;
  // With few filters, loading the input takes longer than multiplying it.
  const double gemm = columns * g.depth() * std::max(g.filters * kFma, 1.) *
                      (g.y.output * g.x.output <= cpu.lanes ? kLoneVector : 1) *
                      (1 + kSumOverheadSteps / min(g.depth(), a.sum_block)) *
                      (spills ? spilled : 1) *
                      (g.depth() > kL1PanelRows && straddles ? kStraddlingPanel : 1);
  const bool copies_output = g.y.output > 1 && overhang(g) > 0;
  return overlapped(gemm, g.batch * read_cycles(plain_weight_bytes(g, cpu), cpu)) +
         move_cycles(input_vectors, columns * g.filters, layouts.input_channels_last || spills,
                     layouts.output_channels_last || copies_output || g.phases() > 1);
}

double lane_use(Index count, const Cpu& cpu) { return count / (vectors(count, cpu) * cpu.lanes); }

// Both of these are between channels-first tensors.
double stencil_cycles_by_group(const Geometry& g, const Cpu& cpu) {
  const auto inside = [](const Axis& axis) {
    const double idle = 1. * axis.pad_before * axis.pad_after / axis.stride / axis.dilation;
    return std::max(axis.kernel - idle / axis.output, 1.);
  };
  return (inside(g.y) * inside(g.x) * kStencilFma + kStagedPlane * (1 + g.inputs_per_output())) /
         lane_use(g.groups, cpu);
}

double stencil_cycles_by_position(const Geometry& g, const Cpu& cpu, Layouts layouts) {
  const double sums = g.y.kernel == 1
                          ? g.x.kernel * kRowTap + (kRowEnd + g.x.kernel) / vectors(g.x.output, cpu)
                      : g.slides_3x3()  ? kStencil3x3
                      : g.y.kernel == 2 ? g.taps() * kUnsharedTap
                                        : g.x.kernel * (kStencilColumn + g.y.kernel * kFma);
  const double copies =
      g.x.stride > 4   ? cpu.lanes
      : g.x.stride > 2 ? g.x.stride * kCopy
                       : layouts.converts_input * (kCopy + kGatheredLine / vectors(g.x.input, cpu));
  return (sums * (g.x.stride == 2 ? 1.5 : 1) + copies * g.inputs_per_output()) /
         lane_use(g.x.output, cpu);
}

double cycles_with_depth_lanes(const Geometry& g, const Cpu& cpu) {
  const double rows = g.positions() * g.groups, steps = vectors(g.depth(), cpu);
  return rows * g.depth() * kCopyElement +
         overlapped(rows * g.filters * (steps * kDotFma + kDotEnd),
                    read_cycles(plain_weight_bytes(g, cpu), cpu));
}

struct Int8Costs {
  const Geometry& g;
  const Algorithm& a;
  const Cpu& cpu;
  Layouts layouts;
  Request request;
  double positions = static_cast<double>(g.positions()) * g.groups;
  double depth = joined_depth(g, a);
  double dot = a.word_channels == 2 ? kShortDot : cpu.word_channels == 2 ? kSmallWeightDot : kFma;
  double join = layouts.of_levels ? kJoinLevels : (g.shares_words ? a.word_channels : 1) * kConvert;
  double bytes =
      a.tiled() ? packed_bytes(g, a, cpu) : plain_weight_bytes(g, cpu) / (1 + a.folds_weights);

  double reading(double times) const { return repeated_read_cycles(bytes, times, cpu, request); }

  // Of an output whose groups are transposed so many at a time.
  double turning(Index groups) const {
    return positions / groups *
           (layouts.of_levels ? ceil_div(groups * g.filters, 4 * cpu.lanes) * kTransposeLevels
                              : vectors(groups * g.filters, cpu) * kTranspose);
  }

  // Of one position, for so many groups at once.
  double staging(Index groups) const {
    if (!needs_gather(g, a, cpu, Lanes::kFilters, layouts)) return 0;
    const double words = 1. * groups * g.channels / cpu.lanes,
                 whole = vectors(groups * g.channels, cpu);
    if (!layouts.input_channels_last)
      return words * join + (words < whole / 2 ? 4 * words : whole) * kTranspose;
    return (layouts.of_levels ? whole * kCopy : words * join) + (groups < g.groups ? kWordLine : 0);
  }

  double with_filter_lanes() const {
    const Index groups = g.depthwise() ? g.groups : 1, lanes = groups * g.filters;
    const double gemm = positions / groups * vectors(lanes, cpu) *
                        (depth * dot * (a.folds_weights ? kUnfolding : 1) *
                             (lanes <= cpu.lanes || groups > 1 ? kLoneVector : 1) +
                         (lanes <= cpu.lanes ? kLoneFinish : kConvert));
    return overlapped(gemm, reading(1)) +
           positions / groups * g.inputs_per_output() * staging(groups) +
           !layouts.output_channels_last * turning(min(groups, cpu.lanes));
  }

  double with_tiles() const {
    const double rows = g.batch * tile_count(g.y, a.y) * tile_count(g.x, a.x);
    const double words = vectors(g.channels, cpu), filters = vectors(g.filters, cpu);
    const double gemm = multiplications(g, a) / g.filters * filters * dot *
                        (g.filters <= cpu.lanes ? kLoneVector : 1) *
                        (1 + kPointOverheadSteps / (g.channels * a.slices()));
    const double transforms = rows * g.groups * a.points() * (a.y.tile == kNoTile ? 1 : 2) *
                              (a.slices() * words + filters) * kIntegerTransformPoint;
    return overlapped(gemm, reading(std::ceil(rows / block_rows(g, a, cpu)))) + transforms +
           positions * (g.inputs_per_output() * staging(1) + filters * kLoneFinish) +
           !layouts.output_channels_last * turning(1) +
           !request.frozen * (reading(1) + g.groups * g.channels * filters * a.slices() *
                                               a.points() * kTransformWeight);
  }

  // Of a vector of positions of one word.
  double staging_word() const {
    if (!layouts.input_channels_last) return g.x.stride > 2 ? kPickedWords : join * g.x.stride;
    if (g.x.stride > 1 && g.channels == 1) return kPickedWords;
    return (layouts.of_levels ? kCopy : join) + kTranspose;
  }

  double with_position_lanes() const {
    const double columns = position_vectors(g, cpu);
    const bool spills = has_many_narrow_panels(g, cpu) && depth >= kL1PanelRows;
    const double large =
        a.word_channels > cpu.word_channels ? request.weights.large_pairs_percent / 100. : 0;
    const double steps = depth * (1 + large * kLargePairs) + (large > 0) * kLargePairsOverhead;
    const double gemm =
        columns * (steps * std::max(g.filters * dot, 1.) * (spills ? kSpilledWords : 1) *
                       (g.y.output * g.x.output <= cpu.lanes ? kLoneVector : 1) +
                   g.filters * kConvert);
    const Index bands =
        g.x.stride > 1 && a.word_taps > 1 ? g.x.kernel : min(g.x.stride, g.x.kernel);
    const double lines = static_cast<double>(g.batch) * g.groups * g.y.output;
    const double entering =
        bands * min(g.y.stride, g.y.kernel) * g.channels *
        (columns * staging_word() + (g.taps() * g.x.stride == 1 ? 0 : lines * kWordLine));
    const double leaving = layouts.output_channels_last ? turning(groups_gathered_together(g, cpu))
                           : g.y.output > 1 && g.x.kernel > g.x.stride
                               ? lines * g.filters * vectors(g.x.output, cpu) * kCopy
                               : 0;
    return overlapped(gemm, reading(g.batch)) + entering + leaving +
           !request.frozen * g.groups * vectors(g.filters, cpu) * g.depth() * kTranspose;
  }
};

}  // namespace

double packed_bytes(const Geometry& g, const Algorithm& a, const Cpu& cpu) {
  const Index depth = a.tiled() ? g.channels * a.slices() * a.points() : g.depth();
  return vectors(g.filters, cpu) * cpu.lanes * g.groups * depth * cpu.real_bytes /
         terms_per_step(a);
}

double estimate_cycles(const Geometry& g, const Algorithm& a, const Cpu& cpu, Request request) {
  if (a.sum == Sum::kDots) return cycles_with_depth_lanes(g, cpu);
  const double cycles = cycles_with_filter_lanes(g, a, cpu, request, kChannelsFirst);
  if (a.tiled() || a.sum == Sum::kBfloat16) return cycles;
  // The tie-break leaves a plain layer the better way to pack, should a layout need it packed.
  return std::min(cycles, cycles_with_position_lanes(g, a, cpu, kChannelsFirst) + 1e-6 * cycles);
}

double estimate_float_cycles(const Geometry& g, const Cpu& cpu, Request request,
                             int nonzero_percent) {
  const Algorithm a = choose_algorithm(g, cpu, request);
  Layouts layouts = kChannelsFirst;
  layouts.nonzero_percent = nonzero_percent;
  return std::min(estimate_cycles(g, a, cpu, request),
                  cycles_skipping_zeros(g, a, cpu, request, layouts));
}

// The gradient's stages mirror those of a live layer that packs ahead.
double estimate_gradient_cycles(const Geometry& g, const Algorithm& a, const Cpu& cpu) {
  return cycles_with_filter_lanes(g, a, cpu, {}, kChannelsFirst);
}

double estimate_int8_cycles(const Geometry& g, const Algorithm& a, const Cpu& cpu, Layouts layouts,
                            Request request) {
  const Int8Costs costs{g, a, cpu, layouts, request};
  if (a.tiled()) return costs.with_tiles();
  return a.taps_outermost ? costs.with_filter_lanes() : costs.with_position_lanes();
}

double estimate_int8_cycles(const Geometry& g, const Cpu& cpu) {
  const Request request{.frozen = true};
  const Algorithm a = choose_int8_algorithm(g, cpu, kChannelsFirst, request);
  return estimate_int8_cycles(in_words(g, a.word_channels), a, cpu, kChannelsFirst, request);
}

Lanes choose_lanes(const Geometry& g, const Algorithm& a, const Cpu& cpu, Layouts layouts) {
  if (a.tiled() || a.sum == Sum::kBfloat16) return Lanes::kFilters;
  if (a.sum == Sum::kDots) return Lanes::kDepth;
  if (a.sum == Sum::kInt8 && !a.taps_outermost) return Lanes::kPositions;
  if (a.int8()) return g.depthwise() ? Lanes::kGroups : Lanes::kFilters;
  if (g.depthwise() && 2 * g.groups >= cpu.lanes &&
      (layouts.input_channels_last || layouts.output_channels_last ||
       stencil_cycles_by_group(g, cpu) < stencil_cycles_by_position(g, cpu, layouts))) {
    return Lanes::kGroups;
  }
  if (a.sum == Sum::kStencil) return Lanes::kPositions;

  const Request request{.frozen = a.packs_ahead};
  const double by_position = cycles_with_position_lanes(g, a, cpu, layouts),
               by_filter = cycles_with_filter_lanes(g, a, cpu, request, layouts);
  if (cycles_skipping_zeros(g, a, cpu, request, layouts) < std::min(by_position, by_filter))
    return Lanes::kSparseFilters;
  return by_position < by_filter ? Lanes::kPositions : Lanes::kFilters;
}

}  // namespace im2col
