// A model that runs a plan's programs on a GPU.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/model.h"
#include "ir/select_program.h"
#include "runtime/executor.h"

namespace tinyfuse {

// Several models may share one loaded plan. Each has its own stream and cache.
class GpuModel final : public Model {
 public:
  using Note = std::function<void(const std::string&)>;
  // `schedule` stands in for the plan's own.
  explicit GpuModel(
      const std::shared_ptr<LoadedPlan>& loaded, Note note = [](const std::string&) {},
      std::optional<Schedule> schedule = std::nullopt);

  const Plan& plan() const { return executor_.plan(); }
  const Gpu& gpu() const { return executor_.device().gpu(); }
  // The head reads all its rows again for each tile of columns, so they should stay in L2.
  int64_t tokens_in_a_batch() const override { return 8192; }
  // Those that the latest step of `append` or `generate` sampled from: f32[batch, vocabulary].
  Tensor last_logits(int64_t batch);

 private:
  // What prefill and decode programs read and write, sized for the largest step.
  struct StepMemory {
    StepMemory(const Device& device, const LanguageModel& model);
    std::map<std::string, DeviceMemory> inputs;
    DeviceMemory logits;
    SharedWords history;
    CallAddresses call;
  };

  // A decode step that is ready to repeat.
  struct BoundStep {
    Selection selection;
    int64_t epoch = 0;
    BoundProgram program;
    CudaGraph graph;  // of its launches, unless it is persistent
  };

  Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) override;
  Tensor step(const Tensor& ids, int64_t length) override;
  bool continue_prompt(const Tensor& prompt, int64_t count, const Sampling& sampling,
                       const TokenCallback& on_token) override;

  StepMemory& memory();
  Selection select(int64_t batch, int64_t tokens, int64_t length) const;
  void upload(const Tensor& ids, int64_t length, const Sampling& sampling);
  const BoundStep& bound_step(const Selection& selection);
  int64_t enqueue(int64_t batch, int64_t tokens, int64_t length, int64_t most_steps = 1);
  std::optional<int32_t> await_token(int64_t position);
  bool stream_tokens(int64_t length, int64_t count, const TokenCallback& on_token);

  Executor executor_;
  Note note_;
  Schedule schedule_;
  std::optional<StepMemory> memory_;
  Tensors uploading_;  // kept until the copies have run
  std::optional<BoundStep> bound_;
};

}  // namespace tinyfuse
