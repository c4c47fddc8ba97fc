// Lowers graph nodes to scalar instructions, with a case for each op that works on one element.
#include "passes/lower/function_builder.h"

#include <algorithm>

#include "passes/fusion/positions.h"
#include "support/error.h"

namespace tinyfuse {

FunctionBuilder::FunctionBuilder(KernelBuilder& kernel, std::string name, Function::Form form,
                                 std::vector<std::string> variables, Size calls)
    : kernel_(kernel),
      graph_(kernel.graph),
      function_{std::move(name), form, std::move(variables)},
      calls_(std::move(calls)) {}

ValueId FunctionBuilder::add(Instruction instruction) {
  const auto id = static_cast<ValueId>(function_.body.size());
  if (instruction.code != Opcode::reduce && instruction.code != Opcode::store) {
    const auto [entry, is_new] =
        known_.try_emplace({instruction.code, instruction.dtype, instruction.function,
                            to_string(instruction.value), instruction.parameter, instruction.index,
                            instruction.operands, instruction.guard, instruction.from_end},
                           id);
    if (!is_new) return entry->second;
  }
  if (instruction.code == Opcode::lookup) instruction.defines = "$at" + std::to_string(id);
  function_.body.push_back(std::move(instruction));
  return id;
}

ValueId FunctionBuilder::index_value(const Size& value, DType dtype) {
  return add({.code = Opcode::index, .dtype = dtype, .index = value});
}

ValueId FunctionBuilder::load_buffer(int buffer, const Size& index) {
  const Buffer& held = kernel_.draft.program.buffers[buffer];
  return add({.code = Opcode::load,
              .dtype = held.type.dtype,
              .name = {held.name},
              .parameter = kernel_.access(buffer, false, calls_),
              .index = index});
}

ValueId FunctionBuilder::element(NodeId id, const Index& index, const std::vector<Size>& guard) {
  // Fusion has proved that a group reads its own members only where it holds them, unless it can
  // compute them again.
  const auto member = members_.find(id);
  const bool is_member = member != members_.end();
  const bool by_index = is_elementwise(graph_[id]) || graph_[id].op == Op::matmul;
  if (is_member && !(recomputes_members_ && by_index && !member->second.contains({}))) {
    const std::map<Index, ValueId>& sides = member->second;
    return sides.size() == 1 ? sides.begin()->second : sides.at(index);
  }
  if (const auto known = elements_.find({id, index, guard}); known != elements_.end())
    return known->second;
  const bool in_memory = is_leaf(graph_[id]) || kernel_.draft.fusion.group_of[id] != kNoGroup;
  const ValueId value =
      in_memory && !is_member ? load(id, index, guard) : compute(id, index, guard);
  return elements_[{id, index, guard}] = value;
}

ValueId FunctionBuilder::load(NodeId id, const Index& index, std::vector<Size> guard) {
  const Node& node = graph_[id];
  // A load that cannot leave its tensor needs no guard, and without one it can start early.
  bool is_safe = !guard.empty();
  for (size_t axis = 0; is_safe && axis < index.size(); ++axis) {
    const Size& extent = node.shape()[axis];
    is_safe = provably_le(1, extent) && provably_le(0, index[axis]) &&
              provably_le(index[axis] + 1, extent);
  }
  if (is_safe) guard.clear();
  if (node.encoding) internal_error("only a matmul can read the weight \"{}\"", node.name);
  return add({.code = Opcode::load,
              .dtype = node.type.dtype,
              .name = {node.name},
              .parameter = kernel_.access(kernel_.draft.buffer_of(id), false, calls_),
              .index = flatten(index, node.shape()),
              .guard = std::move(guard)});
}

ValueId FunctionBuilder::clamped(ValueId position, const Size& extent, bool from_end) {
  const DType dtype = function_.body[position].dtype;
  const auto apply = [&](Pointwise function, std::vector<ValueId> operands) {
    return add({.code = Opcode::pointwise,
                .dtype = function == Pointwise::lt ? DType::boolean : dtype,
                .operands = std::move(operands),
                .name = function_.body[position].name,
                .function = function});
  };
  const ValueId zero = add({.code = Opcode::constant, .dtype = dtype});
  if (from_end) {
    position = apply(Pointwise::where,
                     {apply(Pointwise::lt, {position, zero}),
                      apply(Pointwise::add, {position, index_value(extent, dtype)}), position});
  }
  return apply(Pointwise::max,
               {apply(Pointwise::min, {position, index_value(extent - 1, dtype)}), zero});
}

// Where a gather reads, or a scatter or a cache_write writes.
Index FunctionBuilder::look_up(NodeId id, const Index& index, std::vector<Size>& guard) {
  const Node& node = graph_[id];
  const Node& table = graph_[node.inputs[0]];
  const std::vector<Size> outer_guard = guard;
  Index position = apply_map(node.map, index);
  for (size_t k = 0; k < node.axes.size(); ++k) {
    const NodeId source = node.inputs[node.inputs.size() - node.axes.size() + k];
    const Size& extent = table.shape()[node.axes[k]];
    Instruction lookup{.code = Opcode::lookup,
                       .dtype = graph_[source].type.dtype,
                       .operands = {element(source, index, outer_guard)},
                       .name = {graph_[behind_views(graph_, source)].name},
                       .index = extent};
    if (kernel_.draft.choices.checked_earlier.contains(id)) {
      lookup.operands = {clamped(lookup.operands[0], extent, node.from_end)};
    } else if (!is_own_position(graph_, source)) {
      lookup.parameter = kernel_.access(kernel_.draft.fault_flag(), true, 0);
      lookup.guard = outer_guard;
      lookup.from_end = node.from_end;
    }
    const ValueId found = add(std::move(lookup));
    position[node.axes[k]] = Size::index(function_.body[found].defines, extent);
    if (!provably_le(1, extent)) guard.push_back(extent - 1);
  }
  return position;
}

// A select over guarded loads.
ValueId FunctionBuilder::concat(NodeId id, const Index& index, const std::vector<Size>& guard) {
  const Node& node = graph_[id];
  ValueId result = -1;
  Index inside = index;
  // Loads with no guard can all be made before the row's first pass.
  const std::vector<Element> wrapped =
      recomputes_members_ ? wrapped_parts(graph_, {id, index}) : std::vector<Element>();
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const NodeId part = node.inputs[i];
    const bool is_first = i == 0;
    const Size position = inside[node.axis];
    const Size& extent = graph_[part].shape()[node.axis];
    std::vector<Size> part_guard = guard;
    if (!is_first) part_guard.push_back(position);
    part_guard.push_back(extent - 1 - position);
    std::erase_if(part_guard, [](const Size& condition) { return provably_le(0, condition); });
    const ValueId value = wrapped.empty() ? element(part, inside, part_guard)
                                          : element(part, wrapped[i].index, guard);
    if (is_first) {
      result = value;
    } else {
      const ValueId reached = add({.code = Opcode::constant,
                                   .dtype = DType::boolean,
                                   .value = {int64_t{1}},
                                   .guard = {position}});
      result = add({.code = Opcode::pointwise,
                    .dtype = node.type.dtype,
                    .operands = {reached, value, result},
                    .name = {node.name},
                    .function = Pointwise::where});
    }
    inside[node.axis] = position - extent;
  }
  return result;
}

