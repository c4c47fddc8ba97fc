// Implements Instance on a GPU, through the runtime's Executor and Stepper.
#include "engine/run/gpu_instance.h"

namespace tinyfuse {

GpuInstance::GpuInstance(const std::shared_ptr<LoadedPlan>& loaded, Note note,
                         std::optional<DecodeMode> schedule)
    : Instance(loaded->plan().inputs, loaded->plan().requirements, loaded->plan().language_model),
      executor_(loaded),
      note_(std::move(note)),
      schedule_(schedule.value_or(plan().schedule)) {}

std::unique_ptr<Instance> GpuInstance::another() const {
  return std::make_unique<GpuInstance>(loaded(), note_, schedule_);
}

Tensors GpuInstance::forward(Role role, const Tensors& inputs, const Bindings& sizes) {
  const Selection selection = select_forward(plan(), executor_.complete(sizes), role);
  return executor_.run(plan().programs[selection.program], selection.sizes, inputs);
}

Stepper& GpuInstance::stepper() {
  if (!stepper_) stepper_.emplace(executor_, schedule_, note_);
  return *stepper_;
}

Tensor GpuInstance::step(const Tensor& ids, int64_t length) {
  stepper().step(std::span(ids.as<int32_t>(), ids.count()), ids.shape[0], length);
  return last_logits(ids.shape[0]);
}

Tensor GpuInstance::last_logits(int64_t batch) {
  Tensor logits = Tensor::zeros(DType::f32, {batch, language_model().vocabulary});
  stepper().read_logits(std::span(logits.as<float>(), logits.count()));
  return logits;
}

bool GpuInstance::continue_text(std::span<const int32_t> text, int64_t cached, int64_t count,
                                const Sampling& sampling, const TokenCallback& on_token) {
  if (!has_cache(plan())) return Instance::continue_text(text, cached, count, sampling, on_token);
  return stepper().generate(text, cached, count, sampling, on_token);
}

void GpuInstance::begin_batch(int64_t size) {
  Instance::begin_batch(size);
  if (has_cache(plan())) stepper().begin_batch(size);
}

void GpuInstance::start_rows(std::span<const BatchRow> rows) {
  if (has_cache(plan())) stepper().start_rows(rows);
}

std::vector<Token> GpuInstance::advance_rows(std::span<const BatchRow> rows, int64_t most_steps) {
  return has_cache(plan()) ? stepper().advance_rows(rows, most_steps)
                           : Instance::advance_rows(rows, most_steps);
}

}  // namespace tinyfuse
