// Schedules a map kernel whose loads run along another axis than its stores. The work on those
// loads alone becomes one function, and the rest an epilogue that is handed its result.
#include <algorithm>
#include <bit>

#include "passes/lower/function_builder.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

constexpr int64_t kLeastElements = 16384;

class TransposeScheduler {
 public:
  TransposeScheduler(KernelBuilder& builder, const Group& group, const Function& apply)
      : builder_(builder), group_(group), apply_(apply), reads_(dependencies_of(apply.body)) {}

  bool run() {
    constexpr int64_t kLocal = 256;  // elements that a warp or two read between them
    int axis = -1;
    for (int each = 0; each < group_.domain.size(); ++each) {
      const auto is_down = [&](const Instruction& load) { return runs_down(load, each); };
      if (typical(each, each + 1) > (axis < 0 ? 1 : typical(axis, axis + 1)) &&
          typical(each) > kLocal && std::ranges::any_of(apply_.body, is_down))
        axis = each;
    }
    const ValueId staged = axis < 0 ? -1 : value_to_stage(axis);
    if (staged >= 0) configure(axis, staged);
    return staged >= 0;
  }

 private:
  // The elements of the domain's axes from `first` up to `end`.
  Size elements(size_t first, size_t end = SIZE_MAX) const {
    const std::span<const Size> axes(group_.domain);
    const auto some = axes.first(std::min(end, axes.size())).subspan(first);
    return element_count({some.begin(), some.end()});
  }
  int64_t typical(size_t first, size_t end = SIZE_MAX) const {
    return builder_.draft.typical(elements(first, end));
  }

  // How far an access moves over so many elements of the domain.
  int64_t moves(const Instruction& access, int64_t count) const {
    return step_along(access.index, variable::kElement, builder_.draft.program.typical, count);
  }
  bool runs_down(const Instruction& load, int axis) const {
    if (load.code != Opcode::load) return false;
    // Every other element, as in a strided convolution, still uses half of each sector.
    const int64_t down = moves(load, typical(axis + 1));
    return (down == 1 && moves(load, 1) > 1) || (down == 2 && moves(load, 1) >= 16);
  }

  // Of the values that need no load along a row, the first with the most loads down a column.
  ValueId value_to_stage(int axis) const {
    std::vector<std::set<ValueId>> down(reads_.size());
    std::vector<bool> is_barred(reads_.size());
    ValueId best = -1;
    for (ValueId id = 0; id < reads_.size(); ++id) {
      const Instruction& each = apply_.body[id];
      if (runs_down(each, axis)) down[id] = {id};
      is_barred[id] = each.code == Opcode::lookup || !each.gives_a_value() ||
                      (each.code == Opcode::load && moves(each, 1) == 1);
      for (const ValueId read : reads_[id]) {
        down[id].insert(down[read].begin(), down[read].end());
        is_barred[id] = is_barred[id] || is_barred[read];
      }
      if (!is_barred[id] && down[id].size() > (best < 0 ? 0 : down[best].size())) best = id;
    }
    return best;
  }

  void configure(int axis, ValueId staged) {
    const Size rows = elements(0, axis + 1);
    const Size columns = elements(axis + 1);
    const Substitution in_rows{{variable::kElement, Size::index(variable::kRow, rows) * columns +
                                                        Size::index(variable::kColumn, columns)}};
    Function finish{"finish",
                    Function::Form::epilogue,
                    {variable::kMatrix, variable::kRow, variable::kColumn},
                    apply_.body};
    allow_approximations(finish);
    for (Instruction& each : finish.body) {
      each.index = substitute(each.index, in_rows);
      each.guard = substitute(each.guard, in_rows);
    }
    const DType dtype = finish.body[staged].dtype;
    Function read{"read",
                  Function::Form::vector,
                  {variable::kRow, variable::kColumn},
                  {finish.body.begin(), finish.body.begin() + staged + 1}};
    for (Instruction& each : read.body) {
      if (each.code == Opcode::lookup) each.parameter = -1;  // the epilogue checks it
    }
    read.body.push_back({.code = Opcode::result, .dtype = dtype, .operands = {staged}});
    finish.body[staged] = {.code = Opcode::argument, .dtype = dtype};
    drop_unused(read);
    drop_unused(finish);

    vectorise(read, variable::kRow, rows, dividing_width(rows, packet_lanes(read, variable::kRow)));
    // Small tiles spread little work over the card. Large ones make a 16-bit row 256 bytes long.
    const int64_t each = typical(0) / kTypicalMultiprocessors;
    const bool is_small = each < 8192;
    const bool is_large = each > 65536 && read.width == 8;
    const bool is_narrow_and_half = std::min(typical(0, axis + 1), typical(axis + 1)) <= 16 &&
                                    packet_lanes(read, variable::kRow) == 8;
    const int tile_elements = is_small ? 1024 : is_narrow_and_half ? 2048 : is_large ? 8192 : 4096;
    const int square = is_small ? 32 : 64;
    if (is_small) builder_.kernel.threads = 128;
    // A short side leaves the tile's elements to the other.
    const auto side = [&](const Size& extent) {
      return static_cast<int>(
          std::bit_ceil<uint64_t>(std::clamp<int64_t>(builder_.draft.typical(extent), 2, square)));
    };
    const int tile_columns = side(columns) < square ? side(columns) : tile_elements / side(rows);
    const int tile_rows = tile_elements / tile_columns;
    const DType value = is_narrow(dtype) ? DType::f32 : dtype;
    builder_.set("Value", value);
    builder_.set("kTileRows", tile_rows);
    builder_.set("kTileColumns", tile_columns);
    builder_.set("kReadWidth", read.width);
    builder_.set_size("rows", rows);
    builder_.set_size("columns", columns);
    builder_.kernel.functions.push_back(std::move(read));
    const int width = dividing_width(columns, packet_lanes(finish, variable::kColumn));
    add_epilogue(builder_, std::move(finish), group_, columns, width);

    builder_.kernel.template_file = "transpose.cuh";
    builder_.kernel.template_function = "transpose_tiles";
    builder_.kernel.shared_bytes = tile_rows * (tile_columns + 1) * size_of(value);
    builder_.kernel.schedule = fmt::format("transposing {}x{}", tile_rows, tile_columns);
    builder_.launch.blocks = ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns);
  }

  KernelBuilder& builder_;
  const Group& group_;
  const Function& apply_;
  std::vector<std::vector<ValueId>> reads_;
};

}  // namespace

bool schedule_transpose(KernelBuilder& builder, const Group& group, const Function& apply) {
  return !builder.is_stage() && builder.draft.vectorises &&
         builder.draft.typical(element_count(group.domain)) >= kLeastElements &&
         TransposeScheduler(builder, group, apply).run();
}

}  // namespace tinyfuse
