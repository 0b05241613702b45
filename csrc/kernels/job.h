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
};

struct Activation {
  enum Kind { kNone, kClamp, kLeakyRelu, kElu, kGelu, kGeluTanh, kSilu, kTanh, kSigmoid, kCount };
  Kind kind = kNone;
  float alpha = 0;  // the lower bound, the negative slope, or ELU's alpha
  float beta = 0;   // the upper bound
};

struct Problem {
  Geometry geometry;
  View<const float> input;
  View<const float> weight;
  View<float> output;
  const float* bias = nullptr;
  Index bias_stride = 0;
  Activation activation;
};

struct Job : Problem {
  Algorithm algorithm;
  Schedule schedule;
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
  // Fills `job.packed`. A unit is one panel of one group.
  void (*pack)(const Job& job, char* scratch, UnitQueue& units);
  void (*convolve)(const Job& job, char* scratch, UnitQueue& units);
  // Does nothing but independent FMAs, to measure the core's peak. Returns how many it did.
  double (*spin_fmas)(Index rounds);
};

extern const KernelTable kAvx512Kernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kNeonKernels;
extern const KernelTable kPortableKernels;

}  // namespace im2col
