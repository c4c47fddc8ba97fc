// The order of the passes, and the programs that a plan is made of.
#include "passes/compile.h"

#include <algorithm>
#include <cmath>

#include "ir/select_program.h"
#include "passes/choose_schedule.h"
#include "passes/graph_passes.h"
#include "passes/language_model.h"
#include "passes/make_persistent.h"
#include "passes/quantize.h"
#include "passes/schedule.h"
#include "support/error.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// What a symbol is tuned for when nothing is known of it.
constexpr int64_t kTypicalSize = 1024;

bool runs(const CompileOptions& options, const std::string& pass) {
  return !options.disabled.contains(pass);
}

// The passes that serve the CPU as well as the GPU.
Graph analyse(const Graph& source, const CompileOptions& options, std::vector<std::string>& notes) {
  Graph graph = simplify(source);
  if (runs(options, "attention")) graph = extract_bands(recognise_attention(graph, notes));
  return graph;
}

std::optional<Graph> step_of(const Graph& graph, const TensorType& ids,
                             const CompileOptions& options, LanguageModel& model) {
  if (runs(options, "cache")) return derive_step(graph, ids, model);
  model.cache_obstacle = "the pass that derives it is disabled";
  return std::nullopt;
}

// The rows of the first matmul by a weight.
std::optional<Size> rows_by_weights(const Graph& graph) {
  for (const NodeId id : nodes_of(graph, Op::matmul)) {
    if (graph[behind_dequantizing(graph, behind_views(graph, graph[id].inputs[1]))].op ==
        Op::weight)
      return operands_of(graph, id)[0].rows(graph);
  }
  return std::nullopt;
}

// Halves the inputs' sizes, outermost first, until `size` is at most `most`.
Bindings shrunk(const std::vector<Declared>& inputs, Bindings values, const Size& size,
                int64_t most) {
  for (const Declared& input : inputs) {
    for (const Size& extent : input.type.shape) {
      for (const auto& [name, symbol] : variables_of(extent)) {
        const int64_t least = std::max<int64_t>(range_of(symbol).min, 1);
        while (depends_on(size, name) && values[name] > least && evaluate(size, values) > most)
          values[name] = std::max(values[name] / 2, least);
      }
    }
  }
  return values;
}

class PlanBuilder {
 public:
  PlanBuilder(Compilation& result, const CompileOptions& options)
      : result_(result), options_(options) {}

  void add_program(Program program, const Graph& graph, const Size& appended = 0) {
    add(std::get<Scheduled>(schedule_program(std::move(program), graph, appended)));
  }

  // Both schedules of one decode step, the faster first.
  void add_decode(Program program, const Graph& graph) {
    std::vector<Scheduled> both{std::get<Scheduled>(schedule_program(program, graph, 1))};
    program.schedule = Schedule::persistent;
    program.name = "persistent " + program.name;
    const auto obstacle = persistent_obstacle(options_.target, program.typical.at(step::kBatch));
    auto persistent = obstacle ? *obstacle : schedule_program(program, graph, 1);
    if (const auto* why_not = std::get_if<std::string>(&persistent)) {
      both[0].program.reason = *why_not;
    } else {
      both.push_back(std::move(std::get<Scheduled>(persistent)));
      for (Scheduled& each : both)
        each.program.predicted_microseconds =
            std::llround(predict_microseconds(each.program, each.kernels));
      const int64_t launched = both[0].program.predicted_microseconds;
      const int64_t staged = both[1].program.predicted_microseconds;
      both[0].program.reason = both[1].program.reason = fmt::format(
          "with a full context on an H100, a step is predicted to take {} us in the persistent "
          "kernel and {} us as {} launches",
          staged, launched, both[0].kernels.size());
      if (staged <= launched) std::swap(both[0], both[1]);
    }
    for (Scheduled& each : both) add(std::move(each));
  }

