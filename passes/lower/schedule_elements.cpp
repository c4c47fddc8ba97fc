// Schedules the map and rows kernels, which hold no matmul or attention.
#include <algorithm>
#include <bit>
#include <optional>

#include "passes/lower/function_builder.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

using Form = Function::Form;

constexpr int64_t kResidentThreads = kTypicalMultiprocessors * 2048;

int power_of_two(int64_t least, int64_t most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(least, 1, most)));
}

// Threads for each row that runs along memory: as few as fill the card, and as keep a row of up to
// 32,768 in their registers from one pass to the next. A warp keeps 256 vectors of `lanes`.
int team_for(int64_t rows, int64_t columns, int64_t lanes) {
  if (columns <= 16) return 1;
  if (columns >= 512 && columns <= 1024 && rows <= kTypicalMultiprocessors) return 256;
  if (columns <= 1024 || (columns <= 256 * lanes && rows * 64 >= kResidentThreads)) return 32;
  return columns <= 8192 ? 256 : 1024;
}

// Whether more of a row function's accesses run from row to row in memory than along a row.
bool runs_across(const Function& function, const Bindings& typical) {
  int votes = 0;
  for (const Instruction& each : function.body) {
    if (each.code != Opcode::load && each.code != Opcode::store) continue;
    const int64_t to_row = step_along(each.index, variable::kRow, typical);
    const int64_t to_column = step_along(each.index, variable::kColumn, typical);
    if (to_row > 0 && to_column > 0) votes += to_row < to_column ? 1 : -1;
  }
  return votes > 0;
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

void add_map(KernelBuilder& builder, Function vector, const Size& elements) {
  Function tail = vector;
  int width = builder.draft.vectorises ? packet_lanes(vector, variable::kElement) : 1;
  while (width > 1 && range_of(elements).max < width) width /= 2;
  vectorise(vector, variable::kElement, elements, width);
  builder.kernel.functions.push_back(std::move(vector));
  const bool has_tail = !provably_multiple(elements, width);
  if (has_tail) {
    tail.name = "apply_one";
    vectorise(tail, variable::kElement, elements, 1);
    builder.kernel.functions.push_back(std::move(tail));
  }
  builder.kernel.schedule = fmt::format("{} a thread", width);
  builder.set("kWidth", width);
  builder.set("kHasTail", has_tail);
  builder.set_size("elements", elements);
  builder.launch.blocks = ceil_div(elements, int64_t{builder.kernel.threads} * width);
}

ScheduledKernel schedule_map(KernelBuilder& builder, const Group& group) {
  const ProgramDraft& draft = builder.draft;
  const Size elements = element_count(group.domain);
  FunctionBuilder apply(builder, "apply", Form::effect, {variable::kElement}, elements);
  apply.compute_group(group, unflatten(Size::index(variable::kElement, elements), group.domain));
  Function function = apply.finish();
  builder.kernel.threads = 256;
  if (!schedule_transpose(builder, group, function))
    add_map(builder, std::move(function), elements);
  const Node& last = builder.graph[group.members.back()];
  if (draft.choices.is_copy[group.members.back()] && last.op == Op::view) {
    builder.launch.notes.emplace_back(
        "It copies an operand whose rows are not contiguous and aligned, as its reader needs.");
  }
  return builder.finish(last.name, to_string(last.type));
}

// A rows group, and the threads that each of its rows gets.
struct Rows {
  // Its members in the kernel are named `process` and `rows`, each after `prefix`.
  Rows(KernelBuilder& builder, const Group& group, const std::string& prefix)
      : group(group), prefix(prefix), columns(group.domain[group.axis]), others(group.domain) {
    others.erase(others.begin() + group.axis);
    Index at = unflatten(Size::index(variable::kRow, count()), others);
    at.insert(at.begin() + group.axis, Size::index(variable::kColumn, columns));
    FunctionBuilder made(builder, prefix + "process", Form::row, {variable::kRow},
                         count() * columns);
    made.compute_group(group, at);
    process = made.finish();
    team = team_for(builder.draft.typical(count()), builder.draft.typical(columns), lanes());
    if (builder.is_stage()) team = std::min(team, kStageThreads);
  }

  Size count() const { return element_count(others); }

  int lanes() const { return dividing_width(columns, packet_lanes(process, variable::kColumn)); }

  // Lets a warp serve several rows, if they run across memory or are many and short. Says whether
  // it does.
  bool interleave(KernelBuilder& builder) {
    const int64_t rows = std::max<int64_t>(builder.draft.typical(count()), 1);
    const int64_t length = builder.draft.typical(columns);
    if (runs_across(process, builder.draft.program.typical)) {
      if (team == 1) return false;
      is_across = true;
      // A thread keeps up to 32 columns from one pass to the next.
      const auto is_by_column = [](const Instruction& each) {
        return each.code == Opcode::store && depends_on(each.index, variable::kColumn);
      };
      const bool has_passes =
          std::ranges::any_of(process.body, is_by_column) ||
          std::ranges::count(process.body, Opcode::reduce, &Instruction::code) > 1;
      const int64_t to_keep = has_passes ? divide_up(length, 32) : 1;
      // Few rows are spread over more blocks, as long as a warp reads whole sectors.
      const int side_by_side = power_of_two(std::max(rows / 128, std::min<int64_t>(rows, 8)), 32);
      team = power_of_two(std::min(std::max(kResidentThreads / 2 / rows, to_keep), length / 8),
                          1024 / side_by_side);
      builder.kernel.threads = std::max(team * side_by_side, 128);
    } else if (team <= 32 && rows * 16 >= kResidentThreads) {
      team = power_of_two(divide_up(length, int64_t{4} * lanes()), 32);
    }
    if (team == 1 || (!is_across && team >= 32)) return false;
    builder.kernel.template_file = "rows_interleaved.cuh";
    builder.kernel.template_function = "reduce_rows_interleaved";
    builder.kernel.shared_bytes = builder.kernel.threads * size_of(DType::i64);
    builder.set("kAcross", is_across);
    return true;
  }

  // Returns the blocks that it needs.
  Size add_to(KernelBuilder& builder) {
    // More than a warp must be the whole block.
    if (team > 32 && !is_across) team = builder.kernel.threads;
    builder.kernel.functions.push_back(finish_row_function(
        builder, std::move(process), columns, team, builder.draft.vectorises && !is_across));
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
  std::string prefix;
  Size columns;
  Shape others;
  Function process;
  int team;
  bool is_across = false;
};

ScheduledKernel schedule_rows(KernelBuilder& builder, const Group& group) {
  Rows first(builder, group, "");
  std::optional<Rows> second;
  if (group.second >= 0)
    second.emplace(builder, builder.draft.fusion.groups[group.second], "second_");
  builder.kernel.threads =
      builder.is_stage() ? kStageThreads : std::max({first.team, second ? second->team : 0, 128});
  builder.kernel.shared_bytes = kTeamSlotBytes;
  const bool interleaves = !second && !builder.is_stage() && first.interleave(builder);
  builder.launch.blocks = first.add_to(builder);
  builder.set("kTeam", first.team);
  builder.kernel.schedule = interleaves        ? fmt::format("{} threads a row", first.team)
                            : first.team == 1  ? "a thread a row"
                            : first.team == 32 ? "a warp a row"
                                               : "a block a row";
  std::string shapes = first.describe(builder.graph);
  if (second) {
    builder.kernel.template_function = "reduce_rows_of_two";
    builder.set_size("first_blocks", builder.launch.blocks);
    builder.launch.blocks = builder.launch.blocks + second->add_to(builder);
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
  const int64_t most_unrolled = kernel.is_stage() || !vectorises ? 32 : reduces ? 8 : 16;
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
