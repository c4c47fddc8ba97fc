// Finds attention in its primitives, working backwards from its second matmul.
#include "passes/graph/match_attention.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace tinyfuse {
namespace {

using Guard = AttentionMatch::Guard;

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

// That an element is true, or that it is false.
struct Condition {
  Element element;
  bool holds;
};

class Matcher : PairWalker {
 public:
  Matcher(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId matmul,
          bool allows_log_sums)
      : PairWalker(graph, graph[graph[matmul].inputs[0]].shape(), graph[matmul].type.dtype),
        users_(users),
        matmul_(matmul),
        allows_log_sums_(allows_log_sums),
        key_(identity_index(shape_).back()) {}

  std::variant<AttentionMatch, std::string> match() {
    if (!looks_like_weights(graph_, graph_[matmul_].inputs[0]))
      return "the weights are its right operand. Multiply the weights by the values instead";
    AttentionMatch found{.matmul = matmul_, .result = matmul_};
    found.shape = shape_;
    if (auto reason = match_softmax(found)) return *reason;
    const std::optional<Product> product = find_product(found.logits);
    if (!product) return "its scores are not a matmul of queries by keys";
    found.product = *product;
    const Node& first = graph_[product->element.node];
    if (!is_head(graph_[first.inputs[0]].shape().back()) ||
        !is_head(graph_[matmul_].shape().back())) {
      return fmt::format("its head size is not a fixed number up to {}", kLargestHead);
    }
    const std::optional<DType> dtype = operand_type(first, found.result);
    if (!dtype) return "its two matmuls differ in type";
    found.operand_type = *dtype;
    found.between = made_from(product->element.node, found.result);
    if (const auto other = other_use(found.between, found.result, find_log_sums(found))) {
      return fmt::format("\"{}\" is needed elsewhere too, so it must be stored",
                         graph_[*other].name);
    }
    if (found.between.size() > kMostOps)
      return fmt::format("it has over {} ops between its matmuls", kMostOps);
    return found;
  }

 private:
  // Finds the logits, the guard and the result, or says why it cannot.
  std::optional<std::string> match_softmax(AttentionMatch& found) {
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
    top_ = operand(shifted, 1);
    total_ = fraction->second;
    if (!zeroed) return std::nullopt;
    if (means_masked_row(*zeroed, operand(shifted, 0))) found.guard = Guard::masked_rows;
    if (means_nan(*zeroed, weights)) found.guard = Guard::nan;
    if (found.guard == Guard::none) return "the weights are masked after the softmax";
    return std::nullopt;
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

  // Whether an element is top + log(total), and -inf for a masked row if the weights have a guard.
  // Gives the row.
  std::optional<Index> as_log_sum(Element element, Guard guard) const {
    std::optional<Element> masked;
    if (guard == Guard::masked_rows) {
      if (!is(element, Pointwise::where) || !is_constant(operand(element, 1), -INFINITY)) return {};
      masked = said_to_be_masked({operand(element, 0), true});
      element = operand(element, 2);
    }
    for (int side = 0; side < 2 && is(element, Pointwise::add); ++side) {
      const Element top = operand(element, side);
      const Element logarithm = operand(element, 1 - side);
      if (top.node == top_.node && is(logarithm, Pointwise::log) &&
          operand(logarithm, 0) == Element{total_.node, top.index} &&
          (guard == Guard::none || masked == top))
        return top.index;
    }
    return std::nullopt;
  }

  // Finds where each row's log-sum-exp is worked out after the result, as for a backward pass.
  // Gives the nodes that do so.
  std::set<NodeId> find_log_sums(AttentionMatch& found) const {
    constexpr size_t kMostNodes = 16;
    const Shape rows(shape_.begin(), shape_.end() - 1);
    if (!allows_log_sums_ || graph_[top_.node].shape() != rows ||
        graph_[total_.node].shape() != rows || top_.index != identity_index(rows) ||
        total_.index != top_.index)
      return {};
    std::set<NodeId> later;
    for (const NodeId id : found.between) {
      for (const NodeId user : users_[id]) {
        if (user > found.result) later.insert(user);
      }
    }
    for (const NodeId id : later) {
      const Node& node = graph_[id];
      if (later.size() > kMostNodes) break;
      const auto row = as_log_sum({id, identity_index(node.shape())}, found.guard);
      if (!row || node.type.dtype != DType::f32) {
        later.insert(users_[id].begin(), users_[id].end());
        continue;
      }
      found.log_sums = {id, *row};
      std::set<NodeId> steps{id};
      for (auto step = later.rbegin(); step != later.rend(); ++step) {
        if (steps.contains(*step))
          steps.insert(graph_[*step].inputs.begin(), graph_[*step].inputs.end());
      }
      return steps;
    }
    return {};
  }

  // One of these values that is needed for more than the attention's weights, if there is one.
  std::optional<NodeId> other_use(const std::set<NodeId>& between, NodeId result,
                                  const std::set<NodeId>& allowed) const {
    for (const NodeId id : between) {
      const auto is_later = [&](NodeId user) { return user > result && !allowed.contains(user); };
      if (id == graph_[matmul_].inputs[1] || is_output(graph_, id) ||
          std::any_of(users_[id].begin(), users_[id].end(), is_later))
        return id;
    }
    return std::nullopt;
  }

  const std::vector<std::vector<NodeId>>& users_;
  NodeId matmul_;
  bool allows_log_sums_;
  Size key_;
  Element top_{};  // the softmax's two reductions
  Element total_{};
};

}  // namespace

bool looks_like_attention(const Graph& graph, const Node& matmul) {
  return looks_like_weights(graph, matmul.inputs[0]) || looks_like_weights(graph, matmul.inputs[1]);
}

std::variant<AttentionMatch, std::string> match_attention(
    const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId matmul,
    bool allows_log_sums) {
  return Matcher(graph, users, matmul, allows_log_sums).match();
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
