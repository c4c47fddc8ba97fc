// Lists every pass in order, for the GPU and the CPU, and runs them.
#include "passes/compile.h"

#include <chrono>
#include <cstdlib>

#include "ir/plan/select_program.h"
#include "ir/size/size_cache.h"
#include "passes/distinct_kernels.h"
#include "passes/fusion/reduce_in_tiles.h"
#include "passes/graph/graph_passes.h"
#include "passes/lm/language_model.h"
#include "passes/lower/defer_norms.h"
#include "passes/lower/fp8_products.h"
#include "passes/lower/order_scatters.h"
#include "passes/lower/schedule.h"
#include "passes/lower/split_depth.h"
#include "passes/lower/split_reductions.h"
#include "passes/lower/thin_matmuls.h"
#include "passes/persistent/make_persistent.h"
#include "passes/programs.h"
#include "passes/schedule_program.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

// The passes of the first scope run once. Those of the second run for each role, on a copy of the
// result, and those of the third for each of that role's programs. The CPU has no programs.
enum class Scope { model, role, program };

// What the first two scopes share.
struct ModelState {
  const Graph& source;
  bool is_for_gpu;
  Compilation result;
  WeightGraph weights;
  bool unfuses_attention = false;  // which was recognised only to derive the cache
  int64_t text_capacity = 0;
  std::string why_texts_go_alone;
};

// What the third scope builds, in this order.
struct ProgramState {
  const Program& header;
  const std::optional<LanguageModel>& language;
  TileChooser tiles;
  FusionOptions fusing;
  TemplateChoices choices;
  Fusion fusion;
  std::optional<ProgramDraft> draft;
  std::vector<ScheduledKernel> scheduled;
  std::vector<Kernel> kernels;

  bool is_persistent() const { return header.schedule == DecodeMode::persistent; }
};

// What a pass works on.
struct Unit {
  const CompileOptions& options;
  std::set<std::string> skipped;
  std::string subject;
  Graph graph;
  ModelState* model = nullptr;
  Role role = Role::forward;
  ProgramState* program = nullptr;
  std::string obstacle;  // a pass sets it if the unit cannot be compiled, and no other then runs

  Plan& plan() const { return model->result.plan; }
  std::optional<DType> dtype() const {
    return role == Role::encode ? plan().dtype.value_or(options.task_dtype) : plan().dtype;
  }
};

struct Pass {
  PassInfo info;
  Scope scope = Scope::program;
  bool (*applies)(const Unit&) = nullptr;  // null for a part of the pass before it
  void (*run)(Unit&) = nullptr;
  std::string (*print)(const Unit&) = [](const Unit& unit) { return to_string(unit.graph); };
};

bool always(const Unit& /*unit*/) { return true; }
bool on_gpu(const Unit& unit) { return unit.model->is_for_gpu; }
bool for_launches(const Unit& unit) { return !unit.program->is_persistent(); }

// Only a result for each whole text is known to keep its accuracy bound with it. Among the labels
// of a text's many tokens, some near tie would turn.
bool narrows(const Unit& unit) {
  return on_gpu(unit) && unit.role == Role::encode && is_half(unit.dtype().value()) &&
         unit.graph[unit.graph.outputs[0].node].type.rank() == 2;
}

// Rounding activations is lossy, so a checkpoint's FP8 weights alone do not ask for it.
bool has_fp8_products(const Unit& unit) {
  return unit.options.quantize == Code::fp8 && unit.options.target.may_use(&Card::fp8);
}

bool is_packed_step(const Unit& unit) {
  return is_step(unit.plan(), unit.role) && unit.role != Role::decode &&
         unit.plan().language_model.value().packs_rows;
}

template <Graph (*rewrite)(const Graph&)>
void rewriting(Unit& unit) {
  unit.graph = rewrite(unit.graph);
}

