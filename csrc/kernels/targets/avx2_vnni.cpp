#include "simd/avx2.h"

#include "kernels/quantized.h"

constinit const im2col::Kernels im2col::kAvx2VnniInt8 = im2col::kInt8Kernels;
