// Keeps the codes of weights that a checkpoint has quantized. The graph names their values, and
// passes merge and reorder those as any others. Here the same is done to the codes and the scales.
#include <algorithm>
#include <utility>

#include "ir/slice_axes.h"
#include "passes/graph/graph_passes.h"

namespace tinyfuse {
namespace {

// Codes of 4 bits take 8 where their groups are too short.
std::optional<WeightEncoding> encoding_for(const StoredEncoding& stored, int64_t depth) {
  const int64_t group = std::min(stored.group, depth);
  WeightEncoding encoding{stored.code, group == depth && !stored.has_zeros ? 0 : group};
  if (encoding.code == Code::int4 && !encoding.suits(depth)) encoding.code = Code::int8;
  if (!encoding.suits(depth) || (stored.code == Code::fp8 && stored.has_zeros)) return std::nullopt;
  return encoding;
}

// Each has a row for each of the matmul's columns.
struct Parts {
  WeightEncoding encoding;
  std::vector<NodeId> nodes;  // the codes, the scales and the zero points
};

class PartFinder {
 public:
  PartFinder(Builder& work, const StoredEncodings& stored) : work_(work), stored_(stored) {}

  // Of a matrix whose depth runs along `axis`, and is read in the `order` of that name.
  std::optional<Parts> find(NodeId id, int axis, const std::string& order = "") {
    const Node node = work_[id];
    if (node.type.rank() != 2 || !is_float(node.type.dtype)) return std::nullopt;
    if (node.op == Op::weight) return of_weight(node, axis, order);
    if (node.op == Op::cast) return find(node.inputs[0], axis, order);
    if (node.op == Op::concat && node.axis != axis) return side_by_side(node, axis, order);
    if (node.op == Op::view) {
      const std::vector<int> source = operand_axes(work_.graph, node, axis);
      return source.empty() ? std::nullopt : picked(node, axis, source[0], order);
    }
    if (node.op != Op::gather || node.axes.size() != 1 || !order.empty() ||
        varies_along(node, axis))
      return std::nullopt;
    const Index at = identity_index(node.shape());
    const Element positions = behind_views(work_.graph, {node.inputs[1], at});
    if (work_[positions.node].op != Op::weight || positions.index != Index{at[axis]})
      return std::nullopt;
    return picked(node, axis, node.axes[0], std::string(work_[positions.node].name));
  }

 private:
  std::optional<Parts> of_weight(const Node& weight, int axis, const std::string& order) {
    const auto found = stored_.find(weight.name);
    if (found == stored_.end()) return std::nullopt;
    const StoredEncoding& stored = found->second;
    const Size& depth = weight.shape()[axis];
    const auto encoding = encoding_for(stored, range_of(depth).max);
    if (!encoding || stored.depth_axis != axis || stored.order != order) return std::nullopt;
    const Size& columns = weight.shape()[1 - axis];
    const TensorType groups{DType::f32, {columns, ceil_div(depth, stored.group)}};
    const auto part = [&](const char* suffix, const TensorType& type) {
      return work_.leaf(Op::weight, weight.name + suffix, type);
    };
    return Parts{
        *encoding,
        {part(StoredEncoding::kCodes, {DType::i8, {columns, depth}}),
         part(StoredEncoding::kScales, groups),
         stored.has_zeros ? part(StoredEncoding::kZeros, groups) : work_.constant(0.0, groups)}};
  }

  // The columns that a node's map picks from its operand, whose depth runs along `source`.
  std::optional<Parts> picked(const Node& node, int axis, int source, const std::string& order) {
    std::optional<Parts> parts = find(node.inputs[0], source, order);
    if (!parts) return std::nullopt;
    for (NodeId& part : parts->nodes) {
      const Shape shape{node.shape()[1 - axis], work_[part].shape()[1]};
      const Index at = identity_index(shape);
      part = work_.view(part, shape, {apply_map(node.map[1 - source], {at[0], at[0]}), at[1]});
    }
    return parts;
  }