std::string print_distinct(const Unit& unit) {
  std::vector<Kernel> printed;
  DistinctKernels distinct(printed);
  std::string text;
  for (const ScheduledKernel& each : unit.program->scheduled) {
    if (distinct.add(each.kernel).second)
      text += (text.empty() ? "" : "\n") + to_string(each.kernel);
  }
  return text;
}

// The passes that derive a cache or pack texts know only the forward form.
void run_attention(Unit& unit) {
  const bool may_train = unit.role == Role::forward && !unit.plan().language_model;
  if (may_train) unit.graph = recognise_attention_backward(unit.graph);
  unit.graph = recognise_attention(unit.graph, unit.plan().notes, may_train);
}

void run_cache(Unit& unit) {
  LanguageModel& language = unit.plan().language_model.value();
  const StepKind kind{.is_packed = is_packed_step(unit),
                      .scores = unit.role == Role::score,
                      .makes_tables = on_gpu(unit),
                      .has_fp8_cache = unit.options.has_fp8_cache};
  std::optional<Graph> step = derive_step(unit.graph, unit.plan().inputs[0].type, kind, language);
  unit.obstacle = language.cache_obstacle;
  if (step) unit.graph = std::move(*step);
  if (step) language.nan_causes = explain_nan(unit.graph);
}

void run_unpad(Unit& unit) {
  Unpadded texts =
      unpad(unit.graph, unit.model->text_capacity, on_gpu(unit), unit.options.runs("pack"));
  unit.graph = std::move(texts.graph);
  unit.model->why_texts_go_alone = texts.obstacle;
  if (!texts.obstacle.empty())
    unit.plan().notes.push_back("texts run one at a time: " + texts.obstacle);
}

// A GPU reduces the logits in each tile of the head, and the CPU a whole row at once.
void run_scoring(Unit& unit) {
  const LanguageModel& language = unit.plan().language_model.value();
  unit.graph =
      derive_scoring(unit.graph, language, on_gpu(unit) ? kPartColumns : language.vocabulary,
                     unit.options.finds_best);
}

void run_hoist(Unit& unit) {
  if (unit.model->unfuses_attention)
    unit.graph = spell_out_attention(unit.graph, unit.model->source);
  unit.graph = unit.model->weights.hoist_from(unit.graph);
}

// Only a language model's accuracy bound allows for a residual in 16 bits.
void run_defer_norms(Unit& unit) {
  ProgramState& program = *unit.program;
  unit.graph = defer_norms(unit.graph, unit.options.target, program.header.typical, program.tiles,
                           program.language && program.fusing.joins);
}

void run_templates(Unit& unit) {
  ProgramState& program = *unit.program;
  for (const Node& node : unit.graph.nodes) {
    if (program.is_persistent() && (node.op == Op::scan || node.op == Op::scatter))
      unit.obstacle = fmt::format("node \"{}\" ({}) cannot be a stage", node.name, node.source_op);
  }
  const TemplateLimits limits{
      .only_tiles = unit.role == Role::score,
      .is_model = program.language || !nodes_of(unit.graph, Op::matmul).empty(),
      .is_waited_for = unit.role == Role::forward};
  program.choices = choose_templates(std::move(unit.graph), templates_for(program.header.schedule),
                                     unit.options.target, program.header.typical, limits);
}

void run_schedule(Unit& unit) {
  ProgramState& program = *unit.program;
  const Graph& graph = program.choices.graph;
  ProgramDraft& draft = program.draft.emplace(
      ProgramDraft{program.choices, program.fusion, unit.options.target, program.tiles,
                   program.header, unit.options.runs("vectorise")});
  draft.program.typical[kMultiprocessors] = kTypicalMultiprocessors;
  for (const Output& output : graph.outputs) draft.output_names[output.node] = output.name;
  for (const NodeId input : nodes_of(graph, Op::input)) draft.buffer_of(input);
  program.scheduled = schedule_groups(draft, program.fusing);
}

