#include "simd/avx512.h"

#include "kernels/table.h"

constinit const im2col::KernelTable im2col::kAvx512VnniKernels = im2col::kKernels;
