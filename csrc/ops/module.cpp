// The Python module: the planner, and snapshots. It passes no torch object, so one build loads
// under any torch version. Importing it also registers the ops.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "engine/engine.h"
#include "engine/views.h"
#include "ops/snapshot.h"
#include "plan/cost.h"

namespace py = pybind11;
using namespace py::literals;

namespace im2col {
namespace {

using List = std::vector<Index>;

py::dict plan(const List& input, const List& weight, const std::optional<List>& bias,
              const List& stride, const List& padding, const List& dilation, Index groups,
              Index padding_mode, bool channels_last, Index algorithm, bool frozen, bool evicted,
              bool fast_math, const List& output_padding, Dtype dtype) {
  const Arguments arguments{input,    weight, bias,         stride,        padding,
                            dilation, groups, padding_mode, channels_last, output_padding};
  Problem problem{.geometry = validate(arguments)};
  const List output = output_sizes(arguments, problem.geometry);
  problem.input = activation_view(nullptr, dtype, contiguous_strides(input), arguments);
  problem.output = activation_view(nullptr, dtype, contiguous_strides(output), arguments);
  Request request = make_request(dtype, algorithm, fast_math, frozen);
  request.evicted = evicted;
  Algorithm main;
  double plain = 0, done = 0, most = 0;
  Index workspace = 0, packed = 0;
  const auto count = [&](const Job& job) {
    const double products = multiplications(job.geometry, {});
    if (products > most) most = products, main = job.algorithm;
    plain += products;
    done += multiplications(job.geometry, job.algorithm);
    workspace = max(workspace, job.schedule.workspace.bytes);
    packed += job.schedule.packed_floats() * machine(dtype).cpu.real_bytes;
  };
  if (problem.geometry.batch > 0) for_each_job(problem, request, 1, count);
  return py::dict("output_shape"_a = py::tuple(py::cast(output)), "algorithm"_a = describe(main),
                  "instruction_set"_a = machine().instruction_set, "workspace_bytes"_a = workspace,
                  "packed_bytes"_a = packed, "multiplications"_a = py::int_(py::float_(done)),
                  "multiplications_saved"_a = py::int_(py::float_(plain - done)));
}

// How many times as fast a frozen layer should run in int8, by the cost model.
double int8_gain(const List& input, const List& weight, const List& stride, const List& padding,
                 const List& dilation, Index groups, Index padding_mode, bool channels_last,
                 Index algorithm, int nonzero_percent) {
  const Geometry g =
      validate({input, weight, {}, stride, padding, dilation, groups, padding_mode, channels_last});
  require(g.batch > 0 && g.channels > 0, "input must not be empty, got shape ", Sizes(input));
  const Cpu& cpu = machine().cpu;
  const Request request{.algorithm = algorithm, .frozen = true};
  // Quantizing its input costs more than a depthwise layer's sums do.
  if (g.depthwise()) return 1;
  constexpr double kFloatCallCycles = 2e4, kInt8CallCycles = 6e4;
  return (estimate_float_cycles(g, cpu, request, nonzero_percent) + kFloatCallCycles) /
         (estimate_int8_cycles(g, cpu) + kInt8CallCycles);
}

// For the benchmarks: c = a b^T on one thread, in blocks of the given sizes.
using Array = py::array_t<float, py::array::c_style>;
Array blocked_gemm(const Array& a, const Array& b, Index block_rows, Index sum_block) {
  require(a.ndim() == 2 && b.ndim() == 2 && a.shape(1) == b.shape(1) && a.size() && b.size() &&
              min(block_rows, sum_block) > 0 && max(block_rows, sum_block) <= 4096,
          "blocked_gemm takes two matrices of equal width, and blocks of 1 to 4096");
  const Index rows = a.shape(0), depth = a.shape(1), columns = b.shape(0);
  Array c({rows, columns});
  Job job{
      {.geometry = {.channels = depth, .filters = columns, .x = {.input = rows, .output = rows}},
       .input = {.data = a.data(), .channel = 1, .x = depth},
       .weight = {.data = b.data(), .image = depth, .channel = 1},
       .output = {.data = c.mutable_data(), .channel = 1, .x = columns}},
      {.sum_block = sum_block, .block_rows = block_rows, .packs_ahead = true},
      {},
      depth};
  job.schedule = make_schedule(job.geometry, job.algorithm, machine().cpu, {true, true}, 1);
  run_job(job, nullptr, nullptr);
  return c;
}

}  // namespace
}  // namespace im2col

PYBIND11_MODULE(_C, module) {
  using namespace im2col;
  py::enum_<Dtype>(module, "Dtype", py::module_local())
      .value("float32", Dtype::kFloat32)
      .value("float64", Dtype::kFloat64)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float16", Dtype::kFloat16);
  module.def("plan", plan);
  module.def("has_matrix_unit", has_matrix_unit);
  module.def("int8_gain", int8_gain);
  module.def("cpu_capability", [] { return machine().instruction_set; });
  module.def("supported_instruction_sets", supported_instruction_sets);
  module.def("force_tiles", force_tiles);
  module.attr("TILE_COUNT") = kTileCount;
  module.def("blocked_gemm", blocked_gemm);
  module.def("spin_fmas", [](Index rounds, bool int8) {
    const Kernels& kernels = int8 ? machine().int8 : machine().floats;
    return kernels.spin_fmas(rounds) * kernels.word_channels;
  });

  py::class_<Snapshot, std::shared_ptr<Snapshot>>(module, "Snapshot", py::module_local())
      .def(py::init(&Snapshot::create))
      .def_property_readonly("number", &Snapshot::number)
      .def_property_readonly("packed_bytes", &Snapshot::packed_bytes);
}
