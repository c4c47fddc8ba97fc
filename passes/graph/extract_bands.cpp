// Proves that an attention's mask is causal or a window.
//
// For each comparison of the query's position with the key's, suppose that it is true, or false,
// and fold constants through the logits. If they come out as a mask's fill, whatever the scores
// are, then that side of the comparison is masked. This holds for any spelling of the mask.
#include <algorithm>
#include <cmath>
#include <limits>

#include "passes/graph/graph_passes.h"

namespace tinyfuse {
namespace {

constexpr double kLargestFill = -1e4;
// Such as the lowest number of f32 or bf16. A score that comes near it is about to overflow.
constexpr double kHugeFill = -1e38;

// The keys for which `slack` is not negative, if they lie to one side of a diagonal.
std::optional<Band> half_plane(const Shape& shape, const Size& slack) {
  const Index axes = identity_index(shape);
  const Size distance = axes.back() - axes.rbegin()[1];
  const auto is_fixed = [&](const Size& size) {
    return apply_map(size, Index(axes.size())) == size;
  };
  if (is_fixed(slack + distance)) return Band{.high = slack + distance};
  if (is_fixed(slack - distance)) return Band{.low = distance - slack};
  return std::nullopt;
}

Band intersection(Band a, const Band& b) {
  if (b.low) a.low = max(*b.low, a.low.value_or(*b.low));
  if (b.high) a.high = min(*b.high, a.high.value_or(*b.high));
  return a;
}

// The keys for which a comparison gives `outcome`, if they are a band.
std::optional<Band> keys_where(const Graph& graph, const Node& node, bool outcome) {
  const bool less = is_pointwise(node, Pointwise::lt) || is_pointwise(node, Pointwise::le);
  if (!less && !is_pointwise(node, Pointwise::gt) && !is_pointwise(node, Pointwise::ge))
    return std::nullopt;
  // The outcome says that small < large, or that small <= large.
  const NodeId small = node.inputs[less == outcome ? 0 : 1];
  const auto large = exact_integer(graph, node.inputs[less == outcome ? 1 : 0]);
  const bool strict = (node.function == Pointwise::lt || node.function == Pointwise::gt) == outcome;
  const bool both_signs = is_pointwise(graph[small], Pointwise::abs);
  const auto value = exact_integer(graph, both_signs ? graph[small].inputs[0] : small);
  if (!value || !large) return std::nullopt;
  const Size limit = *large - (strict ? 1 : 0);
  const std::optional<Band> side = half_plane(node.shape(), limit - *value);
  const std::optional<Band> other = both_signs ? half_plane(node.shape(), limit + *value) : Band{};
  return side && other ? std::optional(intersection(*side, *other)) : std::nullopt;
}

// A value that is known under the supposition: exactly, or as a fill that swamps what is added.
struct Known {
  Scalar value;
  bool exact;
  bool is_fill() const { return as_double(value) <= kLargestFill; }
};
using Knowledge = std::optional<Known>;
using Outcomes = std::map<NodeId, bool>;  // of comparisons

// What is known of a pointwise op when some of its operands are not known exactly.
Knowledge fold_partly(const Node& node, const std::vector<Knowledge>& in) {
  const auto fill = [](const Knowledge& x) {
    return x && x->is_fill() ? Knowledge({x->value, false}) : std::nullopt;
  };
  const auto equals = [](const Knowledge& x, double value) {
    return x && x->exact && as_double(x->value) == value;
  };
  const auto positive = [](const Knowledge& x) { return x && x->exact && as_double(x->value) > 0; };
  const auto or_zero = [](const Knowledge& x) { return x ? as_double(x->value) : 0; };
  const auto larger = [](const Knowledge& x, const Knowledge& y) {
    return !x || !y ? std::nullopt : as_double(x->value) > as_double(y->value) ? x : y;
  };
  const Knowledge& a = in.front();
  const Knowledge& b = in.back();
  switch (node.function) {
    case Pointwise::where:
      if (a) return equals(a, 1) ? in[1] : in[2];
      return fill(larger(in[1], b));
    case Pointwise::max:
      return fill(larger(a, b));
    case Pointwise::logical_or:
      return equals(a, 1) ? a : equals(b, 1) ? b : std::nullopt;
    case Pointwise::logical_and:
      return equals(a, 0) ? a : equals(b, 0) ? b : std::nullopt;
    case Pointwise::min:
      return fill(a) ? fill(a) : fill(b);
    case Pointwise::add:
      return fill(Known{or_zero(a) + or_zero(b), false});
    case Pointwise::sub:
      return fill(Known{or_zero(a) - or_zero(b), false});
    case Pointwise::mul:
      if (equals(a, 0) || equals(b, 0)) return Known{convert(0.0, node.type.dtype), true};
      if (!a || !b || (!positive(a) && !positive(b))) return std::nullopt;
      return fill(Known{as_double(a->value) * as_double(b->value), false});
    case Pointwise::div:
      return a && b && positive(b) ? fill(Known{as_double(a->value) / as_double(b->value), false})
                                   : std::nullopt;
    default:
      return std::nullopt;
  }
}

std::map<NodeId, Knowledge> suppose(const Graph& graph, const std::set<NodeId>& chain,
                                    const Outcomes& outcomes) {
  std::map<NodeId, Knowledge> known;
  for (const NodeId id : chain) {
    const Node& node = graph[id];
    if (outcomes.contains(id)) known[id] = {int64_t{outcomes.at(id)}, true};
    if (node.op == Op::constant) known[id] = {node.value, true};
    if (outcomes.contains(id) || !is_elementwise(node)) continue;
    std::vector<Knowledge> in;
    std::vector<Scalar> exact;
    for (const NodeId input : node.inputs) {
      in.push_back(known[input]);
      if (const Knowledge& last = in.back(); last && last->exact) exact.push_back(last->value);
    }
    if (node.op == Op::cast) {
      const Knowledge& x = in[0];
      if (x && (x->exact || is_float(node.type.dtype)))
        known[id] = {convert(x->value, node.type.dtype), x->exact};
    } else if (exact.size() == in.size()) {
      known[id] = {fold(node.function, exact, node.type.dtype), true};
    } else if (is_float(node.type.dtype) || node.type.dtype == DType::boolean) {
      known[id] = fold_partly(node, in);
    }
  }
  return known;
}

struct Mask {
  Band band;
  Outcomes outcomes;                                       // for every key in the band
  double fill = -std::numeric_limits<double>::infinity();  // the largest outside it
};

Mask find_mask(const Graph& graph, const std::set<NodeId>& chain, double largest_fill) {
  Mask mask;
  for (const NodeId id : chain) {
    for (const bool kept : {true, false}) {
      const auto side = keys_where(graph, graph[id], kept);
      if (!side || mask.outcomes.contains(id)) continue;
      const Knowledge outside = suppose(graph, chain, {{id, !kept}})[*chain.rbegin()];
      const bool is_masked = outside && as_double(outside->value) <= largest_fill;
      if (!is_masked) continue;
      mask.outcomes[id] = kept;
      mask.fill = std::max(mask.fill, as_double(outside->value));
      mask.band = intersection(mask.band, *side);
    }
  }
  return mask;
}

// The nodes that the logits inside the band still need. One whose value is known needs no other.
std::set<NodeId> needed_inside(const Graph& graph, const std::set<NodeId>& chain,
                               std::map<NodeId, Knowledge>& known) {
  const auto is_exact = [&](NodeId id) { return known[id].value_or(Known{}).exact; };
  std::set<NodeId> needed{*chain.rbegin()};
  for (auto id = chain.rbegin(); id != chain.rend(); ++id) {
    const Node& node = graph[*id];
    if (!needed.contains(*id) || !is_elementwise(node) || is_exact(*id)) continue;
    const Knowledge& first = known[node.inputs[0]];
    if (is_pointwise(node, Pointwise::where) && first) {
      needed.insert(node.inputs[as_double(first->value) != 0 ? 1 : 2]);
      continue;
    }
    for (const NodeId input : node.inputs) {
      // A floor under the logits, as in max(x, lowest), can mask nothing.
      const bool is_floor = is_pointwise(node, Pointwise::max) && is_exact(input) &&
                            as_double(known[input].value_or(Known{}).value) <= kLargestFill;
      if (!is_floor) needed.insert(input);
    }
  }
  return needed;
}

// An attention must be left with its scores.
bool keeps_scores(const Graph& graph, const std::set<NodeId>& chain, const Mask& mask) {
  std::map<NodeId, Knowledge> known = suppose(graph, chain, mask.outcomes);
  const std::set<NodeId> needed = needed_inside(graph, chain, known);
  return std::any_of(needed.begin(), needed.end(),
                     [&](NodeId id) { return graph[id].op == Op::scores; });
}

// A finite fill only excludes a key if the row keeps another that nothing else can mask: neither a
// tensor from elsewhere, nor a second number of a fill's size.
bool every_row_keeps_a_key(const Graph& graph, const std::set<NodeId>& chain, const Mask& mask) {
  std::map<NodeId, Knowledge> known = suppose(graph, chain, mask.outcomes);
  for (const NodeId id : needed_inside(graph, chain, known)) {
    const Node& node = graph[id];
    const Knowledge& value = known[id];
    const bool is_plain = value ? std::fabs(as_double(value->value)) < -kLargestFill
                                : node.op == Op::scores || node.op == Op::index ||
                                      (is_elementwise(node) && !is_pointwise(node, Pointwise::log));
    if (!is_plain) return false;
  }
  const Shape& shape = graph[*chain.rbegin()].shape();
  const Band& band = mask.band;
  return (!band.high || provably_le(0, *band.high)) &&
         (!band.low || provably_le(shape.rbegin()[1] + *band.low, shape.back())) &&
         (!band.low || !band.high || provably_le(*band.low, *band.high));
}

// The logits inside the band, where each of the mask's comparisons has one outcome.
NodeId logits_inside(const Graph& graph, Rewriter& out, const std::set<NodeId>& chain,
                     const Mask& mask) {
  std::map<NodeId, NodeId> inside;
  for (const NodeId id : chain) {
    Node node = graph[id];
    if (mask.outcomes.contains(id)) {
      inside[id] = out.constant(int64_t{mask.outcomes.at(id)}, node.type);
    } else if (is_elementwise(node)) {
      for (NodeId& input : node.inputs) input = inside[input];
      inside[id] = out.add(std::move(node));
    } else {
      inside[id] = out.now(id);
    }
  }
  return inside[*chain.rbegin()];
}

// What is left of an additive mask is a zero. Dropping it changes only the sign of a zero, which a
// softmax cannot see.
Graph drop_added_zeros(const Graph& graph) {
  const auto is_zero = [&](NodeId id) {
    return graph[id].op == Op::constant && as_double(graph[id].value) == 0;
  };
  const auto users = users_of(graph);
  std::vector<bool> only_feeds_softmax(graph.size());
  for (NodeId attention = 0; attention < graph.size(); ++attention) {
    if (!is_attention(graph[attention])) continue;
    // Down the spine of the logits, as far as ops are blind to the sign of a zero.
    for (NodeId id = graph[attention].inputs[0];
         is_elementwise(graph[id]) && users[id].size() == 1;) {
      const Node& node = graph[id];
      const bool adds = is_pointwise(node, Pointwise::add);
      if (node.op != Op::cast && !adds && !is_pointwise(node, Pointwise::sub) &&
          !is_pointwise(node, Pointwise::mul))
        break;
      only_feeds_softmax[id] = true;
      id = graph[node.inputs[0]].op == Op::constant ? node.inputs.back() : node.inputs[0];
    }
  }
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    const Node& node = graph[id];
    const bool adds = is_pointwise(node, Pointwise::add);
    if (only_feeds_softmax[id] && (adds || is_pointwise(node, Pointwise::sub))) {
      if (is_zero(node.inputs[1])) return out.now(node.inputs[0]);
      if (adds && is_zero(node.inputs[0])) return out.now(node.inputs[1]);
    }
    return out.copy(id);
  });
}

