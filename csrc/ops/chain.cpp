#include "ops/chain.h"

#include <bit>
#include <charconv>
#include <utility>

#include "engine/bands.h"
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

class Chain {
 public:
  Chain(const std::vector<Step>& steps, std::vector<OptionalTensor> tensors, Arena& arena)
      : steps_(steps),
        values_(std::move(tensors)),
        given_(std::ssize(values_)),
        arena_(arena),
        uses_(steps.size()) {
    for (const Step& step : steps)
      for_each_result_read(step, [&](Index result) { ++uses_[result]; });
  }

  std::vector<Tensor> run() {
    std::vector<Tensor> outputs;
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      Prepared prepared = prepare(step);
      if (step.is_output) outputs.push_back(prepared.output);
      values_.emplace_back(std::move(prepared.output));
      if (!waiting_.empty() && !suits_bands(prepared.convolution, threads_)) run_waiting();
      waiting_.push_back(std::move(prepared.convolution));
      const bool feeds_next_alone = !step.is_output && uses_[i] == 1 && i + 1 < steps_.size() &&
                                    steps_[i + 1].input == std::ssize(values_) - 1;
      if (!feeds_next_alone || !passes_bands_on(waiting_.back(), threads_)) run_waiting();
    }
    return outputs;
  }

 private:
  template <class Body>
  void for_each_result_read(const Step& step, Body body) const {
    for (Index place :
         {step.input, step.weight, step.bias, step.scale, step.residual, step.snapshot}) {
      if (place >= given_ && place - given_ < std::ssize(steps_)) body(place - given_);
    }
  }

  const OptionalTensor& at(Index place) const {
    static const OptionalTensor absent;
    require(place >= kAbsent && place < std::ssize(values_), "program has no tensor number ",
            place);
    return place == kAbsent ? absent : values_[place];
  }

  Prepared prepare(const Step& step) const {
    const PackedSettings& s = step.settings;
    const OptionalTensor &input = at(step.input), &weight = at(step.weight), &bias = at(step.bias);
    require(input && weight, "program has a step with no input or no weight");
    Call call(*input, *weight, bias, s.arguments());
    set_up_floats(call.problem, *input, *weight, bias, s.activation, s.alpha, s.beta);
    set_up_neighbours(call.problem, *input, at(step.scale), step.input_activation, step.input_alpha,
                      step.input_beta);
    return call.prepare(make_request(call.problem.input.dtype, s.algorithm, s.fast_math),
                        at(step.snapshot),
                        {step.channels_innermost && !s.channels_last, at(step.residual),
                         step.is_output ? nullptr : &arena_});
  }

  void run_waiting() {
    waiting_.size() == 1 ? run_whole(waiting_[0], threads_, torch_pool)
                         : run_in_bands(waiting_, threads_, torch_pool);
    for (; !waiting_.empty(); waiting_.pop_back()) {
      for_each_result_read(steps_[done_++], [&](Index result) {
        if (--uses_[result] == 0) arena_.give_back(at(given_ + result)->const_data_ptr());
      });
    }
  }

  const std::vector<Step>& steps_;
  std::vector<OptionalTensor> values_;
  Index given_;
  Arena& arena_;
  std::vector<Index> uses_;           // that each step's result has left
  std::vector<Convolution> waiting_;  // to run together, in bands
  Index done_ = 0;
  Index threads_ = thread_count();
};

}  // namespace

std::vector<Tensor> conv_chain(std::vector<Tensor> tensors, std::string program) {
  thread_local Arena arena;
  const std::unique_ptr<Arena, void (*)(Arena*)> reset(&arena,
                                                       [](Arena* a) { a->reset(kKeptArenaBytes); });
  return Chain(parse(program),
               {std::make_move_iterator(tensors.begin()), std::make_move_iterator(tensors.end())},
               arena)
      .run();
}

}  // namespace im2col
