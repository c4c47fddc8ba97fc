// Builds the epilogues and in-place operands that the matmul and attention schedules share.
#include <algorithm>

#include "passes/fusion/nest_operand.h"
#include "passes/fusion/reduce_in_tiles.h"
#include "passes/lower/function_builder.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

Size matrix_variable(const Graph& graph, const Operand& operand) {
  return Size::index(variable::kMatrix, element_count(operand.batch_shape(graph)));
}

// Rounding to 16 bits hides a small error. A step, such as a comparison, could magnify it.
bool hides_small_errors(const Instruction& instruction) {
  if (instruction.code == Opcode::store) return is_half(instruction.dtype);
  if (instruction.code == Opcode::cast) return is_float(instruction.dtype);
  return instruction.code != Opcode::pointwise ||
         (is_float(instruction.dtype) && instruction.function != Pointwise::floor &&
          instruction.function != Pointwise::mod);
}

}  // namespace

Function build_epilogue(KernelBuilder& kernel, const Group& group, const Operand& result) {
  const Graph& graph = kernel.graph;
  FunctionBuilder finish(kernel, "finish", Function::Form::epilogue,
                         {variable::kMatrix, variable::kRow, variable::kColumn},
                         element_count(group.domain));
  finish.take_kept(group.kept);
  // It is built in the variables that fusion reasoned in, so that what was proved there shows here.
  finish.compute_group(group, identity_index(group.domain));
  Function function = finish.finish();
  const Size columns = floor_div(result.columns(graph), group.paired ? 2 : 1);
  const Index at = result.index(graph, matrix_variable(graph, result),
                                Size::index(variable::kRow, result.rows(graph)),
                                Size::index(variable::kColumn, columns));
  for (Instruction& instruction : function.body) {
    instruction.index = apply_map(instruction.index, at);
    instruction.guard = apply_map(instruction.guard, at);
  }
  function.approximate =
      std::all_of(function.body.begin(), function.body.end(), hides_small_errors);
  return function;
}

void add_epilogue(KernelBuilder& kernel, Function epilogue, const Group& group, const Size& columns,
                  int width) {
  const int sides = group.paired ? 2 : 1;
  vectorise(epilogue, variable::kColumn, floor_div(columns, sides), width / sides);
  // The template counts columns, where a paired function has counted pairs.
  const Substitution counted{
      {variable::kColumn, floor_div(Size::index(variable::kColumn, columns, width), sides)}};
  for (Instruction& instruction : epilogue.body) {
    instruction.index = substitute(instruction.index, counted);
    instruction.guard = substitute(instruction.guard, counted);
    if (instruction.code == Opcode::argument)
      instruction.index = instruction.index + sides * Size::index(variable::kLane, epilogue.width);
  }
  kernel.set("kWidth", width);
  kernel.kernel.functions.push_back(std::move(epilogue));
}

void add_row_values(KernelBuilder& kernel, const Group& group) {
  constexpr int kQuad = 4;
  const Group& rows = kernel.draft.fusion.groups[group.prologue];
  FunctionBuilder summarise(kernel, "summarise", Function::Form::row, {variable::kRow},
                            element_count(rows.domain));
  summarise.compute_group(rows, point_in_row(rows));
  summarise.keep(group.kept);
  kernel.set("kRowValues", static_cast<int>(group.kept.size()));
  kernel.kernel.functions.push_back(
      finish_row_function(kernel, summarise.finish(), rows.domain.back(), kQuad));
}

Function build_part_epilogue(KernelBuilder& kernel, const Group& group) {
  const Group& rows = kernel.draft.fusion.groups[group.epilogue];
  FunctionBuilder reduce(kernel, "reduce", Function::Form::row,
                         {variable::kRow, variable::kPart, variable::kInside},
                         element_count(rows.domain));
  reduce.compute_group(group, sum_in_part(rows, kernel.graph[group.members[0]]));
  reduce.compute_group(rows, point_in_part(rows));
  Function function = reduce.finish();
  function.columns = kPartColumns;
  for (Instruction& instruction : function.body) {
    if (instruction.code == Opcode::store)
      instruction.guard.push_back(Size::index(variable::kInside, 2) - 1);
  }
  return function;
}

void add_part_epilogue(KernelBuilder& kernel, Function epilogue, int team, int width) {
  vectorise(epilogue, variable::kColumn, kPartColumns, width);
  epilogue.fast_exp = kernel.kernel.tier != Tier::plain;  // its sums are of 16-bit operands
  epilogue.steps = kPartColumns / (team * width);
  kernel.set("kWidth", width);
  kernel.set("kPart", kPartColumns);
  kernel.kernel.functions.push_back(std::move(epilogue));
}

Strided pass_rows(KernelBuilder& kernel, const Operand& operand, const std::string& name) {
  const Strided& strided = kernel.draft.choices.places.at(operand);
  FunctionBuilder start(kernel, name + "_start", Function::Form::scalar, {variable::kMatrix},
                        element_count(operand.batch_shape(kernel.graph)));
  kernel.kernel.functions.push_back(
      start.finish_with(start.index_value(strided.start, DType::i64)));
  kernel.set_size(name + "_stride", strided.row_stride);
  kernel.pass_buffer(kernel.draft.buffer_of(strided.source), false,
                     element_count(kernel.graph[operand.node].shape()), name + "_rows");
  return strided;
}

TensorMapArgument matrix_map(KernelBuilder& kernel, const Operand& operand, const std::string& name,
                             int tile_rows) {
  const Graph& graph = kernel.graph;
  const Strided& strided = kernel.draft.choices.places.at(operand);
  const Shape& stored = graph[strided.source].shape();
  const int buffer = kernel.draft.buffer_of(strided.source);
  const Size columns = operand.columns(graph);
  if (strided.page_rows > 0) {
    const Size rows = stored[0] * strided.page_rows;
    return {buffer,
            {columns, rows, 1},
            {strided.row_stride * 2, rows * strided.row_stride * 2},
            {64, step::kPageTokens, 1}};
  }
  const auto nesting = nest(strided, operand.rows(graph), columns);
  if (!nesting) internal_error("the strides of \"{}\" do not nest", graph[operand.node].name);
  const auto& [offset, inner, outer] = *nesting;
  kernel.set_size(name + "_inner", inner.position, {variable::kMatrix});
  kernel.set_size(name + "_outer", outer.position, {variable::kMatrix});
  return {buffer,
          {columns, floor_div(strided.row_stride, inner.stride), operand.rows(graph),
           outer.position == 0 ? 1 : ceil_div(element_count(stored), outer.stride)},
          {inner.stride * 2, strided.row_stride * 2, outer.stride * 2},
          {64, 1, tile_rows, 1},
          offset * 2};
}

}  // namespace tinyfuse
