// Gives the CPU evaluator its inputs, weights and KV cache.
#include "engine/run/cpu_instance.h"

#include <unistd.h>

#include <cstring>
#include <utility>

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

Tensor CpuInstance::encode(const TextCall& call, bool /*is_alone*/) {
  return evaluate(graphs_->encode.value(), call.sizes, leaves(call.inputs)).at(texts::kResult);
}

// Fitted to SmolLM2 on one core. BLAS repacks a weight for each product of several rows.
StepCosts CpuInstance::step_costs() const {
  return {
      .chained_rows = usual_chained_rows(language_model()), .step = 1, .row = 0.2, .chain = 0.5};
}

int64_t CpuInstance::spare_bytes() const {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2 - pools_.bytes(language_model());
}

void CpuInstance::grow_cache(const PoolPages& pages) {
  PoolPages grown = pools_;
  if (!graphs_->step || !grown.grow_to(pages)) return;
  for (const NodeId id : nodes_of(*graphs_->step, Op::state)) {
    const Node& node = (*graphs_->step)[id];
    const std::vector<int64_t> shape = evaluate(node.shape(), grown.symbols());
    Tensor& state = states_[node.name];
    if (state.data && state.shape[0] >= shape[0]) continue;
    const Tensor held = std::exchange(state, Tensor::zeros(node.type.dtype, shape));
    if (held.data) std::memcpy(state.data.get(), held.data.get(), held.bytes());
  }
  pools_ = grown;
}

void CpuInstance::clear_page(int32_t page, bool in_window) {
  if (!graphs_->step) return;
  const PoolPages one = in_window ? PoolPages{0, 1} : PoolPages{1, 0};
  for (const Node& node : graphs_->step->nodes) {
    if (node.op != Op::state) continue;
    const int64_t bytes = evaluate(byte_count(node.type), one.symbols());
    std::memset(states_.at(node.name).data.get() + page * bytes, 0, bytes);
  }
}

Tensors CpuInstance::forward(Role role, const Tensors& inputs, const Bindings& sizes) {
  if (role == Role::forward) return evaluate(graphs_->forward, sizes, leaves(inputs));
  constexpr int kTokenAxis = 1;
  return evaluate_in_slices(graphs_->score.value(), sizes, leaves(inputs), kTokenAxis);
}

Tensors CpuInstance::compute(const Step& step) {
  if (!graphs_->step) return Instance::compute(step);
  const Bindings sizes = sizes_of(step.rows, pools_);
  const Tensors inputs = step_tensors(step.rows, sizes);
  if (step.role == Role::score) return forward(Role::score, inputs, sizes);
  return evaluate(*graphs_->step, sizes, leaves(inputs));
}

}  // namespace tinyfuse
