// Plans a convolution and runs it on this CPU's kernels. Knows nothing of torch.
#pragma once

#include <string>
#include <vector>

#include "engine/packed_forms.h"
#include "engine/workers.h"

namespace im2col {

struct Machine {
  std::string instruction_set;
  const FloatKernels& floats;
  const Kernels& int8;
  const Kernels* bfloat16;       // null without a dot instruction
  const Kernels* small_weights;  // faster unless many pairs of weights are large; may be null
  Cpu cpu;
};

// The kernels for tensors of this type.
const Machine& machine(Dtype dtype = Dtype::kFloat32);

// Reads the problem's strides, but none of its data. Only a transposed convolution has several
// jobs.
void for_each_job(const Problem& problem, Request request, Index threads,
                  const std::function<void(Job&)>& body);

// `forms` keeps the packed weights of a frozen layer. It is null for a live one.
void run_job(Job& job, PackedForms* forms, ThreadPool pool);

struct Convolution {
  Problem problem;
  Request request;
  std::shared_ptr<PackedForms> forms;
};

void run_whole(const Convolution& convolution, Index threads, ThreadPool pool);

// These two are for floats, with no transposition. A part is some of the outputs of a convolution.
// It runs on the calling thread with the whole's algorithm, if that gives it the same bits.
std::optional<Algorithm> algorithm_for_parts(const Convolution& convolution, Index threads);
void run_part(Problem part, const Algorithm& algorithm, PackedForms* forms);

// Writes the problem's weight, from its input and the gradient that its output holds. Returns
// whether it wrote the bias too, which it does if that has data and comes at no cost.
bool run_weight_gradient(const Problem& problem, Index algorithm, Index threads, ThreadPool pool);

}  // namespace im2col
