// Finds the nodes that a slice passes through, and runs the ordinary ops on each slice.
#include "ir/eval/evaluate_slices.h"

#include <algorithm>
#include <set>

#include "ir/eval/evaluate_ops.h"
#include "ir/slice_axes.h"

namespace tinyfuse::cpu {
namespace {

constexpr int64_t kSliceElements = 8 << 20;  // of a slice's largest value
constexpr int64_t kShortestSlice = 16;       // below which BLAS is slow

// The node that gives `count` positions along an axis, from `begin` on.
Node slice_of(Node node, int axis, int64_t begin, int64_t count) {
  node.type.shape[axis] = count;
  // Any other map reads an operand that is itself sliced.
  const Size position = identity_index(node.shape())[axis] + (node.op == Op::index ? begin : 0);
  node.map = substitute(node.map, {{axis_name(axis), position}});
  if (is_packed(node)) {
    node.value = begin;
    return node;
  }
  if (node.band.low) node.band.low = *node.band.low + begin;
  if (node.band.high) node.band.high = *node.band.high + begin;
  return node;
}

}  // namespace

std::optional<SlicedGroup> find_sliced_group(const Graph& graph, const Bindings& sizes,
                                             const std::vector<NodeId>& results, int axis,
                                             const std::function<bool(NodeId)>& is_given) {
  SlicedGroup group{results};
  const int64_t extent = evaluate(graph[results[0]].shape()[axis], sizes);
  if (extent <= kShortestSlice) return std::nullopt;
  std::map<NodeId, std::set<int>, std::greater<>> wanted;  // along which axes; users come first
  for (const NodeId id : results) wanted[id] = {axis};
  int64_t largest = 0;
  for (const auto& [id, axes] : wanted) {
    const Node& node = graph[id];
    const bool is_result = std::ranges::count(results, id) > 0;
    const int own = axes.size() == 1 ? *axes.begin() : kWhole;
    const bool may_join = own != kWhole && !is_given(id) && (is_result || node.op != Op::attention);
    const std::vector<int> passed = may_join ? operand_axes(graph, node, own) : std::vector<int>();
    if (!may_join || (passed.empty() && node.op != Op::index)) {
      if (is_result) return std::nullopt;
      group.operands.push_back(id);
      continue;
    }
    group.members[id] = {own, passed};
    largest = std::max(largest, evaluate(element_count(node.shape()), sizes));
    const bool is_product = node.op == Op::matmul || node.op == Op::scores;
    for (size_t i = 0; i < passed.size(); ++i)
      wanted[node.inputs[i]].insert(is_product ? kWhole : passed[i]);
  }
  if (largest <= kSliceElements) return std::nullopt;
  group.length = std::max(kSliceElements / (largest / extent), kShortestSlice);
  return group;
}

std::vector<Array> compute_in_slices(const Graph& graph, const Bindings& sizes,
                                     const SlicedGroup& group, std::span<const Array> operands) {
  std::map<NodeId, Array> values;
  for (size_t i = 0; i < operands.size(); ++i) values[group.operands[i]] = operands[i];
  std::map<NodeId, NodeId> last_user;
  for (const auto& member : group.members) {
    for (const NodeId input : graph[member.first].inputs) last_user[input] = member.first;
  }
  std::map<NodeId, Array> wholes;
  for (const NodeId id : group.results)
    wholes[id] = new_array(graph[id].type.dtype, evaluate(graph[id].shape(), sizes));

  const int64_t extent = wholes.at(group.results[0]).shape[group.members.at(group.results[0]).axis];
  for (int64_t begin = 0; begin < extent; begin += group.length) {
    const int64_t end = std::min(begin + group.length, extent);
    for (const auto& [id, member] : group.members) {
      const Node& node = graph[id];
      std::vector<Array> inputs;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const int axis = member.operand_axes[i];
        const Array& value = values.at(node.inputs[i]);
        const bool is_ready = axis == kWhole || group.members.contains(node.inputs[i]);
        inputs.push_back(is_ready ? value : slice(value, axis, begin, end));
      }
      for (const NodeId input : node.inputs) {
        if (group.members.contains(input) && last_user.at(input) == id) values.erase(input);
      }
      values[id] = compute(slice_of(node, member.axis, begin, end - begin), sizes, inputs);
      if (wholes.contains(id)) copy(slice(wholes.at(id), member.axis, begin, end), values.at(id));
    }
  }
  std::vector<Array> results;
  results.reserve(group.results.size());
  for (const NodeId id : group.results) results.push_back(wholes.at(id));
  return results;
}

}  // namespace tinyfuse::cpu
