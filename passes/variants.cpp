// A symbol's typical value is a guess. Each variant here covers calls for which it is a bad one.
#include "passes/variants.h"

#include <algorithm>

namespace tinyfuse {
namespace {

bool is_allowed(const Graph& graph, const Bindings& sizes) {
  return std::ranges::all_of(graph.requirements, [&](const Requirement& each) {
    return evaluate(each.nonnegative, sizes) >= 0;
  });
}

int64_t nearest_in(const Size& symbol, int64_t value) {
  return std::clamp(value, range_of(symbol).min, range_of(symbol).max);
}

// Attention over so few keys that a usual tile would be mostly empty.
std::optional<Variant> with_few_keys(const Graph& graph, Bindings typical) {
  constexpr int64_t kMostKeys = 128;
  const std::vector<NodeId> attentions = nodes_of(graph, Op::attention);
  if (attentions.empty()) return std::nullopt;
  const Shape& scores = graph[graph[attentions[0]].inputs[0]].shape();
  if (evaluate(scores.back(), typical) <= kMostKeys) return std::nullopt;
  for (const auto& [name, symbol] : variables_of(scores.back()))
    typical[name] = nearest_in(symbol, kMostKeys / 2);
  if (evaluate(scores.back(), typical) > kMostKeys) return std::nullopt;
  return Variant{" of few keys", {kMostKeys - scores.back()}, std::move(typical)};
}

// A reduction or a matmul's K so long, and perhaps with so few rows, that it must be split.
std::optional<Variant> with_long_rows(const Graph& graph, Bindings typical) {
  constexpr int64_t kLeast = 1 << 15;
  constexpr int64_t kLong = 1 << 20;
  constexpr int64_t kFew = 8;
  if (!nodes_of(graph, Op::attention).empty()) return std::nullopt;
  for (const Node& node : graph.nodes) {
    if (node.op != Op::reduce && node.op != Op::matmul) continue;
    const Shape& shape = graph[node.inputs[0]].shape();
    const Size& length = node.op == Op::reduce ? shape[node.axis] : shape.back();
    if (range_of(length).max < kLong || evaluate(length, typical) >= kLeast) continue;
    for (const auto& [name, symbol] : variables_of(element_count(node.shape())))
      typical[name] = nearest_in(symbol, kFew);
    for (const auto& [name, symbol] : variables_of(length)) {
      const int64_t times = kLong / std::max<int64_t>(evaluate(length, typical), 1);
      typical[name] = nearest_in(symbol, typical[name] * std::max<int64_t>(times, 1));
    }
    if (evaluate(length, typical) < kLeast) return std::nullopt;
    return Variant{" of long rows", {length - kLeast}, std::move(typical)};
  }
  return std::nullopt;
}

// Inputs whose rows are whole 16-byte packets can be read as such, and by tensor cores in place.
std::optional<Variant> with_aligned_rows(const Graph& graph, Variant variant) {
  constexpr int64_t kLeastBound = 1024;  // of a symbol; smaller tensors are bound by latency
  std::map<Size, int64_t> multiples;
  for (const Declared& input : inputs_of(graph)) {
    if (input.type.rank() == 0 || is_integer(input.type.dtype)) continue;
    const Size& last = input.type.shape.back();
    if (is_symbol(last) && range_of(last).max >= kLeastBound)
      multiples[last] = std::max<int64_t>(multiples[last], is_float(input.type.dtype) ? 8 : 16);
  }
  if (multiples.empty()) return std::nullopt;
  variant.name += ", aligned";
  for (const auto& [symbol, multiple] : multiples) {
    const std::string& name = symbol.atom()->text;
    const Range range = range_of(symbol);
    if (variant.typical.at(name) % multiple != 0) return std::nullopt;
    variant.known[name] =
        floor_div(Size::symbol(name, std::max(range.min, multiple), range.max), multiple) *
        multiple;
    variant.conditions.insert(variant.conditions.end(),
                              {symbol - multiple, -mod(symbol, multiple)});
  }
  return variant;
}

}  // namespace

std::vector<Variant> variants_of(const Graph& graph, const Bindings& typical) {
  std::vector<Variant> variants;
  for (const std::optional<Variant>& each :
       {with_few_keys(graph, typical), with_long_rows(graph, typical),
        std::optional(Variant{.typical = typical})}) {
    if (!each || (!each->conditions.empty() && !is_allowed(graph, each->typical))) continue;
    if (auto aligned = with_aligned_rows(graph, *each)) variants.push_back(std::move(*aligned));
    variants.push_back(*each);
  }
  return variants;
}

}  // namespace tinyfuse
