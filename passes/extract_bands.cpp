// Proves that an attention's mask is causal or a window.
//
// For each comparison of the query's position with the key's, suppose that it is true, or false,
// and fold constants through the logits. If they come out as a mask's fill, whatever the scores
// are, then that side of the comparison is masked. This holds for any spelling of the mask.
#include <cmath>

#include "passes/graph_passes.h"

namespace tinyfuse {
namespace {

constexpr double kLargestFill = -1e4;

// The node's value as an expression of its position, if its type holds that exactly.
std::optional<Size> exact_integer(const Graph& graph, NodeId id, int depth = 0) {
  const Node& node = graph[id];
  std::vector<Size> in;
  for (const NodeId input :
       is_elementwise(node) && depth < 8 ? node.inputs : std::vector<NodeId>{}) {
    const auto operand = exact_integer(graph, input, depth + 1);
    if (!operand) return std::nullopt;
    in.push_back(*operand);
  }
  std::optional<Size> value;
  const double number = as_double(node.value);
  if (node.op == Op::index) value = node.map[0];
  if (node.op == Op::constant && std::fabs(number) < 0x1p28 && number == std::floor(number))
    value = static_cast<int64_t>(number);
  if (in.size() == 1 && node.op == Op::cast) value = in[0];
  if (in.size() == 1 && is_pointwise(node, Pointwise::neg)) value = -in[0];
  if (in.size() == 2 && is_pointwise(node, Pointwise::add)) value = in[0] + in[1];
  if (in.size() == 2 && is_pointwise(node, Pointwise::sub)) value = in[0] - in[1];
  if (!value || is_integer(node.type.dtype)) return value;
  const int64_t exact_to = node.type.dtype == DType::f32 ? 1 << 24 : 256;
  const Range range = range_of(*value);
  return is_float(node.type.dtype) && range.min >= -exact_to && range.max <= exact_to
             ? value
             : std::nullopt;
}

// The keys for which a comparison gives `outcome`, if they lie to one side of a diagonal.
std::optional<Band> half_plane(const Graph& graph, const Node& node, bool outcome) {
  const bool less = is_pointwise(node, Pointwise::lt) || is_pointwise(node, Pointwise::le);
  if (!less && !is_pointwise(node, Pointwise::gt) && !is_pointwise(node, Pointwise::ge))
    return std::nullopt;
  const auto small = exact_integer(graph, node.inputs[less ? 0 : 1]);
  const auto large = exact_integer(graph, node.inputs[less ? 1 : 0]);
  if (!small || !large) return std::nullopt;
  const bool strict = node.function == Pointwise::lt || node.function == Pointwise::gt;
  Size slack = *large - *small - (strict ? 1 : 0);  // not negative where the comparison holds
  if (!outcome) slack = -slack - 1;
  const Index axes = identity_index(node.shape());
  const Size distance = axes.back() - axes.rbegin()[1];
  const auto is_fixed = [&](const Size& size) {
    return apply_map(size, Index(axes.size())) == size;
  };
  if (is_fixed(slack + distance)) return Band{.high = slack + distance};
  if (is_fixed(slack - distance)) return Band{.low = distance - slack};
  return std::nullopt;
}

// A value that is known under the supposition: exactly, or as a fill that swamps what is added.
struct Known {
  Scalar value;
  bool exact;
  bool is_fill() const { return as_double(value) <= kLargestFill; }
};
using Knowledge = std::optional<Known>;

Knowledge fold_partly(const Node& node, const std::vector<Knowledge>& in) {
  const auto fill = [](const Knowledge& x) {
    return x && x->is_fill() ? Knowledge({x->value, false}) : std::nullopt;
  };
  const auto equals = [](const Knowledge& x, double value) {
    return x && x->exact && as_double(x->value) == value;
  };
  const auto positive = [](const Knowledge& x) { return x && x->exact && as_double(x->value) > 0; };
  const Knowledge& a = in.front();
  const Knowledge& b = in.back();
  switch (node.function) {
    case Pointwise::where:
      if (a) return equals(a, 1) ? in[1] : in[2];
      if (in[1] && b) return fill(as_double(in[1]->value) > as_double(b->value) ? in[1] : b);
      return std::nullopt;
    case Pointwise::logical_or:
      return equals(a, 1) ? a : equals(b, 1) ? b : std::nullopt;
    case Pointwise::logical_and:
      return equals(a, 0) ? a : equals(b, 0) ? b : std::nullopt;
    case Pointwise::add:
    case Pointwise::min:
      return fill(a) ? fill(a) : fill(b);
    case Pointwise::sub:
      return fill(a) || !b || !b->exact ? fill(a) : fill(Known{-as_double(b->value), false});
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

Knowledge logits_supposing(const Graph& graph, const std::set<NodeId>& chain, NodeId comparison,
                           bool outcome) {
  std::map<NodeId, Knowledge> known;
  for (const NodeId id : chain) {
    const Node& node = graph[id];
    if (id == comparison) known[id] = {int64_t{outcome}, true};
    if (node.op == Op::constant) known[id] = {node.value, true};
    if (id == comparison || !is_elementwise(node)) continue;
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
  return known[*chain.rbegin()];
}

struct Mask {
  Band band;
  std::map<NodeId, bool> outcomes;  // of the comparisons, for every key in the band
};

Mask find_mask(const Graph& graph, const std::set<NodeId>& chain, double largest_fill) {
  Mask mask;
  for (const NodeId id : chain) {
    for (const bool kept : {true, false}) {
      const auto side = half_plane(graph, graph[id], kept);
      const Knowledge rest = side ? logits_supposing(graph, chain, id, !kept) : std::nullopt;
      if (!side || !rest || !(as_double(rest->value) <= largest_fill) ||
          !mask.outcomes.emplace(id, kept).second)
        continue;
      if (side->low) mask.band.low = max(*side->low, mask.band.low.value_or(*side->low));
      if (side->high) mask.band.high = min(*side->high, mask.band.high.value_or(*side->high));
    }
  }
  return mask;
}

// A finite fill only excludes a key if the row keeps another that nothing else can mask.
bool every_row_keeps_a_key(const Graph& graph, const std::set<NodeId>& chain, const Mask& mask) {
  for (const NodeId id : chain) {
    const Node& node = graph[id];
    const bool is_plain = is_elementwise(node) || node.op == Op::scores ||
                          node.op == Op::constant || node.op == Op::index;
    const bool is_other_test = node.op == Op::pointwise && info_of(node.function).gives_bool &&
                               info_of(node.function).accepts != Accepts::bools &&
                               !mask.outcomes.contains(id);
    if (!is_plain || is_other_test) return false;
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
  std::vector<bool> only_feeds_softmax(graph.size());
  for (NodeId id : nodes_of(graph, Op::attention)) {
    // Down the spine of the logits, as far as ops are blind to the sign of a zero.
    for (id = graph[id].inputs[0]; is_elementwise(graph[id]);) {
      const Node& node = graph[id];
      const bool adds = is_pointwise(node, Pointwise::add);
      if (node.op != Op::cast && !adds && !is_pointwise(node, Pointwise::sub) &&
          !is_pointwise(node, Pointwise::mul))
        break;
      only_feeds_softmax[id] = true;
      id = graph[node.inputs[0]].op == Op::constant ? node.inputs.back() : node.inputs[0];
    }
  }
  const auto users = users_of(graph);
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    const Node& node = graph[id];
    const bool adds = is_pointwise(node, Pointwise::add);
    if (only_feeds_softmax[id] && users[id].size() == 1 &&
        (adds || is_pointwise(node, Pointwise::sub))) {
      if (is_zero(node.inputs[1])) return out.now(node.inputs[0]);
      if (adds && is_zero(node.inputs[0])) return out.now(node.inputs[1]);
    }
    return out.copy(id);
  });
}

}  // namespace

Graph extract_bands(const Graph& graph) {
  Rewriter out(graph);
  return drop_added_zeros(out.rewrite([&](NodeId id) {
    if (graph[id].op != Op::attention) return out.copy(id);
    const std::set<NodeId> chain = chain_of(graph, graph[id].inputs[0]);
    Mask mask = find_mask(graph, chain, kLargestFill);
    if (!every_row_keeps_a_key(graph, chain, mask)) mask = find_mask(graph, chain, -INFINITY);
    Node attention = out.with_new_inputs(id);
    attention.inputs[0] = logits_inside(graph, out, chain, mask);
    attention.band = mask.band;
    return out.add(std::move(attention));
  }));
}

}  // namespace tinyfuse
