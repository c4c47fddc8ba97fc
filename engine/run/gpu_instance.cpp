// Implements Instance on a GPU, through the runtime's Executor and Stepper.
#include "engine/run/gpu_instance.h"

#include <algorithm>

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

Tensor GpuInstance::encode(const TextCall& call, bool is_alone) {
  const int program =
      is_alone ? select_step(plan(), Role::encode, call.sizes).program : program_for_lists(plan());
  return executor_
      .run(plan().programs[program], executor_.complete(call.sizes), call.inputs, is_alone)
      .at(texts::kResult);
}

int64_t GpuInstance::texts_in_a_call() const {
  return plan().programs[program_for_lists(plan())].reason.empty() ? texts::kMostTexts : 1;
}

Stepper& GpuInstance::stepper() {
  if (!stepper_) stepper_.emplace(executor_, schedule_, note_);
  return *stepper_;
}

// In microseconds. A row's cost was fitted to batches of 1 to 8 rows on an H100.
StepCosts GpuInstance::step_costs() const {
  const auto program_for = [&](int64_t rows) -> const Program& {
    const Bindings sizes = {{step::kBatch, rows}};
    return plan().programs[select_step(plan(), Role::decode, sizes, schedule_).program];
  };
  if (std::ranges::count(plan().programs, Role::decode, &Program::role) == 0) return {};
  StepCosts costs{
      .chained_rows = usual_chained_rows(language_model()), .draw = 5, .penalty = 15, .host = 40};
  std::erase_if(costs.chained_rows,
                [&](int64_t rows) { return !chains_rows(plan(), program_for(rows)); });
  const Program& alone = program_for(1);
  if (costs.chained_rows.empty() || alone.predicted_microseconds == 0) return {};
  const CardCosts& card = plan().target.card().costs;
  double attending = 0;
  for (const Launch* attention : attentions_of(plan(), alone))
    attending += static_cast<double>(evaluate(attention->bytes, alone.typical)) / card.launch_bytes;
  const size_t stages = std::max(alone.launches.size(), alone.launches[0].stages.size());
  costs.step = static_cast<double>(alone.predicted_microseconds) - attending;
  costs.row = card.wait_per_row * static_cast<double>(stages) + costs.step / 100;
  costs.cached_token = attending / static_cast<double>(alone.typical.at(step::kContext));
  return costs;
}

// Steps need memory too, and so may other programs. On a crowded card the pool gets half of the
// rest.
int64_t GpuInstance::spare_bytes() const {
  constexpr int64_t kLeastLeft = int64_t{2} << 30;
  const auto free = static_cast<int64_t>(executor_.device().free_bytes());
  const int64_t left = std::max(static_cast<int64_t>(gpu().memory_bytes / 10), kLeastLeft);
  const int64_t held = stepper_ ? stepper_->pools().bytes(language_model()) : 0;
  return free - std::min(left, (free + held) / 2);
}

void GpuInstance::grow_cache(const PoolPages& pages) {
  if (has_cache(plan())) stepper().grow_cache(pages);
}

void GpuInstance::clear_page(int32_t page, bool in_window) {
  if (has_cache(plan())) stepper().clear_page(page, in_window);
}

void GpuInstance::begin_step(const Step& step) {
  last_rows_ = std::ssize(step.rows);
  has_cache(plan()) ? stepper().begin_step(step) : Instance::begin_step(step);
}

std::vector<Token> GpuInstance::next_tokens(bool goes_on) {
  return has_cache(plan()) ? stepper().next_tokens(goes_on) : Instance::next_tokens(goes_on);
}

std::vector<Token> GpuInstance::last_best() {
  return has_cache(plan()) ? stepper().last_best() : Instance::last_best();
}

Tensor GpuInstance::last_logits() {
  if (!has_cache(plan())) return Instance::last_logits();
  Tensor logits = Tensor::zeros(DType::f32, {last_rows_, language_model().vocabulary});
  stepper().read_logits(std::span(logits.as<float>(), logits.count()));
  return logits;
}

}  // namespace tinyfuse