ValueId FunctionBuilder::compute(NodeId id, const Index& index, const std::vector<Size>& guard) {
  const Node& node = graph_[id];
  Instruction instruction{.dtype = node.type.dtype, .name = {node.name}};
  if (node.op != Op::constant && node.op != Op::view) kernel_.carries_out(id);
  if (const auto source = source_of(graph_, {id, index}))
    return element(source->node, source->index, guard);
  switch (node.op) {
    case Op::gather: {
      std::vector<Size> inner_guard = guard;
      const Index position = look_up(id, index, inner_guard);
      return element(node.inputs[0], position, inner_guard);
    }
    case Op::concat:
      return concat(id, index, guard);
    case Op::scatter:
    case Op::cache_write:
      return element(node.inputs[1], index, guard);
    case Op::constant:
      instruction.value = {node.value};
      break;
    case Op::index:
      instruction.code = Opcode::index;
      instruction.index = apply_map(node.map[0], index);
      break;
    case Op::pointwise:
    case Op::cast:
      instruction.code = node.op == Op::cast ? Opcode::cast : Opcode::pointwise;
      instruction.function = node.function;
      for (const NodeId input : node.inputs)
        instruction.operands.push_back(element(input, index, guard));
      if (node.op == Op::pointwise) kernel_.launch.flops = kernel_.launch.flops + calls_;
      break;
    case Op::reduce:
      instruction.code = Opcode::reduce;
      instruction.reduction = node.reduction;
      instruction.operands = {element(node.inputs[0], index, guard)};
      instruction.index = index[node.axis];
      kernel_.launch.flops = kernel_.launch.flops + calls_;
      break;
    case Op::scan:
    case Op::matmul:
    case Op::scores:
    case Op::attention:
    case Op::log_sum_exp:
    case Op::attention_backward:
      instruction.code = Opcode::argument;
      if (node.paired) instruction.index = mod(index.back(), 2);
      if (function_.form == Function::Form::row) instruction.index = index.back();
      break;
    default:
      internal_error("node \"{}\" is in memory and cannot be computed", node.name);
  }
  return add(std::move(instruction));
}

// A store converts by itself, two values to an instruction, so a cast just before it is dropped.
ValueId FunctionBuilder::unrounded(ValueId value) const {
  const Instruction& cast = function_.body[value];
  const bool rounds = cast.code == Opcode::cast && is_narrow(cast.dtype) &&
                      is_float(function_.body[cast.operands[0]].dtype);
  return rounds ? cast.operands[0] : value;
}

