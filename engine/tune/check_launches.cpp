// Steps through a program beside the CPU evaluator, and compares what each launch writes.
#include "engine/tune/check_launches.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "engine/weights/random.h"
#include "engine/weights/weights.h"
#include "ir/eval/compare.h"
#include "ir/sampling.h"
#include "passes/fusion/f32_parts.h"
#include "passes/lower/split_reductions.h"
#include "runtime/executor.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

Tensor initial_state(const std::string& name, const TensorType& type, const Bindings& sizes) {
  return random_floats(name, type.dtype, evaluate(type.shape, sizes), 0, 1);
}

// A step writes a few rows of a cache, and the rest would hide an error in them.
Difference compare_changes(const Tensor& actual, const Tensor& expected, const Tensor& before) {
  const Tensor actual_changes = Tensor::zeros(before.dtype, before.shape);
  const Tensor expected_changes = Tensor::zeros(before.dtype, before.shape);
  const size_t size = size_of(before.dtype);
  for (size_t at = 0, end = before.bytes(); at < end; at += size) {
    const auto is_changed = [&](const Tensor& after) {
      return std::memcmp(after.data.get() + at, before.data.get() + at, size) != 0;
    };
    if (!is_changed(actual) && !is_changed(expected)) continue;
    std::memcpy(actual_changes.data.get() + at, actual.data.get() + at, size);
    std::memcpy(expected_changes.data.get() + at, expected.data.get() + at, size);
  }
  return compare(actual_changes, expected_changes);
}

// The tokens that the host samples from the GPU's own logits.
Tensor expected_tokens(const Tensor& logits, const Tensors& inputs) {
  const int64_t batch = logits.shape.front();
  const int64_t vocabulary = logits.shape.back();
  Tensor tokens = Tensor::zeros(DType::i32, {batch});
  for (int64_t row = 0; row < batch; ++row) {
    Sampling sampling;
    std::memcpy(static_cast<void*>(&sampling),
                inputs.at(step::kSampling).as<int32_t>() + row * kSamplingWords, sizeof(Sampling));
    const int64_t position = inputs.at(step::kKeptLengths).as<int32_t>()[row] + 1;
    const std::span<const float> values(logits.as<float>() + row * vocabulary, vocabulary);
    const std::span seen(inputs.at(step::kSeen).as<uint8_t>() + row * vocabulary, vocabulary);
    tokens.as<int32_t>()[row] = sample_token(penalise(values, seen, sampling.repetition_penalty),
                                             sampling, static_cast<int32_t>(position));
  }
  return tokens;
}

// The payloads of an exchanged buffer's words.
Tensor read_buffer(const Executor& executor, cuda::Address address, const Buffer& buffer,
                   const TensorType& type, const Bindings& sizes) {
  if (buffer.storage != Storage::exchange) return executor.read(address, type, sizes);
  Tensor values = Tensor::zeros(type.dtype, evaluate(type.shape, sizes));
  const Tensor words = executor.read(address, {DType::i64, {values.count() / buffer.per_word}}, {});
  const size_t payload = size_t{1} * size_of(type.dtype) * buffer.per_word;
  for (int64_t i = 0; i < words.count(); ++i)
    std::memcpy(values.data.get() + i * payload, words.as<int64_t>() + i, payload);
  return values;
}

}  // namespace

DType narrowest_float(const Graph& graph) {
  DType narrowest = DType::f32;
  for (const Node& node : graph.nodes) {
    if (node.type.dtype == DType::f8) return DType::bf16;  // a rounding that turns moves it far
    if (is_half(node.type.dtype) && !is_f32_split(node) && narrowest != DType::bf16)
      narrowest = node.type.dtype;
  }
  return narrowest;
}

double launch_bound(DType narrowest) {
  if (narrowest == DType::f32) return 5e-5;
  return narrowest == DType::f16 ? 4e-3 : 3e-2;
}

