// Schedules the map and rows kernels, which hold no matmul or attention.
#include <algorithm>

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

ScheduledKernel schedule_rows(KernelBuilder& builder, const Group& group) {
  const ProgramDraft& draft = builder.draft;
  const Size& columns = group.domain[group.axis];
  Shape others = group.domain;
  others.erase(others.begin() + group.axis);
  const Size rows = element_count(others);
  Index at = unflatten(Size::index(variable::kRow, rows), others);
  at.insert(at.begin() + group.axis, Size::index(variable::kColumn, columns));
  const bool is_last_axis = element_count({others.begin() + group.axis, others.end()}) == 1;
  int team = team_for(draft.typical(rows), draft.typical(columns), is_last_axis);
  if (builder.is_stage()) team = std::min(team, kStageThreads);

  FunctionBuilder process(builder, "process", Form::row, {variable::kRow}, rows * columns);
  process.compute_group(group, at);
  builder.kernel.functions.push_back(
      finish_row_function(builder, process.finish(), columns, team, draft.vectorises));
  builder.kernel.threads = builder.is_stage() ? kStageThreads : std::max(team, 128);
  builder.kernel.shared_bytes = kTeamSlotBytes;
  builder.kernel.schedule = team == 1    ? "a thread a row"
                            : team == 32 ? "a warp a row"
                                         : "a block a row";
  builder.set("kTeam", team);
  builder.set_size("rows", rows);
  builder.launch.blocks = ceil_div(rows, builder.kernel.threads / team);
  const auto reduces = [&](NodeId id) { return builder.graph[id].op == Op::reduce; };
  const Node& first =
      builder.graph[*std::find_if(group.members.begin(), group.members.end(), reduces)];
  return builder.finish(
      first.name,
      fmt::format("{} along axis {}", to_string(builder.graph[first.inputs[0]].type), group.axis));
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
