// The order of the passes that work on whole graphs.
#include "passes/compile.h"

#include "ir/select_program.h"
#include "passes/defer_norms.h"
#include "passes/graph_passes.h"
#include "passes/language_model.h"
#include "passes/programs.h"
#include "passes/reduce_in_tiles.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// The passes that serve the CPU as well as the GPU.
Graph analyse(Graph graph, const CompileOptions& options, std::vector<std::string>& notes) {
  run_pass(options, "simplify", subject::kGraph, graph, simplify);
  run_pass(options, "attention", subject::kGraph, graph,
           [&](const Graph& each) { return recognise_attention(each, notes); });
  if (options.runs("attention")) run_pass(options, "bands", subject::kGraph, graph, extract_bands);
  return graph;
}

std::optional<Graph> step_of(const Graph& graph, const TensorType& ids,
                             const CompileOptions& options, LanguageModel& model) {
  model.nan_causes = explain_nan(graph);
  for (const char* pass : {"attention", "bands", "cache"}) {
    if (options.runs(pass)) continue;
    model.cache_obstacle = fmt::format("it needs the pass that --disable {} skips", pass);
    return std::nullopt;
  }
  std::optional<Graph> step = derive_step(graph, ids, model);
  if (!step) return step;
  model.nan_causes = explain_nan(*step);
  options.observe("cache", subject::graph_of(Role::prefill), [&] { return to_string(*step); });
  return step;
}

}  // namespace

void run_pass(const CompileOptions& options, const std::string& pass, const std::string& subject,
              Graph& graph, const std::function<Graph(const Graph&)>& rewrite) {
  if (!options.runs(pass)) return;
  graph = rewrite(graph);
  options.observe(pass, subject, [&] { return to_string(graph); });
}

Compilation compile(const Graph& source, const CompileOptions& options) {
  for (const auto& [name, tile] : options.tiles.by_hand) {
    if (tile.norm && !options.runs("defer_norms"))
      fail("--tile {} needs the pass that --disable defer_norms skips", to_string(tile));
  }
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
  result.outline = Outline(source);

  // Only attention that was recognised can have a cache. If it is not to be fused, it is then
  // written out again, so that the programs do the same work either way.
  const bool spells_out =
      plan.language_model && options.runs("cache") && !options.runs("attention");
  CompileOptions analysing = options;
  if (spells_out) analysing.disabled.erase("attention");
  graph = analyse(std::move(graph), analysing, plan.notes);
  const auto run = [&](const char* pass, const std::function<Graph(const Graph&)>& rewrite) {
    run_pass(options, pass, subject::kGraph, graph, rewrite);
  };
  run("fold_norms", fold_norms);
  if (plan.dtype)
    run("precision", [&](const Graph& each) { return set_precision(each, plan.dtype.value()); });
  run("merge", [&](const Graph& each) { return merge_matmuls(each, &result.outline.merged); });
  if (options.target.tier >= Tier::mma) run("pad_depth", pad_depth);

  using Quantize = WeightGraph::Quantize;
  WeightGraph weights(!options.quantized    ? Quantize::none
                      : plan.language_model ? Quantize::all_but_head
                                            : Quantize::all);
  const auto hoisted = [&](Graph of_role, Role role) {
    if (spells_out) of_role = spell_out_attention(of_role, source);
    run_pass(options, "hoist", subject::graph_of(role), of_role,
             [&](const Graph& each) { return weights.hoist_from(each); });
    return of_role;
  };
  if (plan.language_model) {
    auto step = step_of(graph, plan.inputs[0].type, analysing, *plan.language_model);
    if (step) add_step_programs(result, options, hoisted(std::move(*step), Role::prefill));
  }
  add_forward_programs(result, options, hoisted(graph, Role::forward));
  // It comes last, so that leaving it out renames no kernel.
  if (plan.language_model && options.scores) {
    run_pass(options, "scoring", subject::graph_of(Role::score), graph, [&](const Graph& each) {
      return derive_scoring(each, plan.inputs[0].type, plan.language_model.value(), kPartColumns);
    });
    add_score_program(result, options, hoisted(std::move(graph), Role::score));
  }
  plan.weights = weights.finish();
  options.observe("hoist", subject::kWeights, [&] { return to_string(plan.weights); });
  add_column_sums(plan);
  set_schedule(plan, options.schedule);
  check_tiles_were_used(options.tiles, result.choices);
  return result;
}

CpuGraphs prepare_for_cpu(const Graph& source, const CompileOptions& options) {
  CpuGraphs result;
  if (!is_language_model(source)) {
    result.inputs = inputs_of(source);
    result.forward = analyse(source, options, result.notes);
    return result;
  }
  LanguageModel& model = result.language_model.emplace(describe_language_model(source, options));
  const Graph bounded = with_bounds(source, model);
  result.inputs = inputs_of(bounded);
  result.forward = analyse(bounded, options, result.notes);
  result.step = step_of(result.forward, result.inputs[0].type, options, model);
  result.score = derive_scoring(result.forward, result.inputs[0].type, model, model.vocabulary);
  return result;
}

}  // namespace tinyfuse
