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
  Index l2_bytes;
};

Index l2_cache_bytes();

// The instruction sets that this CPU can run, best first.
std::vector<std::string> supported_instruction_sets();

// The best one, unless TORCH_IM2COL_ISA names another. Throws if that one is not supported.
std::string choose_instruction_set();

}  // namespace im2col