void run_stack(Unit& unit) {
  if (nodes_of(unit.graph, Op::matmul).size() < 2) return;
  unit.graph = merge_matmuls_by_inputs(unit.graph, [&](NodeId id) {
    return gains_by_stack(
        problem_of(unit.graph, unit.graph[id], unit.options.target, unit.program->header.typical));
  });
}

void run_persistent(Unit& unit) {
  ProgramState& program = *unit.program;
  auto whole = make_persistent(program.draft.value(), std::exchange(program.scheduled, {}));
  if (auto* kernel = std::get_if<ScheduledKernel>(&whole))
    program.scheduled.push_back(std::move(*kernel));
  if (auto* why_not = std::get_if<std::string>(&whole)) unit.obstacle = *why_not;
}

void run_memory(Unit& unit) {
  Program& made = unit.program->draft.value().program;
  for (ScheduledKernel& each : unit.program->scheduled) {
    unit.program->kernels.push_back(std::move(each.kernel));
    made.launches.push_back(std::move(each.launch));
  }
  plan_memory(made, unit.program->kernels, unit.options.donated);
}

std::span<const Pass> all_passes() {
  constexpr bool kOptional = true;
  using enum Scope;
  // clang-format off
  static constexpr Pass kPasses[] = {
      {{"simplify", "Folds constants, merges views, and drops what is repeated or unused"},
       model, always, [](Unit& it) { it.graph = simplify(std::move(it.graph)); }},
      {{"attention", "Makes one op of matmul, softmax, matmul, and of each gradient of that", kOptional},
       model, always, run_attention},
      {{"bands", "Proves masks causal or windows, so that tiles can be skipped", kOptional},
       model, always, rewriting<extract_bands>},
      {{"fold_norms", "Moves a norm's gain and shift into the next weights", kOptional},
       model, on_gpu, [](Unit& it) { it.graph = fold_norms(it.graph, it.options.encodings); }},
      {{"narrow_residuals", "Keeps a post-norm encoder's residual in 16 bits", kOptional},
       model, narrows, [](Unit& it) { it.graph = narrow_residuals(it.graph, it.dtype().value()); }},
      {{"precision", "Spells the chosen dtype as casts"},
       model, [](const Unit& it) { return on_gpu(it) && it.dtype(); },
       [](Unit& it) { it.graph = set_precision(it.graph, it.dtype().value()); }},
      {{"merge", "Makes one matmul of those that share an input, such as Q, K and V", kOptional},
       model, on_gpu,
       [](Unit& it) {
         it.graph = merge_matmuls(it.graph, &it.model->result.outline.merged, it.options.encodings);
       }},
      {{"pad_depth", "Pads a matmul's inner dimension, K, for tensor cores"},
       model, [](const Unit& it) { return on_gpu(it) && it.options.target.tier >= Tier::mma; },
       rewriting<pad_depth>},

      {{"cache", "Derives the paged KV cache, and keeps only the last token's logits", kOptional},
       role, [](const Unit& it) { return is_step(it.plan(), it.role); }, run_cache},
      {{"unpad", "Drops the padding of texts that are embedded or classified"},
       role, [](const Unit& it) { return it.role == Role::encode; }, run_unpad},
      {{"pack", "Part of cache and unpad: puts the tokens of several rows on one axis", kOptional}},
      {{"scoring", "Turns logits into the log-probabilities of given tokens"},
       role, [](const Unit& it) { return it.role == Role::score; }, run_scoring},
      {{"hoist", "Moves work on weights alone to load time"},
       role, on_gpu, run_hoist},

      {{"scatters", "Makes a scatter's result the same in whatever order threads write"},
       program, [](const Unit& it) { return !nodes_of(it.graph, Op::scatter).empty(); },
       [](Unit& it) { it.graph = order_scatters(it.graph, it.program->header.typical); }},
      {{"fp8_products", "Multiplies many rows by FP8 weights in FP8", kOptional},
       program, has_fp8_products,
       [](Unit& it) { it.graph = multiply_in_fp8(it.graph, it.program->header.typical); }},
      {{"defer_norms", "Moves a norm into the matmuls on either side of it", kOptional},
       program, for_launches, run_defer_norms},
      {{"stack", "Makes one matmul of those that share an input, where weights are inputs", kOptional},
       program, [](const Unit& it) { return it.role == Role::forward && !it.program->language; },
       run_stack},
      {{"thin_matmuls", "Makes a reduction of a matmul with a vector, or with a tiny result"},
       program, [](const Unit& it) { return it.role == Role::forward && !it.program->language; },
       [](Unit& it) {
         it.graph = reduce_thin_matmuls(it.graph, it.options.target, it.program->header.typical);
       }},
      {{"split_depth", "Split-K: gives a matmul of few tiles more blocks"},
       program, for_launches,
       [](Unit& it) {
         it.graph = split_depth(it.graph, it.options.target, it.program->header.typical,
                                it.program->tiles);
       }},
      {{"split_reductions", "Gives a reduction of few rows more blocks"},
       program, for_launches,
       [](Unit& it) { it.graph = split_reductions(it.graph, it.program->header.typical); }},
      {{"templates", "Picks a template for each matmul and attention"},
       program, always, run_templates,
       [](const Unit& it) { return to_string(it.program->choices); }},
      {{"fuse", "Groups nodes into kernels", kOptional},
       program, always,
       [](Unit& it) { it.program->fusion = fuse(it.program->choices, it.program->fusing); },
       [](const Unit& it) { return to_string(it.program->choices, it.program->fusion); }},
      {{"recompute", "Part of fuse: computes a cheap value again in each reader", kOptional}},
      {{"schedule", "Picks tiles, and turns each group into scalar instructions"},
       program, always, run_schedule, print_distinct},
      {{"vectorise", "Part of schedule: map and rows kernels move 16 bytes at once", kOptional}},
      {{"persistent", "Makes one kernel of a decode step's stages"},
       program, [](const Unit& it) { return !for_launches(it); }, run_persistent, print_distinct},
      {{"memory", "Lays out the arena"},
       program, always, run_memory,
       [](const Unit& it) { return to_string(it.program->draft.value().program); }},
  };
  // clang-format on
  return kPasses;
}

