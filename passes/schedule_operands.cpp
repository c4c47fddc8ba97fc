// What matmul and attention schedules share: their epilogues, and operands that are read in place.
#include <algorithm>

#include "passes/function_builder.h"
#include "passes/schedule.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

Size matrix_variable(const Graph& graph, const Operand& operand) {
  return Size::index(variable::kMatrix, element_count(operand.batch_shape(graph)));
}

}  // namespace

Function build_epilogue(KernelBuilder& kernel, const Group& group, const Operand& result) {
  const Graph& graph = kernel.graph;
  FunctionBuilder finish(kernel, "finish", Function::Form::epilogue,
                         {variable::kMatrix, variable::kRow, variable::kColumn},
                         element_count(group.domain));
  finish.compute_group(group, result.index(graph, matrix_variable(graph, result),
                                           Size::index(variable::kRow, result.rows(graph)),
                                           Size::index(variable::kColumn, result.columns(graph))));
  Function function = finish.finish();
  // An explicit cast or a comparison could magnify a small error, so only arithmetic may follow.
  function.approximate =
      std::all_of(function.body.begin(), function.body.end(), [](const Instruction& instruction) {
        return instruction.code == Opcode::store
                   ? is_half(instruction.dtype)
                   : is_float(instruction.dtype) || instruction.code != Opcode::pointwise;
      });
  return function;
}

Strided add_start_function(KernelBuilder& kernel, const Operand& operand, const std::string& name) {
  const std::optional<Strided> strided = as_strided(kernel.draft.layout, operand);
  if (!strided) internal_error("operand \"{}\" is not strided", kernel.graph[operand.node].name);
  const Graph& graph = kernel.graph;
  FunctionBuilder start(kernel, name + "_start", Function::Form::scalar, {variable::kMatrix},
                        element_count(operand.batch_shape(graph)));
  const Element first{operand.node, operand.index(graph, matrix_variable(graph, operand), 0, 0)};
  kernel.kernel.functions.push_back(start.finish_with(start.offset(first, strided->source)));
  return *strided;
}

TensorMapArgument matrix_map(KernelBuilder& kernel, const Operand& operand, const Strided& strided,
                             int tile_rows) {
  const Graph& graph = kernel.graph;
  const Size starts = ceil_div(element_count(graph[strided.source].shape()), 8);
  return {kernel.draft.buffer_of(strided.source),
          {operand.columns(graph), operand.rows(graph), starts},
          {strided.row_stride * 2, 16},
          {64, tile_rows, 1}};
}

}  // namespace tinyfuse