// The mask that an attention's band can take over, if it has one with a fill that low.
std::optional<Mask> movable_mask(const Graph& graph, NodeId id, double largest_fill) {
  const Node& attention = graph[id];
  if (!is_attention(attention)) return std::nullopt;
  const std::set<NodeId> chain = chain_of(graph, attention.inputs[0]);
  const auto within_band = [&](double fill) {
    Mask mask = find_mask(graph, chain, fill);
    mask.band = intersection(mask.band, attention.band);
    return mask;
  };
  Mask mask = within_band(largest_fill);
  // A backward pass is given its rows' sums, so nothing shows that a finite fill is far below them.
  if (attention.op != Op::attention || !every_row_keeps_a_key(graph, chain, mask))
    mask = within_band(-INFINITY);
  if (mask.outcomes.empty() || !keeps_scores(graph, chain, mask)) return std::nullopt;
  return mask;
}

Graph move_masks(const Graph& graph, double largest_fill) {
  Rewriter out(graph);
  return drop_added_zeros(out.rewrite([&](NodeId id) {
    const std::optional<Mask> mask = movable_mask(graph, id, largest_fill);
    if (!mask) return out.copy(id);
    Node attention = out.with_new_inputs(id);
    attention.inputs[0] = logits_inside(graph, out, chain_of(graph, graph[id].inputs[0]), *mask);
    attention.band = mask->band;
    if (mask->fill > kHugeFill) attention.mask_fill = mask->fill;
    return out.add(std::move(attention));
  }));
}

}  // namespace

