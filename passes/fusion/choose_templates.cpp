// Asks each template whether it applies, and adds the copies and checks that the chosen one needs.
#include "passes/fusion/choose_templates.h"

#include <algorithm>
#include <utility>

#include "ir/plan/kernel.h"
#include "passes/fusion/nest_operand.h"
#include "passes/fusion/positions.h"
#include "passes/graph/quantize.h"
#include "passes/graph/queries.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

int per_packet(DType dtype) { return 16 / size_of(dtype); }

// Keys or values that are gathered from a cache. Only attention templates can follow its pages.
std::optional<Strided> as_paged(const Graph& graph, const Operand& operand) {
  const Node& node = graph[operand.node];
  if (node.op != Op::gather || graph[node.inputs[0]].op != Op::cache_write) return std::nullopt;
  const Size matrix = Size::index(variable::kMatrix, element_count(operand.batch_shape(graph)));
  const Shape& cache = graph[node.inputs[0]].shape();
  return Strided{node.inputs[0], cache.back(),
                 flatten(apply_map(node.map, operand.index(graph, matrix, 0, 0)), cache),
                 range_of(element_count({cache.begin() + 1, cache.end() - 1})).max};
}

std::optional<Strided> as_strided(const TemplateChoices& choices, const Operand& operand) {
  const Graph& graph = choices.graph;
  const Size matrix = Size::index(variable::kMatrix, element_count(operand.batch_shape(graph)));
  const Size row = Size::index(variable::kRow, operand.rows(graph));
  const Size column = Size::index(variable::kColumn, operand.columns(graph));
  Element element{operand.node, operand.index(graph, matrix, row, column)};
  while (!choices.is_copy[element.node] && graph[element.node].op == Op::view) {
    const Node& node = graph[element.node];
    element = {node.inputs[0], apply_map(node.map, element.index)};
  }
  const Size offset = flatten(element.index, graph[element.node].shape());
  const auto row_stride = row == 0 ? operand.columns(graph) : stride_of(offset, variable::kRow);
  if (!row_stride || !provably_le(operand.columns(graph), *row_stride) ||
      depends_on(*row_stride, variable::kMatrix))
    return std::nullopt;
  const Size start = offset - row * *row_stride - column;
  if (depends_on(start, variable::kRow) || depends_on(start, variable::kColumn))
    return std::nullopt;
  Strided strided{element.node, *row_stride, start, 0, operand.rows(graph)};
  for (size_t axis = 0; axis < element.index.size(); ++axis) {
    if (stride_of(element.index[axis], variable::kRow) == Size(1))
      strided.most_rows = graph[element.node].shape()[axis];
  }
  return strided;
}

class Chooser {
 public:
  Chooser(const TemplateSet& templates, const Target& target, const Bindings& typical,
          TemplateLimits limits)
      : templates_(templates), target_(target), typical_(typical), limits_(limits) {}

  TemplateChoices run(Graph source) {
    const std::vector<bool> is_read_in_part = find_gathers_read_in_part(source);
    graph().nodes.reserve(source.size() + source.outputs.size());
    std::vector<NodeId> new_ids;
    for (Node& node : source.nodes) {
      for (NodeId& input : node.inputs) input = new_ids[input];
      if (is_read_in_part[new_ids.size()]) add_checks(node);
      new_ids.push_back(node.op == Op::matmul      ? add_matmul(std::move(node))
                        : node.op == Op::attention ? add_attention(std::move(node))
                        : node.op == Op::concat    ? add_concat(std::move(node))
                                                   : add(std::move(node)));
    }
    // Each output has a buffer of its own, which the kernel that makes it writes.
    std::set<NodeId> given;
    for (const Output& output : source.outputs) {
      NodeId id = new_ids[output.node];
      if (is_leaf(graph()[id]) || !given.insert(id).second) {
        id = add({.op = Op::view,
                  .type = graph()[id].type,
                  .inputs = {id},
                  .name = output.name,
                  .source_op = "copy",
                  .map = identity_index(graph()[id].shape())});
      }
      choices_.must_store[id] = true;
      graph().outputs.push_back({output.name, id});
    }
    return std::move(choices_);
  }

 private:
  Graph& graph() { return choices_.graph; }

  NodeId add(Node node) {
    choices_.must_store.push_back(node.op == Op::cache_write);
    choices_.is_copy.push_back(false);
    graph().nodes.push_back(std::move(node));
    return graph().size() - 1;
  }

  NodeId add_stored(Node node) {
    const NodeId id = add(std::move(node));
    choices_.must_store[id] = true;
    return id;
  }

  // Stores a gather from a dummy table by the same positions, so that every one is bounds-checked.
  void add_checks(const Node& gather) {
    for (size_t k = 0; k < gather.axes.size(); ++k) {
      NodeId at = gather.inputs[k + 1];
      if (graph()[at].op == Op::view) at = add(without_broadcast(graph()[at]));
      const Size extent = graph()[gather.inputs[0]].shape()[gather.axes[k]];
      const NodeId table = add({.type = {DType::boolean, {extent}}, .name = gather.name});
      add_stored(
          {.op = Op::gather,
           .type = {DType::boolean, graph()[at].shape()},
           .inputs = {table, at},
           .name = gather.name,
           .source_op = gather.source_op,
           .remark = "It checks all the positions of a gather that may be read only in part.",
           .map = {0},
           .axes = {0},
           .from_end = gather.from_end});
    }
  }

