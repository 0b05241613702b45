#include "simd/doubles.h"

#include "kernels/table.h"

constinit const im2col::FloatKernels im2col::kAvx512Float64 = im2col::kFloatKernels;
