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

// The work of one rows group on a part, or with none, just the matmul's own.
Function build_part_case(KernelBuilder& kernel, const Group& product, const Group* rows,
                         bool stores_product) {
  const Size columns = kernel.draft.fusion.groups[product.epilogues[0]].domain.back();
  FunctionBuilder reduce(kernel, "reduce", Function::Form::row,
                         {variable::kRow, variable::kPart, variable::kInside},
                         element_count(rows != nullptr ? rows->domain : product.domain));
  reduce.take_kept(product.kept);
  reduce.compute_group(
      product,
      rows != nullptr ? rows->in_tiles.sum : sum_in_part(kernel.graph[product.members[0]], columns),
      stores_product);
  if (rows != nullptr) reduce.compute_group(*rows, rows->in_tiles.point);
  Function function = reduce.finish();
  function.columns = columns;
  for (Instruction& instruction : function.body) {
    instruction.guard = by_part(instruction.guard, columns);
    if (instruction.code == Opcode::store)
      instruction.guard.push_back(Size::index(variable::kInside, 2) - 1);
  }
  return function;
}

// Takes the conditions on the part that all of a function's stores have out of them.
std::vector<Size> take_common_guard(Function& function) {
  std::optional<std::vector<Size>> common;
  for (const Instruction& each : function.body) {
    if (each.code == Opcode::lookup && each.parameter >= 0) return {};  // it may raise a fault
    if (each.code != Opcode::store) continue;
    std::erase_if(common.emplace(common.value_or(each.guard)), [&](const Size& condition) {
      return std::ranges::count(each.guard, condition) == 0 ||
             variables_of(condition).size() != 1 || !depends_on(condition, variable::kPart);
    });
  }
  for (Instruction& each : function.body) {
    for (const Size& condition : common.value()) std::erase(each.guard, condition);
  }
  return common.value();
}

}  // namespace

void allow_approximations(Function& function) {
  function.approximate = function.fast_exp = function.fast_division =
      std::ranges::all_of(function.body, hides_small_errors);
}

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
  if (!kernel.is_stage()) chain_loads(epilogue);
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

std::vector<Function> build_part_epilogue(KernelBuilder& kernel, const Group& group) {
  const Group& first = kernel.draft.fusion.groups[group.epilogues[0]];
  if (group.epilogues.size() == 1 && first.in_tiles.guard.empty())
    return {build_part_case(kernel, group, &first, true)};
  std::vector<Function> cases;
  for (const int id : group.epilogues) {
    const Group& rows = kernel.draft.fusion.groups[id];
    cases.emplace_back(build_part_case(kernel, group, &rows, false)).when = rows.in_tiles.guard;
  }
  if (std::ranges::any_of(group.members, [&](NodeId id) { return kernel.draft.is_stored(id); })) {
    Function& own = cases.emplace_back(build_part_case(kernel, group, nullptr, true));
    own.when = take_common_guard(own);
  }
  return cases;
}

void add_part_epilogue(KernelBuilder& kernel, std::vector<Function> cases, int team, int width) {
  const Size columns = cases[0].columns;
  const int span = team * width;
  const Size steps = floor_div(columns, span);
  for (Function& each : cases) {
    // A thread finds a sum by the step at which it meets that column.
    for (Instruction& sum : each.body) {
      if (sum.code != Opcode::argument) continue;
      const Size column = Size::index(variable::kStep, steps) * span;
      sum.index =
          floor_div(mod(substitute(sum.index, {{variable::kColumn, column}}), columns), span);
    }
    vectorise(each, variable::kColumn, columns, width);
    each.steps = static_cast<int>(range_of(steps).max);
    kernel.kernel.functions.push_back(std::move(each));
  }
  kernel.set("kWidth", width);
  kernel.set("kPart", static_cast<int>(range_of(columns).max));
}

Strided pass_rows(KernelBuilder& kernel, const Operand& operand, const std::string& name) {
  const Strided& strided = kernel.draft.choices.places.at(operand);
  const DType dtype = kernel.graph[strided.source].type.dtype;
  // Attention counts the elements of a cache, whatever their type.
  const auto counted = [&](const Size& elements) {
    return strided.page_rows > 0 ? elements : in_halves(elements, dtype);
  };
  FunctionBuilder start(kernel, name + "_start", Function::Form::scalar, {variable::kMatrix},
                        element_count(operand.batch_shape(kernel.graph)));
  kernel.kernel.functions.push_back(
      start.finish_with(start.index_value(counted(strided.start), DType::i64)));
  kernel.set_size(name + "_stride", counted(strided.row_stride));
  const Node& source = kernel.graph[strided.source];
  const Shape read =
      source.encoding ? stored_type(source).shape : kernel.graph[operand.node].shape();
  kernel.pass_buffer(kernel.draft.buffer_of(strided.source), false, element_count(read),
                     name + "_rows");
  return strided;
}

TensorMapArgument matrix_map(KernelBuilder& kernel, const Operand& operand, const std::string& name,
                             int tile_rows) {
  const Graph& graph = kernel.graph;
  Strided strided = kernel.draft.choices.places.at(operand);
  const auto& [dtype, stored] = graph[strided.source].type;
  const int buffer = kernel.draft.buffer_of(strided.source);
  auto [rows, columns] = strided.extents(graph, operand);
  for (Size* each : {&columns, &strided.row_stride, &strided.start})
    *each = in_halves(*each, dtype);
  if (strided.page_rows > 0) {
    const Size in_pool = stored[0] * strided.page_rows;
    return {buffer,
            {columns, in_pool, 1},
            {strided.row_stride * 2, in_pool * strided.row_stride * 2},
            {64, step::kPageTokens, 1}};
  }
  const auto nesting = nest(strided, rows, columns, true);
  if (!nesting) internal_error("the strides of \"{}\" do not nest", graph[operand.node].name);
  const auto& [offset, inner, outer, column] = *nesting;
  kernel.set_size(name + "_inner", inner.position, {variable::kMatrix});
  kernel.set_size(name + "_outer", outer.position, {variable::kMatrix});
  if (column != 0) kernel.set_size(name + "_shift", column, {variable::kMatrix});
  return {
      buffer,
      {column != 0 ? strided.row_stride : columns, floor_div(strided.row_stride, inner.stride),
       rows,
       outer.position == 0 ? 1 : ceil_div(in_halves(element_count(stored), dtype), outer.stride)},
      {inner.stride * 2, strided.row_stride * 2, outer.stride * 2},
      {64, 1, tile_rows, 1},
      offset * 2};
}

}  // namespace tinyfuse
