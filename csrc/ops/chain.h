// A run of fused convolutions in one call. That spares a trip through Python for each, and lets
// the values between them share a few buffers.
#pragma once

#include <string>
#include <vector>

#include "ops/call.h"

namespace im2col {

// `program` is the steps' 64-bit words, in decimal, with a space after each.
std::vector<Tensor> conv_chain(std::vector<Tensor> tensors, std::string program);

}  // namespace im2col
