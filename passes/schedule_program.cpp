// The order of the passes that each program goes through.
#include "passes/schedule_program.h"

#include <algorithm>

#include "passes/boundaries.h"
#include "passes/defer_norms.h"
#include "passes/distinct_kernels.h"
#include "passes/graph_passes.h"
#include "passes/make_persistent.h"
#include "passes/schedule.h"

namespace tinyfuse {
namespace {

ScheduledKernel schedule(ProgramDraft& draft, const Group& group) {
  if (group.kind == Group::Kind::map) return schedule_map(draft, group);
  if (group.kind == Group::Kind::rows) return schedule_rows(draft, group);
  const bool is_matmul = draft.layout.graph[group.members[0]].op == Op::matmul;
  return is_matmul ? schedule_matmul(draft, group) : schedule_attention(draft, group);
}

std::vector<ScheduledKernel> schedule_groups(ProgramDraft& draft,
                                             const std::optional<LanguageModel>& model,
                                             const FusionOptions& fusing) {
  std::vector<ScheduledKernel> scheduled;
  if (model && is_step(draft.program.role)) {
    const Size appended =
        draft.program.role == Role::decode ? 1 : Size::symbol(step::kTokens, 1, model->capacity);
    scheduled.push_back(schedule_sampling(draft, appended, model->capacity));
  }
  const std::vector<Group>& groups = draft.fusion.groups;
  for (auto i = static_cast<int>(groups.size()) - 1; i >= 0; --i) {
    if (groups[i].is_prologue || groups[i].is_epilogue || groups[i].members.empty()) continue;
    scheduled.push_back(schedule(draft, groups[i]));
    scheduled.back().launch.boundary = explain_boundary(draft.layout, draft.fusion, i, fusing);
  }
  // Without fusion, a view that a template reads in place has a group with nothing to do.
  std::erase_if(scheduled, [](const ScheduledKernel& each) {
    return each.kernel.kind == "map" && each.kernel.functions[0].body.empty();
  });
  std::ranges::reverse(scheduled);
  if (draft.program.role == Role::forward)
    std::ranges::move(schedule_poison(draft), std::back_inserter(scheduled));
  if (!scheduled.empty()) scheduled.front().launch.boundary.clear();
  return scheduled;
}

std::string print_distinct(const std::vector<ScheduledKernel>& scheduled) {
  std::vector<Kernel> printed;
  DistinctKernels distinct(printed);
  std::string text;
  for (const ScheduledKernel& each : scheduled) {
    if (distinct.add(each.kernel).second)
      text += (text.empty() ? "" : "\n") + to_string(each.kernel);
  }
  return text;
}

}  // namespace

std::variant<ScheduledProgram, std::string> schedule_program(
    const ProgramSource& source, const CompileOptions& options,
    const std::optional<LanguageModel>& model) {
  const Program& header = source.header;
  const TemplateLimits limits{.for_stages = header.schedule == Schedule::persistent,
                              .only_tiles = header.role == Role::score,
                              .whole_f32 = model || !nodes_of(*source.graph, Op::matmul).empty()};
  TileChooser tiles(options.tiles, header.name, options.multiprocessors);
  Graph graph = *source.graph;
  if (!limits.for_stages) {
    // Only a language model's bound is PyTorch's own error, with a residual in 16 bits.
    const bool may_round = model && options.runs("fuse");
    run_pass(options, "defer_norms", header.name, graph, [&](const Graph& each) {
      return defer_norms(each, options.target, header.typical, tiles, may_round);
    });
    run_pass(options, "split_depth", header.name, graph, [&](const Graph& each) {
      return split_depth(each, options.target, header.typical, tiles);
    });
  }
  Layout layout = choose_templates(std::move(graph), options.target, header.typical, limits);
  options.observe("templates", header.name, [&] { return to_string(layout); });
  const FusionOptions fusing{options.runs("fuse"), options.runs("recompute")};
  const Fusion fusion = fuse(layout, fusing);
  options.observe("fuse", header.name, [&] { return to_string(layout, fusion); });
  ProgramDraft draft{layout, fusion, options.target, tiles, header, options.runs("vectorise")};
  draft.program.typical[kMultiprocessors] = kTypicalMultiprocessors;
  for (const Output& output : layout.graph.outputs) draft.output_names[output.node] = output.name;
  for (const NodeId input : nodes_of(layout.graph, Op::input)) draft.buffer_of(input);
  std::vector<ScheduledKernel> scheduled = schedule_groups(draft, model, fusing);
  options.observe("schedule", header.name, [&] { return print_distinct(scheduled); });
  if (draft.is_staged()) {
    auto whole = make_persistent(draft, std::move(scheduled));
    if (const auto* why_not = std::get_if<std::string>(&whole)) return *why_not;
    scheduled.clear();
    scheduled.push_back(std::get<ScheduledKernel>(std::move(whole)));
    options.observe("persistent", header.name, [&] { return print_distinct(scheduled); });
  }
  std::vector<Kernel> kernels;
  for (ScheduledKernel& each : scheduled) {
    kernels.push_back(std::move(each.kernel));
    draft.program.launches.push_back(std::move(each.launch));
  }
  plan_memory(draft.program);
  options.observe("memory", header.name, [&] { return to_string(draft.program); });
  std::erase_if(tiles.choices, [](const TileChoice& choice) { return choice.tiles.empty(); });
  return ScheduledProgram{source, std::move(draft.program), std::move(kernels),
                          std::move(layout.graph), std::move(tiles.choices)};
}

}  // namespace tinyfuse