void run_passes(Scope scope, Unit& unit) {
  using Clock = std::chrono::steady_clock;
  static const bool logs = std::getenv("TINYFUSE_LOG_PASSES") != nullptr;
  for (const Pass& pass : all_passes()) {
    const std::string name(pass.info.name);
    if (pass.scope != scope || !pass.run || unit.skipped.contains(name) || !pass.applies(unit))
      continue;
    const Clock::time_point start = Clock::now();
    pass.run(unit);
    const std::chrono::duration<double, std::milli> time = Clock::now() - start;
    if (logs) fmt::print(stderr, "{:8.1f} ms  {:<12} {}\n", time.count(), name, unit.subject);
    if (!unit.obstacle.empty()) return;
    if (unit.options.observe)
      unit.options.observe(name, unit.subject, [&] { return pass.print(unit); });
  }
}

// A tile that is set by hand, or the persistent schedule, may be for any program.
bool leaves_programs_out(const CompileOptions& options) {
  return options.only && options.tiles.by_hand.empty() &&
         options.schedule != DecodeMode::persistent;
}

// A task's graph goes through both scopes by itself, since without a mask more can be proved.
Graph lower_task(ModelState& model, const CompileOptions& options) {
  model.text_capacity = text_capacity(model.source, options.max_context);
  Unit unit{options,
            options.disabled,
            subject::graph_of(Role::encode),
            without_padding(model.source, options.task_result.value(), model.text_capacity),
            &model,
            Role::encode};
  if (unit.skipped.contains("attention")) unit.skipped.insert("bands");
  run_passes(Scope::model, unit);
  run_passes(Scope::role, unit);
  return std::move(unit.graph);
}

