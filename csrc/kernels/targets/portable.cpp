#include "simd/portable.h"

#include "kernels/table.h"

constinit const im2col::KernelTable im2col::kPortableKernels = im2col::kKernels;
