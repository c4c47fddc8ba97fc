// Asks each template whether it applies, and adds the copies and checks that the chosen one needs.
#include "passes/fusion/choose_templates.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "ir/plan/kernel.h"
#include "passes/fusion/f32_parts.h"
#include "passes/fusion/invert_view.h"
#include "passes/fusion/nest_operand.h"
#include "passes/fusion/positions.h"
#include "passes/graph/graph_passes.h"
#include "passes/graph/queries.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// The inputs that nothing reads but a scatter that makes an output. See kCopyKind.
std::set<NodeId> find_overwritten_inputs(const Graph& graph) {
  std::set<NodeId> inputs;
  for (const Output& output : graph.outputs) {
    const Node& node = graph[output.node];
    if (node.op == Op::scatter && graph[node.inputs[0]].op == Op::input)
      inputs.insert(node.inputs[0]);
  }
  if (inputs.empty()) return inputs;
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  std::erase_if(inputs, [&](NodeId id) { return users[id].size() > 1 || is_output(graph, id); });
  return inputs;
}

// Where each element of a view's source lies in the view, if it holds them all once.
std::optional<Index> places_in(const Graph& graph, const Node& view) {
  if (view.op != Op::view) return std::nullopt;
  const Shape& shape = graph[view.inputs[0]].shape();
  const auto place = invert_view(view, shape, {identity_index(shape)});
  return place && tidy_guard(place->guard).empty() ? std::optional(place->index) : std::nullopt;
}

// For each value that an output holds whole, in another shape but in the same rows: that output,
// and where each element lies in it. The value's other readers read it there, so it is stored once.
std::map<NodeId, Element> find_rearranged_outputs(const Graph& graph) {
  std::map<NodeId, Element> found;
  for (const Output& output : graph.outputs) {
    const Node& view = graph[output.node];
    const std::optional<Index> place = places_in(graph, view);
    if (!place || is_output(graph, view.inputs[0])) continue;
    const Node& value = graph[view.inputs[0]];
    if ((value.op == Op::matmul || value.op == Op::attention || is_elementwise(value)) &&
        !value.shape().empty() &&
        stride_of(flatten(*place, view.shape()), axis_name(value.type.rank() - 1)) == Size(1))
      found.try_emplace(view.inputs[0], Element{output.node, *place});
  }
  return found;
}

constexpr const char* kChecksAtStart =
    "It checks positions at the start, so that a caller need not wait for their use.";

class Chooser {
 public:
  Chooser(const TemplateSet& templates, const Target& target, const Bindings& typical,
          TemplateLimits limits)
      : templates_(templates), target_(target), typical_(typical), limits_(limits) {}

  TemplateChoices run(Graph source) {
    const std::vector<bool> is_read_in_part = find_gathers_read_in_part(source);
    const std::set<NodeId> overwritten = find_overwritten_inputs(source);
    graph().nodes.reserve(source.size() + source.outputs.size());
    std::vector<bool> keeps_log_sums(source.size());
    for (const NodeId id : nodes_of(source, Op::log_sum_exp))
      keeps_log_sums[source[id].inputs[0]] = true;
    const std::map<NodeId, Element> rearranged = find_rearranged_outputs(source);
    choices_.typical = typical_;
    std::vector<NodeId> new_ids;
    std::map<NodeId, NodeId> added_early;
    const std::vector<NodeId> late =
        limits_.is_waited_for ? find_late_lookups(source) : std::vector<NodeId>();
    for (const NodeId id : late) {
      Node lookup = source[id];
      for (NodeId& position : std::span(lookup.inputs).last(lookup.axes.size()))
        position = add_with_sources(source, position, added_early);
      add_checks(lookup, source[lookup.inputs[0]].shape(), kChecksAtStart);
    }
    for (Node& node : source.nodes) {
      const auto old = static_cast<NodeId>(new_ids.size());
      if (added_early.contains(old)) {
        new_ids.push_back(added_early.at(old));
      } else {
        for (NodeId& input : node.inputs) {
          const auto output = rearranged.find(input);
          input = output == rearranged.end() || node.op == Op::log_sum_exp
                      ? new_ids[input]
                      : read_in(node, {added_early.at(output->second.node), output->second.index});
        }
        const bool is_checked = std::ranges::binary_search(late, old);
        if (is_read_in_part[old] && !is_checked) {
          add_checks(node, graph()[node.inputs[0]].shape(),
                     "It checks all the positions of a gather that may be read only in part.");
        }
        new_ids.push_back(add_any(std::move(node), keeps_log_sums[old]));
        if (is_checked) choices_.checked_earlier.insert(new_ids.back());
      }
      if (overwritten.contains(old)) new_ids.back() = add_optional_copy(new_ids.back());
      if (const auto output = rearranged.find(old);
          output != rearranged.end() && !added_early.contains(output->second.node)) {
        Node view = source[output->second.node];
        view.inputs = {new_ids.back()};
        const NodeId id = added_early[output->second.node] = add(std::move(view));
        choices_.is_copy[id] = true;
      }
    }
    // Each output has a buffer of its own, which the kernel that makes it writes.
    std::set<NodeId> given;
    for (const Output& output : source.outputs) {
      NodeId id = new_ids[output.node];
      if (is_leaf(graph()[id]) || !given.insert(id).second) id = add_copy(id, output.name);
      choices_.must_store[id] = true;
      graph().outputs.push_back({output.name, id});
    }
    return std::move(choices_);
  }

