#include "engine/engine.h"

#include <algorithm>
#include <vector>

#include "engine/input_survey.h"
#include "engine/reductions.h"
#include "engine/weight_survey.h"

namespace im2col {
namespace {

// The copy of a live weight is reused between calls, unless it is larger than this.
constexpr Index kKeptPackedBytes = 32 << 20;

// Packed live weights, or partial gradients.
thread_local Buffer live_packed;

struct Target {
  const char* name;
  const FloatKernels& float32;
  const FloatKernels& float64;
  const Kernels& int8;
  const Kernels* bfloat16 = nullptr;
  const Kernels* small_weights = nullptr;
};

constexpr Target kTargets[] = {
#if defined(__x86_64__)
    {"avx512_bf16", kAvx512Float32, kAvx512Float64, kAvx512VnniInt8, &kAvx512Bfloat16},
    {"avx512_vnni", kAvx512Float32, kAvx512Float64, kAvx512VnniInt8},
    {"avx512", kAvx512Float32, kAvx512Float64, kAvx512Int8},
    {"avx2_vnni", kAvx2Float32, kAvx2Float64, kAvx2VnniInt8},
    {"avx2", kAvx2Float32, kAvx2Float64, kAvx2Int8, nullptr, &kAvx2SmallWeightsInt8},
#elif defined(__aarch64__)
    {"neon_dot", kNeonFloat32, kPortableFloat64, kNeonDotInt8},
    {"neon", kNeonFloat32, kPortableFloat64, kNeonInt8},
#endif
    {"portable", kPortableFloat32, kPortableFloat64, kPortableInt8},
};

Machine make_machine(bool float64) {
  const std::string name = choose_instruction_set();
  const Target& target = *std::ranges::find(kTargets, name, &Target::name);
  const FloatKernels& floats = float64 ? target.float64 : target.float32;
  const bool sparse_chunk_fits =
      kSparseChunk * floats.sparse_panel_floats * floats.real_bytes < l1_cache_bytes();
  return {name,
          floats,
          target.int8,
          target.bfloat16,
          target.small_weights,
          {floats.lanes, floats.panel_floats, target.int8.word_channels, target.bfloat16 != nullptr,
           floats.real_bytes, l2_cache_bytes(), target.int8.takes_shorts,
           sparse_chunk_fits ? floats.sparse_panel_floats : 0}};
}

bool channels_innermost(const View& view, const Axis& x) {
  return view.channel == 1 && (view.x != 1 || x.input == 1);
}

// Channels-last bytes are words already, if they are aligned and of the dot product's sign.
bool reads_levels(const Problem& p) {
  const View& in = p.input;
  if (in.dtype != Dtype::kByte || in.channel != 1 || p.output.channel != 1) return false;
  if (p.geometry.depthwise()) return p.input_repeats == 1;
  return machine().int8.signed_input == p.quantization->input_signed &&
         (p.geometry.channels | in.image | in.y | in.x | reinterpret_cast<std::intptr_t>(in.data)) %
                 4 ==
             0;
}

Layouts layouts_of(const Problem& p) {
  const Geometry& g = p.geometry;
  const bool narrow = bytes_of(p.input.dtype) < 4;
  return {.input_channels_last = channels_innermost(p.input, g.x),
          .output_channels_last = channels_innermost(p.output, g.x),
          .input_row_stride = p.input.x == 1 ? p.input.channel : 0,
          .input_rows_touch = p.input.y == g.x.input * p.input.x,
          .converts_input = narrow || p.input_activation.kind != Activation::kNone,
          .of_levels = p.input.dtype == Dtype::kByte,
          .reads_levels = reads_levels(p),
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
  for (Index part :
       {g.channels, g.filters, g.groups, g.x.input, g.x.kernel, g.x.stride, g.x.dilation,
        g.y.kernel, Index{g.transposed}, Index{q.layouts.nonzero_percent}}) {
    hash = (hash + part) * 0x9e3779b97f4a7c15;
  }
  Answer& answer = answers[hash >> (64 - kSlotBits)];
  if (answer.question != q) {
    const Cpu& cpu = machine(q.dtype).cpu;
    const Algorithm algorithm = q.int8 ? choose_int8_algorithm(g, cpu, q.layouts, q.request)
                                       : choose_algorithm(g, cpu, q.request);
    const Geometry scheduled = q.int8 ? in_words(g, algorithm.word_channels) : g;
    answer = {q, algorithm, make_schedule(scheduled, algorithm, cpu, q.layouts, q.threads)};
  }
  return answer;
}

// The planner never asks for kernels that are missing, but static analysis cannot tell.
const Kernels& kernels_for(const Job& job) {
  const Machine& m = machine(job.input.dtype);
  if (job.algorithm.int8())
    return job.algorithm.word_channels > m.int8.word_channels && m.small_weights ? *m.small_weights
                                                                                 : m.int8;
  return job.algorithm.sum == Sum::kBfloat16 && m.bfloat16 != nullptr ? *m.bfloat16 : m.floats;
}

Index packed_bytes(const Job& job) {
  return job.schedule.packed_floats() * machine(job.input.dtype).cpu.real_bytes;
}

// Lines that another core has just written are slow to read, and to write again on the next call.
// So where packing is a small part of the work, each thread packs a live weight for itself.
bool packs_in_each_thread(const Job& job) {
  constexpr Index kMaxBytes = 2 << 20, kMinThreadPositions = 1024;
  const Schedule& s = job.schedule;
  return s.threads > 1 && s.slabs == 1 && packed_bytes(job) <= kMaxBytes &&
         job.geometry.positions() >= kMinThreadPositions * s.threads;
}

// The copy takes the end of the workspace.
void pack_and_convolve(const Job& shared, char* scratch, UnitQueue& units) {
  struct AllPanels final : UnitQueue {
    Index left = 0;
    bool next(Index& unit) override { return (unit = --left) >= 0; }
  } panels;
  panels.left = shared.schedule.panels;
  Job job = shared;
  job.packed = scratch + job.schedule.workspace.bytes - packed_bytes(job);
  kernels_for(job).pack(job, scratch, panels);
  kernels_for(job).convolve(job, scratch, units);
}

Job make_job(Problem p, Request request, Index threads) {
  const Geometry& g = p.geometry;
  const bool int8 = p.quantization != nullptr;
  // A weight that packing quantizes keeps all its taps, so that its scales do not follow the input.
  if ((g.y.padded() || g.x.padded()) && request.algorithm <= kIm2colAlgorithm &&
      !(int8 && p.quantization->of_floats)) {
    Problem cut = p;
    drop_idle_taps(cut);
    // With few positions, a live weight is read faster whole, unless whole lines of it are idle.
    if (int8 || request.frozen || p.geometry.positions() > kMaxShortPositions ||
        kLineFloats * cut.geometry.taps() < p.geometry.taps()) {
      request.drops_taps = cut.geometry.taps() < p.geometry.taps();
      p = cut;
    }
  }
  normalise(p);
  if (p.input.dtype == Dtype::kByte && request.algorithm <= kIm2colAlgorithm)
    fill_words_with_taps(p, machine().cpu);
  if (p.input.dtype == Dtype::kByte && suits_byte_stencil(g, machine().cpu)) split_multiplier(p);
  const Index channels = p.geometry.channels;
  request.weight_zero_points = int8 && p.quantization->weight_zero_points != nullptr;
  Question question{p.geometry, layouts_of(p), request, p.input.dtype, int8, threads};
  const Answer* answer = &plan(question);
  if (request.has_input && p.input.dtype == Dtype::kFloat32 &&
      may_skip_zeros(g, answer->algorithm, machine().cpu)) {
    question.layouts.nonzero_percent = sample_nonzero_percent(p);
    answer = &plan(question);
  }
  if (int8) p.geometry = in_words(p.geometry, answer->algorithm.word_channels);
  return {p, answer->algorithm, answer->schedule, channels};
}

}  // namespace

const Machine& machine(Dtype dtype) {
  static const Machine machines[] = {make_machine(false), make_machine(true)};
  return machines[dtype == Dtype::kFloat64];
}

void for_each_job(const Problem& problem, Request request, Index threads,
                  const std::function<void(Job&)>& body) {
  const auto visit = [&](const Problem& part, Request part_request) {
    Job job = make_job(part, part_request, threads);
    body(job);
  };
  if (!problem.geometry.transposed) return visit(problem, request);
  for (const Problem& part : split_transposed(problem, machine(problem.input.dtype).cpu))
    visit(part, part.geometry.channels > 0 ? request : Request{});
}

void run_job(Job& job, PackedForms* forms, ThreadPool pool) {
  const Kernels& kernels = kernels_for(job);
  Schedule& s = job.schedule;
  if (s.packs_ahead && forms == nullptr &&
      (s.lanes == Lanes::kFilters || s.lanes == Lanes::kSparseFilters) &&
      packs_in_each_thread(job)) {
    s.workspace.bytes += packed_bytes(job);
    return run_units(pack_and_convolve, job, s.units(), pool);
  }
  const auto pack = [&](Buffer& buffer) {
    job.packed = buffer.reserve(packed_bytes(job));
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

void run_whole(const Convolution& c, Index threads, ThreadPool pool) {
  const Problem& p = c.problem;
  if (p.geometry.batch == 0) return;
  Request request = c.request;
  request.has_input = true;
  if (p.quantization != nullptr && machine().small_weights != nullptr &&
      !suits_byte_stencil(p.geometry, machine().cpu)) {
    const auto survey = [&] { return survey_weights(p); };
    request.weights = c.forms ? c.forms->survey(p.quantization->weight_signed, survey) : survey();
  }
  for_each_job(p, request, threads, [&](Job& job) { run_job(job, c.forms.get(), pool); });
}

std::optional<Algorithm> algorithm_for_parts(const Convolution& c, Index threads) {
  const Job job = make_job(c.problem, c.request, threads);
  if (job.algorithm.tiled() || job.geometry.taps() < c.problem.geometry.taps()) return std::nullopt;
  return job.algorithm;
}

void run_part(Problem p, const Algorithm& a, PackedForms* forms) {
  normalise(p);
  const Cpu& cpu = machine(p.input.dtype).cpu;
  Job job{p, a, make_schedule(p.geometry, a, cpu, layouts_of(p), 1), p.geometry.channels};
  run_job(job, forms, nullptr);
}

bool run_weight_gradient(const Problem& problem, Index algorithm, Index threads, ThreadPool pool) {
  const Machine& m = machine(problem.input.dtype);
  bool has_bias = true;
  for (Problem& part : split_gradient(problem, m.cpu)) {
    has_bias &= part.bias.data != nullptr;
    normalise(part);
    const GradientPlan plan =
        plan_gradient(part.geometry, m.cpu, layouts_of(part), algorithm, threads);
    GradientJob job{{part, plan.algorithm, plan.schedule, part.geometry.channels}, plan};
    job.schedule.threads = plan.threads;
    const Index units = plan.chunks() * plan.partitions;
    if (plan.partitions > 1)
      job.packed = live_packed.reserve(units * plan.chunk_floats() * m.cpu.real_bytes);
    run_units(m.floats.sum_gradient, job, units, pool);
    if (plan.partitions > 1)
      run_units(m.floats.join_partitions, job, plan.chunks() * plan.schedule.panels, pool);
  }
  live_packed.trim(kKeptPackedBytes);
  return has_bias;
}

}  // namespace im2col