  // Fusion and tiles differ between one row and thousands, so each range of sizes gets a program.
  void add_steps(const Graph& graph, const LanguageModel& model) {
    const Size batch = Size::symbol(step::kBatch, 1, model.max_batch);
    const Size tokens = Size::symbol(step::kTokens, 1, model.capacity);
    const auto sizes = [&](int64_t rows, int64_t length, int64_t context) {
      return Bindings{{step::kBatch, rows}, {step::kTokens, length}, {step::kContext, context}};
    };
    constexpr int64_t kShortPrompt = 2048;  // tokens, in all rows
    const int64_t length = std::min(model.capacity, kTypicalSize);
    if (model.max_batch * model.capacity > kShortPrompt) {
      add_program(
          {"prefill", Role::prefill, {kShortPrompt - batch * tokens}, sizes(1, length, length)},
          graph, tokens);
      add_program({"long prefill",
                   Role::prefill,
                   {},
                   sizes(model.max_batch, model.capacity, model.capacity)},
                  graph, tokens);
    } else {
      add_program({"prefill", Role::prefill, {}, sizes(1, length, length)}, graph, tokens);
    }
    for (const int64_t most :
         std::set<int64_t>{1, std::min<int64_t>(kFewRows, model.max_batch), model.max_batch}) {
      const Graph one_token = simplify(
          substitute(graph, {{step::kTokens, 1},
                             {step::kBatch, most == 1 ? 1 : Size::symbol(step::kBatch, 1, most)}}));
      const std::string name = most == 1 ? "decode" : fmt::format("decode to batch {}", most);
      const Bindings typical = sizes(most, 1, model.capacity);
      const bool is_tiled = most > kFewRows && options_.target.tier >= Tier::mma;
      add_decode({name, Role::decode, {most - batch}, typical},
                 is_tiled ? split_depth(one_token, typical) : one_token);
    }
  }

  // A language model's short calls are its steps. Any other graph gets a program for few rows.
  void add_forward(const Graph& graph, const Bindings& typical) {
    const std::optional<Size> rows = rows_by_weights(graph);
    if (rows && range_of(*rows).max > kShortRows && !result_.plan.language_model) {
      const Bindings few = shrunk(result_.plan.inputs, typical, *rows, kShortRows / 2);
      Program program{"short forward", Role::forward, {kShortRows - *rows}, few};
      // Bounds on its sizes let its kernels count in 32 bits.
      Substitution bounded;
      for (const auto& [name, symbol] : variables_of(*rows)) {
        const int64_t most =
            std::min(range_of(symbol).max, std::max<int64_t>(kShortRows, few.at(name)));
        bounded[name] = Size::symbol(name, range_of(symbol).min, most);
        program.conditions.push_back(most - symbol);
      }
      if (evaluate(*rows, few) <= kShortRows)
        add_program(std::move(program), simplify(substitute(graph, bounded)));
    }
    add_program({"forward", Role::forward, {}, typical}, graph);
  }

 private:
  // A program that is not yet in the plan, and a kernel for each of its launches.
  struct Scheduled {
    Program program;
    std::vector<Kernel> kernels;
    Graph graph;
  };

  // Fuses and schedules a graph, and plans its memory. Steps give the tokens that they append. A
  // persistent kernel may not fit, and then this says why.
  std::variant<Scheduled, std::string> schedule_program(Program program, const Graph& graph,
                                                        const Size& appended) const {
    const TemplateLimits limits{.for_stages = program.schedule == Schedule::persistent,
                                .whole_f32 = result_.plan.language_model.has_value()};
    Layout layout = choose_templates(graph, options_.target, program.typical, limits);
    const Fusion fusion = fuse(layout, runs(options_, "fuse"));
    ProgramDraft draft{layout, fusion, options_.target, std::move(program)};
    draft.program.typical[kMultiprocessors] = kTypicalMultiprocessors;
    for (const NodeId input : nodes_of(layout.graph, Op::input)) draft.buffer_of(input);
    std::vector<ScheduledKernel> scheduled;
    if (const auto& model = result_.plan.language_model; model && appended != 0) {
      scheduled.push_back(schedule_sampling(draft, appended, model->capacity));
    }
    for (auto group = fusion.groups.rbegin(); group != fusion.groups.rend(); ++group) {
      if (!group->is_prologue && !group->members.empty())
        scheduled.push_back(schedule(draft, *group));
    }
    // Without fusion, a view that a template reads in place has a group with nothing to do.
    std::erase_if(scheduled, [](const ScheduledKernel& each) {
      return each.kernel.kind == "map" && each.kernel.functions[0].body.empty();
    });
    std::reverse(scheduled.begin(), scheduled.end());
    if (draft.is_staged()) {
      auto whole = make_persistent(draft, std::move(scheduled));
      if (const auto* why_not = std::get_if<std::string>(&whole)) return *why_not;
      scheduled = {std::move(std::get<ScheduledKernel>(whole))};
    }
    std::vector<Kernel> kernels;
    for (ScheduledKernel& each : scheduled) {
      kernels.push_back(std::move(each.kernel));
      draft.program.launches.push_back(std::move(each.launch));
    }
    plan_memory(draft.program);
    return Scheduled{std::move(draft.program), std::move(kernels), std::move(layout.graph)};
  }

