// Captures a call for timing. A decode step advances its rows' lengths, so each sample rewinds.
#include "engine/tune/timed_call.h"

#include <algorithm>

#include "engine/tune/seeded_step.h"
#include "engine/weights/random.h"
#include "ir/plan/texts.h"

namespace tinyfuse {
namespace {

TimedCall prepare_step(Executor& executor, const Program& program, const Bindings& sizes,
                       const CallManner& manner) {
  const int64_t batch = sizes.at(step::kBatch);
  const bool decodes = program.role == Role::decode;
  const int64_t context = manner.context.value_or(sizes.at(step::kContext));
  const auto positions = static_cast<int>(std::min<int64_t>(kDecodePositions, context));
  std::vector<SeededRow> rows = even_rows(program.role, sizes, context - positions);
  for (SeededRow& row : rows) row.sampling = manner.sampling;
  const Tensors inputs = seeded_step(executor.plan(), rows, sizes);
  const Tensor first_lengths = inputs.at(step::kLengths);

  // As in generation, a token goes to host memory and to where the next decode step reads it.
  const SharedWords history(executor.device(), 2 * batch * step::kMostRepeats);
  CallAddresses addresses = executor.stage(program, sizes, inputs);
  addresses.outputs[step::kHistory] = history.address();
  if (decodes) addresses.outputs[step::kNext] = addresses.inputs.at(step::kIds);
  TimedCall call{program, sizes, executor.bind(program, sizes, addresses), history};
  executor.finish();

  const Stream& stream = executor.stream();
  const bool is_persistent = program.schedule == DecodeMode::persistent;
  if (decodes) (is_persistent ? call.steps : call.replays) = positions;
  if (is_persistent) call.replays = 1;
  call.graph = stream.capture([&] {
    is_persistent ? call.bound.launch_steps(stream, call.steps) : call.bound.launch(stream);
  });
  if (!decodes) return call;
  const cuda::Address lengths = addresses.inputs.at(step::kLengths);
  call.rewind = [&stream, lengths, first_lengths] {
    stream.upload(lengths, first_lengths.data.get(), first_lengths.bytes());
  };
  return call;
}

}  // namespace

Tensors seeded_inputs(const Plan& plan, Role role, const Graph& source, const Bindings& sizes) {
  if (is_step(plan, role)) return seeded_step(plan, even_rows(role, sizes, 0), sizes);
  if (role == Role::encode) return pack_texts(random_texts(source, sizes, true)).inputs;
  select_forward(plan, sizes, role);  // for its checks
  Tensors inputs = random_inputs(source, sizes);
  if (role == Role::score) inputs[step::kTargets] = random_targets(plan, sizes);
  return inputs;
}

TimedCall prepare_call(Executor& executor, const Graph& source, const Selection& selection,
                       const CallManner& manner) {
  const Program& program = executor.plan().programs[selection.program];
  const Bindings sizes = executor.complete(selection.sizes);
  if (samples(program.role)) return prepare_step(executor, program, sizes, manner);
  const Tensors inputs = seeded_inputs(executor.plan(), program.role, source, sizes);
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
