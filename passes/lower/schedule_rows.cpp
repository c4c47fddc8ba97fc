// Schedules the rows kernels, which hold reductions and the pointwise work around them.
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
// With so many, blocks take turns, and what counts is how many of them fit on the card at once.
constexpr int64_t kManyRows = 16384;
constexpr int kMostOfWarp = 72;  // values of a row that each thread of a lone warp keeps

int power_of_two(int64_t least, int64_t most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(least, 1, most)));
}

// Threads for each row that runs along memory: as few as fill the card, and as keep a row of up to
// 32,768 in their registers from one pass to the next. A warp keeps 256 vectors of `lanes`.
int team_for(int64_t rows, int64_t columns, int64_t lanes) {
  if (columns <= 16) return 1;
  if (columns >= 512 && columns <= 1024 && rows <= kTypicalMultiprocessors) return 256;
  if (columns > 1024 && rows >= kManyRows)
    return power_of_two(divide_up(columns, std::max<int64_t>(4 * lanes, 16)), 1024);
  if (columns <= 1024 || (columns <= 256 * lanes && rows * 64 >= kResidentThreads)) return 32;
  return columns <= 8192 ? 256 : 1024;
}

// Whether more of a row function's accesses run from row to row in memory than along a row.
bool runs_across(const Function& function, const Bindings& typical) {
  int votes = 0;
  for (const Instruction& each : function.body) {
    if (!is_access(each)) continue;
    const int64_t to_row = step_along(each.index, variable::kRow, typical);
    const int64_t to_column = step_along(each.index, variable::kColumn, typical);
    if (to_row > 0 && to_column > 0) votes += to_row < to_column ? 1 : -1;
  }
  return votes > 0;
}

bool is_along_row(const Instruction& each) {
  return is_access(each) && depends_on(each.index, variable::kColumn);
}

