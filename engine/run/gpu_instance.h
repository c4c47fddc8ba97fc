// Declares the Instance that runs a plan's programs on a GPU.
#pragma once

#include <memory>
#include <optional>

#include "engine/run/instance.h"
#include "runtime/stepper.h"

namespace tinyfuse {

// Several may share one loaded plan. Each has its own stream and cache.
class GpuInstance final : public Instance {
 public:
  // `schedule` overrides the plan's decode mode.
  explicit GpuInstance(
      const std::shared_ptr<LoadedPlan>& loaded, Note note = [](const std::string&) {},
      std::optional<DecodeMode> schedule = std::nullopt);

  std::unique_ptr<Instance> another() const override;
  const std::shared_ptr<LoadedPlan>& loaded() const { return executor_.loaded(); }
  const Plan& plan() const { return executor_.plan(); }
  const Gpu& gpu() const { return executor_.device().gpu(); }

  Tensor encode(const TextCall& call, bool is_alone) override;
  int64_t texts_in_a_call() const override;

  // In scoring, the LM head rereads all its rows for each tile of columns, so they should fit in
  // L2.
  int64_t tokens_in_a_step() const override { return 8192; }
  StepCosts step_costs() const override;
  int64_t spare_bytes() const override;
  void grow_cache(const PoolPages& pages) override;
  void clear_page(int32_t page, bool in_window) override;
  void begin_step(const Step& step) override;
  std::vector<Token> next_tokens(bool goes_on) override;
  Tensor last_logits() override;
  std::vector<Token> last_best() override;

 private:
  Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) override;
  Stepper& stepper();

  Executor executor_;
  Note note_;
  DecodeMode schedule_;
  std::optional<Stepper> stepper_;  // made on the first step
  int64_t last_rows_ = 0;
};

}  // namespace tinyfuse
