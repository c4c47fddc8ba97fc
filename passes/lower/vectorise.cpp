// Vectorises a function. The variable becomes a multiple of the width plus a lane, and simplifying
// each address then shows whether the lanes are contiguous.
#include "passes/lower/vectorise.h"

#include <algorithm>
#include <functional>

#include "passes/graph/queries.h"

namespace tinyfuse {
namespace {

bool mentions(const Instruction& instruction, const std::string& variable) {
  return depends_on(instruction.index, variable) || depends_on(instruction.guard, variable);
}

// Of the atomics, only a sum of floats takes a vector. The lanes of the others go one by one, each
// across the warp's sectors.
bool is_scalar_atomic(const Instruction& instruction) {
  return instruction.combines &&
         (instruction.reduction != Reduction::sum || instruction.dtype != DType::f32);
}

}  // namespace

int packet_lanes(const Function& function, const std::string& variable, bool stores_only) {
  int widest = 2;
  for (const Instruction& instruction : function.body) {
    const bool counts = stores_only ? instruction.code == Opcode::store : is_access(instruction);
    if (is_scalar_atomic(instruction)) return 2;
    if (!counts || !depends_on(instruction.index, variable)) continue;
    // What a whole vector shares, such as the position of a gathered row, is loaded only once.
    if (instruction.code == Opcode::store || step_along(instruction.index, variable, {}, 7) != 0)
      widest = std::max(widest, size_of(instruction.dtype));
  }
  return 16 / widest;
}

int dividing_width(const Size& extent, int most) {
  while (!provably_multiple(extent, most)) most /= 2;
  return most;
}

void vectorise(Function& function, const std::string& variable, const Size& extent, int width) {
  function.width = width;
  const Substitution lanes{
      {variable, Size::index(variable, extent, width) + Size::index(variable::kLane, width)}};
  const Substitution first_lane{{variable::kLane, 0}};
  const std::string looped = function.lanes_are_rows ? variable::kColumn : variable;
  const auto dependencies = dependencies_of(function.body);
  for (size_t id = 0; id < function.body.size(); ++id) {
    Instruction& instruction = function.body[id];
    instruction.index = substitute(instruction.index, lanes);
    for (Size& condition : instruction.guard) {
      condition = substitute(condition, lanes);
      // A condition that changes sign only between vectors needs only the first lane.
      if (!depends_on(floor_div(condition, width), variable::kLane))
        condition = substitute(condition, first_lane);
    }
    std::erase_if(instruction.guard,
                  [](const Size& condition) { return provably_le(0, condition); });
    if (instruction.code == Opcode::reduce) {
      if (function.lanes_are_rows) instruction.varies = Varies::by_lane;
      continue;
    }

    const bool is_sum = instruction.code == Opcode::argument || instruction.code == Opcode::result;
    const bool by_lane =
        mentions(instruction, variable::kLane) || ((is_sum || instruction.combines) && width > 1);
    instruction.varies = by_lane                                   ? Varies::by_lane
                         : is_sum || mentions(instruction, looped) ? Varies::by_vector
                                                                   : Varies::never;
    bool address_by_lane = false;
    for (const ValueId read : dependencies[id]) {
      const Instruction& source = function.body[read];
      instruction.varies = std::max(instruction.varies, source.varies);
      address_by_lane =
          address_by_lane || (source.code == Opcode::lookup && source.varies == Varies::by_lane);
    }
    if (!is_access(instruction) || is_scalar_atomic(instruction) || address_by_lane ||
        stride_of(instruction.index, variable::kLane) != Size(1))
      continue;
    Instruction whole = instruction;
    whole.index = substitute(instruction.index, first_lane);
    whole.whole_vector = true;
    if (provably_multiple(whole.index, width) && !mentions(whole, variable::kLane))
      instruction = std::move(whole);
  }
}

void chain_loads(Function& function) {
  std::vector<Instruction>& body = function.body;
  const auto is_zero = [&](ValueId id) {
    return body[id].code == Opcode::constant && body[id].value == Literal{{0.0}};
  };
  const auto is_vector = [&](ValueId id) {
    return body[id].code == Opcode::load && body[id].whole_vector;
  };
  // Whether a value is zero wherever the condition is negative.
  const std::function<bool(ValueId, const Size&)> needs = [&](ValueId id, const Size& condition) {
    const auto implies = [&](const Size& each) { return provably_le(each, condition); };
    return is_zero(id) || (is_vector(id) && std::ranges::any_of(body[id].guard, implies) &&
                           (body[id].operands.empty() || needs(body[id].operands[0], condition)));
  };
  for (ValueId id = 0; id < body.size(); ++id) {
    if (body[id].code != Opcode::pointwise || body[id].function != Pointwise::where) continue;
    const Instruction& reached = body[body[id].operands[0]];
    const ValueId later = body[id].operands[1];
    const ValueId earlier = body[id].operands[2];
    const auto reads_later = [&](const Instruction& each) {
      return std::ranges::count(each.operands, later) > 0;
    };
    if (reached.code != Opcode::constant || reached.guard.size() != 1 || earlier > later ||
        !needs(later, reached.guard[0]) || !needs(earlier, -1 - reached.guard[0]))
      continue;
    if (!is_zero(later) && !is_zero(earlier)) {
      if (std::ranges::count_if(body, reads_later) > 1 || !body[later].operands.empty() ||
          body[later].dtype != body[earlier].dtype)
        continue;
      body[later].operands = {earlier};
    }
    for (Instruction& each : body)
      std::ranges::replace(each.operands, id, is_zero(later) ? earlier : later);
  }
}

void vectorise_rows(Function& function, const Size& rows, int width) {
  function.lanes_are_rows = true;
  vectorise(function, variable::kRow, rows, width);
  const Substitution counted{
      {variable::kRow, Size::index(variable::kRow, floor_div(rows, width)) * width}};
  for (Instruction& instruction : function.body) {
    instruction.index = substitute(instruction.index, counted);
    instruction.guard = substitute(instruction.guard, counted);
  }
}

}  // namespace tinyfuse
