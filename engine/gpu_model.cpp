// Steps and generation on a GPU. A step leaves its token where the next one reads its ids, so the
// host only queues launches, or replays of one CUDA graph, and watches the tokens appear in its own
// memory.
#include "engine/gpu_model.h"

#include <algorithm>
#include <cstring>

#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr int32_t kUnwritten = -1;
// Enough to hide a slow callback, and few enough that little is wasted when it stops.
constexpr int64_t kStepsAhead = 4;
constexpr int kPollsPerQuery = 4096;

// A persistent kernel cannot be stopped, so a launch lasts a few milliseconds: long enough to hide
// its start, and too short for anybody to notice.
int64_t steps_in_a_launch(const Program& program) {
  constexpr int64_t kMicroseconds = 4000;
  return std::clamp<int64_t>(kMicroseconds / std::max<int64_t>(program.predicted_microseconds, 1),
                             1, 32);
}

}  // namespace

GpuModel::StepMemory::StepMemory(const Device& device, const LanguageModel& model)
    : logits(device, sizeof(float) * model.max_batch * model.vocabulary, "the logits"),
      history(device, model.max_batch * (model.capacity + 1)) {
  const std::map<std::string, int64_t> words_per_row = {{step::kIds, model.capacity},
                                                        {step::kSlots, 1},
                                                        {step::kLengths, 1},
                                                        {step::kSampling, kSamplingWords}};
  for (const auto& [name, words] : words_per_row) {
    inputs[name] = DeviceMemory(device, sizeof(int32_t) * model.max_batch * words, "the token ids");
    call.inputs[name] = inputs[name].address();
  }
  call.outputs = {{step::kLogits, logits.address()},
                  {step::kNext, call.inputs[step::kIds]},
                  {step::kHistory, history.address()}};
}

GpuModel::GpuModel(const std::shared_ptr<LoadedPlan>& loaded, Note note,
                   std::optional<Schedule> schedule)
    : Model(loaded->plan().inputs, loaded->plan().requirements, loaded->plan().language_model),
      executor_(loaded),
      note_(std::move(note)),
      schedule_(schedule.value_or(plan().schedule)) {}

Tensors GpuModel::forward(Role role, const Tensors& inputs, const Bindings& sizes) {
  const Selection selection = select_forward(plan(), executor_.complete(sizes), role);
  return executor_.run(plan().programs[selection.program], selection.sizes, inputs);
}

GpuModel::StepMemory& GpuModel::memory() {
  if (!memory_) memory_.emplace(executor_.device(), language_model());
  return *memory_;
}

Selection GpuModel::select(int64_t batch, int64_t tokens, int64_t length) const {
  return select_step(plan(), executor_.complete({{step::kBatch, batch}, {step::kTokens, tokens}}),
                     length, schedule_);
}

void GpuModel::upload(const Tensor& ids, int64_t length, const Sampling& sampling) {
  executor_.stream().synchronize();  // has work only if the last call failed
  const int64_t batch = ids.shape[0];
  const Tensor settings = Tensor::zeros(DType::i32, {batch, kSamplingWords});
  for (int64_t row = 0; row < batch; ++row) {
    std::memcpy(settings.as<int32_t>() + row * kSamplingWords, &sampling, sizeof(Sampling));
  }
  uploading_ = step_inputs(ids, length);
  uploading_[step::kSampling] = settings;
  for (const auto& [name, tensor] : uploading_) {
    executor_.stream().upload(memory().call.inputs.at(name), tensor.data.get(), tensor.bytes());
  }
}

const GpuModel::BoundStep& GpuModel::bound_step(const Selection& selection) {
  const bool is_current = bound_ && bound_->epoch == executor_.epoch() &&
                          bound_->selection.program == selection.program &&
                          bound_->selection.sizes == selection.sizes;
  if (is_current) return *bound_;
  const Stream& stream = executor_.stream();
  const Program& program = plan().programs[selection.program];
  BoundProgram bound = executor_.bind(program, selection.sizes, memory().call);
  CudaGraph graph;
  if (program.schedule == Schedule::launches) graph = stream.capture([&] { bound.launch(stream); });
  return bound_.emplace(BoundStep{selection, executor_.epoch(), std::move(bound), graph});
}

// Queues a step, and further ones if that takes no further launch. Says how many.
int64_t GpuModel::enqueue(int64_t batch, int64_t tokens, int64_t length, int64_t most_steps) {
  const Selection selection = select(batch, tokens, length);
  const Program& program = plan().programs[selection.program];
  const Stream& stream = executor_.stream();
  if (program.role != Role::decode) {
    executor_.bind(program, selection.sizes, memory().call).launch(stream);
    return 1;
  }
  if (program.schedule == Schedule::launches) {
    stream.replay(bound_step(selection).graph);
    return 1;
  }
  const int64_t steps = std::min(most_steps, steps_in_a_launch(program));
  try {
    bound_step(selection).program.launch_steps(stream, static_cast<int32_t>(steps));
    return steps;
  } catch (const NotCoResident& refusal) {
    if (schedule_ == Schedule::persistent) fail("{}. Give --schedule launches.", refusal.what());
    note_(fmt::format("decoding with a launch for each stage: {}", refusal.what()));
    schedule_ = Schedule::launches;
    return enqueue(batch, tokens, length);
  }
}

Tensor GpuModel::step(const Tensor& ids, int64_t length) {
  upload(ids, length, {});
  enqueue(ids.shape[0], ids.shape[1], length);
  executor_.finish();
  return last_logits(ids.shape[0]);
}

Tensor GpuModel::last_logits(int64_t batch) {
  const TensorType type = {DType::f32, {batch, language_model().vocabulary}};
  return executor_.read(memory().logits.address(), type, {});
}

// Gives nothing if a kernel has faulted, since the token then means nothing.
std::optional<int32_t> GpuModel::await_token(int64_t position) {
  const SharedWords& history = memory().history;
  for (int64_t polls = 1; history.load(position) == kUnwritten; ++polls) {
    // Asking the driver is slower than looking, but it is how a failed launch comes to light.
    if (polls % kPollsPerQuery == 0 && executor_.stream().is_idle() &&
        history.load(position) == kUnwritten) {
      internal_error("the GPU finished without writing the token at position {}", position);
    }
  }
  return executor_.has_faulted() ? std::nullopt : std::optional(history.load(position));
}

// The prompt's step is queued already, and makes the first token.
bool GpuModel::stream_tokens(int64_t length, int64_t count, const TokenCallback& on_token) {
  int64_t queued = 1;
  for (int64_t made = 0; made < count; ++made) {
    // The first token goes out before a decode step is needed, whose kernel may still be compiling.
    while (made > 0 && queued < std::min(count, made + 1 + kStepsAhead))
      queued += enqueue(1, 1, length + queued - 1, count - queued);
    const std::optional<int32_t> token = await_token(length + made);
    if (!token || !on_token(*token)) return false;
  }
  return true;
}

bool GpuModel::continue_prompt(const Tensor& prompt, int64_t count, const Sampling& sampling,
                               const TokenCallback& on_token) {
  if (!has_cache(plan())) return Model::continue_prompt(prompt, count, sampling, on_token);
  const int64_t length = prompt.count();
  upload(prompt, 0, sampling);
  for (int64_t i = 0; i < count; ++i) memory().history.store(length + i, kUnwritten);
  bool completed = false;
  try {
    enqueue(1, length, 0);
    completed = stream_tokens(length, count, on_token);
  } catch (...) {
    executor_.finish();  // queued steps use this model's memory, which the caller may now free
    throw;
  }
  executor_.finish();
  return completed;
}

}  // namespace tinyfuse
