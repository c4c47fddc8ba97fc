// Gives the CPU evaluator its inputs, weights and KV cache.
#include "engine/run/cpu_instance.h"

#include <unistd.h>

#include <cstring>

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

LeafSource CpuInstance::leaves(const Tensors& inputs) {
  return [&](const Node& node) {
    if (node.op == Op::input) return inputs.at(node.name);
    if (node.op == Op::weight) return weights_(node);
    return states_.at(node.name);
  };
}

int64_t CpuInstance::spare_bytes() const {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2 -
         pool_pages_ * language_model().page_bytes;
}

void CpuInstance::grow_cache(int64_t pages) {
  if (!graphs_->step || pages <= pool_pages_) return;
  for (const NodeId id : nodes_of(*graphs_->step, Op::state)) {
    const Node& node = (*graphs_->step)[id];
    const Tensor larger =
        Tensor::zeros(node.type.dtype, evaluate(node.shape(), {{step::kPoolPages, pages}}));
    if (const auto held = states_.find(node.name); held != states_.end())
      std::memcpy(larger.data.get(), held->second.data.get(), held->second.bytes());
    states_[node.name] = larger;
  }
  pool_pages_ = pages;
}

void CpuInstance::clear_page(int32_t page) {
  for (const auto& [name, state] : states_) {
    const size_t bytes = state.bytes() / state.shape[0];
    std::memset(state.data.get() + page * bytes, 0, bytes);
  }
}

Tensors CpuInstance::forward(Role role, const Tensors& inputs, const Bindings& sizes) {
  if (role == Role::forward) return evaluate(graphs_->forward, sizes, leaves(inputs));
  constexpr int kTokenAxis = 1;
  return evaluate_in_slices(graphs_->score.value(), sizes, leaves(inputs), kTokenAxis);
}

Tensors CpuInstance::compute(const Step& step) {
  if (!graphs_->step) return Instance::compute(step);
  const Bindings sizes = sizes_of(step.rows, pool_pages_);
  const Tensors inputs = step_tensors(step.rows, sizes);
  if (step.role == Role::score) return forward(Role::score, inputs, sizes);
  return evaluate(*graphs_->step, sizes, leaves(inputs));
}

}  // namespace tinyfuse