Graph extract_bands(const Graph& graph) { return move_masks(graph, kHugeFill); }

std::optional<PaddingMask> find_padding_mask(const Graph& graph, NodeId attention) {
  const std::set<NodeId> chain = chain_of(graph, graph[attention].inputs[0]);
  const int queries = graph[attention].type.rank() - 2;
  std::set<NodeId> by_query;
  std::optional<PaddingMask> found;
  for (const NodeId id : chain) {
    const Node& node = graph[id];
    const bool is_shared =
        is_elementwise(node)
            ? std::ranges::none_of(node.inputs, [&](NodeId x) { return by_query.contains(x); })
            : node.op == Op::constant ||
                  ((node.op == Op::view || node.op == Op::index) && !varies_along(node, queries));
    if (!is_shared) by_query.insert(id);
    if (!is_shared || node.type.dtype != DType::boolean) continue;
    for (const bool kept : {true, false}) {
      const Knowledge outside = suppose(graph, chain, {{id, !kept}})[*chain.rbegin()];
      if (!outside || as_double(outside->value) != -INFINITY) continue;
      found = {id, kept};
      for (const auto& [each, known] : suppose(graph, chain, {{id, kept}})) {
        if (known && known->exact) found->where_kept[each] = as_double(known->value);
      }
    }
  }
  return found;
}

Graph extract_mild_bands(const Graph& graph) {
  const auto has_one = [&](NodeId id) { return movable_mask(graph, id, kLargestFill).has_value(); };
  return std::ranges::any_of(nodes_of(graph, Op::attention), has_one)
             ? move_masks(graph, kLargestFill)
             : graph;
}

}  // namespace tinyfuse
