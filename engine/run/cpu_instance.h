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
  int64_t tokens_in_a_batch() const override { return 1024; }

  void start_rows(std::span<const BatchRow> rows) override;
  std::vector<Token> advance_rows(std::span<const BatchRow> rows, int64_t most_steps) override;

 private:
  CpuInstance(std::shared_ptr<const CpuGraphs> graphs, LeafSource remembered);
  Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) override;
  Tensor step(const Tensor& ids, int64_t length) override;
  Tensor step_rows(const Tensor& ids, std::span<const BatchRow> rows, bool are_cached);
  Tensor evaluate_step(const Tensors& inputs, int64_t longest);
  LeafSource leaves(const Tensors& inputs, const Bindings& sizes);  // the result refers to both

  std::shared_ptr<const CpuGraphs> graphs_;
  LeafSource weights_;
  Tensors states_;
};

}  // namespace tinyfuse
