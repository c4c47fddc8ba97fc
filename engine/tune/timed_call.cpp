// Captures a call for timing. A step advances the rows' lengths: decode goes on, prefill rewinds.
#include "engine/tune/timed_call.h"

#include <algorithm>

#include "engine/load/token_inputs.h"
#include "engine/weights/random.h"

namespace tinyfuse {
namespace {

TimedCall prepare_step(Executor& executor, const Program& program, const Bindings& sizes,
                       Tensors inputs, const CallManner& manner) {
  const int64_t capacity = executor.plan().language_model.value().capacity;
  const int64_t batch = sizes.at(step::kBatch);
  const bool decodes = program.role == Role::decode;
  const int64_t context = manner.context.value_or(capacity);
  const auto positions = static_cast<int>(std::min<int64_t>(kDecodePositions, context));
  const Tensor first_lengths = inputs.at(step::kLengths);
  std::fill_n(first_lengths.as<int32_t>(), batch, decodes ? context - positions : 0);
  add_sampling_inputs(inputs, std::vector(batch, manner.sampling),
                      executor.plan().language_model.value().vocabulary);

  // As in generation, a token goes to host memory and to where the next decode step reads it.
  const SharedWords history(executor.device(), 2 * batch * (capacity + 1));
  CallAddresses addresses = executor.stage(program, sizes, inputs);
  addresses.outputs[step::kHistory] = history.address();
  if (decodes) addresses.outputs[step::kNext] = addresses.inputs.at(step::kIds);
  TimedCall call{program, sizes, executor.bind(program, sizes, addresses), history};
  executor.finish();

  const Stream& stream = executor.stream();
  const cuda::Address lengths = addresses.inputs.at(step::kLengths);
  const bool is_persistent = program.schedule == DecodeMode::persistent;
  if (decodes) (is_persistent ? call.steps : call.replays) = positions;
  if (is_persistent) call.replays = 1;
  call.graph = stream.capture([&] {
    is_persistent ? call.bound.launch_steps(stream, call.steps) : call.bound.launch(stream);
    if (!decodes) stream.zero(lengths, first_lengths.bytes());
  });
  call.rewind = [&stream, lengths, first_lengths] {
    stream.upload(lengths, first_lengths.data.get(), first_lengths.bytes());
  };
  return call;
}

}  // namespace

Tensors seeded_inputs(const Plan& plan, Role role, const Graph& source, const Bindings& sizes) {
  if (!is_step(role)) {
    select_forward(plan, sizes, role);  // for its checks
    Tensors inputs = random_inputs(source, sizes);
    if (role == Role::score) inputs[scoring::kTargets] = random_targets(plan, sizes);
    return inputs;
  }
  const int64_t batch = sizes.at(step::kBatch);
  Tensors inputs =
      step_inputs(random_integers(step::kIds, DType::i32, {batch, sizes.at(step::kTokens)},
                                  plan.language_model.value().vocabulary),
                  0);
  add_sampling_inputs(inputs, std::vector<Sampling>(batch), plan.language_model.value().vocabulary);
  return inputs;
}

TimedCall prepare_call(Executor& executor, const Graph& source, const Selection& selection,
                       const CallManner& manner) {
  const Program& program = executor.plan().programs[selection.program];
  const Bindings sizes = executor.complete(selection.sizes);
  const Tensors inputs = seeded_inputs(executor.plan(), program.role, source, sizes);
  if (is_step(program.role)) return prepare_step(executor, program, sizes, inputs, manner);
  TimedCall call{program, sizes,
                 executor.bind(program, sizes, executor.stage(program, sizes, inputs))};
  executor.finish();
  call.steps = manner.repeats;
  call.graph = executor.stream().capture([&] {
    for (int i = 0; i < manner.repeats; ++i) call.bound.launch(executor.stream());
  });
  return call;
}

}  // namespace tinyfuse
