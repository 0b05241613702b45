#include "simd/neon.h"

#include "kernels/table.h"

constinit const im2col::KernelTable im2col::kNeonDotKernels = im2col::kKernels;
