// Finds the matmuls of attention's backward pass, and makes attention_backward nodes of them.
//
//     weights = exp(logits - log_sums)
//     of_scores = weights * (incoming x values^T - deltas) * slopes
//     of_queries = of_scores x keys
//     of_keys = of_scores^T x queries
//     of_values = weights^T x incoming
//
// Whatever else reads those values still gets them stored, as the gradient of a mask does.
#include <algorithm>

#include "passes/graph/graph_passes.h"
#include "passes/graph/logits_writer.h"
#include "passes/graph/match_attention.h"

namespace tinyfuse {
namespace {

// Elements are at [..., query, key], except that those of matrices are at [..., row, column].
struct BackwardMatch : Logits {
  Gradient gradient;
  NodeId matmul;
  Element log_sums;
  Element incoming;
  Element values;
  Element deltas;
  std::vector<Element> slopes;  // factors
  Unscaled factors;
  Size depth;
  Size columns;
};

class BackwardMatcher : PairWalker {
 public:
  // `rows` are what the matmul's rows are taken for.
  BackwardMatcher(const Graph& graph, NodeId matmul, Side rows)
      : PairWalker(graph, turned(graph[graph[matmul].inputs[0]].shape(), rows),
                   graph[matmul].type.dtype),
        matmul_(graph[matmul]),
        others_(rows == Side::keys ? Side::queries : Side::keys) {
    found_.shape = shape_;
    found_.matmul = matmul;
    found_.operand_type = dtype_;
    found_.gradient = rows == Side::keys ? Gradient::keys : Gradient::queries;
    add_factors(strip({matmul_.inputs[0], turned(identity_index(shape_), rows)}));
  }

  std::optional<BackwardMatch> match() {
    if (!take_factor(&BackwardMatcher::is_weights)) return std::nullopt;
    found_.depth = depth_of(found_.product);
    if (factors_.empty() && others_ == Side::queries) {
      found_.gradient = Gradient::values;
      found_.columns = matmul_.shape().back();
      found_.incoming = behind_views(graph_, right_operand());
    } else if (!take_factor(&BackwardMatcher::is_difference) || !multiplies_by_factors()) {
      return std::nullopt;
    }
    found_.slopes = factors_;
    const auto has_its_type = [&](Side side) {
      return graph_[unscaled(factor_of(graph_, found_.product, shape_, side)).element.node]
                 .type.dtype == dtype_;
    };
    if (!is_head(found_.depth) || !is_head(found_.columns) || !has_its_type(Side::queries) ||
        !has_its_type(Side::keys))
      return std::nullopt;
    return found_;
  }

 private:
  static std::vector<Size> turned(std::vector<Size> axes, Side rows) {
    if (rows == Side::keys) std::iter_swap(axes.end() - 1, axes.end() - 2);
    return axes;
  }

  void add_factors(const Element& element, int depth = 0) {
    constexpr int kDeepest = 3;
    if (depth == kDeepest || !is(element, Pointwise::mul)) return factors_.push_back(element);
    for (const int side : {0, 1}) add_factors(operand(element, side), depth + 1);
  }

  bool take_factor(bool (BackwardMatcher::*fits)(const Element&)) {
    const auto factor =
        std::ranges::find_if(factors_, [&](const Element& each) { return (this->*fits)(each); });
    if (factor == factors_.end()) return false;
    factors_.erase(factor);
    return true;
  }

  // What a difference subtracts, if that is the same for all keys.
  std::optional<Element> offset_of(const Element& difference) const {
    if (!is(difference, Pointwise::sub)) return std::nullopt;
    const Element offset =
        behind_views(graph_, {graph_[difference.node].inputs[1], difference.index});
    return varies_along(offset.index, 1) ? std::nullopt : std::optional(offset);
  }

  bool is_weights(const Element& element) {
    if (!is(element, Pointwise::exp)) return false;
    const Element shifted = operand(element, 0);
    const auto log_sums = offset_of(shifted);
    // A softmax's own exponentials subtract a maximum.
    if (!log_sums || graph_[log_sums->node].op == Op::reduce) return false;
    found_.logits = {graph_[shifted.node].inputs[0], shifted.index};
    const auto product = find_product(found_.logits);
    if (!product) return false;
    found_.log_sums = *log_sums;
    found_.product = *product;
    return true;
  }

  bool is_difference(const Element& element) {
    const auto deltas = offset_of(element);
    const auto product = deltas ? as_product(operand(element, 0)) : std::nullopt;
    if (!deltas || !product) return false;
    found_.deltas = *deltas;
    found_.columns = depth_of(*product);
    found_.incoming = narrowed(factor_of(graph_, *product, shape_, Side::queries));
    found_.values = narrowed(factor_of(graph_, *product, shape_, Side::keys));
    return graph_[found_.incoming.node].type.dtype == dtype_ &&
           graph_[found_.values.node].type.dtype == dtype_;
  }

  bool multiplies_by_factors() {
    found_.factors = unscaled(right_operand());
    return matmul_.shape().back() == found_.depth &&
           found_.factors.element ==
               unscaled(factor_of(graph_, found_.product, shape_, others_)).element;
  }

  Size depth_of(const Product& product) const {
    return graph_[graph_[product.element.node].inputs[0]].shape().back();
  }