 private:
  Graph& graph() { return choices_.graph; }

  NodeId add(Node node) {
    // Its attention's kernel stores it, but holds it at no point of the result.
    if (node.op == Op::log_sum_exp) choices_.alone.insert(graph().size());
    choices_.must_store.push_back(is_write(node) || node.op == Op::log_sum_exp);
    choices_.is_copy.push_back(false);
    graph().nodes.push_back(std::move(node));
    return graph().size() - 1;
  }

  NodeId add_any(Node node, bool keeps_log_sums) {
    if (is_attention(node)) return add_attention(std::move(node), keeps_log_sums);
    if (node.op == Op::matmul) return add_matmul(std::move(node));
    if (node.op == Op::concat) return add_concat(std::move(node));
    return node.op == Op::scatter ? add_scatter(std::move(node)) : add(std::move(node));
  }

  // Adds a node of `source` ahead of its turn, after what it is made from.
  NodeId add_with_sources(const Graph& source, NodeId id, std::map<NodeId, NodeId>& added) {
    if (added.contains(id)) return added.at(id);
    Node node = source[id];
    for (NodeId& input : node.inputs) input = add_with_sources(source, input, added);
    const bool looks_up = node.op == Op::gather;
    if (looks_up) add_checks(node, graph()[node.inputs[0]].shape(), kChecksAtStart);
    added[id] = add_any(std::move(node), false);
    if (looks_up) choices_.checked_earlier.insert(added[id]);
    return added[id];
  }

  NodeId add_stored(Node node) {
    const NodeId id = add(std::move(node));
    choices_.must_store[id] = true;
    return id;
  }

  NodeId add_copy(NodeId id, const std::string& name) {
    return add_stored({.op = Op::view,
                       .type = graph()[id].type,
                       .inputs = {id},
                       .name = name,
                       .source_op = "copy",
                       .map = identity_index(graph()[id].shape())});
  }

  // What a reader takes in the place of a value, which a stored view holds at `place`.
  NodeId read_in(Node& reader, const Element& place) {
    if (reader.op == Op::view) {
      reader.map = apply_map(place.index, reader.map);
      return place.node;
    }
    const Node& value = graph()[graph()[place.node].inputs[0]];
    return add({.op = Op::view,
                .type = value.type,
                .inputs = {place.node},
                .name = value.name,
                .map = place.index});
  }

  NodeId add_optional_copy(NodeId input) {
    const NodeId id = add_copy(input, graph()[input].name);
    graph().nodes[id].remark = "It is left out if the output is given the memory of the input.";
    choices_.alone.insert(id);
    return id;
  }

  // A scatter writes over a copy of its table, which an earlier kernel must have finished. Only the
  // copy of an overwritten input is early enough for the scatter to join any kernel. An atomic
  // store joins none, since a template may compute an element twice.
  NodeId add_scatter(Node node) {
    const NodeId table = node.inputs[0];
    const bool is_copied = graph()[table].op == Op::view && choices_.alone.contains(table);
    if (!is_copied) node.inputs[0] = add_copy(table, node.name);
    const NodeId id = add(std::move(node));
    if (!is_copied || graph()[id].combines) choices_.alone.insert(id);
    return id;
  }

