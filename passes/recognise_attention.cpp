// Finds attention in its primitives, working backwards from its second matmul.
//
// The matcher follows one element, [..., query, key], and each view on the way only changes that
// element's index. So transposes, reshapes and repeated heads need no rules of their own, and a
// softmax over the wrong axis shows as an index that does not match.
#include <algorithm>
#include <cmath>

#include "passes/graph_passes.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr int kLargestHead = 256;
constexpr int kMostOps = 256;  // between the two matmuls

struct Match {
  Element logits;
  Element product;       // of the first matmul
  bool swapped = false;  // that matmul is keys by queries
  bool zero_if_masked = false;
  std::set<NodeId> between;  // the nodes from that matmul up to the second
};

// Whether a node behind `from`, through at most `steps` views and pointwise ops, is `wanted`.
template <class Wanted>
bool leads_to(const Graph& graph, NodeId from, int steps, Wanted wanted) {
  std::set<NodeId> frontier{from};
  for (; steps > 0 && !frontier.empty(); --steps) {
    std::set<NodeId> next;
    for (const NodeId id : frontier) {
      if (wanted(id)) return true;
      if (is_elementwise(graph[id]) || graph[id].op == Op::view)
        next.insert(graph[id].inputs.begin(), graph[id].inputs.end());
    }
    frontier = std::move(next);
  }
  return false;
}

// Whether a user would take this matmul for the end of an attention.
bool looks_like_attention(const Graph& graph, const Node& matmul) {
  const auto is_matmul = [&](NodeId id) { return graph[id].op == Op::matmul; };
  return leads_to(graph, matmul.inputs[0], 8,
                  [&](NodeId id) { return graph[id].op == Op::reduce; }) &&
         leads_to(graph, matmul.inputs[0], 8, [&](NodeId id) {
           return is_pointwise(graph[id], Pointwise::exp) &&
                  leads_to(graph, id, kMostOps, is_matmul);
         });
}

class Matcher {
 public:
  Matcher(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId matmul)
      : graph_(graph),
        users_(users),
        matmul_(matmul),
        shape_(graph[graph[matmul].inputs[0]].shape()),
        key_(identity_index(shape_).back()) {}

  // The match, or the reason that there is none.
  std::variant<Match, std::string> match() {
    Element weights = strip({graph_[matmul_].inputs[0], identity_index(shape_)});
    std::optional<Element> guard;
    if (is(weights, Pointwise::where) && is_constant(operand(weights, 1), 0)) {
      guard = operand(weights, 0);
      weights = operand(weights, 2);
    }
    const auto fraction = as_fraction(weights);
    if (!fraction || !is(fraction->first, Pointwise::exp))
      return "the weights pass through other ops after the softmax";
    if (!reduces_keys(fraction->second, Reduction::sum, fraction->first))
      return "its softmax does not sum over the keys";
    const Element shifted = operand(fraction->first, 0);
    if (!is(shifted, Pointwise::sub) ||
        !reduces_keys(operand(shifted, 1), Reduction::max, operand(shifted, 0))) {
      return "its softmax does not subtract each row's largest score";
    }
    Match found{.logits = {graph_[shifted.node].inputs[0], shifted.index},
                .zero_if_masked = guard.has_value()};
    if (guard && !tests_for_masked_row(*guard, operand(shifted, 0)))
      return "the weights are masked after the softmax";
    if (!find_product(found.logits, found)) return "its scores are not a matmul of queries by keys";
    const Node& first = graph_[found.product.node];
    const auto is_head = [](const Size& size) {
      return size.constant() >= 1 && size.constant() <= kLargestHead;
    };
    if (!is_head(graph_[first.inputs[0]].shape().back()) ||
        !is_head(graph_[matmul_].shape().back())) {
      return fmt::format("its head size is not a fixed number up to {}", kLargestHead);
    }
    if (first.type.dtype != graph_[matmul_].type.dtype) return "its two matmuls differ in type";
    found.between = made_from(found.product.node);
    if (const auto other = other_use(found.between)) {
      return fmt::format("\"{}\" is needed elsewhere too, so it must be stored",
                         graph_[*other].name);
    }
    if (found.between.size() > kMostOps)
      return fmt::format("it has over {} ops between its matmuls", kMostOps);
    return found;
  }

