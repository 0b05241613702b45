#include "simd/avx512.h"

#include "kernels/table.h"

constinit const im2col::KernelTable im2col::kAvx512Bf16Kernels = im2col::kKernels;
