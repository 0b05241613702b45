// How a convolution is cut into cache-sized units of work, and where each buffer lies in a
// thread's scratch memory. Nothing here changes the bits of the result.
//
// A unit is one panel of filters, at one block of positions, in one slab of groups.
#pragma once

#include <utility>

#include "plan/algorithm.h"

namespace im2col {

// Positions along one axis: first + band * band_step + item * step, for item < run.
struct Lattice {
  Index first = 0;
  Index bands = 1;
  Index band_step = 1;
  Index run = 1;
  Index step = 1;

  IM2COL_INLINE Index size() const { return bands * run; }
};

struct AxisSchedule {
  Index block_tiles = 1;     // tiles in a row in one block; without tiles, outputs
  Index block_residues = 1;  // interleaved problems in one block
  Index tile_blocks = 1;
  bool even = false;  // blocks differ by one tile at most; if not, all but the last are full
  Index residue_blocks = 1;

  // The input positions that a block gathers, from the first tap of its first output.
  Lattice staged;
  // Tap t of the block's output j is at item (t / phases) * tap_shift + j * output_shift of band
  // t % phases. With one phase, the items count on through the bands.
  Index phases = 1;
  Index tap_shift = 1;
  Index output_shift = 1;

  IM2COL_INLINE Index blocks() const { return tile_blocks * residue_blocks; }
};

// Strides of a buffer that holds a lattice on each axis.
struct BlockStrides {
  Index image = 0;
  Index channel = 0;
  Index y_band = 0;
  Index y = 0;
  Index x_band = 0;
  Index x = 0;
};

// Which of the GEMM's dimensions lies along the vector lanes. kGroups is kFilters for a depthwise
// layer, where a panel spans groups and each lane has an input of its own. kSparseFilters is
// kFilters with wide panels, which skip the zeros of the input.
enum class Lanes { kFilters, kSparseFilters, kGroups, kPositions, kDepth };

// Byte offsets into one thread's scratch memory.
struct Workspace {
  Index depth_offsets = 0;
  Index row_offsets = 0;
  Index bias = 0;
  Index scale = 0;
  Index shift = 0;
  Index staged = 0;
  Index result = 0;
  Index partial = 0;
  Index weight_chunk = 0;
  Index plain_weights = 0;
  Index matrix = 0;  // for dot products, skipping zeros, and transposing int8 words
  // These two serve the skipping of zeros alone.
  Index nonzeros = 0;
  Index carried = 0;
  // These two serve int8 alone.
  Index padding = 0;
  Index input_sums = 0;

  // The rest serve tiles alone.
  Index transformed = 0;
  Index products = 0;
  Index half_transformed = 0;
  Index half_weights = 0;
  Index tile_offsets = 0;
  Index chunk_offsets = 0;
  Index peaks = 0;
  Index exceptions = 0;
  Index bytes = 0;

  // Returns the offset of a new buffer. The slack lets kernels read whole tiles past its end.
  Index reserve(Index count, Index item_bytes) {
    constexpr Index kSlackBytes = 512;
    return std::exchange(bytes, bytes + round_up(count * item_bytes + kSlackBytes, kLineBytes));
  }
};

// A packed int8 panel has a row for each term. Then come the filters' sums over padding, up to
// each tap, and last their scales.
IM2COL_INLINE Index int8_panel_rows(const Geometry& g) { return g.depth() + g.taps() + 1; }

// Terms of an int8 weight that are transposed at a time.
constexpr Index kTransposedLevels = 128;
// Positions of a channels-last int8 input that are.
constexpr Index kTransposedPositions = 64;

// Terms whose zeros are skipped together. Their weights stay in L1.
constexpr Index kSparseChunk = 64;
constexpr Index kMinSparseRows = 400;  // in a block, to repay bringing them there

// A depthwise window this small waits for memory.
constexpr Index kMaxMemoryBoundTaps = 16;

// The tallest register tiles of the stencil and of the dot products.
constexpr Index kStencilRows = 8;
constexpr Index kDotRows = 8;

struct Layouts {
  bool input_channels_last = false;
  bool output_channels_last = false;
  Index input_row_stride = 0;     // between channels, if neighbouring positions are contiguous
  bool input_rows_touch = false;  // each starts where the last one ends
  bool converts_input = false;    // to another type, or by an activation
  bool of_levels = false;         // the tensors are int8
  bool reads_levels = false;      // an int8 kernel can read the input where it lies
  bool converts_weight = false;
  Index output_step = 1;  // between positions, or 0 if no kernel can store there directly
  bool has_epilogue = false;
  int nonzero_percent = 100;  // of the input's values
  bool operator==(const Layouts&) const = default;
};

struct Schedule {
  Lanes lanes = Lanes::kFilters;
  Index threads = 1;

