// Schedules the map and rows kernels, which hold no matmul or attention.
#include <algorithm>
#include <optional>

#include "passes/graph/quantize.h"
#include "passes/lower/function_builder.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

using Form = Function::Form;

// Threads for each row: as few as still fill the card and read memory in whole lines.
int team_for(int64_t rows, int64_t columns, bool is_last_axis) {
  constexpr int64_t kBusyThreads = kTypicalMultiprocessors * 256;
  if (columns <= 16 || (!is_last_axis && rows >= kBusyThreads / 4)) return 1;
  if (columns >= 512 && columns <= 1024 && rows <= kTypicalMultiprocessors) return 256;
  if (columns <= 1024 || rows * 32 >= 4 * kBusyThreads) return 32;
  return columns <= 16384 || rows * 256 >= kBusyThreads ? 256 : 1024;
}

// Turns a mean's division into a multiplication. An exact division takes a branch whose latency a
// stage cannot hide, and the sum was rounded already.
void multiply_means(Function& function) {
  std::vector<Instruction>& body = function.body;
  for (ValueId id = 0; id < body.size(); ++id) {
    if (body[id].code != Opcode::constant || body[id].dtype != DType::f32) continue;
    const double count = as_double(body[id].value);
    std::vector<Instruction*> users;
    for (Instruction& each : body) {
      if (std::ranges::count(each.operands, id) > 0) users.push_back(&each);
    }
    const auto is_mean = [&](const Instruction* each) {
      return each->code == Opcode::pointwise && each->function == Pointwise::div &&
             body[each->operands[0]].code == Opcode::reduce;
    };
    if (!(count >= 1 && count <= kLargestSize) || !std::ranges::all_of(users, is_mean)) continue;
    body[id].value = {1 / count};
    for (Instruction* user : users) user->function = Pointwise::mul;
  }
}

ScheduledKernel schedule_map(KernelBuilder& builder, const Group& group) {
  const ProgramDraft& draft = builder.draft;
  const Size elements = element_count(group.domain);
  FunctionBuilder apply(builder, "apply", Form::effect, {variable::kElement}, elements);
  apply.compute_group(group, unflatten(Size::index(variable::kElement, elements), group.domain));
  Function vector = apply.finish();
  Function tail = vector;
  int width = draft.vectorises ? packet_lanes(vector, variable::kElement) : 1;
  while (width > 1 && range_of(elements).max < width) width /= 2;
  vectorise(vector, variable::kElement, elements, width);
  builder.kernel.functions.push_back(std::move(vector));
  const bool has_tail = !provably_multiple(elements, width);
  if (has_tail) {
    tail.name = "apply_one";
    vectorise(tail, variable::kElement, elements, 1);
    builder.kernel.functions.push_back(std::move(tail));
  }

  builder.kernel.threads = 256;
  builder.kernel.schedule = fmt::format("{} a thread", width);
  builder.set("kWidth", width);
  builder.set("kHasTail", has_tail);
  builder.set_size("elements", elements);
  builder.launch.blocks = ceil_div(elements, int64_t{builder.kernel.threads} * width);
  const Node& last = builder.graph[group.members.back()];
  if (draft.choices.is_copy[group.members.back()] && last.op == Op::view) {
    builder.launch.notes.emplace_back(
        "It copies an operand whose rows are not contiguous and aligned, as its reader needs.");
  }
  if (behind_dequantizing(builder.graph, group.members.back()) != group.members.back())
    builder.launch.notes.emplace_back(
        "It widens 8-bit weights, which only a matmul of a few rows reads as they are.");
  return builder.finish(last.name, to_string(last.type));
}

// A rows group, and the threads that each of its rows gets.
struct Rows {
  Rows(const KernelBuilder& builder, const Group& group)
      : group(group), columns(group.domain[group.axis]), others(group.domain) {
    others.erase(others.begin() + group.axis);
    const bool is_last_axis = element_count({others.begin() + group.axis, others.end()}) == 1;
    team = team_for(builder.draft.typical(count()), builder.draft.typical(columns), is_last_axis);
    if (builder.is_stage()) team = std::min(team, kStageThreads);
  }

  Size count() const { return element_count(others); }

