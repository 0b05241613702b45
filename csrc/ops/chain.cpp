#include "ops/chain.h"

#include <bit>
#include <charconv>
#include <utility>

#include "ops/floats.h"

namespace im2col {
namespace {

// The buffers are reused between calls, up to this size.
constexpr Index kKeptArenaBytes = 32 << 20;

constexpr Index kAbsent = -1;

struct Step {
  // Places among the tensors that were passed in, and then among the steps' results.
  Index input, weight, bias, scale, residual, snapshot;
  Index is_output;
  Index channels_innermost, input_activation;
  double input_alpha, input_beta;
  PackedSettings settings;
};

std::vector<Step> parse(const std::string& program) {
  std::vector<Step> steps;
  for (const char *next = program.data(), *end = next + program.size(); next < end;) {
    Index words[sizeof(Step) / sizeof(Index)];
    for (Index& word : words) {
      const auto [stop, error] = std::from_chars(next, end, word);
      require(error == std::errc{} && stop < end, "program is cut short at character ",
              next - program.data());
      next = stop + 1;
    }
    steps.push_back(std::bit_cast<Step>(words));
  }
  return steps;
}

std::vector<Tensor> run(const std::vector<Step>& steps, std::vector<OptionalTensor> values,
                        Arena& arena) {
  const Index given = std::ssize(values);
  std::vector<const Step*> last_reader(given + steps.size());
  for (const Step& step : steps) {
    for (Index place : {step.input, step.weight, step.bias, step.scale, step.residual}) {
      if (place >= given && place < std::ssize(last_reader)) last_reader[place] = &step;
    }
  }
  const OptionalTensor absent;
  const auto at = [&](Index place) -> const OptionalTensor& {
    require(place >= kAbsent && place < std::ssize(values), "program has no tensor number ", place);
    return place == kAbsent ? absent : values[place];
  };
  std::vector<Tensor> outputs;
  for (const Step& step : steps) {
    const PackedSettings& s = step.settings;
    const OptionalTensor &input = at(step.input), &weight = at(step.weight), &bias = at(step.bias);
    require(input && weight, "program has a step with no input or no weight");
    Call call(*input, *weight, bias, s.arguments());
    set_up_floats(call.problem, *input, *weight, bias, s.activation, s.alpha, s.beta);
    set_up_neighbours(call.problem, *input, at(step.scale), step.input_activation, step.input_alpha,
                      step.input_beta);
    Tensor result = call.run(make_request(call.problem.input.dtype, s.algorithm, s.fast_math),
                             at(step.snapshot),
                             {step.channels_innermost && !s.channels_last, at(step.residual),
                              step.is_output ? nullptr : &arena});
    if (step.is_output) outputs.push_back(result);
    values.emplace_back(std::move(result));
    for (Index place = given; place < std::ssize(values); ++place) {
      if (last_reader[place] == &step) arena.give_back(at(place)->const_data_ptr());
    }
  }
  return outputs;
}

}  // namespace

std::vector<Tensor> conv_chain(std::vector<Tensor> tensors, std::string program) {
  thread_local Arena arena;
  const std::unique_ptr<Arena, void (*)(Arena*)> reset(&arena,
                                                       [](Arena* a) { a->reset(kKeptArenaBytes); });
  return run(parse(program),
             {std::make_move_iterator(tensors.begin()), std::make_move_iterator(tensors.end())},
             arena);
}

}  // namespace im2col