// Runs the first two scopes, and hands over the graph of each role that the model has.
void lower_graphs(ModelState& model, const CompileOptions& options,
                  const std::function<void(Role, Graph)>& take) {
  Plan& plan = model.result.plan;
  Unit whole{options, options.disabled, subject::kGraph, model.source, &model};
  if (is_language_model(model.source)) {
    plan.language_model =
        describe_language_model(model.source, options.max_batch, options.max_context);
    whole.graph = with_bounds(model.source, *plan.language_model,
                              std::max(plan.language_model->max_batch, options.forward_batch));
    plan.dtype = options.dtype.value_or(DType::f16);
    // Only attention that was recognised can have a cache. If it is not to be fused, it is then
    // written out again, so that the programs do the same work either way.
    model.unfuses_attention =
        model.is_for_gpu && options.runs("cache") && whole.skipped.erase("attention") > 0;
  }
  if (options.has_fp8_cache && !plan.language_model)
    fail("[[cache_dtype]] is for a language model's KV cache, and this graph is no language model");
  plan.inputs = inputs_of(whole.graph);
  plan.requirements = whole.graph.requirements;
  const bool encodes = options.task_result && !plan.language_model;
  const bool asks_for_texts = leaves_programs_out(options) && options.only->role == Role::encode;
  if (encodes && (asks_for_texts || !options.forwards))
    return take(Role::encode, lower_task(model, options));
  if (whole.skipped.contains("attention")) whole.skipped.insert("bands");
  run_passes(Scope::model, whole);

  const auto lower = [&](Role role) {
    Unit unit{options, whole.skipped, subject::graph_of(role), whole.graph, &model, role};
    run_passes(Scope::role, unit);
    if (!unit.obstacle.empty()) return;
    if (is_packed_step(unit)) unit.graph = simplify(substitute(unit.graph, {{kOneRow, 1}}));
    take(role, std::move(unit.graph));
  };
  if (!plan.language_model) {
    lower(Role::forward);
    if (encodes && !leaves_programs_out(options)) take(Role::encode, lower_task(model, options));
    return;
  }
  LanguageModel& language = *plan.language_model;
  language.nan_causes = explain_nan(whole.graph);
  for (const char* pass : {"cache", "bands", "attention"}) {
    if (whole.skipped.contains(pass))
      language.cache_obstacle = phrase("it needs the pass that [[disable={}]] skips", pass);
  }
  language.packs_rows = language.max_batch > 1 && options.runs("pack") && !model.unfuses_attention;
  // The CPU decodes with the packed graph, where there is one.
  if (language.has_cache() && (model.is_for_gpu || !language.packs_rows)) lower(Role::decode);
  if (language.has_cache() && language.packs_rows) lower(Role::prefill);
  if (options.has_fp8_cache && !language.has_cache())
    fail("[[cache_dtype]] is for a KV cache, and there is none: {}", language.cache_obstacle);
  const bool is_narrow = leaves_programs_out(options);
  const Role asked =
      is_narrow ? options.only->role.value_or(has_cache(plan) ? Role::prefill : Role::forward)
                : Role::score;
  if (!is_narrow || asked == Role::forward) lower(Role::forward);
  // Last, so that leaving it out renames no kernel.
  if (options.scores && asked == Role::score) lower(Role::score);
}

// Keeps only the program that the call runs, and gives that call with every size.
CallChoice keep_only(const CallChoice& call, Plan headers, std::vector<ProgramSource>& programs) {
  for (const ProgramSource& program : programs) headers.programs.push_back(program.header);
  const Selection selection = select_call(headers, call.role, call.dims);
  programs = {programs[selection.program]};
  return choice_of(headers, selection);
}

}  // namespace

std::vector<PassInfo> pass_list() {
  std::vector<PassInfo> list;
  for (const Pass& pass : all_passes()) list.emplace_back(pass.info).prints = pass.run != nullptr;
  return list;
}

std::vector<std::string> optional_passes() {
  std::vector<std::string> names;
  for (const Pass& pass : all_passes()) {
    if (pass.info.is_optional) names.emplace_back(pass.info.name);
  }
  return names;
}