  // Stores a gather from a dummy table by the same positions, so that every one is bounds-checked.
  void add_checks(const Node& gather, const Shape& of_table, const char* why) {
    const Shape extents(of_table.begin(), of_table.end());  // which may be in the graph that grows
    for (size_t k = 0; k < gather.axes.size(); ++k) {
      NodeId at = gather.inputs[gather.inputs.size() - gather.axes.size() + k];
      const Size& extent = extents[gather.axes[k]];
      if (!checked_.emplace(at, extent, gather.from_end).second) continue;
      if (graph()[at].op == Op::view) at = add(without_broadcast(graph()[at]));
      const NodeId table = add({.type = {DType::boolean, {extent}}, .name = gather.name});
      add_stored({.op = Op::gather,
                  .type = {DType::boolean, graph()[at].shape()},
                  .inputs = {table, at},
                  .name = gather.name,
                  .source_op = gather.source_op,
                  .remark = why,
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
    if (repeats == 1 || as_strided(graph(), {values, axis + 1}, false, choices_.is_copy))
      return values;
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

  // Where the operand lies, if its rows start on multiples of `elements`. A transposed one's must
  // also end on them.
  std::optional<Strided> find_place(const Operand& operand, bool transposed, int elements,
                                    bool must_nest, bool may_shift = false) {
    auto strided = as_strided(graph(), operand, transposed, choices_.is_copy);
    if (!strided || !strided->is_aligned(elements)) return std::nullopt;
    const auto [rows, columns] = strided->extents(graph(), operand);
    if (transposed && !provably_multiple(columns, elements)) return std::nullopt;
    return !must_nest || nest(*strided, rows, columns, may_shift && !transposed) ? strided
                                                                                 : std::nullopt;
  }

  std::optional<Strided> place_for(const Template& reader, const Operand& operand,
                                   bool transposed = false) {
    const int bytes = reader.takes_f32_parts ? 2 : size_of(graph()[operand.node].type.dtype);
    return find_place(operand, transposed, std::max(reader.operand_alignment / bytes, 1),
                      reader.takes_tensor_maps, reader.shifts_columns);
  }

  // `copy` is the operand, or lies behind it.
  Strided place_in_copy(const Operand& operand, NodeId copy) {
    choices_.is_copy[copy] = true;
    const auto strided = find_place(operand, false, 1, false);
    if (!strided) internal_error("operand \"{}\" is not strided", graph()[operand.node].name);
    return *strided;
  }

  // A gradient is the operand of two matmuls, once transposed. If one has had it copied, the other
  // may read that copy, and `operand` then becomes a view of it.
  std::optional<Strided> place_in_earlier_copy(const Template& reader, Operand& operand,
                                               bool transposed) {
    Node view = graph()[operand.node];
    if (view.op != Op::view || !copies_.contains(view.inputs[0])) return std::nullopt;
    view.inputs = {read_in(view, copies_.at(view.inputs[0]))};
    const Operand in_copy = operand.of(add(std::move(view)));
    std::optional<Strided> place = place_for(reader, in_copy, transposed);
    if (!place) place = place_for(reader, in_copy, true);
    if (place) operand = in_copy;
    return place;
  }

  // Keeps the place in memory, or else its parts.
  void read_from(const Template& reader, const Operand& operand, Strided place) {
    if (reader.takes_f32_parts) {
      std::vector<NodeId>& parts = parts_[place.source];
      if (parts.empty()) build([&](Builder& out) { parts = split_f32(out, place.source); });
      for (const NodeId part : parts) choices_.must_store[part] = true;
      place.parts = parts;
      place.source = parts.front();
    }
    choices_.must_store[place.source] = true;
    choices_.places.insert_or_assign(operand, std::move(place));
  }

  template <class AddNodes>
  void build(AddNodes add_nodes) {
    Builder out{std::move(graph())};
    add_nodes(out);
    graph() = std::move(out.graph);
    choices_.must_store.resize(graph().size());
    choices_.is_copy.resize(graph().size());
  }

  const Template* first_to_apply(std::span<const Template> templates,
                                 const Problem& problem) const {
    return &*std::ranges::find_if(templates, [&](const Template& each) {
      return each.tier <= target_.tier && each.applies(problem);
    });
  }

  // Tensor cores read K in packets of 8, unless both operands are transposed. Any other K is
  // padded.
  Problem prepare_matmul(Node& node, int batch_axes) {
    Problem problem = problem_of(graph(), node, target_, typical_);
    problem.multiplies_by_weight = problem.multiplies_by_weight && !limits_.only_tiles;
    const bool wants_tensor_cores =
        gains_by_parts(problem) || (has_tensor_cores(target_, problem.dtype) &&
                                    evaluate(problem.depth, typical_) >= kLeastPadded);
    if (!wants_tensor_cores || problem.has_packets_of(8) || has_few_rows(problem) ||
        templates_.map.is_stage())
      return problem;
    const bool must_nest = target_.tier == Tier::wgmma;
    problem.are_transposed = provably_le(1, problem.depth) &&
                             find_place({node.inputs[0], batch_axes}, true, 8, must_nest) &&
                             find_place({node.inputs[1], batch_axes, true}, true, 8, must_nest);
    if (problem.are_transposed) return problem;
    build([&](Builder& out) { pad_operands(out, node); });
    return problem_of(graph(), node, target_, typical_);
  }

  NodeId add_matmul(Node node) {
    const int batch_axes = graph()[node.inputs[1]].type.rank() - 2;
    const Problem problem = prepare_matmul(node, batch_axes);
    const Template& chosen = *first_to_apply(templates_.matmuls, problem);
    // Every template reads an encoded weight where it is.
    if (const Operand right{node.inputs[1], batch_axes, true}; problem.encoding)
      read_from(chosen, right, as_strided(graph(), right).value());
    for (int side = 0; side < (problem.encoding ? 1 : 2) && chosen.operand_alignment > 0; ++side) {
      Operand operand{node.inputs[side], batch_axes, side == 1};
      std::optional<Strided> place = place_for(chosen, operand, problem.are_transposed);
      // An encoded weight meets runs of K, which a transposed operand lacks.
      if (!place && !problem.encoding) place = place_for(chosen, operand, true);
      if (!place && !problem.encoding)
        place = place_in_earlier_copy(chosen, operand, problem.are_transposed);
      node.inputs[side] = operand.node;
      if (!place) {
        const NodeId by_line = side == 0 ? operand.node : add_transposed(operand.node);
        if (side == 1) operand.node = node.inputs[1] = add_transposed(by_line);
        place = place_in_copy(operand, by_line);
        if (const auto whole = places_in(graph(), graph()[by_line]); whole && side == 0)
          copies_.try_emplace(graph()[by_line].inputs[0], Element{by_line, *whole});
      }
      if (side == 1 && chosen.takes_stacks && is_whole_stack(graph(), operand)) {
        place->stack = graph()[place->source].inputs;
        place->source = place->stack.front();
      }
      read_from(chosen, operand, *place);
    }
    const NodeId id = add(std::move(node));
    choices_.templates[id] = &chosen;
    return id;
  }

  NodeId add_attention(Node node, bool keeps_log_sums) {
    const bool is_forward = node.op == Op::attention;
    if (is_forward) node.inputs[1] = with_distinct_heads(node.inputs[1]);
    const NodeId id = add(std::move(node));
    const std::vector<Operand> operands = operands_of(graph(), id);
    const bool reads_fp8 = graph()[operands[1].node].type.dtype == DType::f8;
    const Template* chosen = first_to_apply(
        is_forward ? templates_.attentions : templates_.attentions_backward,
        {.target = target_,
         .typical = typical_,
         .dtype = graph()[operands[0].node].type.dtype,
         .rows = operands[0].rows(graph()),
         .depth = operands[0].columns(graph()),
         .columns = operands[2].columns(graph()),
         .encoding = reads_fp8 ? std::optional(WeightEncoding{Code::fp8}) : std::nullopt,
         .reads_cache = as_paged(graph(), operands[1]).has_value(),
         .is_in_model = limits_.is_model,
         .keeps_log_sums = keeps_log_sums});
    for (const Operand& operand : operands) {
      std::optional<Strided> place = as_paged(graph(), operand);
      if (!place) place = place_for(*chosen, operand);
      read_from(*chosen, operand, place ? *place : place_in_copy(operand, operand.node));
    }
    choices_.templates[id] = chosen;
    return id;
  }

  const TemplateSet& templates_;
  const Target& target_;
  const Bindings& typical_;
  TemplateLimits limits_;
  TemplateChoices choices_;
  std::map<NodeId, std::vector<NodeId>> parts_;
  std::set<std::tuple<NodeId, Size, bool>> checked_;  // positions, their extent and `from_end`
  std::map<NodeId, Element> copies_;                  // of values, that matmuls have needed
};

}  // namespace

bool is_whole_stack(const Graph& graph, const Operand& right) {
  const auto matrix = right.batch_axes == 0 ? as_strided(graph, right) : std::nullopt;
  return matrix && is_stack(graph, matrix->source) && matrix->start == 0 &&
         graph[matrix->source].shape() == Shape{right.rows(graph), right.columns(graph)} &&
         matrix->row_stride == right.columns(graph) && matrix->is_aligned(8);
}

// In f32 the matrices are split into a copy anyway, which then takes one launch for all.
bool gains_by_stack(const Problem& matmul) {
  return matmul.target.tier == Tier::wgmma && matmul.has_packets_of(8) && !has_few_rows(matmul) &&
         (is_half(matmul.dtype) ? matmul.rows != 1 : gains_by_parts(matmul));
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
