// Finds attention in its primitives, working backwards from its second matmul.
//
// The matcher follows one element, [..., query, key], and each view on the way only changes that
// element's index. So transposes, reshapes and repeated heads need no rules of their own, and a
// softmax over the wrong axis shows as an index that does not match.
#include "passes/graph/match_attention.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace tinyfuse {
namespace {

using Guard = AttentionMatch::Guard;

constexpr int kLargestHead = 256;
constexpr int kMostOps = 256;  // between the two matmuls
// A larger change of Q's or K's size could be what keeps them within the range of 16 bits.
constexpr double kLargestScale = 0x1p10;

// Whether a `wanted` node lies behind `from`, within `steps` views, concats and pointwise ops.
template <class Wanted>
bool leads_to(const Graph& graph, NodeId from, int steps, Wanted wanted) {
  std::set<NodeId> frontier{from};
  for (; steps > 0 && !frontier.empty(); --steps) {
    std::set<NodeId> next;
    for (const NodeId id : frontier) {
      if (wanted(id)) return true;
      if (is_elementwise(graph[id]) || graph[id].op == Op::view || graph[id].op == Op::concat)
        next.insert(graph[id].inputs.begin(), graph[id].inputs.end());
    }
    frontier = std::move(next);
  }
  return false;
}

bool looks_like_weights(const Graph& graph, NodeId weights) {
  const auto is_matmul = [&](NodeId id) { return graph[id].op == Op::matmul; };
  return leads_to(graph, weights, 8, [&](NodeId id) { return graph[id].op == Op::reduce; }) &&
         leads_to(graph, weights, 8, [&](NodeId id) {
           return is_pointwise(graph[id], Pointwise::exp) &&
                  leads_to(graph, id, kMostOps, is_matmul);
         });
}

bool widens(const Graph& graph, const Node& node) {
  return node.op == Op::cast && node.type.dtype == DType::f32 &&
         is_half(graph[node.inputs[0]].type.dtype);
}

// That an element is true, or that it is false.
struct Condition {
  Element element;
  bool holds;
};

class Matcher {
 public:
  Matcher(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId matmul)
      : graph_(graph),
        users_(users),
        matmul_(matmul),
        shape_(graph[graph[matmul].inputs[0]].shape()),
        key_(identity_index(shape_).back()) {}

  std::variant<AttentionMatch, std::string> match() {
    if (!looks_like_weights(graph_, graph_[matmul_].inputs[0]))
      return "the weights are its right operand. Multiply the weights by the values instead";
    AttentionMatch found{.matmul = matmul_, .result = matmul_};
    if (auto reason = match_softmax(found)) return *reason;
    if (!find_product(found)) return "its scores are not a matmul of queries by keys";
    const Node& first = graph_[found.product.node];
    const auto is_head = [](const Size& size) {
      return size.constant() >= 1 && size.constant() <= kLargestHead;
    };
    if (!is_head(graph_[first.inputs[0]].shape().back()) ||
        !is_head(graph_[matmul_].shape().back())) {
      return fmt::format("its head size is not a fixed number up to {}", kLargestHead);
    }
    const std::optional<DType> dtype = operand_type(first, found.result);
    if (!dtype) return "its two matmuls differ in type";
    found.operand_type = *dtype;
    found.between = made_from(found.product.node, found.result);
    if (const auto other = other_use(found.between, found.result)) {
      return fmt::format("\"{}\" is needed elsewhere too, so it must be stored",
                         graph_[*other].name);
    }
    if (found.between.size() > kMostOps)
      return fmt::format("it has over {} ops between its matmuls", kMostOps);
    return found;
  }

