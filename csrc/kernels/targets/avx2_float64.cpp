#include "simd/doubles.h"

#include "kernels/table.h"

constinit const im2col::KernelTable im2col::kAvx2Float64Kernels = im2col::kKernels;
