// Checks that weights are finite in one fast scan, and searches for the cause only if that fails.
#include "engine/weights/finite_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/error.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

// The offset of the first element that is not finite, of which there must be one.
int64_t first_not_finite(const Tensor& tensor) {
  const Tensor wide = convert(tensor, DType::f32);
  const std::span values(wide.as<float>(), wide.count());
  return std::ranges::find_if(values, [](float x) { return !std::isfinite(x); }) - values.begin();
}

// Unlike exp, max or where, these never make a finite result of an operand that is not.
bool spreads(const Node& node) {
  using enum Pointwise;
  if (node.op == Op::pointwise)
    return node.function == add || node.function == sub || node.function == mul;
  return is_float(node.type.dtype) && (node.op == Op::view || node.op == Op::gather ||
                                       node.op == Op::concat || node.op == Op::cast);
}

// The nodes that `id` is made from, with itself, in the graph's order.
std::set<NodeId> ancestors_of(const Graph& graph, NodeId id) {
  std::set<NodeId> found = {id};
  for (; id >= 0; --id) {
    if (found.contains(id)) found.insert(graph[id].inputs.begin(), graph[id].inputs.end());
  }
  return found;
}

// Those that `id` is made from, the largest first, since the others are folded into that one.
std::vector<WeightName> parameters_behind(const Graph& work, NodeId id,
                                          const std::map<std::string, WeightName>& parameters) {
  std::multimap<int64_t, WeightName, std::greater<>> by_size;
  for (const NodeId each : ancestors_of(work, id)) {
    const Node& node = work[each];
    if (node.op == Op::weight && parameters.contains(node.name))
      by_size.emplace(evaluate(element_count(node.shape()), {}), parameters.at(node.name));
  }
  std::vector<WeightName> names;
  for (const auto& entry : by_size) names.push_back(entry.second);
  return names;
}

// Of a finite tensor that is made from these weights.
Tensor convert_within_range(const Tensor& tensor, DType to, std::span<const WeightName> names) {
  Tensor converted = convert(tensor, to);
  if (to == tensor.dtype || !is_half(to) || is_finite(converted)) return converted;
  Names folded;
  for (const WeightName& name : names.subspan(1)) folded.push_back(name.tensor);
  fail("{}: weight {} reaches {:g}{}, which overflows {}. Run the model in {}, with [[dtype]].",
       names[0].file, in_quotes(names[0].tensor),
       as_double(tensor.get(first_not_finite(converted))),
       folded.empty() ? "" : fmt::format(" once it is combined with {}", list_in_quotes(folded)),
       name_of(to), to == DType::f16 ? "bf16 or f32" : "f32");
}

}  // namespace

// Tests the elements in 8 bytes at once, with no branch. Adding 1 to an exponent carries into the
// sign bit only if it is all ones, as in NaN and infinity.
bool is_finite(DType dtype, std::span<const std::byte> bytes) {
  if (!is_float(dtype)) return true;
  const uint64_t exponents = dtype == DType::f32   ? 0x7f8000007f800000
                             : dtype == DType::f16 ? 0x7c007c007c007c00
                                                   : 0x7f807f807f807f80;
  const uint64_t ones = exponents & ~(exponents << 1);
  const uint64_t signs = (exponents << 1) & ~exponents;
  uint64_t carries = 0;
  const auto add = [&](const std::byte* first, size_t count) {
    uint64_t word = 0;
    std::memcpy(&word, first, count);
    carries |= (word & exponents) + ones;
  };
  const std::byte* data = bytes.data();
  const size_t whole = bytes.size() / sizeof(uint64_t) * sizeof(uint64_t);
  for (size_t at = 0; at < whole; at += sizeof(uint64_t)) add(data + at, sizeof(uint64_t));
  if (whole < bytes.size()) add(data + whole, bytes.size() - whole);
  return (carries & signs) == 0;
}

std::set<NodeId> parameters_of(const LoadedGraph& loaded) {
  const Graph& graph = loaded.graph;
  std::vector<bool> reaches_matmul(graph.size());
  std::set<NodeId> parameters;
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (node.op == Op::weight && (loaded.has_model_type || reaches_matmul[id]))
      parameters.insert(id);
    if (node.op == Op::matmul || (reaches_matmul[id] && spreads(node))) {
      for (const NodeId input : node.inputs) reaches_matmul[input] = true;
    }
  }
  return parameters;
}

Tensor convert_parameter(const Tensor& stored, DType to, const WeightName& name) {
  if (is_finite(stored)) return convert_within_range(stored, to, {&name, 1});
  const int64_t offset = first_not_finite(stored);
  const double value = as_double(stored.get(offset));
  fail(
      "{}: weight {} is not finite: its element {} is {}. The file is damaged, or training "
      "diverged. Use another checkpoint.",
      name.file, in_quotes(name.tensor), offset,
      std::isnan(value) ? "NaN" : fmt::format("{}", value));
}

void refuse_overflow(const Graph& work, NodeId id, const Tensor& prepared, const LeafSource& leaves,
                     const std::map<std::string, WeightName>& parameters) {
  if (is_finite(prepared)) return;
  for (const NodeId each : ancestors_of(work, id)) {
    const Node& node = work[each];
    if (node.op != Op::cast || !is_half(node.type.dtype)) continue;
    const std::vector<WeightName> names = parameters_behind(work, each, parameters);
    if (names.empty()) continue;
    const Tensor before = evaluate_nodes(work, {}, leaves, node.inputs).front();
    if (is_finite(before)) convert_within_range(before, node.type.dtype, names);
  }
}

}  // namespace tinyfuse