 private:
  // Finds the logits, the guard and the result, or says why it cannot.
  std::optional<std::string> match_softmax(AttentionMatch& found) const {
    Element weights = strip({graph_[matmul_].inputs[0], identity_index(shape_)});
    std::optional<Condition> zeroed;
    for (const int side : {1, 2}) {
      if (zeroed || !is(weights, Pointwise::where) || !is_constant(operand(weights, side), 0))
        continue;
      zeroed = {operand(weights, 0), side == 1};
      weights = operand(weights, 3 - side);
    }
    auto fraction = as_fraction(weights);
    if (!zeroed && is(weights, Pointwise::exp) && !users_[matmul_].empty()) {
      // The division may wait until after the matmul, where there is less to divide.
      const Index axes = identity_index(graph_[matmul_].shape());
      found.result = users_[matmul_][0];
      const auto late = as_fraction({found.result, axes});
      if (late && late->first == Element{matmul_, axes}) fraction = {weights, late->second};
    }
    if (!fraction || !is(fraction->first, Pointwise::exp))
      return "the weights pass through other ops after the softmax";
    if (!reduces_keys(fraction->second, Reduction::sum, fraction->first))
      return "its softmax does not sum over the keys";
    const Element shifted = operand(fraction->first, 0);
    if (!is(shifted, Pointwise::sub) ||
        !reduces_keys(operand(shifted, 1), Reduction::max, operand(shifted, 0))) {
      return "its softmax does not subtract each row's largest score";
    }
    found.logits = {graph_[shifted.node].inputs[0], shifted.index};
    if (!zeroed) return std::nullopt;
    if (means_masked_row(*zeroed, operand(shifted, 0))) found.guard = Guard::masked_rows;
    if (means_nan(*zeroed, weights)) found.guard = Guard::nan;
    if (found.guard == Guard::none) return "the weights are masked after the softmax";
    return std::nullopt;
  }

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
    return depends_on(index, axis_name(static_cast<int>(shape_.size()) - from_end));
  }

  // The element whose `reduction` over all keys, and nothing else, is `result`.
  std::optional<Element> reduced_over_keys(const Element& result, Reduction reduction) const {
    const Node& node = graph_[result.node];
    if (node.op != Op::reduce || node.reduction != reduction || varies_along(result.index, 1) ||
        graph_[node.inputs[0]].shape()[node.axis] != shape_.back())
      return std::nullopt;
    Index index = result.index;
    index.insert(index.begin() + node.axis, key_);
    return strip({node.inputs[0], index});
  }
  bool reduces_keys(const Element& result, Reduction reduction, const Element& of) const {
    return reduced_over_keys(result, reduction) == of;
  }

  // Looks through negations and casts. Each caller goes on to find a comparison behind them, so the
  // values are 0 and 1, which every type holds.
  Condition simplest(Condition condition) const {
    while (true) {
      Element& element = condition.element = behind_views(graph_, condition.element);
      if (is(element, Pointwise::logical_not)) {
        condition.holds = !condition.holds;
      } else if (graph_[element.node].op != Op::cast) {
        return condition;
      }
      element.node = graph_[element.node].inputs[0];
    }
  }

  // The value that a condition says is -inf.
  std::optional<Element> said_to_be_masked(const Condition& condition) const {
    const auto [test, holds] = simplest(condition);
    for (int side = 0; side < 2 && is(test, holds ? Pointwise::eq : Pointwise::ne); ++side) {
      if (is_constant(operand(test, side), -INFINITY)) return operand(test, 1 - side);
    }
    return std::nullopt;
  }

  // That the largest logit is -inf, that all are, or that none is not.
  bool means_masked_row(const Condition& condition, const Element& logits) const {
    if (const auto largest = said_to_be_masked(condition))
      return reduces_keys(*largest, Reduction::max, logits);
    const auto [summary, holds] = simplest(condition);
    const auto each = reduced_over_keys(summary, holds ? Reduction::min : Reduction::max);
    return each && said_to_be_masked({*each, holds}) == logits;
  }

  bool means_nan(const Condition& condition, const Element& weights) const {
    const auto [test, holds] = simplest(condition);
    return is(test, holds ? Pointwise::ne : Pointwise::eq) && operand(test, 0) == weights &&
           operand(test, 1) == weights;
  }

  // Adds the matmuls that an element is made from by pointwise work.
  void collect_products(Element element, std::vector<Element>& products) {
    element = behind_views(graph_, element);
    const Node& node = graph_[element.node];
    if (searched_.size() > kMostOps || !searched_.insert(element.node).second) return;
    if (node.op == Op::matmul) products.push_back(element);
    if (!is_elementwise(node)) return;
    for (const NodeId input : node.inputs) collect_products({input, element.index}, products);
  }

