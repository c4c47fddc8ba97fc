// Declares the Instance that runs on the CPU evaluator.
#pragma once

#include "engine/run/instance.h"
#include "ir/eval/evaluate.h"
#include "passes/compile.h"

namespace tinyfuse {

class CpuInstance final : public Instance {
 public:
  CpuInstance(CpuGraphs graphs, LeafSource weights);

  std::unique_ptr<Instance> another() const override;
  Tensor encode(const TextCall& call, bool is_alone) override;
  int64_t texts_in_a_call() const override { return graphs_->packs_texts ? texts::kMostTexts : 1; }
  int64_t tokens_in_a_step() const override { return 1024; }
  StepCosts step_costs() const override;
  int64_t spare_bytes() const override;
  void grow_cache(const PoolPages& pages) override;
  void clear_page(int32_t page, bool in_window) override;

 private:
  CpuInstance(std::shared_ptr<const CpuGraphs> graphs, LeafSource remembered);
  Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) override;
  Tensors compute(const Step& step) override;
  LeafSource leaves(const Tensors& inputs);  // the result refers to them

  std::shared_ptr<const CpuGraphs> graphs_;
  LeafSource weights_;
  Tensors states_;
  PoolPages pools_;
};

}  // namespace tinyfuse