void FunctionBuilder::store(NodeId id, const Placement& placement) {
  const Node& node = graph_[id];
  std::vector<Size> guard = placement.guard;
  const bool writes = is_write(node);
  Index position = writes ? look_up(id, placement.index, guard) : placement.index;
  const Size elements = floor_div(element_count(graph_[writes ? node.inputs[1] : id].shape()),
                                  static_cast<int64_t>(members_.at(id).size()));
  const auto store_to = [&](int buffer) {
    add({.code = Opcode::store,
         .dtype = node.type.dtype,
         .operands = {unrounded(members_.at(id).at(placement.index))},
         .name = {node.name},
         .reduction = node.combines ? node.reduction : Reduction::sum,
         .parameter = kernel_.access(buffer, true, elements),
         .index = flatten(position, kernel_.draft.program.buffers[buffer].type.shape),
         .combines = node.combines,
         .guard = guard});
  };
  store_to(kernel_.draft.buffer_of(id));
  if (const auto newest = kernel_.draft.newest.find(id); newest != kernel_.draft.newest.end()) {
    // That buffer goes by the token's row, which its page was looked up in.
    position.front() = apply_map(graph_[node.inputs[2]].map.front(), placement.index);
    position[node.axes.back()] = 0;
    store_to(newest->second);
  }
}

void FunctionBuilder::compute_group(const Group& group, const Index& at, bool stores) {
  std::vector<std::pair<NodeId, Placement>> stored;
  const Size points = calls_;
  recomputes_members_ = group.recomputes_members;
  for (const NodeId id : group.members) {
    const Node& node = graph_[id];
    const bool reduces = node.op == Op::reduce;
    const std::vector<Placement> sides = by_side(group, kernel_.draft.fusion.placements[id]);
    calls_ = floor_div(reduces || is_write(node) ? points : element_count(node.shape()),
                       static_cast<int64_t>(sides.size()));
    kernel_.carries_out(id);
    std::map<Index, ValueId> values;
    for (const Placement& side : sides) {
      Placement placement{apply_map(side.index, at), apply_map(side.guard, at)};
      values[placement.index] = compute(id, reduces ? at : placement.index, placement.guard);
      if (recomputes_members_)
        elements_[{id, placement.index, placement.guard}] = values[placement.index];
      if (stores && !group.is_prologue && kernel_.draft.is_stored(id))
        stored.emplace_back(id, std::move(placement));
    }
    members_[id] = std::move(values);
  }
  calls_ = points;
  for (const auto& [id, placement] : stored) store(id, placement);
}

void FunctionBuilder::store_member(NodeId id, const Index& at, std::vector<Size> guard) {
  const Placement& held = kernel_.draft.fusion.placements[id];
  for (const Size& condition : held.guard) guard.push_back(apply_map(condition, at));
  store(id, {apply_map(held.index, at), std::move(guard)});
}

void FunctionBuilder::keep(const std::vector<NodeId>& members) {
  for (int64_t slot = 0; const NodeId id : members)
    add({.code = Opcode::keep, .operands = {element(id, {})}, .index = slot++});
}

void FunctionBuilder::take_kept(const std::vector<NodeId>& members) {
  for (int64_t slot = 0; const NodeId id : members)
    members_[id][{}] = add({.code = Opcode::kept, .name = {graph_[id].name}, .index = slot++});
}

void FunctionBuilder::assume(NodeId id, bool value) {
  members_[id][{}] =
      add({.code = Opcode::constant, .dtype = DType::boolean, .value = {int64_t{value}}});
}

Function FunctionBuilder::finish_with(ValueId result) {
  const DType dtype = function_.body[result].dtype;
  add({.code = Opcode::result,
       .dtype = dtype,
       .operands = {function_.form == Function::Form::row ? unrounded(result) : result}});
  return finish();
}

Function FunctionBuilder::finish() {
  drop_unused(function_);
  return std::move(function_);
}

void drop_unused(Function& function) {
  std::vector<Instruction>& body = function.body;
  const auto dependencies = dependencies_of(body);
  std::vector<bool> live(body.size());
  for (auto id = static_cast<ValueId>(body.size()) - 1; id >= 0; --id) {
    live[id] = live[id] || !body[id].gives_a_value() ||
               (body[id].code == Opcode::lookup && body[id].parameter >= 0);
    for (const ValueId read : dependencies[id]) live[read] = live[read] || live[id];
  }
  std::vector<ValueId> new_ids(body.size());
  std::vector<Instruction> kept;
  for (size_t id = 0; id < body.size(); ++id) {
    if (!live[id]) continue;
    new_ids[id] = static_cast<ValueId>(kept.size());
    kept.push_back(std::move(body[id]));
    for (ValueId& operand : kept.back().operands) operand = new_ids[operand];
  }
  body = std::move(kept);
}

}  // namespace tinyfuse
