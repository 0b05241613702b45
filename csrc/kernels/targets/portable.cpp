#include "simd/portable.h"

#include "kernels/quantized.h"
#include "kernels/table.h"

constinit const im2col::FloatKernels im2col::kPortableFloat32 = im2col::kFloatKernels;
constinit const im2col::Kernels im2col::kPortableInt8 = im2col::kInt8Kernels;
