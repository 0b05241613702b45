#include "engine/engine.h"

#include <utility>
#include <vector>

namespace im2col {
namespace {

// The copy of a live weight is reused between calls, unless it is larger than this.
constexpr Index kKeptPackedBytes = 32 << 20;

const KernelTable& kernels_for([[maybe_unused]] const std::string& instruction_set) {
#if defined(__x86_64__)
  if (instruction_set == "avx512_vnni") return kAvx512VnniKernels;
  if (instruction_set == "avx2_vnni") return kAvx2VnniKernels;
  if (instruction_set == "avx512") return kAvx512Kernels;
  if (instruction_set == "avx2") return kAvx2Kernels;
#elif defined(__aarch64__)
  if (instruction_set == "neon_dot") return kNeonDotKernels;
  if (instruction_set == "neon") return kNeonKernels;
#endif
  return kPortableKernels;
}

// A sum over no channels is the bias: the same as a sum over one channel of zeros.
void give_a_channel(Problem& p) {
  static constexpr float kZero = 0;
  if (p.geometry.channels > 0) return;
  p.geometry.channels = 1;
  p.input = p.weight = {.data = &kZero};
}

// Vectors and blocks run along x, so make x long where the two axes are really one.
void lengthen_x(Problem& p) {
  Geometry& g = p.geometry;
  if (g.x == Axis{}) {
    std::swap(g.y, g.x);
    std::swap(p.input.y, p.input.x);
    std::swap(p.weight.y, p.weight.x);
    std::swap(p.output.y, p.output.x);
  } else if (g.y.pointwise() && g.x.pointwise() && g.y.input == g.y.output &&
             g.x.input == g.x.output && p.input.y == g.x.input * p.input.x &&
             p.output.y == g.x.output * p.output.x) {
    g.x.input = g.x.output *= g.y.output;
    g.y = Axis{};
  }
}

template <class T>
bool channels_innermost(const View<T>& view, const Axis& x) {
  return view.channel == 1 && (view.x != 1 || x.input == 1);
}

struct Question {
  Geometry geometry;
  Layouts layouts;
  Index request = 0;
  bool frozen = false;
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
  constexpr int kSlotBits = 7;
  thread_local std::vector<Answer> answers(1 << kSlotBits);
  const Geometry& g = q.geometry;
  std::uint64_t hash = 0;
  for (Index part :
       {g.channels, g.filters, g.groups, g.x.input, g.x.kernel, g.x.stride, g.x.dilation}) {
    hash = (hash + part) * 0x9e3779b97f4a7c15;
  }
  Answer& answer = answers[hash >> (64 - kSlotBits)];
  if (answer.question != q) {
    const Algorithm algorithm =
        q.int8 ? int8_algorithm(g) : choose_algorithm(g, machine().cpu, q.frozen, q.request);
    answer = {q, algorithm, make_schedule(g, algorithm, machine().cpu, q.layouts, q.threads)};
  }
  return answer;
}

}  // namespace

const Machine& machine() {
  static const Machine machine = [] {
    const std::string name = choose_instruction_set();
    const KernelTable& kernels = kernels_for(name);
    return Machine{name,
                   kernels,
                   {kernels.lanes, kernels.panel_floats, kernels.word_channels, l2_cache_bytes()}};
  }();
  return machine;
}

Job make_job(const Problem& problem, Index algorithm_request, bool frozen, Index threads) {
  Job job{problem, {}, {}};
  give_a_channel(job);
  lengthen_x(job);
  if (job.quantization != nullptr) {
    job.int8_channels = job.geometry.channels;
    job.geometry = in_words(job.geometry, machine().cpu);
  }
  const Geometry& g = job.geometry;
  const Layouts layouts{.input_channels_last = channels_innermost(job.input, g.x),
                        .output_channels_last = channels_innermost(job.output, g.x),
                        .input_row_stride = job.input.x == 1 ? job.input.channel : 0};
  const Answer& answer =
      plan({g, layouts, algorithm_request, frozen, job.quantization != nullptr, threads});
  job.algorithm = answer.algorithm;
  job.schedule = answer.schedule;
  return job;
}

void run_job(Job job, PackedForms* forms, ThreadPool pool) {
  const KernelTable& kernels = machine().kernels;
  const Schedule& s = job.schedule;
  const auto pack = [&](Buffer& buffer) {
    job.packed = reinterpret_cast<float*>(buffer.reserve(s.packed_floats() * sizeof(float)));
    run_units(kernels.pack, job, s.slabs * s.panels, pool);
  };
  thread_local Buffer live_packed;
  if (s.packs_ahead && forms != nullptr) {
    job.packed = forms->get(job, pack);
  } else if (s.packs_ahead) {
    pack(live_packed);
  }
  run_units(kernels.convolve, job, s.units(), pool);
  live_packed.trim(kKeptPackedBytes);
}

}  // namespace im2col