 private:
  // Looks through views, and through casts that round no more than the values' own type does.
  Element strip(Element element) const {
    while (true) {
      element = behind_views(graph_, element);
      const Node& node = graph_[element.node];
      const DType dtype = node.type.dtype;
      const bool harmless =
          dtype == DType::f32 || (is_half(dtype) && dtype == graph_[matmul_].type.dtype);
      if (node.op != Op::cast || !harmless || !is_float(graph_[node.inputs[0]].type.dtype))
        return element;
      element.node = node.inputs[0];
    }
  }

  Element operand(const Element& of, int which) const {
    return strip({graph_[of.node].inputs[which], of.index});
  }
  bool is(const Element& element, Pointwise function) const {
    return is_pointwise(graph_[element.node], function);
  }
  bool is_constant(const Element& element, double value) const {
    return graph_[element.node].op == Op::constant &&
           as_double(graph_[element.node].value) == value;
  }

  // a / b, or a * (1 / b).
  std::optional<std::pair<Element, Element>> as_fraction(const Element& element) const {
    if (is(element, Pointwise::div)) return {{operand(element, 0), operand(element, 1)}};
    for (int side = 0; side < 2 && is(element, Pointwise::mul); ++side) {
      const Element factor = operand(element, side);
      if (is(factor, Pointwise::div) && is_constant(operand(factor, 0), 1)) {
        return {{operand(element, 1 - side), operand(factor, 1)}};
      }
    }
    return std::nullopt;
  }

  bool varies_along(const Index& index, int from_end) const {
    const std::string name = axis_name(static_cast<int>(shape_.size()) - from_end);
    return std::any_of(index.begin(), index.end(),
                       [&](const Size& size) { return depends_on(size, name); });
  }

  // Whether `result` is `reduction` of `of` over all keys, and nothing else.
  bool reduces_keys(const Element& result, Reduction reduction, const Element& of) const {
    const Node& node = graph_[result.node];
    if (node.op != Op::reduce || node.reduction != reduction || varies_along(result.index, 1))
      return false;
    Index index = result.index;
    index.insert(index.begin() + node.axis, key_);
    return graph_[node.inputs[0]].shape()[node.axis] == shape_.back() &&
           strip({node.inputs[0], index}) == of;
  }

  bool tests_for_masked_row(const Element& test, const Element& logits) const {
    for (int side = 0; side < 2 && is(test, Pointwise::eq); ++side) {
      if (is_constant(operand(test, side), -INFINITY) &&
          reduces_keys(operand(test, 1 - side), Reduction::max, logits))
        return true;
    }
    return false;
  }

  // Looks behind the logits for a matmul whose one side is blind to the key, and the other to the
  // query.
  bool find_product(Element element, Match& found) {
    element = behind_views(graph_, element);
    const Node& node = graph_[element.node];
    if (searched_.size() > kMostOps || !searched_.insert(element.node).second) return false;
    if (is_elementwise(node)) {
      return std::any_of(node.inputs.begin(), node.inputs.end(), [&](NodeId input) {
        return find_product({input, element.index}, found);
      });
    }
    if (node.op != Op::matmul) return false;
    const Index left(element.index.begin(), element.index.end() - 1);
    Index right(element.index.begin(),
                element.index.begin() + graph_[node.inputs[1]].type.rank() - 2);
    right.push_back(element.index.back());
    found.product = element;
    found.swapped = varies_along(left, 1) || varies_along(right, 2);
    return !found.swapped || (!varies_along(left, 2) && !varies_along(right, 1));
  }

  // `first`, and every node before the second matmul that depends on it.
  std::set<NodeId> made_from(NodeId first) const {
    std::set<NodeId> made{first};
    // A user comes after what it reads, so the loop goes on to visit those that it inserts.
    for (const NodeId id : made) {
      for (const NodeId user : users_[id]) {
        if (user < matmul_) made.insert(user);
      }
    }
    return made;
  }

  // One of these values that is needed for more than the attention's weights, if there is one.
  std::optional<NodeId> other_use(const std::set<NodeId>& between) const {
    for (const NodeId id : between) {
      const auto is_this = [&](const Output& output) { return output.node == id; };
      const auto is_later = [&](NodeId user) { return user > matmul_; };
      if (id == graph_[matmul_].inputs[1] ||
          std::any_of(graph_.outputs.begin(), graph_.outputs.end(), is_this) ||
          std::any_of(users_[id].begin(), users_[id].end(), is_later))
        return id;
    }
    return std::nullopt;
  }

