// Keeps the codes of weights that a checkpoint has quantized. The graph names their values, and
// passes merge and reorder those as any others. Here the same is done to the codes and the scales.
#include <algorithm>
#include <utility>

#include "ir/slice_axes.h"
#include "passes/graph/quantize.h"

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
  std::string order;
  std::vector<NodeId> nodes;  // the codes, the scales and the zero points
};

class PartFinder {
 public:
  PartFinder(Builder& work, const StoredEncodings& stored) : work_(work), stored_(stored) {}

  // Of a matrix whose depth runs along `axis`.
  std::optional<Parts> find(NodeId id, int axis) {
    const Node node = work_[id];
    if (node.type.rank() != 2 || !is_float(node.type.dtype)) return std::nullopt;
    if (node.op == Op::weight) return of_weight(node, axis);
    if (node.op == Op::cast) return find(node.inputs[0], axis);
    if (node.op == Op::concat && node.axis != axis) return side_by_side(node, axis);
    return node.op == Op::view ? picked(node, axis) : std::nullopt;
  }

 private:
  std::optional<Parts> of_weight(const Node& weight, int axis) {
    const auto found = stored_.find(weight.name);
    if (found == stored_.end()) return std::nullopt;
    const StoredEncoding& stored = found->second;
    const Size& depth = weight.shape()[axis];
    const auto encoding = encoding_for(stored, range_of(depth).max);
    if (!encoding || stored.depth_axis != axis) return std::nullopt;
    const Size& columns = weight.shape()[1 - axis];
    const TensorType groups{DType::f32, {columns, ceil_div(depth, stored.group)}};
    const auto part = [&](const char* suffix, const TensorType& type) {
      return work_.leaf(Op::weight, weight.name + suffix, type);
    };
    return Parts{
        *encoding,
        stored.order,
        {part(StoredEncoding::kCodes, {DType::i8, {columns, depth}}),
         part(StoredEncoding::kScales, groups),
         stored.has_zeros ? part(StoredEncoding::kZeros, groups) : work_.constant(0.0, groups)}};
  }

  // The columns that a view picks from its operand.
  std::optional<Parts> picked(const Node& node, int axis) {
    const std::vector<int> source = operand_axes(work_.graph, node, axis);
    std::optional<Parts> parts = source.empty() ? std::nullopt : find(node.inputs[0], source[0]);
    if (!parts) return std::nullopt;
    for (NodeId& part : parts->nodes) {
      const Shape shape{node.shape()[1 - axis], work_[part].shape()[1]};
      const Index at = identity_index(shape);
      part = work_.view(part, shape, {apply_map(node.map[1 - source[0]], {at[0], at[0]}), at[1]});
    }
    return parts;
  }

  std::optional<Parts> side_by_side(const Node& concat, int axis) {
    std::vector<Parts> all;
    for (const NodeId input : concat.inputs) {
      std::optional<Parts> parts = find(input, axis);
      if (!parts) return std::nullopt;
      all.push_back(std::move(*parts));
      if (all.back().encoding != all[0].encoding || all.back().order != all[0].order)
        return std::nullopt;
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

}  // namespace

std::optional<StoredEncoding> stored_encoding_behind(const Graph& graph, NodeId id,
                                                     const StoredEncodings& stored) {
  while (graph[id].op == Op::view || graph[id].op == Op::cast) id = graph[id].inputs[0];
  const auto found = stored.find(graph[id].name);
  if (graph[id].op != Op::weight || found == stored.end()) return std::nullopt;
  return found->second;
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
  Quantized kept{encoding};
  if (encoding.group == 0) {
    kept.column_scales = work.reshape(scales, {type.shape[0]});
  } else {
    using enum Pointwise;
    const NodeId largest = work.reduce(Reduction::max, work.pointwise(abs, {scales}), 1);
    kept.column_scales = work.pointwise(binade, {largest});
    const NodeId divisors = spread(work, kept.column_scales, Shape(work[scales].shape()), 1);
    bytes.inputs.push_back(work.cast(work.pointwise(div, {scales, divisors}), type.dtype));
    bytes.inputs.push_back(work.cast(parts->nodes[2], type.dtype));
  }
  kept.bytes = work.add(std::move(bytes));
  if (!parts->order.empty())
    kept.order = work.leaf(Op::weight, parts->order, {DType::i32, {type.shape[1]}});
  return kept;
}

}  // namespace tinyfuse