  // A kernel tests a concat's parts in turn, so one of very many is first stored in smaller groups.
  NodeId add_concat(Node node) {
    constexpr size_t kMostParts = 64;
    while (node.inputs.size() > kMostParts) {
      const std::vector<NodeId> parts = std::exchange(node.inputs, {});
      Node some = node;
      Size& extent = some.type.shape[node.axis];
      for (size_t i = 0; i < parts.size(); ++i) {
        extent = (some.inputs.empty() ? 0 : extent) + graph()[parts[i]].shape()[node.axis];
        some.inputs.push_back(parts[i]);
        if (some.inputs.size() < kMostParts && i + 1 < parts.size()) continue;
        node.inputs.push_back(add_stored(some));
        some.inputs.clear();
      }
    }
    return add(std::move(node));
  }

  NodeId add_transposed(NodeId id) {
    const Node node = graph()[id];
    Shape shape = node.shape();
    std::iter_swap(shape.end() - 1, shape.end() - 2);
    Index map = identity_index(shape);
    std::iter_swap(map.end() - 1, map.end() - 2);
    return add({.op = Op::view,
                .type = {node.type.dtype, shape},
                .inputs = {id},
                .name = node.name + ".transposed",
                .source_op = "transpose",
                .map = map});
  }

  // Grouped-query values that need a copy are copied once a KV head, which their producer can do.
  NodeId with_distinct_heads(NodeId values) {
    Node node = graph()[values];
    const int axis = node.type.rank() - 3;
    const int64_t heads = axis < 0 ? 1 : node.shape()[axis].constant().value_or(1);
    const int64_t repeats = repeats_along(node, axis, heads);
    if (repeats == 1 || as_strided(choices_, {values, axis + 1})) return values;
    Node distinct = node;
    distinct.type.shape[axis] = heads / repeats;
    Index first_of_group = identity_index(distinct.shape());
    first_of_group[axis] = first_of_group[axis] * repeats;
    distinct.map = apply_map(node.map, first_of_group);
    node.inputs = {add(std::move(distinct))};
    choices_.is_copy[node.inputs[0]] = true;
    node.map = identity_index(node.shape());
    node.map[axis] = floor_div(node.map[axis], repeats);
    return add(std::move(node));
  }

  // Whether the operand can be read where it is. If so, that place is kept in memory.
  bool read_in_place(const Operand& operand, int aligned_bytes, bool must_nest) {
    const auto strided = as_strided(choices_, operand);
    const int elements = std::max(aligned_bytes / size_of(graph()[operand.node].type.dtype), 1);
    if (!strided || !strided->is_aligned(elements)) return false;
    if (must_nest && !nest(*strided, operand.rows(graph()), operand.columns(graph()))) return false;
    choices_.must_store[strided->source] = true;
    choices_.places.insert_or_assign(operand, *strided);
    return true;
  }

  // Stores `copy`, which is the operand or lies behind it, and reads the operand from there.
  void read_from_copy(const Operand& operand, NodeId copy) {
    choices_.is_copy[copy] = true;
    if (!read_in_place(operand, 1, false))
      internal_error("operand \"{}\" is not strided", graph()[operand.node].name);
  }

  const Template* first_to_apply(std::span<const Template> templates,
                                 const Problem& problem) const {
    return &*std::ranges::find_if(templates, [&](const Template& each) {
      return each.tier <= target_.tier && each.applies(problem);
    });
  }

  // Whether the operand is one whole weight, with each column's K elements side by side.
  bool is_whole_weight(const Operand& right) {
    const Size depth = right.columns(graph());
    const auto weight = as_strided(choices_, right);
    if (right.batch_axes != 0 || !weight) return false;
    const Node& stored = graph()[behind_dequantizing(graph(), weight->source)];
    return stored.op == Op::weight && provably_multiple(depth, per_packet(stored.type.dtype)) &&
           weight->row_stride == depth && weight->start == 0 &&
           is_static({depth, right.rows(graph())});
  }

  NodeId add_matmul(Node node) {
    const int batch_axes = graph()[node.inputs[1]].type.rank() - 2;
    const Operand left{node.inputs[0], batch_axes};
    const Operand right{node.inputs[1], batch_axes, true};
    const Template* chosen = first_to_apply(
        templates_.matmuls,
        {target_, typical_, graph()[left.node].type.dtype, left.rows(graph()),
         left.columns(graph()), node.shape().back(), !limits_.only_tiles && is_whole_weight(right),
         behind_dequantizing(graph(), behind_views(graph(), right.node)) !=
             behind_views(graph(), right.node)});
    if (const int alignment = chosen->operand_alignment; alignment > 0) {
      if (!read_in_place(left, alignment, chosen->takes_tensor_maps))
        read_from_copy(left, left.node);
      if (!read_in_place(right, alignment, chosen->takes_tensor_maps)) {
        const NodeId by_column = add_transposed(right.node);
        node.inputs[1] = add_transposed(by_column);
        read_from_copy({node.inputs[1], batch_axes, true}, by_column);
      }
    }
    const NodeId id = add(std::move(node));
    choices_.templates[id] = chosen;
    return id;
  }

