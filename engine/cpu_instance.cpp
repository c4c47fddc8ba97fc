// Feeding the evaluator its leaves. Weights stay in the mapped file when they have the right type.
#include "engine/cpu_instance.h"

#include "engine/weights.h"

namespace tinyfuse {

CpuInstance::CpuInstance(CpuGraphs graphs, LeafSource weights)
    : CpuInstance(std::make_shared<const CpuGraphs>(std::move(graphs)),
                  remember(std::move(weights))) {}

CpuInstance::CpuInstance(std::shared_ptr<const CpuGraphs> graphs, LeafSource remembered)
    : Instance(graphs->inputs, graphs->forward.requirements, graphs->language_model),
      graphs_(std::move(graphs)),
      weights_(std::move(remembered)) {}

std::unique_ptr<Instance> CpuInstance::another() const {
  return std::unique_ptr<Instance>(new CpuInstance(graphs_, weights_));
}

Tensors CpuInstance::evaluate_with(const Graph& graph, const Tensors& inputs,
                                   const Bindings& sizes) {
  return evaluate(graph, sizes, [&](const Node& node) {
    if (node.op == Op::input) return inputs.at(node.name);
    if (node.op == Op::weight) return weights_(node);
    if (!states_.contains(node.name)) {
      states_.emplace(node.name, Tensor::zeros(node.type.dtype, evaluate(node.shape(), sizes)));
    }
    return states_.at(node.name);
  });
}

Tensors CpuInstance::forward(Role role, const Tensors& inputs, const Bindings& sizes) {
  return evaluate_with(role == Role::score ? graphs_->score.value() : graphs_->forward, inputs,
                       sizes);
}

Tensor CpuInstance::step(const Tensor& ids, int64_t length) {
  const Bindings sizes = {{step::kBatch, ids.shape[0]},
                          {step::kTokens, ids.shape[1]},
                          {step::kContext, length + ids.shape[1]}};
  const Tensors outputs = evaluate_with(graphs_->step.value(), step_inputs(ids, length), sizes);
  return convert(outputs.at(step::kLogits), DType::f32);
}

}  // namespace tinyfuse