  const Graph& graph_;
  const std::vector<std::vector<NodeId>>& users_;
  NodeId matmul_;
  Shape shape_;  // [..., queries, keys]
  Size key_;
  std::set<NodeId> searched_;
};

// Writes a match out with every value before the softmax in the one shape [..., queries, keys].
class AttentionWriter {
 public:
  AttentionWriter(const Graph& graph, Rewriter& out, const std::vector<bool>& positional,
                  const Match& match, NodeId matmul)
      : graph_(graph),
        out_(out),
        positional_(positional),
        match_(match),
        matmul_(graph[matmul]),
        shape_(graph[matmul_.inputs[0]].shape()) {}

  NodeId write() {
    const NodeId logits = expand(match_.logits);
    Shape value_shape = shape_;
    value_shape.rbegin()[1] = shape_.back();
    value_shape.back() = matmul_.shape().back();
    const NodeId values = out_.broadcast(out_.now(matmul_.inputs[1]), value_shape);
    return out_.add({.op = Op::attention,
                     .type = matmul_.type,
                     .inputs = {logits, values},
                     .source_op = "attention",
                     .zero_if_masked = match_.zero_if_masked});
  }

 private:
  NodeId expand(Element element, int depth = 0) {
    element = behind_views(graph_, element);
    const auto key = std::pair(element.node, element.index);
    if (const auto found = expanded_.find(key); found != expanded_.end()) return found->second;
    Node node = graph_[element.node];
    // A mask is spelled out too, so that its band can be found. One that is too long stays whole.
    const bool is_mask = positional_[element.node] && depth < kMostOps;
    if (element == match_.product) {
      node.op = Op::scores;
      node.inputs = {factor(match_.swapped ? 1 : 0, 2), factor(match_.swapped ? 0 : 1, 1)};
    } else if (is_elementwise(node) && (is_mask || match_.between.contains(element.node))) {
      for (NodeId& input : node.inputs) input = expand({input, element.index}, depth + 1);
    } else {
      return out_.view(out_.now(element.node), shape_, element.index);
    }
    node.type.shape = shape_;
    return expanded_[key] = out_.add(std::move(node));
  }

  // One side of the first matmul as [..., queries or keys, head size].
  NodeId factor(int side, int from_end) {
    const Node& product = graph_[match_.product.node];
    const int rank = graph_[product.inputs[side]].type.rank();
    Shape shape = shape_;
    shape.rbegin()[1] = shape_.rbegin()[from_end - 1];
    shape.back() = graph_[product.inputs[0]].shape().back();
    const Index axes = identity_index(shape);
    Index at = axes;
    // This side sees only one of query and key, so both can be its row.
    at.back() = axes.rbegin()[1];
    const Index element = apply_map(match_.product.index, at);
    Index map(element.end() - 2, element.end());
    map[1 - side] = axes.back();
    map.insert(map.begin(), element.begin(), element.begin() + rank - 2);
    return out_.view(out_.now(product.inputs[side]), shape, map);
  }

  const Graph& graph_;
  Rewriter& out_;
  const std::vector<bool>& positional_;
  const Match& match_;
  const Node& matmul_;
  Shape shape_;
  std::map<std::pair<NodeId, Index>, NodeId> expanded_;
};

// Which nodes come from an iota through pointwise work, and so may be part of a positional mask.
std::vector<bool> positional_nodes(const Graph& graph) {
  std::vector<bool> positional(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool inherits = (is_elementwise(node) || node.op == Op::view) &&
                          std::any_of(node.inputs.begin(), node.inputs.end(),
                                      [&](NodeId input) { return positional[input]; });
    positional[id] = node.op == Op::index || inherits;
  }
  return positional;
}

}  // namespace

Graph recognise_attention(const Graph& graph, std::vector<std::string>& notes) {
  const auto users = users_of(graph);
  const std::vector<bool> positional = positional_nodes(graph);
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    if (graph[id].op != Op::matmul || !looks_like_attention(graph, graph[id])) return out.copy(id);
    const auto result = Matcher(graph, users, id).match();
    if (const auto* match = std::get_if<Match>(&result))
      return AttentionWriter(graph, out, positional, *match, id).write();
    notes.push_back(fmt::format("\"{}\" looks like attention but is not fused: {}.", graph[id].name,
                                std::get<std::string>(result)));
    return out.copy(id);
  });
}

}  // namespace tinyfuse
