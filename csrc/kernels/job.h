// What the kernels are given, and the tables that each instruction set exports.
#pragma once

#include "plan/gradient.h"

namespace im2col {

// A 4-D tensor with strides in elements. For a weight, `image` steps over filters.
struct View {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Index image = 0;
  Index channel = 0;
  Index y = 0;
  Index x = 0;

  // As integers, since a window of padding starts outside the tensor.
  IM2COL_INLINE View moved(Index elements) const {
    View view = *this;
    view.data =
        reinterpret_cast<void*>(reinterpret_cast<std::intptr_t>(data) + elements * bytes_of(dtype));
    return view;
  }
  template <class Element>
  IM2COL_INLINE Element* at(Index offset = 0) const {
    return reinterpret_cast<Element*>(reinterpret_cast<std::intptr_t>(data) +
                                      offset * Index{sizeof(Element)});
  }
};

// Where the phases of one axis lie. Only its first and last positions can lack some.
struct Phases {
  Index weight = 0;  // strides
  Index output = 0;
  Index first_begin = 0;
  Index last_end = 1;
};

struct Activation {
  enum Kind { kNone, kClamp, kLeakyRelu, kElu, kGelu, kGeluTanh, kSilu, kTanh, kSigmoid, kCount };
  Kind kind = kNone;
  double alpha = 0;  // the lower bound, the negative slope, or ELU's alpha
  double beta = 0;   // the upper bound
};

// Makes a problem run in int8. Its tensors are either all bytes, or all floats: then the gather
// quantizes the input, packing quantizes the weight, and the epilogue dequantizes.
struct Quantization {
  bool of_floats = false;
  // For floats, by input channel: level = round(x * multiplier) + zero point, as a uint8.
  const float* input_multipliers = nullptr;
  const float* input_zero_points = nullptr;
  // Levels away from zero that a weight moves once it is rounded: a row for each filter, or no
  // data.
  View weight_nudges;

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

// output = activation(convolution(input_activation(input)) * scale + bias + residual)
struct Problem {
  Geometry geometry;
  View input;
  View weight;
  View output;
  Index weight_group = 0;   // stride
  Index input_repeats = 1;  // for the byte stencil: neighbouring groups that read one channel
  Phases y_phases;
  Phases x_phases;
  View bias;  // these three may have no data
  View scale;
  View residual;  // has the output's strides, and the type that sums are made in
  Activation activation;
  Activation input_activation;  // must keep zeros, since it also meets the padding
  const Quantization* quantization = nullptr;
};

struct Job : Problem {
  Algorithm algorithm;
  Schedule schedule;
  // Of each group. In int8, `geometry.channels` counts the 32-bit words that hold these.
  Index tensor_channels = 0;
  void* packed = nullptr;  // the whole packed weight, if the schedule packs ahead
};

// The gradients of `weight` and, if it has data, of `bias`, which are written, from that of
// `output`, which is read. `packed` holds the partitions' sums.
struct GradientJob : Job {
  GradientPlan plan;
};

// Hands one thread its units of work, by number.
class UnitQueue {
 public:
  virtual bool next(Index& unit) = 0;

 protected:
  ~UnitQueue() = default;
};

using Kernel = void (*)(const Job& job, char* scratch, UnitQueue& units);

// For one kind of arithmetic.
struct Kernels {
  // Fills `job.packed`. A unit is one panel of one slab.
  Kernel pack;
  Kernel convolve;
  // Does nothing but independent FMAs, to measure the core's peak. Returns how many it did.
  double (*spin_fmas)(Index rounds);
  Index word_channels;        // that one lane multiplies in each
  bool signed_input = false;  // what the int8 dot product takes
  bool takes_shorts = false;  // or it takes any int16, as tiles need
};

struct FloatKernels : Kernels {
  Index lanes;
  Index panel_floats;
  Index sparse_panel_floats;
  Index real_bytes;
  // These two take a GradientJob. A unit is a partition of a chunk, and then a panel of a chunk.
  Kernel sum_gradient;
  Kernel join_partitions;
};

extern const FloatKernels kAvx512Float32, kAvx512Float64, kAvx2Float32, kAvx2Float64, kNeonFloat32,
    kPortableFloat32, kPortableFloat64;
extern const Kernels kAvx512Int8, kAvx512VnniInt8, kAvx2Int8, kAvx2SmallWeightsInt8, kAvx2VnniInt8,
    kNeonInt8, kNeonDotInt8, kPortableInt8;
extern const Kernels kAvx512Bfloat16;

}  // namespace im2col
