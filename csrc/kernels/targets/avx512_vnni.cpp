#include "simd/avx512.h"

#include "kernels/quantized.h"

constinit const im2col::Kernels im2col::kAvx512VnniInt8 = im2col::kInt8Kernels;
