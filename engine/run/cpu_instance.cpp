// Gives the CPU evaluator its inputs, weights and KV cache.
#include "engine/run/cpu_instance.h"

#include <algorithm>

#include "engine/weights/weights.h"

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

LeafSource CpuInstance::leaves(const Tensors& inputs, const Bindings& sizes) {
  return [&](const Node& node) {
    if (node.op == Op::input) return inputs.at(node.name);
    if (node.op == Op::weight) return weights_(node);
    if (!states_.contains(node.name)) {
      states_.emplace(node.name, Tensor::zeros(node.type.dtype, evaluate(node.shape(), sizes)));
    }
    return states_.at(node.name);
  };
}

Tensors CpuInstance::forward(Role role, const Tensors& inputs, const Bindings& sizes) {
  if (role == Role::forward) return evaluate(graphs_->forward, sizes, leaves(inputs, sizes));
  constexpr int kTokenAxis = 1;
  return evaluate_in_slices(graphs_->score.value(), sizes, leaves(inputs, sizes), kTokenAxis);
}

Tensor CpuInstance::evaluate_step(const Tensors& inputs, int64_t longest) {
  const std::vector<int64_t>& ids = inputs.at(step::kIds).shape;
  const Bindings sizes = {
      {step::kBatch, ids[0]}, {step::kTokens, ids[1]}, {step::kContext, longest + ids[1]}};
  return convert(evaluate(graphs_->step.value(), sizes, leaves(inputs, sizes)).at(step::kLogits),
                 DType::f32);
}

Tensor CpuInstance::step(const Tensor& ids, int64_t length) {
  return evaluate_step(step_inputs(ids, length), length);
}

Tensor CpuInstance::step_rows(const Tensor& ids, std::span<const BatchRow> rows, bool are_cached) {
  const Tensors inputs = step_inputs(ids, 0);
  auto* lengths = inputs.at(step::kLengths).as<int32_t>();
  for (size_t i = 0; i < rows.size(); ++i) {
    inputs.at(step::kSlots).as<int32_t>()[i] = rows[i].slot;
    if (are_cached) lengths[i] = static_cast<int32_t>(rows[i].text.size() - 1);
  }
  return evaluate_step(inputs, *std::max_element(lengths, lengths + rows.size()));
}

void CpuInstance::start_rows(std::span<const BatchRow> rows) {
  if (!graphs_->step) return;
  const int64_t width = least_width(rows);
  step_rows(make_ids(padded_prompts(rows, width), {std::ssize(rows), width}), rows, false);
}

std::vector<Token> CpuInstance::advance_rows(std::span<const BatchRow> rows, int64_t most_steps) {
  if (!graphs_->step) return Instance::advance_rows(rows, most_steps);
  std::vector<int32_t> ids;
  for (const BatchRow& row : rows) ids.push_back(row.text.back());
  const Tensor logits = step_rows(make_ids(ids, {std::ssize(rows), 1}), rows, true);
  const size_t vocabulary = language_model().vocabulary;
  std::vector<Token> tokens;
  for (size_t i = 0; i < rows.size(); ++i) {
    tokens.push_back(choose_token({logits.as<float>() + i * vocabulary, vocabulary}, rows[i].text,
                                  rows[i].sampling));
  }
  return tokens;
}

}  // namespace tinyfuse
