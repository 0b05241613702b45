#define IM2COL_SMALL_WEIGHTS
#include "simd/avx2.h"

#include "kernels/quantized.h"

constinit const im2col::Kernels im2col::kAvx2SmallWeightsInt8 = im2col::kInt8Kernels;
