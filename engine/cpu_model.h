// A model that runs on the CPU evaluator.
#pragma once

#include "engine/model.h"
#include "ir/evaluate.h"
#include "passes/compile.h"

namespace tinyfuse {

class CpuModel final : public Model {
 public:
  CpuModel(CpuGraphs graphs, LeafSource weights);

  int64_t tokens_in_a_batch() const override { return 1024; }  // their logits are all held

 private:
  Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) override;
  Tensor step(const Tensor& ids, int64_t length) override;
  Tensors evaluate_with(const Graph& graph, const Tensors& inputs, const Bindings& sizes);

  CpuGraphs graphs_;
  LeafSource weights_;
  Tensors states_;
};

}  // namespace tinyfuse