  Index slab_groups = 1;
  Index slabs = 1;
  Index block_images = 1;
  Index image_blocks = 1;
  AxisSchedule y;
  AxisSchedule x;
  Index panel_filters = 1;  // of each group; with kGroups, of the whole slab
  Index panels = 1;
  // The order of a transposed convolution's filters: channel, y phase, x phase, or the channel
  // last.
  bool phases_innermost = false;

  bool gathers = true;           // false: the input already is the matrix
  bool looks_ahead = false;      // activations are prefetched, since the weights stay cached
  bool fetches_weights = false;  // or the next chunk of a live weight
  bool runs_along_rows = false;  // with positions along the lanes, tiles go across and then down
  bool builds_matrix = false;    // to skip zeros, as the terms of a chunk are not neighbours
  // Whole rows, with no padding between them, so that they are one copy.
  bool stages_planes = false;
  bool skips_padding = false;    // a stencil does not read it
  bool stores_in_place = false;  // set for a stencil alone
  bool slides = false;           // it has a kernel for this square window
  bool by_pixel = false;         // or it takes all the groups of one output at a time
  BlockStrides staged;
  Index staged_positions = 0;
  Index staged_floats = 0;
  Index stencil_run = 0;  // outputs whose inputs the byte stencil zips at a time
  Index block_outputs = 0;
  Index result_pitch = 0;

  // Tiles: floats between the rows, and between the points, of the GEMMs' operands.
  Index transformed_pitch = 0;
  Index transformed_point = 0;
  Index products_point = 0;
  Index transposed_channels = 0;  // channels whose weights are transposed at a time

  // Floats of packed weight: for one point of one chunk, and for one panel.
  Index packed_point = 0;
  Index packed_panel = 0;
  bool packs_ahead = false;

  Workspace workspace;

  IM2COL_INLINE Index blocks() const { return image_blocks * y.blocks() * x.blocks(); }
  IM2COL_INLINE Index units() const { return slabs * blocks() * panels; }
  IM2COL_INLINE Index packed_floats() const {
    return packs_ahead ? slabs * panels * packed_panel : 0;
  }
};

// Filters in a panel when they lie along the lanes: whole vectors, shared out evenly.
Index panel_width(Index filters, const Cpu& cpu);

Index sparse_panel_width(Index filters, const Cpu& cpu);

// Whether the terms of each kSparseChunk are neighbours in a channels-last input.
bool has_contiguous_chunks(const Geometry& geometry, const Algorithm& algorithm);

// Whether the layer suits kSparseFilters, and is large enough to repay a look at its input.
bool may_skip_zeros(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu);

// With positions along the lanes, small groups share a slab, so that a transposition has whole
// vectors.
Index groups_gathered_together(const Geometry& geometry, const Cpu& cpu);

// Whether the input must be copied before the GEMM can read it.
bool needs_gather(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu, Lanes lanes,
                  Layouts layouts);

// Tiles (or plain outputs) that one block should hold, with filters along the lanes.
Index block_rows(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu);

Schedule make_schedule(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu,
                       Layouts layouts, Index threads);

// The blocks that a weight gradient sums over. They depend on no thread count.
Schedule make_gradient_blocks(const Geometry& geometry, const Algorithm& algorithm, const Cpu& cpu,
                              Layouts layouts);

// How many of these threads a job of so many vector FMAs is worth.
Index useful_threads(double fmas, Index threads);

// Each passes over the input again, which repays transposing a channels-first one.
bool has_many_narrow_panels(const Geometry& geometry, const Cpu& cpu);

}  // namespace im2col
