#include "simd/doubles.h"

#include "kernels/table.h"

constinit const im2col::KernelTable im2col::kPortableFloat64Kernels = im2col::kKernels;
