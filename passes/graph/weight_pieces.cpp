// Walks back from a weight buffer to the tensors that the host must send, and copies what lies
// between them.
#include "passes/graph/weight_pieces.h"

#include <algorithm>

#include "ir/plan/plan.h"
#include "ir/slice_axes.h"
#include "passes/graph/rewrite.h"

namespace tinyfuse {
namespace {

// A kernel keeps 16-bit values in f32, so only a product in f32 rounds as it does on the CPU.
bool is_exact(const Graph& work, const Node& node) {
  if (!is_float(node.type.dtype)) return false;
  if (node.op == Op::cast) return is_float(work[node.inputs[0]].type.dtype);
  return node.op == Op::view || node.op == Op::concat || node.op == Op::constant ||
         (is_pointwise(node, Pointwise::mul) && node.type.dtype == DType::f32);
}

int64_t elements_in(const Node& node) { return evaluate(element_count(node.shape()), {}); }

class PieceCutter {
 public:
  PieceCutter(const Graph& work, const std::map<std::string, DType>& stored, int64_t least)
      : work_(work), stored_(stored), least_(least) {}

  // With fewer `slice_rows` than the result has, it gives nothing unless it can take slices.
  std::optional<WeightPiece> cut(NodeId result, int64_t slice_rows) && {
    rows_ = Size::symbol(WeightPiece::kRows, 1, slice_rows);
    const std::optional<NodeId> made =
        copy(result, work_[result].shape()[0] == slice_rows ? kWhole : 0);
    if (!made || !streams_) return std::nullopt;
    const NodeId magnitudes = out_.pointwise(Pointwise::abs, {out_.cast(*made, DType::f32)});
    out_.graph.outputs = {{WeightPiece::kResult, *made},
                          {WeightPiece::kLargest, out_.reduce(Reduction::max, magnitudes, 1)}};
    Graph graph = simplify(std::move(out_.graph));
    const bool is_copy = inputs_.size() == 1 && graph[graph.outputs[0].node].op == Op::input;
    return WeightPiece{std::move(graph), std::move(inputs_), slice_rows, is_copy};
  }

 private:
  // `axis` is the node's own that the result's rows run along.
  std::optional<NodeId> copy(NodeId id, int axis) {
    if (const auto known = copies_.find({id, axis}); known != copies_.end()) return known->second;
    Node node = work_[id];
    if (axis != kWhole) node.type.shape[axis] = rows_;
    const bool is_small = node.op != Op::constant && elements_in(work_[id]) < least_;
    const bool is_stored = node.op == Op::weight && stored_.contains(node.name);
    if (is_stored || is_small) {
      if (axis > 0) return std::nullopt;  // only whole rows are a range of bytes
      streams_ = streams_ || !is_small;
      const TensorType sent{is_stored ? stored_.at(node.name) : node.type.dtype, node.shape()};
      const NodeId input = out_.leaf(Op::input, std::to_string(inputs_.size()), sent);
      inputs_.push_back({id, axis == 0});
      return copies_[{id, axis}] = out_.cast(input, node.type.dtype);
    }
    const bool is_whole = axis == kWhole || (node.op == Op::view && !varies_along(node, axis));
    const std::vector<int> axes =
        is_whole ? std::vector(node.inputs.size(), kWhole) : operand_axes(work_, work_[id], axis);
    if (!is_exact(work_, node) || axes.size() != node.inputs.size()) return std::nullopt;
    for (size_t i = 0; i < axes.size(); ++i) {
      const std::optional<NodeId> input = copy(node.inputs[i], axes[i]);
      if (!input) return std::nullopt;
      node.inputs[i] = *input;
    }
    // Widening to f32 and rounding back changes nothing.
    if (node.op == Op::cast) {
      const Node& wide = out_[node.inputs[0]];
      if (wide.op == Op::cast && wide.type.dtype == DType::f32 &&
          out_[wide.inputs[0]].type == node.type)
        return wide.inputs[0];
    }
    node.map = apply_map(node.map, identity_index(node.shape()));
    node.name = node.viewed = node.remark = "";
    return copies_[{id, axis}] = out_.add(std::move(node));
  }

  const Graph& work_;
  const std::map<std::string, DType>& stored_;
  int64_t least_;
  Size rows_;
  Builder out_{.name = "prepare"};
  std::map<std::pair<NodeId, int>, NodeId> copies_;
  std::vector<WeightPiece::Input> inputs_;
  bool streams_ = false;
};

}  // namespace

std::optional<WeightPiece> cut_piece(const Graph& work, NodeId result,
                                     const std::map<std::string, DType>& stored,
                                     const PieceSizes& sizes) {
  const Node& node = work[result];
  if (node.type.rank() != 2 || !is_float(node.type.dtype) || elements_in(node) < sizes.least)
    return std::nullopt;
  const std::vector<int64_t> shape = evaluate(node.shape(), {});
  // So many rows keep each slice as aligned as a buffer.
  const int64_t slice_rows =
      std::max<int64_t>(sizes.slice / shape[1] / kBufferAlignment, 1) * kBufferAlignment;
  if (slice_rows < shape[0]) {
    if (auto piece = PieceCutter(work, stored, sizes.least).cut(result, slice_rows)) return piece;
  }
  return PieceCutter(work, stored, sizes.least).cut(result, shape[0]);
}

}  // namespace tinyfuse
