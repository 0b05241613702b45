#include "engine/engine.h"

#include <algorithm>
#include <vector>

#include "engine/reductions.h"

namespace im2col {
namespace {

// The copy of a live weight is reused between calls, unless it is larger than this.
constexpr Index kKeptPackedBytes = 32 << 20;

// Packed live weights, or partial gradients.
thread_local Buffer live_packed;

struct Target {
  const char* name;
  const KernelTable& kernels;
  const KernelTable& float64_kernels;
};

constexpr Target kTargets[] = {
#if defined(__x86_64__)
    {"avx512_bf16", kAvx512Bf16Kernels, kAvx512Float64Kernels},
    {"avx512_vnni", kAvx512VnniKernels, kAvx512Float64Kernels},
    {"avx512", kAvx512Kernels, kAvx512Float64Kernels},
    {"avx2_vnni", kAvx2VnniKernels, kAvx2Float64Kernels},
    {"avx2", kAvx2Kernels, kAvx2Float64Kernels},
#elif defined(__aarch64__)
    {"neon_dot", kNeonDotKernels, kPortableFloat64Kernels},
    {"neon", kNeonKernels, kPortableFloat64Kernels},
#endif
    {"portable", kPortableKernels, kPortableFloat64Kernels},
};

Machine make_machine(bool float64) {
  const std::string name = choose_instruction_set();
  const Target& target = *std::ranges::find(kTargets, name, &Target::name);
  const KernelTable& kernels = float64 ? target.float64_kernels : target.kernels;
  Machine machine{name, kernels, kernels.cpu};
  machine.cpu.l2_bytes = l2_cache_bytes();
  return machine;
}

bool channels_innermost(const View& view, const Axis& x) {
  return view.channel == 1 && (view.x != 1 || x.input == 1);
}

Layouts layouts_of(const Problem& p) {
  const Geometry& g = p.geometry;
  const bool narrow = bytes_of(p.input.dtype) < 4;
  return {.input_channels_last = channels_innermost(p.input, g.x),
          .output_channels_last = channels_innermost(p.output, g.x),
          .input_row_stride = p.input.x == 1 ? p.input.channel : 0,
          .converts_input = narrow || p.input_activation.kind != Activation::kNone,
          .converts_weight = narrow,
          .output_step = narrow ? 0 : p.output.x,
          .has_epilogue = p.activation.kind != Activation::kNone || p.scale.data != nullptr};
}

struct Question {
  Geometry geometry;
  Layouts layouts;
  Request request;
  Dtype dtype = Dtype::kFloat32;
  bool int8 = false;
  Index threads = 0;

  bool operator==(const Question&) const = default;
};

struct Answer {
  Question question;
  Algorithm algorithm;
  Schedule schedule;
};

// Planning takes a few microseconds, which a small layer notices, so recent plans are remembered.
const Answer& plan(const Question& q) {
  constexpr int kSlotBits = 8;
  thread_local std::vector<Answer> answers(1 << kSlotBits);
  const Geometry& g = q.geometry;
  std::uint64_t hash = 0;
  for (Index part : {g.channels, g.filters, g.groups, g.x.input, g.x.kernel, g.x.stride,
                     g.x.dilation, g.y.kernel, Index{g.transposed}}) {
    hash = (hash + part) * 0x9e3779b97f4a7c15;
  }
  Answer& answer = answers[hash >> (64 - kSlotBits)];
  if (answer.question != q) {
    const Cpu& cpu = machine(q.dtype).cpu;
    const Algorithm algorithm = q.int8 ? int8_algorithm(g) : choose_algorithm(g, cpu, q.request);
    answer = {q, algorithm, make_schedule(g, algorithm, cpu, q.layouts, q.threads)};
  }
  return answer;
}

Job make_job(Problem p, Request request, Index threads) {
  normalise(p);
  const bool int8 = p.quantization != nullptr;
  const Index channels = p.geometry.channels;
  if (int8) p.geometry = in_words(p.geometry, machine().cpu);
  const Answer& answer = plan({p.geometry, layouts_of(p), request, p.input.dtype, int8, threads});
  return {p, answer.algorithm, answer.schedule, channels};
}

}  // namespace

const Machine& machine(Dtype dtype) {
  static const Machine machines[] = {make_machine(false), make_machine(true)};
  return machines[dtype == Dtype::kFloat64];
}

std::vector<Job> make_jobs(const Problem& problem, Request request, Index threads) {
  if (!problem.geometry.transposed) return {make_job(problem, request, threads)};
  std::vector<Job> jobs;
  for (const Problem& part : split_transposed(problem, machine(problem.input.dtype).cpu)) {
    jobs.push_back(make_job(part, part.geometry.channels > 0 ? request : Request{}, threads));
  }
  return jobs;
}

void run_job(Job& job, PackedForms* forms, ThreadPool pool) {
  const KernelTable& kernels = machine(job.input.dtype).kernels;
  const Schedule& s = job.schedule;
  const auto pack = [&](Buffer& buffer) {
    job.packed = buffer.reserve(s.packed_floats() * kernels.cpu.real_bytes);
    run_units(kernels.pack, job, s.slabs * s.panels, pool);
  };
  if (s.packs_ahead && forms != nullptr) {
    job.packed = forms->get(job, pack);
  } else if (s.packs_ahead) {
    pack(live_packed);
  }
  run_units(kernels.convolve, job, s.units(), pool);
  live_packed.trim(kKeptPackedBytes);
}

void run_weight_gradient(const Problem& problem, Index algorithm, Index threads, ThreadPool pool) {
  const Machine& m = machine(problem.input.dtype);
  for (Problem& part : split_gradient(problem, m.cpu)) {
    normalise(part);
    const GradientPlan plan =
        plan_gradient(part.geometry, m.cpu, layouts_of(part), algorithm, threads);
    GradientJob job{{part, plan.algorithm, plan.schedule}, plan};
    job.schedule.threads = plan.threads;
    const Index units = plan.chunks() * plan.partitions;
    if (plan.partitions > 1)
      job.packed = live_packed.reserve(units * plan.chunk_floats() * m.cpu.real_bytes);
    run_units(m.kernels.sum_gradient, job, units, pool);
    if (plan.partitions > 1)
      run_units(m.kernels.join_partitions, job, plan.chunks() * plan.schedule.panels, pool);
  }
  live_packed.trim(kKeptPackedBytes);
}

}  // namespace im2col
