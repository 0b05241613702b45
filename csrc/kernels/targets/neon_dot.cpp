#include "simd/neon.h"

#include "kernels/quantized.h"

constinit const im2col::Kernels im2col::kNeonDotInt8 = im2col::kInt8Kernels;
