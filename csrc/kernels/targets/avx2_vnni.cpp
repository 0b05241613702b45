#include "simd/avx2.h"

#include "kernels/table.h"

constinit const im2col::KernelTable im2col::kAvx2VnniKernels = im2col::kKernels;
