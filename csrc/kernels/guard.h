// A tile mixes neighbouring positions, so its rounding error follows its loudest input. The guard
// finds the outputs that would suffer: those whose own window is far quieter than their tile.
// Each verdict depends on one tile alone, never on how tiles are grouped into blocks.
#pragma once

#include "kernels/unit.h"

namespace im2col {
namespace {

enum class Verdict : std::uint8_t {
  kKeep,    // the tile's result stands
  kSilent,  // the window is all zeros, so the result is the bias
  kRedo,    // the output takes the plain sum
};

class Guard {
 public:
  Guard(const Job& job, char* scratch)
      : job_(job),
        s_(job.schedule),
        peaks_(buffer(scratch, s_.workspace.peaks)),
        pitch_(round_up(s_.staged_positions + kLanes, kLineFloats)) {}

  // Gives a verdict for each output of the block. Returns false, and may write none, if all are
  // kKeep.
  bool judge(const Block& block, const Real* staged, Verdict* verdicts) const {
    const Geometry& g = job_.geometry;
    const Algorithm& a = job_.algorithm;
    const Index positions = block.images * s_.y.staged.size() * s_.x.staged.size();
    const Lane loudest = measure(staged, positions);
    Real *windows = peaks_ + 2 * pitch_, *tiles = peaks_ + 3 * pitch_;
    spread(positions, g.y.kernel, g.x.kernel, windows);
    if (is_even(block, windows, loudest)) return false;
    spread(positions, a.y.span(g.y), a.x.span(g.x), tiles);

    const Index line = s_.x.staged.size(), x_shift = s_.x.output_shift;
    const Index y_shift = s_.y.output_shift * line, residues = block.x.residues;
    const Index tile_outputs = a.x.outputs, row_outputs = block.x.outputs.size();
    bool any = false;
    for (Index image = 0; image < block.images; ++image) {
      for (Index y = 0; y < block.y.outputs.bands; ++y) {
        for (Index y_residue = 0; y_residue < block.y.residues; ++y_residue) {
          const Index origin = (image * s_.y.staged.size() + y_residue) * line;
          const Real* window_row = windows + origin + y * y_shift;
          const Real* tile_row = tiles + origin + (y - y % a.y.outputs) * y_shift;
          for (Index residue = 0; residue < residues; ++residue) {
            for (Index x = 0; x < block.x.outputs.bands;) {
              const Real threshold = tile_row[x * x_shift + residue];
              for (const Index end = x + tile_outputs; x < end; ++x) {
                const Real window = window_row[x * x_shift + residue];
                const bool quiet = !(window * kMaxLoudness >= threshold);  // or NaN
                verdicts[x * residues + residue] = !quiet        ? Verdict::kKeep
                                                   : window == 0 ? Verdict::kSilent
                                                                 : Verdict::kRedo;
                any |= quiet;
              }
            }
          }
          verdicts += row_outputs;
        }
      }
    }
    return any;
  }

 private:
  // How much louder than a window its tile may be. Lower is more accurate, and redoes more.
  static constexpr Real kMaxLoudness = 8;

  // The largest magnitude over the channels of each position. Returns the largest of all.
  Lane measure(const Real* staged, Index positions) const {
    Bits loudest{};
    const Index channels = job_.geometry.channels, pitch = s_.staged.x;
    for (Index first = 0; first < positions; first += kLanes) {
      const Index count = min(positions - first, kLanes);
      Bits rows[kLanes] = {};
      for (Index channel = 0; channel < channels; channel += kLanes) {
        const Real* from = staged + first * pitch + channel;
        const Index lanes = min(channels - channel, kLanes);
        unroll<kLanes>([&](auto i) IM2COL_LAMBDA {
          if (i < count) rows[i] = larger(rows[i], magnitude(load_first(from + i * pitch, lanes)));
        });
      }
      const Bits peaks = fold_rows(rows, [](Bits a, Bits b) IM2COL_LAMBDA { return larger(a, b); });
      store(peaks_ + first, as_floats(peaks));
      loudest = larger(loudest, peaks);
    }
    return largest_lane(loudest);
  }

  // The usual case: no window that an output reads is quiet, even beside the block's loudest input.
  bool is_even(const Block& block, const Real* windows, Lane loudest) const {
    const Geometry& g = job_.geometry;
    const auto starts = [](const Axis& axis, const Extent& e, const AxisSchedule& s) {
      const Index left = axis.output - e.first - 1, spacing = e.outputs.band_step;
      return min((e.outputs.bands - 1) * s.output_shift + e.residues,
                 left / spacing * s.output_shift + min(left % spacing + 1, e.residues));
    };
    const Index rows = starts(g.y, block.y, s_.y), columns = starts(g.x, block.x, s_.x);
    const Vec threshold = as_floats(Bits{} + loudest);
    Bits quiet{};
    for (Index image = 0; image < block.images; ++image) {
      for (Index y = 0; y < rows; ++y) {
        const Real* row = windows + (image * s_.y.staged.size() + y) * s_.x.staged.size();
        for (Index x = 0; x < columns; x += kLanes) {
          const Bits inside = lane_numbers() < static_cast<Lane>(columns - x);
          quiet |= inside & ~(load(row + x) * kMaxLoudness >= threshold);
        }
      }
    }
    return largest_lane(-quiet) == 0;
  }

  // The largest peak under a window of so many taps, for each position where it can start.
  void spread(Index positions, Index y_taps, Index x_taps, Real* to) const {
    const Index x_step = s_.x.tap_shift, y_step = s_.y.tap_shift * s_.x.staged.size();
    Real* rows = y_taps == 1 ? to : peaks_ + pitch_;
    positions -= (x_taps - 1) * x_step;
    slide(peaks_, positions, x_taps, x_step, rows);
    if (y_taps > 1) slide(rows, positions - (y_taps - 1) * y_step, y_taps, y_step, to);
  }

  static void slide(const Real* from, Index count, Index taps, Index step, Real* to) {
    for (Index i = 0; i < count; i += kLanes) {
      Bits largest{};
      for (Index tap = 0; tap < taps; ++tap) {
        largest = larger(largest, as_bits(load(from + i + tap * step)));
      }
      store(to + i, as_floats(largest));
    }
  }

  const Job& job_;
  const Schedule& s_;
  Real* peaks_;
  Index pitch_;
};

}  // namespace
}  // namespace im2col
