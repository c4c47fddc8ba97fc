// Folds a norm's gain and shift into the next matmul's weights at load: (n * gain + shift) @ W +
// bias is n @ (gain * W) + (shift @ W + bias). The norm then has no weights to wait for.
#include "passes/graph/graph_passes.h"

namespace tinyfuse {
namespace {

// x and v, for a node that is x op v, where v is a weight vector broadcast along the last axis.
struct WithVector {
  NodeId x;
  NodeId vector;
};

class Folder {
 public:
  Folder(const Graph& graph, const StoredEncodings& stored)
      : graph_(graph),
        stored_(stored),
        users_(users_of(graph)),
        known_(known_at_load(graph)),
        out_(graph) {}

  Graph run() {
    return out_.rewrite([&](NodeId id) {
      // A matmul's own bias joins the folded shift, so the epilogue loads one vector.
      const auto biased = with_vector(id, Pointwise::add);
      if (biased && users_[biased->x].size() == 1) {
        if (const auto folded = fold(biased->x, biased->vector)) return *folded;
      }
      const auto folded = fold(id, std::nullopt);
      return folded ? *folded : out_.copy(id);
    });
  }

 private:
  std::optional<WithVector> with_vector(NodeId id, Pointwise function) const {
    const Node& node = graph_[id];
    for (int side = 0; side < 2 && is_pointwise(node, function) && node.type.rank() > 0; ++side) {
      const Index axes = identity_index(node.shape());
      const Element vector = behind_views(graph_, {node.inputs[side], axes});
      if (known_[vector.node] && graph_[vector.node].shape() == Shape{node.shape().back()} &&
          vector.index == Index{axes.back()}) {
        return WithVector{node.inputs[1 - side], vector.node};
      }
    }
    return std::nullopt;
  }

  std::optional<NodeId> fold(NodeId id, std::optional<NodeId> bias) {
    const Node& matmul = graph_[id];
    if (matmul.op != Op::matmul || matmul.type.dtype != DType::f32) return std::nullopt;
    const NodeId matrix = matmul.inputs[1];
    const Node& weight = graph_[behind_views(graph_, matrix)];
    // A weight with another use, such as a tied embedding, would have to be kept twice.
    if (weight.op != Op::weight || !known_[matrix] || graph_[matrix].type.rank() != 2 ||
        users_[behind_views(graph_, matrix)].size() != 1 || stored_.contains(weight.name))
      return std::nullopt;
    const auto shifted = with_vector(matmul.inputs[0], Pointwise::add);
    const auto gained = with_vector(shifted ? shifted->x : matmul.inputs[0], Pointwise::mul);
    // Only a normalised value is sure to fit 16 bits as well without its gain as with it.
    if (!gained || !is_normalised(graph_, gained->x) || (bias && !shifted)) return std::nullopt;

    const Shape shape = graph_[matrix].shape();
    const NodeId gains = out_.view(out_.now(gained->vector), shape, {identity_index(shape)[0]});
    out_.graph.nodes[out_.now(gained->x)].remark =
        "The norm's gain and shift are not applied here: they are folded into the next weights.";
    Node product = out_.with_new_inputs(id);
    product.inputs = {out_.now(gained->x),
                      out_.pointwise(Pointwise::mul, {out_.now(matrix), gains})};
    const NodeId result = out_.add(std::move(product));
    if (!shifted) return result;

    out_.source_op = "add";
    const NodeId shift = out_.reshape(out_.now(shifted->vector), {1, shape[0]});
    NodeId offset = out_.reshape(out_.matmul(shift, out_.now(matrix)), {shape[1]});
    if (bias) offset = out_.pointwise(Pointwise::add, {out_.now(*bias), offset});
    return out_.pointwise(Pointwise::add, {result, out_.broadcast(offset, matmul.shape())});
  }

  const Graph& graph_;
  const StoredEncodings& stored_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<bool> known_;
  Rewriter out_;
};

}  // namespace

Graph fold_norms(const Graph& graph, const StoredEncodings& stored) {
  return Folder(graph, stored).run();
}

}  // namespace tinyfuse