double check_launches(const std::shared_ptr<LoadedPlan>& loaded, const Selection& selection,
                      const Graph& graph, const Tensors& inputs, const LeafSource& weights) {
  const Plan& plan = loaded->plan();
  const Program& program = plan.programs[selection.program];
  const Bindings& sizes = selection.sizes;
  Executor executor(loaded);
  const CallAddresses call = executor.stage(program, sizes, inputs);
  const BoundProgram bound = executor.bind(program, sizes, call);
  for (int i = 0; i < program.buffers.size(); ++i) {
    const Buffer& buffer = program.buffers[i];
    if (buffer.storage != Storage::state) continue;
    const Tensor state = initial_state(buffer.name, buffer.type, sizes);
    executor.stream().upload(bound.address(i), state.data.get(), state.bytes());
    executor.stream().synchronize();
  }
  const LeafSource prepared = remember(
      [&](const Node& node) { return prepare_weight(plan.weights, {weights}, node.name); });
  const LeafSource leaves = [&](const Node& node) {
    if (node.op == Op::input) return inputs.at(node.name);
    return node.op == Op::weight ? prepared(node) : initial_state(node.name, node.type, sizes);
  };

  const double limit = launch_bound(narrowest_float(graph));
  double worst = 0;
  std::map<NodeId, Tensor> known;
  std::set<int> begun;  // the buffers of scatters, once they hold their tables
  // A persistent kernel keeps all that its stages write, so they can be judged after one launch.
  const bool is_staged = program.schedule == DecodeMode::persistent;
  const std::vector<Launch>& launches = is_staged ? program.launches[0].stages : program.launches;
  const std::vector<KernelCode>& kernels =
      is_staged ? plan.kernels[program.launches[0].kernel].bodies : plan.kernels;
  for (size_t index = 0; index < launches.size(); ++index) {
    const Launch& launch = launches[index];
    const std::string place = fmt::format("{} {} ({}), kernel {}", is_staged ? "stage" : "launch",
                                          index + 1, launch.name, kernels[launch.kernel].name);
    const auto judge = [&](const std::string& name, const Difference& difference) {
      if (!(difference.error <= limit)) {
        fail("{}: \"{}\" differs from the CPU's by {:.3g}, and the bound is {:g}: {}", place, name,
             difference.error, limit, difference.description);
      }
      worst = std::max(worst, difference.error);
    };
    std::vector<int> written;
    std::vector<NodeId> nodes;
    for (const int buffer : launch.writes) {
      const Buffer& held = program.buffers[buffer];
      if (held.node < 0 || held.storage == Storage::input) continue;
      if (graph[held.node].op == Op::scatter && begun.insert(buffer).second) continue;
      written.push_back(buffer);
      nodes.push_back(held.node);
    }
    // The CPU goes first, since it can name the node when an input is out of range.
    const std::vector<Tensor> expected = evaluate_nodes(graph, sizes, leaves, nodes, known);
    with_error_context(place, [&] {
      if (!is_staged || index == 0) bound.launch_one(executor.stream(), index);
      executor.finish();
    });
    for (size_t i = 0; i < written.size(); ++i) {
      const Buffer& buffer = program.buffers[written[i]];
      const Tensor actual =
          read_buffer(executor, bound.address(written[i]), buffer, graph[buffer.node].type, sizes);
      known[buffer.node] = actual;
      // It may count in steps far finer than the rounding of its terms, or be that rounding, so
      // its readers are judged.
      if (graph[buffer.node].combines || graph[buffer.node].remark == kResidueRemark) continue;
      judge(buffer.name, buffer.storage == Storage::state
                             ? compare_changes(actual, expected[i],
                                               initial_state(buffer.name, buffer.type, sizes))
                             : compare(actual, expected[i]));
    }
    if (samples(program.role) && index + 1 == launches.size()) {
      const int64_t batch = sizes.at(step::kBatch);
      const TensorType rows = {DType::f32, {batch, plan.language_model.value().vocabulary}};
      const Tensor logits = executor.read(call.outputs.at(step::kLogits), rows, {});
      const Tensor tokens = executor.read(call.outputs.at(step::kNext), {DType::i32, {batch}}, {});
      judge("the sampled token", compare(tokens, expected_tokens(logits, inputs)));
    }
  }
  return worst;
}

}  // namespace tinyfuse