  NodeId add_attention(Node node) {
    node.inputs[1] = with_distinct_heads(node.inputs[1]);
    const NodeId id = add(std::move(node));
    const std::vector<Operand> operands = operands_of(graph(), id);
    const Template* chosen = first_to_apply(
        templates_.attentions, {.target = target_,
                                .typical = typical_,
                                .dtype = graph()[operands[0].node].type.dtype,
                                .rows = operands[0].rows(graph()),
                                .depth = operands[0].columns(graph()),
                                .columns = operands[2].columns(graph()),
                                .reads_cache = as_paged(graph(), operands[1]).has_value(),
                                .may_split_f32 = !limits_.whole_f32});
    for (const Operand& operand : operands) {
      if (const std::optional<Strided> paged = as_paged(graph(), operand)) {
        choices_.places.insert_or_assign(operand, *paged);
      } else if (!read_in_place(operand, chosen->operand_alignment, chosen->takes_tensor_maps)) {
        read_from_copy(operand, operand.node);
      }
    }
    choices_.templates[id] = chosen;
    return id;
  }

  const TemplateSet& templates_;
  const Target& target_;
  const Bindings& typical_;
  TemplateLimits limits_;
  TemplateChoices choices_;
};

}  // namespace

int parts_of_stage(const Problem& matmul) {
  // What a block may read of its rows, and hold. Cutting them costs about as much as 50 KB more.
  const int64_t most_bytes = std::min<int64_t>(50 << 10, matmul.target.max_shared_bytes() / 3);
  const int64_t depth = range_of(matmul.depth).max;
  const int64_t bytes = rows_in_a_block(matmul.rows) * depth * size_of(matmul.dtype);
  // A large weight of few columns would leave many blocks idle, whose rings then fill too soon.
  const int64_t groups = (range_of(matmul.columns).max + 7) / 8;
  const int64_t each = (groups + kTypicalMultiprocessors - 1) / kTypicalMultiprocessors;
  const bool is_uneven = 8 * groups * depth * size_of(matmul.dtype) > 12 << 20 &&
                         groups < each * 100 && depth % 128 == 0;
  int parts = is_uneven ? 4 : 1;
  if (bytes <= most_bytes || rows_in_a_block(matmul.rows) == 1) return parts;
  while (bytes / parts > most_bytes * 2 / 3 && parts < 8 && depth % (int64_t{64} * parts) == 0)
    parts *= 2;
  return parts;
}

bool has_few_rows(const Problem& matmul, bool for_stages) {
  constexpr int64_t kMostBytesRead = 5 << 20;  // each block of rows reads the whole weight
  constexpr int64_t kLargeWeight = 8 << 20;
  const int in_block = rows_in_a_block(matmul.rows);
  const int64_t count = evaluate(matmul.rows, matmul.typical);
  const int64_t row_bytes = range_of(matmul.depth).max * size_of(matmul.dtype);
  const int64_t weight_bytes = row_bytes * range_of(matmul.columns).max;
  const bool has_tiles = has_tensor_cores(matmul.target, matmul.dtype) && !for_stages;
  // With several rows its blocks take so much shared memory that few weights are on their way.
  if (has_tiles && matmul.target.tier == Tier::wgmma && in_block > 1 && !matmul.is_quantized &&
      weight_bytes > kLargeWeight)
    return false;
  const bool is_short = has_tiles && count <= kShortRows &&
                        (count + in_block - 1) / in_block * weight_bytes <= kMostBytesRead;
  const int most_groups = in_block <= kFewRows && !for_stages ? 2 : 4;
  const int parts = for_stages ? parts_of_stage(matmul) : 1;
  return (in_block <= kFewRows || is_short) &&
         few_rows_shared_bytes(in_block, row_bytes / parts, most_groups) <=
             matmul.target.max_shared_bytes();
}

std::string to_string(const TemplateChoices& choices) {
  std::string text = to_string(choices.graph);
  for (const auto& [id, chosen] : choices.templates)
    text += fmt::format("template %{} = {}\n", id, chosen->function);
  for (NodeId id = 0; id < choices.graph.size(); ++id) {
    if (choices.must_store[id] && !is_leaf(choices.graph[id]))
      text += fmt::format("store %{}\n", id);
  }
  return text;
}

TemplateChoices choose_templates(Graph graph, const TemplateSet& templates, const Target& target,
                                 const Bindings& typical, const TemplateLimits& limits) {
  return Chooser(templates, target, typical, limits).run(std::move(graph));
}

}  // namespace tinyfuse
