// Verifies a loaded plan. Sizes that vary are left to each call, which notices an overflow.
#include "ir/plan/plan_verify.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/plan/select_program.h"
#include "ir/plan/texts.h"
#include "support/error.h"
#include "support/json.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// Of a size or an offset in elements. Sums of a few, and their bytes, then fit in 64 bits.
constexpr double kLargest = 0x1p52;

using Types = std::map<std::string, TensorType>;

void check_index(int index, size_t count, std::string_view what) {
  if (index < 0 || index >= count) fail("there is no {} {}.", what, index);
}

// Bounds every number that is met on the way to the size's value.
double magnitude(const Size& size) {
  double sum = 0;
  for (const Size::Term& term : size.terms()) {
    double product = std::abs(static_cast<double>(term.coefficient));
    for (const auto& atom : term.factors) {
      product *= atom->is_variable()
                     ? std::max(static_cast<double>(atom->range.max), 1.0)
                     : std::max({magnitude(atom->left), magnitude(atom->right), 1.0});
    }
    sum += product;
  }
  return sum;
}

// The evaluator checks where a map leads, provided that working it out does not overflow.
void check_weight_node(const Graph& graph, const Node& node) {
  if (node.op == Op::input || node.op == Op::state || node.op == Op::cache_write)
    fail("work on weights has no {}.", name_of(node.op));
  double elements = 1;
  for (const Size& extent : node.shape()) {
    elements *= std::max(magnitude(extent), 1.0);
    if (extent.constant() < 0 || elements > kLargest) fail("its shape is out of range.");
  }
  const bool has_positions = node.op == Op::gather || node.op == Op::scatter;
  const bool reads = node.op == Op::view || has_positions;
  double stride = 1;
  for (size_t axis = node.map.size(); axis-- > 0;) {
    if (magnitude(node.map[axis]) * stride > kLargest) fail("its map is out of range.");
    if (reads) stride *= std::max(magnitude(graph[node.inputs[0]].shape()[axis]), 1.0);
  }
  if (!has_positions) return;
  for (const int axis : node.axes) {
    if (node.map[axis] != 0 || std::ranges::count(node.axes, axis) > 1)
      fail("it has two positions along axis {}.", axis);
  }
}

Types check_weights(const Graph& graph) {
  try {
    verify(graph);
  } catch (const InternalError& error) {
    fail("{}.", error.what());
  }
  for (const Node& node : graph.nodes)
    with_error_context("node " + in_quotes(node.name), [&] { check_weight_node(graph, node); });
  Types made;
  for (const Output& output : graph.outputs) {
    if (!made.emplace(output.name, graph[output.node].type).second)
      fail("it makes {} twice.", in_quotes(output.name));
  }
  return made;
}

void check_language_model(const LanguageModel& model, const std::vector<Declared>& inputs) {
  if (inputs.size() != 1 || inputs[0].name != model.input || inputs[0].type.rank() != 2)
    fail("its input is not the plan's one matrix of ids.");
  const auto [least, most] = std::minmax({model.vocabulary, model.capacity, model.max_batch});
  if (least < 1 || most > INT32_MAX || static_cast<double>(most * model.max_batch) > kLargest)
    fail("its sizes are out of range.");
  const auto [fewest, largest] = std::minmax(model.page_bytes, model.max_pages);
  if (fewest < 0 || largest > kLargestSize || model.max_pages > INT32_MAX)
    fail("its pages are out of range.");
  if (std::min(model.window, model.window_page_bytes) < 0 || model.window > model.capacity ||
      model.window_page_bytes > model.page_bytes)
    fail("its window is out of range.");
}

Types buffers_in(const Program& program, Storage storage) {
  Types types;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.storage == storage && !types.emplace(buffer.name, buffer.type).second)
      fail("it has {} twice.", in_quotes(buffer.name));
  }
  return types;
}

void check_among(const Types& used, const Types& offered) {
  for (const auto& [name, type] : used) {
    if (const auto found = offered.find(name); found == offered.end() || found->second != type)
      fail("there is no {} of type {}.", in_quotes(name), to_string(type));
  }
}

// A stepper gives device memory of its own, so only the names matter to the host.
void check_step(const Plan& plan, const Program& program) {
  using namespace step;
  std::map<Storage, std::set<std::string>> given = {
      {Storage::input, {kSeen}},
      {Storage::output,
       {kLogits, kPenalised, kNext, kHistory, kLogprob, kGreedy, kBest, kBestLogprob}}};
  for (const StepInput& input : step_inputs()) {
    if (input.is_for_decode || program.role != Role::decode)
      given[Storage::input].insert(input.name);
  }
  const bool has_window = plan.language_model && plan.language_model->window > 0;
  for (const StepInput& input : step_inputs()) {
    if (input.is_for_window && !has_window) given[Storage::input].erase(input.name);
  }
  const bool scores = program.role == Role::score;
  if (scores) given[Storage::input].erase(kSeen);
  const std::set<std::string> of_sampling = {kLogits, kPenalised, kNext, kHistory};
  std::erase_if(given[Storage::output],
                [&](const std::string& name) { return of_sampling.contains(name) == scores; });
  for (const Buffer& buffer : program.buffers) {
    if (given.contains(buffer.storage) && !given.at(buffer.storage).contains(buffer.name))
      fail("a step has no {} {}.", name_of(buffer.storage), in_quotes(buffer.name));
  }
}

