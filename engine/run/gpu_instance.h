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
  // The LM head rereads all its rows for each tile of columns, so they should fit in L2.
  int64_t tokens_in_a_batch() const override { return 8192; }
  // The logits of the latest step of `append` or `generate`: f32[batch, vocabulary].
  Tensor last_logits(int64_t batch);

  void begin_batch(int64_t size) override;
  void start_rows(std::span<const BatchRow> rows) override;
  std::vector<Token> advance_rows(std::span<const BatchRow> rows, int64_t most_steps) override;

 private:
  Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) override;
  Tensor step(const Tensor& ids, int64_t length) override;
  bool continue_text(std::span<const int32_t> text, int64_t cached, int64_t count,
                     const Sampling& sampling, const TokenCallback& on_token) override;
  Stepper& stepper();

  Executor executor_;
  Note note_;
  DecodeMode schedule_;
  std::optional<Stepper> stepper_;  // made on the first step
};

}  // namespace tinyfuse
