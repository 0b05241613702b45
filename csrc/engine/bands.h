// Runs a few light convolutions together, a band of rows at a time, so that the values between them
// stay in one core's L2 and threads do not wait for each other. The bits are the same.
#pragma once

#include "engine/engine.h"

namespace im2col {

// Whether it can be in such a run. Its sum must be plain, and its weight small.
bool suits_bands(const Convolution& convolution, Index threads);

// Whether it suits them, and its output is better kept in bands than written whole.
bool passes_bands_on(const Convolution& convolution, Index threads);

// Each one's input is the output of the one before. Only the last output is sure to be written.
void run_in_bands(std::span<const Convolution> run, Index threads, ThreadPool pool);

}  // namespace im2col
