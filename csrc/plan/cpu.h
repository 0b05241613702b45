// What the planner knows about the machine, and the choice of instruction set.
#pragma once

#include <string>
#include <vector>

#include "plan/arithmetic.h"

namespace im2col {

struct Cpu {
  Index lanes;          // floats in a vector
  Index panel_floats;   // NR: the width of the widest register tile
  Index word_channels;  // int8 channels that one lane multiplies at a time
  bool multiplies_bfloat16;
  Index real_bytes;  // of the type that sums are made in, which the planner calls a float
  Index l2_bytes;
  bool multiplies_shorts = false;  // the int8 dot product takes any int16, so tiles can use it
  Index sparse_panel_floats = 0;   // of the kernel that skips zeros, or 0 if there is none to use

  // Then a panel uses each input for few filters, so where that input waits matters more.
  constexpr bool has_narrow_tiles() const { return panel_floats <= kLineFloats; }
};

Index l1_cache_bytes();
Index l2_cache_bytes();

// Whether the CPU has a matrix unit for bfloat16 (AMX), which our kernels do not drive.
bool has_matrix_unit();

// The instruction sets that this CPU can run, best first.
std::vector<std::string> supported_instruction_sets();

// The best one, unless TORCH_IM2COL_ISA names another. Throws if that one is not supported.
std::string choose_instruction_set();

}  // namespace im2col
