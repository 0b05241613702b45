#include "simd/avx512.h"

#include "kernels/bfloat16.h"

constinit const im2col::Kernels im2col::kAvx512Bfloat16 = im2col::kBfloat16Kernels;
