// Plans a convolution and runs it on this CPU's kernels. Knows nothing of torch.
#pragma once

#include <string>

#include "engine/packed_forms.h"
#include "engine/workers.h"

namespace im2col {

struct Machine {
  std::string instruction_set;
  const KernelTable& kernels;
  Cpu cpu;
};

const Machine& machine();

// Reads the problem's strides, but none of its data.
Job make_job(const Problem& problem, Index algorithm_request, bool frozen, Index threads);

// `forms` keeps the packed weights of a frozen layer. It is null for a live one.
void run_job(Job job, PackedForms* forms, ThreadPool pool);

}  // namespace im2col
