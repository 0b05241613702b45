// How many of an input's values are not zero, which decides whether skipping zeros pays.
#pragma once

#include "kernels/job.h"

namespace im2col {

// In steps of 5, from a sample, so only a guide to speed. The input is float32.
int sample_nonzero_percent(const Problem& problem);

}  // namespace im2col
