#include "simd/avx512.h"

#include "kernels/quantized.h"
#include "kernels/table.h"

constinit const im2col::FloatKernels im2col::kAvx512Float32 = im2col::kFloatKernels;
constinit const im2col::Kernels im2col::kAvx512Int8 = im2col::kInt8Kernels;