std::string subject::graph_of(Role role) {
  if (samples(role)) return role == Role::decode ? "step graph" : "packed step graph";
  return std::string(name_of(role)) + " graph";
}

std::variant<ScheduledProgram, std::string> schedule_program(
    const ProgramSource& source, const CompileOptions& options,
    const std::optional<LanguageModel>& model) {
  const Program& header = source.header;
  ProgramState state{header,
                     model,
                     {options.tiles, header.name, options.multiprocessors},
                     {options.runs("fuse"), options.runs("recompute")}};
  Unit unit{options, options.disabled, header.name, *source.graph, nullptr, header.role, &state};
  unit.skipped.erase("fuse");  // which, disabled, gives each op a kernel
  run_passes(Scope::program, unit);
  if (!unit.obstacle.empty()) return unit.obstacle;
  std::erase_if(state.tiles.choices, [](const TileChoice& choice) { return choice.tiles.empty(); });
  return ScheduledProgram{source, std::move(state.draft.value().program), std::move(state.kernels),
                          std::move(state.choices.graph), std::move(state.tiles.choices)};
}

Compilation compile(const Graph& source, const CompileOptions& options) {
  for (const auto& [name, tile] : options.tiles.by_hand) {
    if (tile.norm && !options.runs("defer_norms"))
      fail("[[tile={}]] needs the pass that [[disable=defer_norms]] skips", to_string(tile));
  }
  const SizeCache cache;
  ModelState model{
      source,
      true,
      {{.target = options.target, .dtype = options.dtype, .quantize = options.quantize}},
      WeightGraph({options.quantize, is_language_model(source), options.encodings})};
  Compilation& result = model.result;
  result.outline = Outline(source);
  Plan& plan = result.plan;
  std::vector<ProgramSource> programs;
  lower_graphs(model, options, [&](Role role, Graph graph) {
    if (role != Role::encode) return list_programs(plan, role, std::move(graph), programs);
    list_text_programs(plan, {std::move(graph), model.why_texts_go_alone}, model.text_capacity,
                       programs);
  });
  if (leaves_programs_out(options)) result.call = keep_only(*options.only, plan, programs);
  if (!options.generates && options.schedule != DecodeMode::persistent)
    std::erase_if(programs, [](const ProgramSource& each) { return samples(each.header.role); });
  // Programs are scheduled side by side, unless someone watches the passes go by.
  std::vector<std::vector<ScheduledProgram>> scheduled(programs.size());
  parallel_for(
      programs.size(),
      [&](size_t i) {
        const SizeCache of_thread;
        scheduled[i] = schedule_each_way(programs[i], options, plan.language_model);
      },
      options.observe ? 1 : 0);
  for (std::vector<ScheduledProgram>& ways : scheduled) {
    for (ScheduledProgram& each : ways) add_program(result, std::move(each));
  }
  plan.weights = model.weights.finish();
  if (options.observe)
    options.observe("hoist", subject::kWeights, [&] { return to_string(plan.weights); });
  add_column_sums(plan);
  set_schedule(plan, options.schedule);
  check_tiles_were_used(options.tiles, result.choices);
  return std::move(result);
}

CpuGraphs prepare_for_cpu(const Graph& source, const CompileOptions& options) {
  const SizeCache cache;
  ModelState model{source, false, {}, WeightGraph()};
  CpuGraphs graphs;
  lower_graphs(model, options, [&](Role role, Graph graph) {
    (role == Role::forward  ? graphs.forward
     : role == Role::score  ? graphs.score.emplace()
     : role == Role::encode ? graphs.encode.emplace()
                            : graphs.step.emplace()) = std::move(graph);
  });
  Plan& plan = model.result.plan;
  graphs.inputs = std::move(plan.inputs);
  graphs.language_model = std::move(plan.language_model);
  graphs.packs_texts = model.why_texts_go_alone.empty();
  graphs.notes = std::move(plan.notes);
  return graphs;
}

}  // namespace tinyfuse
