#include "engine/bands.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace im2col {
namespace {

constexpr Index kKeptBandBytes = 4 << 20;
// With fewer, threads would end far apart.
constexpr Index kMinThreadBands = 3;
// A depthwise register tile is up to this high.
constexpr Index kRowGrain = 4;

Index window(const Axis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

Index l2_bytes() { return machine().cpu.l2_bytes; }

struct Rows {
  Index begin = 0;
  Index end = 0;

  Index size() const { return end - begin; }
};

// Padding included.
Rows rows_read(const Axis& axis, Rows outputs) {
  return {outputs.begin * axis.stride - axis.pad_before,
          (outputs.end - 1) * axis.stride - axis.pad_before + window(axis)};
}

Rows inside(const Axis& axis, Rows rows) { return {max(rows.begin, 0), min(rows.end, axis.input)}; }

struct Stage {
  const Convolution& convolution;
  Algorithm algorithm;  // that of the whole, which fixes the bits
  Axis axis;
  Index row_bytes;   // of the output
  Index offset = 0;  // of its band, among a thread's
};

// How the run is cut. The rows of a 1-D layer are its positions.
struct Bands {
  Bands(std::span<const Convolution> run, Index threads) : batch(run[0].problem.geometry.batch) {
    if (std::ranges::all_of(run,
                            [](const Convolution& c) { return c.problem.geometry.y == Axis{}; }))
      axis = &Geometry::x, stride = &View::x;
    for (const Convolution& c : run) {
      const Problem& p = c.problem;
      const Geometry& g = p.geometry;
      stages.push_back({c, algorithm_for_parts(c, threads).value(), g.*axis,
                        g.y.output * g.x.output / (g.*axis).output * g.groups * g.filters *
                            bytes_of(p.output.dtype)});
    }
    const Index height = stages.back().axis.output, budget = l2_bytes() * 3 / 8;
    rows = height;
    while (rows > kRowGrain && lay_out() > budget)
      rows = max(rows * 3 / 4 / kRowGrain, 1) * kRowGrain;
    count = ceil_div(height, rows);
    if (count == 1) images = even_piece(batch, max(budget / lay_out(), 1));
    lay_out();
  }

  // Gives each band its place, and returns the bytes of the largest.
  Index lay_out() {
    Index largest = 0, height = rows;
    bytes = 0;
    for (Index i = std::ssize(stages) - 2; i >= 0; --i) {
      const Axis& reader = stages[i + 1].axis;
      height = min(rows_read(reader, {0, height}).size(), reader.input);
      const Index size = round_up(images * height * stages[i].row_bytes, kLineBytes);
      stages[i].offset = bytes, bytes += size, largest = max(largest, size);
    }
    return largest;
  }

  Axis Geometry::* axis = &Geometry::y;
  Index View::* stride = &View::y;
  std::vector<Stage> stages;
  Index batch;
  Index rows;        // of the last output, in each band
  Index count;       // in each image
  Index images = 1;  // in each band. With more than one, they are whole.
  Index bytes = 0;   // that a thread needs
};

// One thread's way through the bands. Rows that the next band reads too are kept for it.
class Walker {
 public:
  Walker(const Bands& bands, char* memory)
      : bands_(bands), memory_(memory), held_(bands.stages.size()) {}

  void run(Index unit) {
    const Index image = unit / bands_.count * bands_.images,
                first = unit % bands_.count * bands_.rows;
    if (std::exchange(image_, image) != image) std::ranges::fill(held_, Rows{});
    const Index last = std::ssize(held_) - 1;
    const Stage& stage = bands_.stages[last];
    const Problem& p = stage.convolution.problem;
    const Index offset = image * p.output.image + first * p.output.*bands_.stride;
    compute(last, {first, min(first + bands_.rows, stage.axis.output)}, p.output.moved(offset),
            p.residual.data ? p.residual.moved(offset) : View{});
  }

 private:
  void compute(Index number, Rows rows, const View& output, const View& residual) {
    const Stage& stage = bands_.stages[number];
    const Rows read = rows_read(stage.axis, rows), real = inside(stage.axis, read);
    Problem p = stage.convolution.problem;
    p.input = number > 0
                  ? band(number - 1, real)
                  : p.input.moved(image_ * p.input.image + real.begin * p.input.*bands_.stride);
    p.output = output, p.residual = residual;
    p.geometry.batch = min(bands_.images, bands_.batch - image_);
    Axis& axis = p.geometry.*bands_.axis;
    axis.input = real.size(), axis.output = rows.size();
    axis.pad_before = real.begin - read.begin, axis.pad_after = read.end - real.end;
    run_part(p, stage.algorithm, stage.convolution.forms.get());
  }

  // These rows of a stage's output.
  View band(Index number, Rows rows) {
    const Stage& stage = bands_.stages[number];
    char* data = memory_ + stage.offset;
    const Rows held = std::exchange(held_[number], rows);
    const Index kept = rows.begin < held.begin ? 0 : clamp(held.end - rows.begin, 0, rows.size());
    if (kept > 0)
      std::memmove(data, data + (rows.begin - held.begin) * stage.row_bytes,
                   kept * stage.row_bytes);
    View view = stage.convolution.problem.output;
    view.data = data;
    view.*bands_.stride = stage.row_bytes / bytes_of(view.dtype);
    view.image = rows.size() * view.*bands_.stride;
    if (kept < rows.size())
      compute(number, {rows.begin + kept, rows.end}, view.moved(kept * view.*bands_.stride), {});
    return view;
  }

  const Bands& bands_;
  char* memory_;
  std::vector<Rows> held_;
  Index image_ = 0;
};

}  // namespace

bool suits_bands(const Convolution& c, Index threads) {
  const Geometry& g = c.problem.geometry;
  const auto meets_input = [](const Axis& axis) {
    return axis.input > 0 && max(axis.pad_before, axis.pad_after) < window(axis);
  };
  // Each band reads the weight again, and packs it if it is live.
  return g.batch > 0 && g.channels > 0 && !g.transposed && g.padding_mode == PaddingMode::kZeros &&
         meets_input(g.y) && meets_input(g.x) &&
         g.groups * g.filters * g.depth() * bytes_of(c.problem.weight.dtype) <= l2_bytes() / 16 &&
         algorithm_for_parts(c, threads);
}

bool passes_bands_on(const Convolution& c, Index threads) {
  const Problem& p = c.problem;
  const Geometry& g = p.geometry;
  return p.output.channel == 1 && p.output.x == g.groups * g.filters &&
         p.residual.data == nullptr &&
         g.positions() * p.output.x * bytes_of(p.output.dtype) > threads * l2_bytes() / 2 &&
         suits_bands(c, threads);
}

void run_in_bands(std::span<const Convolution> run, Index threads, ThreadPool pool) {
  const Bands bands(run, threads);
  const Index units = ceil_div(bands.batch, bands.images) * bands.count;
  if (units < kMinThreadBands * threads) {
    for (const Convolution& convolution : run) run_whole(convolution, threads, pool);
    return;
  }

  share_units(units, threads, pool, [&](Index, UnitQueue& queue) {
    thread_local Buffer memory;
    Walker walker(bands, memory.reserve(bands.bytes));
    for (Index unit; queue.next(unit);) walker.run(unit);
    memory.trim(kKeptBandBytes);
  });
}

}  // namespace im2col
