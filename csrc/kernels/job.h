// What the kernels are given, and the one table that each instruction set exports.
#pragma once

#include "plan/schedule.h"

namespace im2col {

// A 4-D tensor with strides in elements. For a weight, `image` steps over filters.
template <class T>
struct View {
  T* data = nullptr;
  Index image = 0;
  Index channel = 0;
  Index y = 0;
  Index x = 0;

  // A quantized problem's views may really be of bytes.
  template <class Element>
  IM2COL_INLINE Element* as() const {
    return reinterpret_cast<Element*>(data);
  }
};

struct Activation {
  enum Kind { kNone, kClamp, kLeakyRelu, kElu, kGelu, kGeluTanh, kSilu, kTanh, kSigmoid, kCount };
  Kind kind = kNone;
  float alpha = 0;  // the lower bound, the negative slope, or ELU's alpha
  float beta = 0;   // the upper bound
};

// Makes a problem run in int8. Its tensors are either all bytes, or all floats: then the gather
// quantizes the input, packing quantizes the weight, and the epilogue dequantizes.
struct Quantization {
  bool of_floats = false;
  // For floats, by input channel: level = round(x * multiplier) + zero point, as a uint8.
  const float* input_multipliers = nullptr;
  const float* input_zero_points = nullptr;

  // For bytes. The arrays have a value for each filter.
  bool input_signed = false;
  bool weight_signed = false;
  std::int32_t input_zero_point = 0;
  const std::int32_t* bias = nullptr;
  const std::int32_t* weight_zero_points = nullptr;  // as int8's; null if they are all zero
  const float* scales = nullptr;
  float output_multiplier = 0;
  std::int32_t output_zero_point = 0;
  float low = 0;  // the bounds of the output, less its zero point
  float high = 0;

  std::uint64_t fingerprint = 0;  // of whatever above the packed weight depends on
};

struct Problem {
  Geometry geometry;
  View<const float> input;
  View<const float> weight;
  View<float> output;
  const float* bias = nullptr;
  Index bias_stride = 0;
  Activation activation;
  const Quantization* quantization = nullptr;
};

struct Job : Problem {
  Algorithm algorithm;
  Schedule schedule;
  // In int8, `geometry.channels` counts 32-bit words, which hold these channels between them.
  Index int8_channels = 0;
  float* packed = nullptr;  // the whole packed weight, if the schedule packs ahead
};

// Hands one thread its units of work, by number.
class UnitQueue {
 public:
  virtual bool next(Index& unit) = 0;

 protected:
  ~UnitQueue() = default;
};

struct KernelTable {
  Index lanes;
  Index panel_floats;
  Index word_channels;
  // Fills `job.packed`. A unit is one panel of one slab.
  void (*pack)(const Job& job, char* scratch, UnitQueue& units);
  void (*convolve)(const Job& job, char* scratch, UnitQueue& units);
  // Does nothing but independent FMAs, to measure the core's peak. Returns how many it did.
  double (*spin_fmas)(Index rounds, bool int8);
};

extern const KernelTable kAvx512VnniKernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kAvx2VnniKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kNeonDotKernels;
extern const KernelTable kNeonKernels;
extern const KernelTable kPortableKernels;

}  // namespace im2col