  void add(Scheduled scheduled) {
    Program& program = scheduled.program;
    for (size_t i = 0; i < program.launches.size(); ++i)
      program.launches[i].kernel = share(std::move(scheduled.kernels[i]), program.role);
    result_.plan.programs.push_back(std::move(program));
    result_.graphs.push_back(std::move(scheduled.graph));
  }

  // The suffix also keeps a kernel's name from meeting one of CUDA's own.
  KernelCode name_and_describe(Kernel& kernel, const char* suffix) {
    kernel.name.text = claim_name(identifier_of(kernel.name.text) + suffix, names_);
    KernelCode code{kernel.name.text, kernel.kind,    kernel.schedule,
                    kernel.tier,      kernel.threads, kernel.shared_bytes};
    for (Kernel& body : kernel.bodies) code.bodies.push_back(name_and_describe(body, "_in_step"));
    return code;
  }

  static ScheduledKernel schedule(ProgramDraft& draft, const Group& group) {
    if (group.kind == Group::Kind::map) return schedule_map(draft, group);
    if (group.kind == Group::Kind::rows) return schedule_rows(draft, group);
    const bool is_matmul = draft.layout.graph[group.members[0]].op == Op::matmul;
    return is_matmul ? schedule_matmul(draft, group) : schedule_attention(draft, group);
  }

  // Equal layers give equal kernels, which are kept once.
  int share(Kernel kernel, Role role) {
    std::vector<Kernel>& kernels = result_.kernels;
    const auto found = std::find(kernels.begin(), kernels.end(), kernel);
    if (found != kernels.end()) return static_cast<int>(found - kernels.begin());
    const char* suffix = role == Role::forward   ? "_forward"
                         : role == Role::prefill ? "_prefill"
                                                 : "_decode";
    result_.plan.kernels.push_back(name_and_describe(kernel, suffix));
    kernels.push_back(std::move(kernel));
    return static_cast<int>(kernels.size()) - 1;
  }

  Compilation& result_;
  const CompileOptions& options_;
  std::set<std::string> names_;
};

Bindings typical_sizes(const Plan& plan) {
  Bindings typical;
  for (const Declared& input : plan.inputs) {
    const int64_t usual =
        input.type.rank() > 2 && variables_of(element_count(input.type.shape)).size() > 2
            ? 64
            : kTypicalSize;
    for (const Size& size : input.type.shape) {
      for (const auto& [name, symbol] : variables_of(size))
        typical.try_emplace(name, std::clamp(usual, range_of(symbol).min, range_of(symbol).max));
    }
  }
  return typical;
}

}  // namespace

std::vector<std::string> optional_passes() {
  return {"attention", "fold_norms", "merge", "cache", "fuse"};
}

Compilation compile(const Graph& source, const CompileOptions& options) {
  Compilation result{
      {.target = options.target, .dtype = options.dtype, .quantized = options.quantized}};
  Plan& plan = result.plan;
  Graph graph = source;
  if (is_language_model(source)) {
    graph =
        with_bounds(source, plan.language_model.emplace(describe_language_model(source, options)));
    plan.dtype = options.dtype.value_or(DType::f16);
  }
  plan.inputs = inputs_of(graph);
  plan.requirements = graph.requirements;

  graph = analyse(graph, options, plan.notes);
  if (runs(options, "fold_norms")) graph = fold_norms(graph);
  if (plan.dtype) graph = set_precision(graph, *plan.dtype);
  if (runs(options, "merge")) graph = merge_matmuls(graph);
  using Quantize = WeightGraph::Quantize;
  WeightGraph weights(!options.quantized    ? Quantize::none
                      : plan.language_model ? Quantize::all_but_head
                                            : Quantize::all);
  PlanBuilder builder(result, options);
  if (plan.language_model) {
    const auto step = step_of(graph, plan.inputs[0].type, options, *plan.language_model);
    if (step) builder.add_steps(weights.hoist_from(*step), *plan.language_model);
  }
  builder.add_forward(weights.hoist_from(graph), typical_sizes(plan));
  plan.weights = weights.finish();
  set_schedule(plan, options.schedule);
  return result;
}

CpuGraphs prepare_for_cpu(const Graph& source, const CompileOptions& options) {
  CpuGraphs result;
  if (!is_language_model(source)) {
    result.forward = analyse(source, options, result.notes);
    return result;
  }
  LanguageModel& model = result.language_model.emplace(describe_language_model(source, options));
  const Graph bounded = with_bounds(source, model);
  result.forward = analyse(bounded, options, result.notes);
  result.step = step_of(result.forward, inputs_of(bounded)[0].type, options, model);
  return result;
}

}  // namespace tinyfuse