void check_texts(const Program& program) {
  const Types outputs = buffers_in(program, Storage::output);
  if (outputs.size() != 1 || !outputs.contains(texts::kResult) ||
      outputs.at(texts::kResult).dtype != DType::f32)
    fail("its one output must be {}, in f32.", in_quotes(texts::kResult));
}

// The host copies these buffers in and out, and reads a language model's results.
void check_call(const Plan& plan, const Program& program, const Types& declared) {
  Types inputs = buffers_in(program, Storage::input);
  const Types outputs = buffers_in(program, Storage::output);
  if (program.role == Role::score) {
    if (!plan.language_model) fail("only a language model scores.");
    const Shape targets = {plan.inputs[0].type.shape[0], Size::symbol(step::kScored)};
    check_among({{step::kTargets, {DType::i32, {element_count(targets)}}}}, inputs);
    inputs.erase(step::kTargets);
    check_among({{step::kLogprob, {DType::f32, targets}},
                 {step::kGreedy, {DType::boolean, targets}},
                 {step::kBest, {DType::i32, targets}},
                 {step::kBestLogprob, {DType::f32, targets}}},
                outputs);
  } else if (plan.language_model) {
    Shape logits = plan.inputs[0].type.shape;
    logits.emplace_back(plan.language_model->vocabulary);
    if (!outputs.contains(step::kLogits) || outputs.at(step::kLogits).shape != logits)
      fail("it has no logits of shape {}.", to_string(logits));
  }
  check_among(inputs, declared);
}

void check_launch(const Launch& launch, const Program& program,
                  const std::vector<KernelCode>& kernels) {
  const auto check_buffer = [&](int buffer) {
    check_index(buffer, program.buffers.size(), "buffer");
  };
  check_index(launch.kernel, kernels.size(), "kernel");
  for (const Launch& stage : launch.stages)
    check_launch(stage, program, kernels[launch.kernel].bodies);
  std::ranges::for_each(launch.writes, check_buffer);
  for (const Argument& argument : launch.arguments) {
    if (const auto* plain = std::get_if<BufferArgument>(&argument)) check_buffer(plain->buffer);
    if (const auto* map = std::get_if<TensorMapArgument>(&argument)) {
      constexpr size_t kMaxAxes = 5;  // of a TMA descriptor
      check_buffer(map->buffer);
      const size_t rank = map->extents.size();
      if (rank > kMaxAxes || map->box.size() != rank || map->byte_strides.size() + 1 != rank)
        fail("the extents, strides and box of a tensor map do not agree.");
      if (program.schedule == DecodeMode::persistent) fail("a stage takes no tensor map.");
    }
  }
}

void check_program(const Plan& plan, const Program& program, const Types& inputs,
                   const Types& weights) {
  const bool is_one_step = program.role == Role::decode && program.launches.size() == 1;
  if (program.schedule != DecodeMode::launches &&
      (program.schedule != DecodeMode::persistent || !is_one_step))
    fail("it cannot have that schedule.");
  is_step(plan, program.role)    ? check_step(plan, program)
  : program.role == Role::encode ? check_texts(program)
                                 : check_call(plan, program, inputs);
  for (const Buffer& buffer : program.buffers) {
    if (buffer.storage == Storage::weight) check_among({{buffer.name, buffer.type}}, weights);
  }
  for (const Launch& launch : program.launches) {
    with_error_context("launch " + in_quotes(launch.name),
                       [&] { check_launch(launch, program, plan.kernels); });
  }
}

}  // namespace

void verify_weights(const Graph& work) { check_weights(work); }

void verify(const Plan& plan) {
  make_target(std::to_string(plan.target.capability), plan.target.tier);
  // A kernel's name is that of its files too.
  for (const KernelCode& kernel : plan.kernels) {
    if (kernel.name.empty() || !std::ranges::all_of(kernel.name, is_word_character))
      fail("the kernel {} has no C name.", in_quotes(kernel.name));
  }
  if (const std::optional<LanguageModel>& model = plan.language_model)
    with_error_context("language_model", [&] { check_language_model(*model, plan.inputs); });
  const Types weights = with_error_context("weights", [&] { return check_weights(plan.weights); });
  Types inputs;
  for (const Declared& input : plan.inputs) inputs.try_emplace(input.name, input.type);
  for (const Program& program : plan.programs)
    with_error_context("program " + in_quotes(program.name),
                       [&] { check_program(plan, program, inputs, weights); });
}

}  // namespace tinyfuse
