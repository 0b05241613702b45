// Rewrites problems into the forms that the kernels take. It moves views, and touches no data.
#pragma once

#include <vector>

#include "kernels/job.h"

namespace im2col {

// Gives a problem at least one channel, and makes x its long axis.
void normalise(Problem& problem);

// Gives each filter of a depthwise layer a group of its own.
void split_multiplier(Problem& problem);

// Where a few int8 channels leave part of each word empty, and windows do not overlap along x,
// makes the bytes that follow each other in a window its channels.
void fill_words_with_taps(Problem& problem, const Cpu& cpu);

// Leaves out the taps at either end of a kernel that only ever meet zero padding.
void drop_idle_taps(Problem& problem);

// A transposed convolution as ordinary ones at stride 1, to be run in order. Phases that have
// equally many taps share a part, as extra filters.
std::vector<Problem> split_transposed(const Problem& problem, const Cpu& cpu);

// The same weight gradient, in parts that fill the lanes better. They may lack the bias.
std::vector<Problem> split_gradient(const Problem& problem, const Cpu& cpu);

}  // namespace im2col
