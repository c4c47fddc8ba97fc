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

// Multiplies the symbols of a size in turn, until it is about `wanted`.
void grow(Bindings& typical, const Size& size, int64_t wanted) {
  for (const auto& [name, symbol] : variables_of(size)) {
    const int64_t times = wanted / std::max<int64_t>(evaluate(size, typical), 1);
    typical[name] = nearest_in(symbol, typical[name] * std::max<int64_t>(times, 1));
  }
}

// Calls in which the first sum whose length is a symbol has `rows` and `length` in these ranges,
// if it can. Its typical sizes are those of `usual`.
std::optional<Variant> with_sums(const Graph& graph, Variant variant, std::initializer_list<Op> ops,
                                 Range rows, Range length, std::pair<int64_t, int64_t> usual) {
  for (const Node& node : graph.nodes) {
    if (std::ranges::count(ops, node.op) == 0) continue;
    Shape others = graph[node.inputs[0]].shape();
    const auto axis = node.op == Op::matmul ? others.end() - 1 : others.begin() + node.axis;
    const Size along = *axis;
    if (along.constant()) continue;
    others.erase(axis);
    // A matmul has a thread for about 16 results.
    const Size count =
        node.op == Op::matmul ? ceil_div(element_count(node.shape()), 16) : element_count(others);
    for (const auto& [name, symbol] : variables_of(along * count))
      variant.typical[name] = nearest_in(symbol, 8);
    grow(variant.typical, along, usual.second);
    grow(variant.typical, count, usual.first);
    for (const auto& [size, range] : {std::pair(count, rows), {along, length}}) {
      if (range.min > 0) variant.conditions.push_back(size - range.min);
      if (range.max < kUnbounded) variant.conditions.push_back(range.max - size);
    }
    if (is_symbol(along) && length.max < range_of(along).max) {
      const std::string& name = along.atom()->text;
      variant.known[name] =
          Size::symbol(name, std::min(range_of(along).min, length.max), length.max);
    }
    const auto holds = [&](const Size& condition) {
      return evaluate(condition, variant.typical) >= 0;
    };
    return std::ranges::all_of(variant.conditions, holds) ? std::optional(variant) : std::nullopt;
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
    const Range range = range_of(substitute(symbol, variant.known));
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
  // Few long rows must be split, and many short ones must share warps.
  const bool attends = !nodes_of(graph, Op::attention).empty();
  const auto long_rows = with_sums(graph, {" of long rows", {}, typical}, {Op::reduce, Op::matmul},
                                   {0, 4096}, {32768, kUnbounded}, {8, 1'000'000});
  const auto short_rows = with_sums(graph, {" of short rows", {}, typical}, {Op::reduce, Op::scan},
                                    {16384, kUnbounded}, {0, 64}, {65536, 32});
  std::vector<Variant> variants;
  for (const std::optional<Variant>& each :
       {with_few_keys(graph, typical), attends ? std::nullopt : long_rows,
        attends ? std::nullopt : short_rows, std::optional(Variant{.typical = typical})}) {
    if (!each || (!each->conditions.empty() && !is_allowed(graph, each->typical))) continue;
    if (auto aligned = with_aligned_rows(graph, *each)) variants.push_back(std::move(*aligned));
    variants.push_back(*each);
  }
  return variants;
}

}  // namespace tinyfuse