// An unrolled row's length is a template argument, so knowing only its steps is not enough.
void unroll(Function& function, const Size& columns, int64_t at_once, int64_t most_steps) {
  const int64_t steps = divide_up(columns.constant().value_or(0), at_once);
  function.columns = columns;
  function.steps = steps <= most_steps ? static_cast<int>(steps) : 0;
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
    rows = std::max<int64_t>(builder.draft.typical(count()), 1);
    length = builder.draft.typical(columns);
    team = team_for(rows, length, lanes());
    // A block for each row would take longer to start than to move so few bytes.
    if (rows >= kManyRows && length <= 32 * kMostOfWarp &&
        builder.draft.typical(builder.bytes()) / rows < 4500)
      team = std::min(team, 32);
    if (builder.is_stage()) {
      team = std::min(team, kStageThreads);
    } else {
      allow_approximations(process);
      process.keeps_shared = rows < kManyRows;
    }
  }

  Size count() const { return element_count(others); }

  int lanes() const { return dividing_width(columns, packet_lanes(process, variable::kColumn)); }

  bool has_passes() const {
    const auto stores = [](const Instruction& it) {
      return it.code == Opcode::store && is_along_row(it);
    };
    const auto dependencies = dependencies_of(process.body);
    std::vector<bool> follows_reduction(process.body.size());
    for (ValueId id = 0; id < process.body.size(); ++id) {
      const bool reduces = process.body[id].code == Opcode::reduce;
      const bool waits = std::ranges::any_of(
          dependencies[id], [&](ValueId read) -> bool { return follows_reduction[read]; });
      if (reduces && waits) return true;
      follows_reduction[id] = reduces || waits;
    }
    // An argmax beside a maximum takes as many registers as a second pass.
    return std::ranges::any_of(process.body, stores) || reductions() > (has_argmax() ? 1 : 2);
  }

  int64_t reductions() const {
    return std::ranges::count(process.body, Opcode::reduce, &Instruction::code);
  }

  bool has_argmax() const {
    return std::ranges::any_of(process.body, [](const Instruction& each) {
      return each.code == Opcode::reduce && each.reduction == Reduction::argmax;
    });
  }

  // Of the widest type that changes along a row and from one to the next.
  int element_bytes() const {
    int bytes = 2;
    for (const Instruction& each : process.body) {
      if (is_along_row(each) && depends_on(each.index, variable::kRow))
        bytes = std::max(bytes, size_of(each.dtype));
    }
    return bytes;
  }

  // Whether each access along a row moves 16 bytes.
  bool moves_packets() const {
    Function wide = process;
    vectorise(wide, variable::kColumn, columns, lanes());
    return lanes() * element_bytes() >= 16 &&
           std::ranges::all_of(wide.body, [](const Instruction& each) {
             return each.whole_vector || !is_access(each) || each.varies != Varies::by_lane;
           });
  }

  // The most adjacent rows, up to `most`, that a thread can take at once. Their accesses must be
  // vectors. For short rows it is enough that they lie at fixed distances, since NVRTC joins those.
  int rows_at_once(int64_t most, bool are_short) const {
    most = std::clamp<int64_t>(std::min(most, rows * length / kResidentThreads / 2), 1, 8);
    int width = dividing_width(count(), static_cast<int>(std::bit_floor<uint64_t>(most)));
    for (; width > 1; width /= 2) {
      Function wide = process;
      vectorise_rows(wide, count(), width);
      const auto suits = [&](const Instruction& each) {
        if (!is_along_row(each) || each.whole_vector || each.varies != Varies::by_lane) return true;
        const std::optional<Size> stride = stride_of(each.index, variable::kLane);
        return are_short && stride && stride->constant() && (each.guard.empty() || width == 2);
      };
      if (std::ranges::all_of(wide.body, suits)) break;
    }
    return width;
  }

  // Gives neighbouring threads neighbouring rows, and each thread as many columns as it can load
  // at once. Every lane has merges of its own, so a row of several passes gets few lanes.
  void spread_across(KernelBuilder& builder) {
    const int bytes = !has_passes() ? 16 : length <= 256 ? 4 : 0;
    if (builder.draft.vectorises) width = rows_at_once(bytes / element_bytes(), false);
    const int64_t sets = rows / width;
    const bool is_wide = width * element_bytes() > 4;
    const bool has_small_blocks =
        is_wide || ((!has_passes() || has_argmax()) && sets * 16 >= kResidentThreads);
    const int most_threads = has_small_blocks ? 256 : 1024;
    most_steps = is_wide ? 16 : 32;
    const bool has_one_load = std::ranges::count_if(process.body, is_along_row) == 1;
    const bool is_crowded = is_wide && (width == 8 || !has_one_load);  // in its registers
    const int64_t to_fit = divide_up(length, is_crowded ? 8 : width > 1 ? 16 : 32);
    // Few rows are spread over more blocks, as long as a warp reads whole sectors.
    const int side_by_side = power_of_two(std::max(sets / 128, std::min<int64_t>(sets, 8)), 32);
    team = power_of_two(std::min(std::max(kResidentThreads / 2 / sets, to_fit), length / 8),
                        most_threads / std::min(side_by_side, is_wide ? 8 : 32));
    builder.kernel.threads = std::clamp(team * side_by_side, 128, most_threads);
    // Left to itself, ptxas takes so many registers that one block runs alone.
    if (is_wide && has_one_load) builder.kernel.blocks_per_multiprocessor = 3;
    is_across = true;
  }

  // Takes many short rows through shared memory, if they lie end to end and are no whole packets.
  bool stage(KernelBuilder& builder) {
    constexpr int kLeastBytes = 8 << 10;  // of a block
    constexpr int kMostBytes = 32 << 10;
    if (team != 1 || !builder.draft.vectorises || !columns.constant() || length < 3 ||
        rows < kManyRows || moves_packets())
      return false;
    Kernel& kernel = builder.kernel;
    const Size in_turn =
        Size::index(variable::kRow, count()) * columns + Size::index(variable::kColumn, columns);
    int bytes = 0;  // of a row
    for (int i = 0; i < kernel.parameters.size(); ++i) {
      const auto is_own = [&](const Instruction& each) { return each.parameter == i; };
      const auto suits = [&](const Instruction& each) {
        return !is_own(each) ||
               (is_access(each) && each.index == in_turn && each.guard.empty() && !each.combines &&
                (each.code == Opcode::store) ==
                    (kernel.parameters[i].kind == Parameter::Kind::written));
      };
      const int more = static_cast<int>(length) * size_of(kernel.parameters[i].dtype);
      if (std::ranges::none_of(process.body, is_own) || !std::ranges::all_of(process.body, suits) ||
          (bytes + more) * kernel.threads > kMostBytes)
        continue;
      kernel.parameters[i].is_staged = true;
      bytes += more;
    }
    if (bytes == 0) return false;
    const int64_t turns = std::min<int64_t>(divide_up(kLeastBytes, bytes * kernel.threads),
                                            divide_up(rows, kResidentThreads));
    tile_rows = kernel.threads * static_cast<int>(turns);
    kernel.template_file = "rows_staged.cuh";
    kernel.template_function = "reduce_rows_staged";
    kernel.shared_bytes = tile_rows * bytes;
    builder.set("kColumns", static_cast<int>(length));
    builder.set("kTileRows", tile_rows);
    return true;
  }

  // Lets a warp serve several rows, if they run across memory or are many and short. Says whether
  // they then need the interleaved template.
  bool interleave(KernelBuilder& builder) {
    if (team == 1) {
      if (builder.draft.vectorises && columns.constant() && length > 0 && !moves_packets())
        width = rows_at_once(
            std::min<int64_t>((has_passes() ? 64 : 128) / length, 16 / element_bytes()), true);
    } else if (runs_across(process, builder.draft.program.typical)) {
      spread_across(builder);
    } else if (team <= 32 && rows * 16 >= kResidentThreads) {
      team = power_of_two(divide_up(length, int64_t{4} * lanes()), 32);
    }
    if (team == 1 || (team <= 32 && !is_across))
      builder.kernel.threads = builder.block_size(floor_div(count(), width) * team, 128);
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
    if (width > 1) {
      vectorise_rows(process, count(), width);
      unroll(process, columns, team, most_steps);
    } else {
      process = finish_row_function(builder, std::move(process), columns, team,
                                    builder.draft.vectorises && !is_across && tile_rows == 0);
    }
    builder.kernel.functions.push_back(std::move(process));
    builder.set_size(prefix + "rows", floor_div(count(), width));
    return ceil_div(floor_div(count(), width),
                    tile_rows > 0 ? tile_rows : builder.kernel.threads / team);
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
  int64_t rows;  // typical, as is `length`
  int64_t length;
  int team;
  int width = 1;  // rows that a team takes at once
  int most_steps = 16;
  int tile_rows = 0;  // of a block, if they are staged
  bool is_across = false;
};

