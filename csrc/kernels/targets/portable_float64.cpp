#include "simd/doubles.h"

#include "kernels/table.h"

constinit const im2col::FloatKernels im2col::kPortableFloat64 = im2col::kFloatKernels;