  // Adds `process` and `rows`, each after `prefix`, and returns the blocks that they need.
  Size add_to(KernelBuilder& builder, const std::string& prefix) {
    if (team > 32) team = builder.kernel.threads;  // more than a warp must be the whole block
    Index at = unflatten(Size::index(variable::kRow, count()), others);
    at.insert(at.begin() + group.axis, Size::index(variable::kColumn, columns));
    FunctionBuilder process(builder, prefix + "process", Form::row, {variable::kRow},
                            count() * columns);
    process.compute_group(group, at);
    builder.kernel.functions.push_back(
        finish_row_function(builder, process.finish(), columns, team, builder.draft.vectorises));
    builder.set_size(prefix + "rows", count());
    return ceil_div(count(), builder.kernel.threads / team);
  }

  const Node& first_reduction(const Graph& graph) const {
    return graph[*std::ranges::find_if(group.members,
                                       [&](NodeId id) { return graph[id].op == Op::reduce; })];
  }

  std::string describe(const Graph& graph) const {
    return fmt::format("{} along axis {}", to_string(graph[first_reduction(graph).inputs[0]].type),
                       group.axis);
  }

  const Group& group;
  Size columns;
  Shape others;
  int team;
};

ScheduledKernel schedule_rows(KernelBuilder& builder, const Group& group) {
  Rows first(builder, group);
  std::optional<Rows> second;
  if (group.second >= 0) second.emplace(builder, builder.draft.fusion.groups[group.second]);
  builder.kernel.threads =
      builder.is_stage() ? kStageThreads : std::max({first.team, second ? second->team : 0, 128});
  builder.kernel.shared_bytes = kTeamSlotBytes;
  builder.launch.blocks = first.add_to(builder, "");
  builder.set("kTeam", first.team);
  builder.kernel.schedule = first.team == 1    ? "a thread a row"
                            : first.team == 32 ? "a warp a row"
                                               : "a block a row";
  std::string shapes = first.describe(builder.graph);
  if (second) {
    builder.kernel.template_function = "reduce_rows_of_two";
    builder.set_size("first_blocks", builder.launch.blocks);
    builder.launch.blocks = builder.launch.blocks + second->add_to(builder, "second_");
    builder.set("kSecondTeam", second->team);
    shapes += ", and " + second->describe(builder.graph);
  }
  return builder.finish(first.first_reduction(builder.graph).name, shapes);
}

}  // namespace

const Template kMap{"map",       "map.cuh",   "map_elements", Template::Form::launch,
                    Tier::plain, schedule_map};
const Template kMapStage{"map",       "map.cuh",   "map_elements", Template::Form::tasks,
                         Tier::plain, schedule_map};
const Template kRows{"rows",      "rows.cuh",   "reduce_rows", Template::Form::launch,
                     Tier::plain, schedule_rows};
const Template kRowsStage{"rows",      "rows.cuh",   "reduce_rows", Template::Form::tasks,
                          Tier::plain, schedule_rows};

Function finish_row_function(const KernelBuilder& kernel, Function function, const Size& columns,
                             int team, bool vectorises) {
  // A row that is reduced stays in registers from pass to pass, as does one that a stage polls for.
  const bool reduces = std::any_of(
      function.body.begin(), function.body.end(),
      [](const Instruction& instruction) { return instruction.code == Opcode::reduce; });
  const int64_t most_unrolled = kernel.is_stage() ? 32 : reduces ? 8 : 16;
  // Tags take half of an exchanged packet, so a stage gets half the lanes.
  const int lanes = packet_lanes(function, variable::kColumn) / (kernel.is_stage() ? 2 : 1);
  const int width = vectorises ? dividing_width(columns, lanes) : 1;
  if (kernel.is_stage()) multiply_means(function);
  vectorise(function, variable::kColumn, columns, width);
  function.columns = columns;
  // An unrolled row's length is a template argument, so knowing only its steps is not enough.
  const int64_t steps = divide_up(columns.constant().value_or(0), int64_t{team} * width);
  function.steps = steps <= most_unrolled ? static_cast<int>(steps) : 0;
  return function;
}

}  // namespace tinyfuse