  Element right_operand() const {
    const Index axes = identity_index(rows_for(shape_, others_, matmul_.shape().back()));
    return {matmul_.inputs[1], {axes.end() - graph_[matmul_.inputs[1]].type.rank(), axes.end()}};
  }

  Unscaled unscaled(const Element& element) const {
    return without_scale(graph_, element, is_half(dtype_));
  }

  // Kernels sum in f32, so a 16-bit operand needs no cast up.
  Element narrowed(Element element) const {
    element = behind_views(graph_, element);
    const Node& node = graph_[element.node];
    if (!widens(graph_, node) || !is_half(dtype_)) return element;
    return behind_views(graph_, {node.inputs[0], element.index});
  }

  const Node& matmul_;
  Side others_;
  std::vector<Element> factors_;  // of the matmul's left operand
  BackwardMatch found_;
};

// The views and pointwise work that come after a node, up to a limit.
std::set<NodeId> pointwise_after(const Graph& graph, const std::vector<std::vector<NodeId>>& users,
                                 NodeId first) {
  std::set<NodeId> made{first};
  for (const NodeId id : made) {
    for (const NodeId user : users[id]) {
      if (made.size() <= kMostOps && (is_elementwise(graph[user]) || graph[user].op == Op::view))
        made.insert(user);
    }
  }
  return made;
}

// One kernel computes the scores once for both, if their sums fit in its registers.
bool can_share_kernel(const Graph& graph, const BackwardMatch& keys, const BackwardMatch& values) {
  const Size parts = ceil_div(keys.depth, 64) + ceil_div(keys.columns, 64);
  const auto is_ready = [&](NodeId input) { return input < values.matmul; };
  return keys.gradient == Gradient::keys && values.gradient == Gradient::values &&
         keys.shape == values.shape && keys.logits == values.logits &&
         keys.log_sums == values.log_sums && keys.incoming == values.incoming &&
         keys.columns == values.columns && provably_le(parts, 4) &&
         std::ranges::all_of(graph[keys.matmul].inputs, is_ready);
}

class BackwardWriter : LogitsWriter {
 public:
  BackwardWriter(const Graph& graph, Rewriter& out, const std::vector<bool>& positional,
                 const BackwardMatch& match)
      : LogitsWriter(graph, out, positional, match), match_(match) {}

  NodeId write() {
    Node node{.op = Op::attention_backward,
              .type = graph_[match_.matmul].type,
              .inputs = {expand(match_.logits), by_query(match_.log_sums),
                         matrices(match_.incoming, Side::queries, match_.columns)},
              .source_op = "attention",
              .gradient = match_.gradient};
    if (match_.gradient == Gradient::values) return out_.add(std::move(node));
    const Side others = match_.gradient == Gradient::queries ? Side::keys : Side::queries;
    node.inputs.insert(node.inputs.end(), {matrices(match_.values, Side::keys, match_.columns),
                                           by_query(match_.deltas), slopes(),
                                           matrices(match_.factors.element, others, match_.depth)});
    if (match_.gradient == Gradient::keys_and_values)
      node.type.shape.back() = match_.depth + match_.columns;
    return out_.add(std::move(node));
  }

 private:
  NodeId matrices(const Element& element, Side side, const Size& columns) {
    return out_.view(out_.now(element.node), rows_for(match_.shape, side, columns), element.index);
  }

  NodeId by_query(const Element& element) {
    const Shape rows(match_.shape.begin(), match_.shape.end() - 1);
    return out_.view(out_.cast(out_.now(element.node), DType::f32), rows, element.index);
  }

  NodeId slopes() {
    NodeId product = out_.constant(match_.factors.scale, {DType::f32, match_.shape});
    for (const Element& factor : match_.slopes)
      product = out_.pointwise(Pointwise::mul, {product, out_.cast(expand(factor), DType::f32)});
    return product;
  }

  const BackwardMatch& match_;
};

}  // namespace

Graph recognise_attention_backward(const Graph& graph) {
  std::vector<BackwardMatch> matches;
  for (const NodeId id : nodes_of(graph, Op::matmul)) {
    auto match = BackwardMatcher(graph, id, Side::queries).match();
    if (!match) match = BackwardMatcher(graph, id, Side::keys).match();
    if (match) matches.push_back(std::move(*match));
  }
  if (matches.empty()) return graph;
  const auto users = users_of(graph);
  std::map<NodeId, const BackwardMatch*> by_matmul;
  for (BackwardMatch& match : matches) {
    match.between = pointwise_after(graph, users, match.product.element.node);
    const auto values = std::ranges::find_if(
        matches, [&](const BackwardMatch& other) { return can_share_kernel(graph, match, other); });
    if (values != matches.end()) {
      match.gradient = Gradient::keys_and_values;
      by_matmul[values->matmul] = &match;
    }
    by_matmul.try_emplace(match.matmul, &match);
  }
  const std::vector<bool> positional = positional_nodes(graph);
  std::map<const BackwardMatch*, NodeId> written;
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    if (!by_matmul.contains(id)) return out.copy(id);
    const BackwardMatch& match = *by_matmul.at(id);
    if (!written.contains(&match))
      written[&match] = BackwardWriter(graph, out, positional, match).write();
    Index columns = identity_index(graph[id].shape());
    if (id != match.matmul) columns.back() = columns.back() + match.depth;
    return out.view(written.at(&match), graph[id].shape(), columns);
  });
}

}  // namespace tinyfuse