  // Looks behind the logits for a matmul whose one side is blind to the key, and the other to the
  // query. A bias may be a matmul too, so one that varies with both comes first.
  bool find_product(AttentionMatch& found) {
    std::vector<Element> products;
    collect_products(found.logits, products);
    std::stable_partition(products.begin(), products.end(), [&](const Element& product) {
      return varies_along(product.index, 1) && varies_along(product.index, 2);
    });
    return std::any_of(products.begin(), products.end(), [&](const Element& product) {
      const Index& index = product.index;
      const int batch_axes = graph_[graph_[product.node].inputs[1]].type.rank() - 2;
      const Index left(index.begin(), index.end() - 1);
      Index right(index.begin(), index.begin() + batch_axes);
      right.push_back(index.back());
      found.product = product;
      found.swapped = varies_along(left, 1) || varies_along(right, 2);
      return !found.swapped || (!varies_along(left, 2) && !varies_along(right, 1));
    });
  }

  // Whether nothing sees a value before it is cast to `dtype`.
  bool is_rounded_to(NodeId id, DType dtype) const {
    return !is_output(graph_, id) &&
           std::all_of(users_[id].begin(), users_[id].end(), [&](NodeId user) {
             const Node& node = graph_[user];
             return node.op == Op::view ? is_rounded_to(user, dtype)
                                        : node.op == Op::cast && node.type.dtype == dtype;
           });
  }

  // Kernels sum in f32, so 16-bit Q and K need no cast up. With 16-bit V they round the weights,
  // which is as good as casting V up only if the result is rounded anyway.
  std::optional<DType> operand_type(const Node& first, NodeId result) const {
    const auto narrowest = [&](NodeId id) {
      const Element element{id, identity_index(graph_[id].shape())};
      return graph_[without_scale(graph_, element, true).element.node].type.dtype;
    };
    const DType narrow = narrowest(first.inputs[0]);
    const Node& values = graph_[behind_views(graph_, graph_[matmul_].inputs[1])];
    const bool has_narrow_values =
        values.type.dtype == narrow ||
        (widens(graph_, values) && graph_[values.inputs[0]].type.dtype == narrow &&
         is_rounded_to(result, narrow));
    if (narrowest(first.inputs[1]) == narrow && has_narrow_values) return narrow;
    return first.type.dtype == values.type.dtype ? std::optional(values.type.dtype) : std::nullopt;
  }

  // `first`, and every node before `result` that depends on it.
  std::set<NodeId> made_from(NodeId first, NodeId result) const {
    std::set<NodeId> made{first};
    // A user comes after what it reads, so the loop goes on to visit those that it inserts.
    for (const NodeId id : made) {
      for (const NodeId user : users_[id]) {
        if (user < result) made.insert(user);
      }
    }
    return made;
  }

  // One of these values that is needed for more than the attention's weights, if there is one.
  std::optional<NodeId> other_use(const std::set<NodeId>& between, NodeId result) const {
    for (const NodeId id : between) {
      const auto is_later = [&](NodeId user) { return user > result; };
      if (id == graph_[matmul_].inputs[1] || is_output(graph_, id) ||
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

}  // namespace

bool looks_like_attention(const Graph& graph, const Node& matmul) {
  return looks_like_weights(graph, matmul.inputs[0]) || looks_like_weights(graph, matmul.inputs[1]);
}

std::variant<AttentionMatch, std::string> match_attention(
    const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId matmul) {
  return Matcher(graph, users, matmul).match();
}

Unscaled without_scale(const Graph& graph, Element element, bool through_casts) {
  double scale = 1;
  while (true) {
    element = behind_views(graph, element);
    const Node& node = graph[element.node];
    if (through_casts && widens(graph, node)) {
      element.node = node.inputs[0];
      continue;
    }
    const bool multiplies = is_pointwise(node, Pointwise::mul);
    if (!is_float(node.type.dtype) || (!multiplies && !is_pointwise(node, Pointwise::div))) break;
    const int side = multiplies && graph[node.inputs[0]].op == Op::constant ? 0 : 1;
    const Node& factor = graph[node.inputs[side]];
    if (factor.op != Op::constant) break;
    const double total =
        multiplies ? scale * as_double(factor.value) : scale / as_double(factor.value);
    if (!(std::fabs(total) <= kLargestScale && std::fabs(total) >= 1 / kLargestScale)) break;
    scale = total;
    element.node = node.inputs[1 - side];
  }
  return {element, scale};
}

}  // namespace tinyfuse
