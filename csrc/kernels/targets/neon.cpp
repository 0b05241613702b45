#include "simd/neon.h"

#include "kernels/quantized.h"
#include "kernels/table.h"

constinit const im2col::FloatKernels im2col::kNeonFloat32 = im2col::kFloatKernels;
constinit const im2col::Kernels im2col::kNeonInt8 = im2col::kInt8Kernels;