ScheduledKernel schedule_rows(KernelBuilder& builder, const Group& group) {
  Rows first(builder, group, "");
  std::optional<Rows> second;
  if (group.second >= 0)
    second.emplace(builder, builder.draft.fusion.groups[group.second], "second_");
  builder.kernel.threads =
      builder.is_stage()
          ? kStageThreads
          : std::max({first.team, second ? second->team : 0, first.team > 32 ? 0 : 128});
  builder.kernel.shared_bytes = kTeamSlotBytes;
  const bool is_alone = !second && !builder.is_stage();
  const bool stages = is_alone && first.stage(builder);
  const bool interleaves = is_alone && !stages && first.interleave(builder);
  builder.launch.blocks = first.add_to(builder);
  builder.set("kTeam", first.team);
  builder.kernel.schedule = interleaves        ? fmt::format("{} threads a row", first.team)
                            : first.team == 1  ? "a thread a row"
                            : first.team == 32 ? "a warp a row"
                                               : "a block a row";
  if (stages) builder.kernel.schedule += ", through shared memory";
  if (first.width > 1) builder.kernel.schedule += fmt::format(", {} rows at once", first.width);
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
  // Tags take half of an exchanged packet, so a stage gets half the lanes.
  const int lanes = packet_lanes(function, variable::kColumn) / (kernel.is_stage() ? 2 : 1);
  const int width = vectorises ? dividing_width(columns, lanes) : 1;
  if (kernel.is_stage()) multiply_means(function);
  vectorise(function, variable::kColumn, columns, width);
  unroll(function, columns, int64_t{team} * width,
         kernel.is_stage() || !vectorises
             ? 32
             : std::max(reduces ? 8 : 16, (team == 32 ? kMostOfWarp : 32) / width));
  return function;
}

}  // namespace tinyfuse
