// Schedules a running sum, with the pointwise work before it and after it.
#include <algorithm>
#include <bit>

#include "passes/lower/function_builder.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

constexpr int kScanThreads = 256;

// How the threads of codegen/kernels/base/scan.cuh share a line.
struct ScanTile {
  int team;
  int steps;
};

// A line has `vectors` of them, and there are `lines` threads for each of a team's ranks. Teams are
// as small as reads whole cache lines, fits in registers and fills the card.
ScanTile tile_for(int64_t vectors, int64_t lines, int least_team, const ScanTile& largest) {
  constexpr int64_t kBusyThreads = kTypicalMultiprocessors * 1024;
  int team = 1;
  while (team < largest.team && team < vectors &&
         (team < least_team || team * largest.steps < vectors || team * lines < kBusyThreads))
    team *= 2;
  return {team, std::clamp(divide_up(vectors, team), 1, largest.steps)};
}

ScheduledKernel schedule_scan(KernelBuilder& builder, const Group& group) {
  ProgramDraft& draft = builder.draft;
  const NodeId id = group.members[0];
  const Node& scan = builder.graph[id];
  const Shape outer(group.domain.begin(), group.domain.begin() + scan.axis);
  const Shape inner(group.domain.begin() + scan.axis + 1, group.domain.end());
  const Size& length = group.domain[scan.axis];
  const bool along_rows = element_count(inner) == 1;
  const Size matrices = element_count(outer);
  const Size rows = along_rows ? 1 : length;
  const Size columns = along_rows ? length : element_count(inner);

  const Size column = Size::index(variable::kColumn, columns);
  Index at = unflatten(Size::index(variable::kMatrix, matrices), outer);
  at.push_back(along_rows ? column : Size::index(variable::kRow, rows));
  std::ranges::copy(unflatten(along_rows ? 0 : column, inner), std::back_inserter(at));
  const std::vector<std::string> variables = {variable::kMatrix, variable::kRow, variable::kColumn};
  const Size elements = element_count(group.domain);
  FunctionBuilder reader(builder, "read", Function::Form::vector, variables, elements);
  Function read = reader.finish_with(reader.element(scan.inputs[0], at));
  FunctionBuilder finisher(builder, "finish", Function::Form::epilogue, variables, elements);
  finisher.compute_group(group, at);
  Function finish = finisher.finish();

  // Across lines, each lane has totals of its own, and registers hold those of four.
  const int most_lanes =
      std::min({packet_lanes(read, variable::kColumn), packet_lanes(finish, variable::kColumn),
                16 / size_of(scan.type.dtype), along_rows ? 8 : 4});
  const int width = draft.vectorises ? dividing_width(columns, most_lanes) : 1;
  vectorise(read, variable::kColumn, columns, width);
  builder.kernel.functions.push_back(std::move(read));
  add_epilogue(builder, std::move(finish), group, columns, width);

  const DType summed = is_half(scan.type.dtype) ? DType::f32 : scan.type.dtype;
  const int words = size_of(summed) / 4 * (along_rows ? 1 : width);  // of a thread's totals
  const Size vectors_across = along_rows ? 1 : floor_div(columns, width);
  const int in_cache_line = width * size_of(scan.type.dtype) == 16 ? 8 : 16;
  const auto across = static_cast<int>(
      std::bit_ceil<uint64_t>(std::min<int64_t>(draft.typical(vectors_across), in_cache_line)));
  const Size strips = matrices * ceil_div(vectors_across, across);
  const Size vectors = along_rows ? floor_div(length, width) : length;
  const ScanTile largest{kScanThreads / across, std::min(128 / (width * size_of(summed)), 16)};
  const bool has_tiles = range_of(vectors).max > largest.team * largest.steps;
  const int least_team = across == 1 ? 32 : 1;
  const ScanTile tile = has_tiles ? largest
                                  : tile_for(range_of(vectors).max, draft.typical(strips) * across,
                                             least_team, largest);

  builder.launch.blocks = has_tiles ? strips * ceil_div(vectors, tile.team * tile.steps)
                                    : ceil_div(strips, kScanThreads / (tile.team * across));
  if (has_tiles) {
    const TensorType type{DType::i64, {1 + builder.launch.blocks * across * words}};
    const int progress = draft.add_buffer({fmt::format("$scan{}", id), Storage::tickets, type});
    builder.pass_buffer(progress, true, 0, "progress");
  }
  builder.launch.flops = builder.launch.flops + elements;
  builder.kernel.threads = kScanThreads;
  builder.kernel.blocks_per_multiprocessor = 3;
  builder.kernel.shared_bytes = 2 * (kScanThreads / 32) * across * words * 4 + 16;
  builder.kernel.schedule =
      has_tiles ? fmt::format("tiles of {}", tile.team * tile.steps * (along_rows ? width : 1))
                : fmt::format("{} a line", counted(tile.team, "thread"));
  builder.set("Value", summed);
  builder.set("kAlongRows", along_rows);
  builder.set("kTeam", tile.team);
  builder.set("kAcross", across);
  builder.set("kSteps", tile.steps);
  builder.set_size("matrices", matrices);
  builder.set_size("rows", rows);
  builder.set_size("columns", columns);
  return builder.finish(scan.name,
                        fmt::format("{} along axis {}", to_string(scan.type), scan.axis));
}

}  // namespace

const Template kScan{"scan",      "scan.cuh",   "scan_lines", Template::Form::launch,
                     Tier::plain, schedule_scan};

}  // namespace tinyfuse