  std::optional<Parts> side_by_side(const Node& concat, int axis, const std::string& order) {
    std::vector<Parts> all;
    for (const NodeId input : concat.inputs) {
      std::optional<Parts> parts = find(input, axis, order);
      if (!parts || (!all.empty() && parts->encoding != all[0].encoding)) return std::nullopt;
      all.push_back(std::move(*parts));
    }
    Parts joined = all.front();
    for (size_t k = 0; k < joined.nodes.size(); ++k) {
      std::vector<NodeId> alike(all.size());
      std::ranges::transform(all, alike.begin(), [&](const Parts& each) { return each.nodes[k]; });
      joined.nodes[k] = work_.concat(alike, 0);
    }
    return joined;
  }

  Builder& work_;
  const StoredEncodings& stored_;
};

// x, with its positions along an axis in this order.
NodeId reordered(Builder& out, NodeId x, int axis, NodeId order) {
  const Shape shape = out[x].shape();
  Index map = identity_index(shape);
  const NodeId positions = out.view(order, shape, {std::exchange(map[axis], 0)});
  return out.gather(x, map, {axis}, {positions});
}

}  // namespace

std::optional<StoredEncoding> stored_encoding_behind(const Graph& graph, NodeId id,
                                                     const StoredEncodings& stored) {
  while (graph[id].op == Op::view || graph[id].op == Op::cast || graph[id].op == Op::gather)
    id = graph[id].inputs[0];
  const auto found = stored.find(graph[id].name);
  if (graph[id].op != Op::weight || found == stored.end()) return std::nullopt;
  return found->second;
}

Graph order_depths(const Graph& graph, const StoredEncodings& stored) {
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    Node node = out.with_new_inputs(id);
    if (node.op != Op::matmul || out[node.inputs[1]].type.rank() != 2)
      return out.add(std::move(node));
    const auto encoding = stored_encoding_behind(out.graph, node.inputs[1], stored);
    const Size depth = out[node.inputs[1]].shape()[0];
    const Node& weight = out[behind_views(out.graph, node.inputs[1])];
    if (!encoding || encoding->order.empty() || weight.op != Op::weight ||
        weight.shape()[encoding->depth_axis] != depth ||
        !encoding_for(*encoding, range_of(depth).max))
      return out.add(std::move(node));
    const NodeId order = out.leaf(Op::weight, encoding->order, {DType::i32, {depth}});
    out.name += ".input";
    out.source_op = "gather";
    node.inputs = {reordered(out, node.inputs[0], node.type.rank() - 1, order),
                   reordered(out, node.inputs[1], 0, order)};
    return out.add(std::move(node));
  });
}

// A power of two from each column's largest scale goes to the epilogue. That leaves the others
// near 1, where 16 bits hold them as well as the checkpoint did.
std::optional<Quantized> keep_codes(Builder& work, NodeId by_column,
                                    const StoredEncodings& stored) {
  if (stored.empty()) return std::nullopt;
  work.name = work[by_column].name;
  const std::optional<Parts> parts = PartFinder(work, stored).find(by_column, 1);
  if (!parts) return std::nullopt;
  const TensorType type = work[by_column].type;
  const WeightEncoding& encoding = parts->encoding;
  const NodeId scales = parts->nodes[1];
  Node bytes{.op = Op::encode,
             .type = encoding.stored_type(type),
             .inputs = {parts->nodes[0]},
             .encoding = encoding};
  if (encoding.group == 0)
    return Quantized{encoding, work.add(std::move(bytes)), work.reshape(scales, {type.shape[0]})};
  const NodeId column_scales =
      work.pointwise(Pointwise::binade,
                     {work.reduce(Reduction::max, work.pointwise(Pointwise::abs, {scales}), 1)});
  const NodeId relative = work.pointwise(
      Pointwise::div, {scales, spread(work, column_scales, Shape(work[scales].shape()), 1)});
  bytes.inputs.push_back(work.cast(relative, type.dtype));
  bytes.inputs.push_back(work.cast(parts->nodes[2], type.dtype));
  return Quantized{encoding, work.add(std::move(bytes)), column_scales};
}

}  // namespace tinyfuse
