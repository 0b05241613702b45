#include "simd/doubles.h"

#include "kernels/table.h"

constinit const im2col::FloatKernels im2col::kAvx2Float64 = im2col::kFloatKernels;
