// Recognises a language model in a plain graph, by the conventions of its input and output.
#include "passes/lm/language_model.h"

#include <algorithm>

#include "passes/lm/lm_passes.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// For a graph that puts no bound on its tokens.
constexpr int64_t kDefaultContext = 2048;

std::optional<NodeId> logits_of(const Graph& graph) {
  for (const Output& output : graph.outputs) {
    if (output.name == step::kLogits) return output.node;
  }
  return std::nullopt;
}

const Node& ids_of(const Graph& graph) { return graph[nodes_of(graph, Op::input)[0]]; }

// The rows of its table that lie beyond the last one that a gather by an iota reads.
std::optional<Size> rows_to_spare(const Graph& graph, const Node& gather) {
  const std::optional<Size> position = exact_integer(graph, gather.inputs[1]);
  if (!position) return std::nullopt;
  Index last;
  for (const Size& size : gather.shape()) last.push_back(size - 1);
  return graph[gather.inputs[0]].shape()[gather.axes[0]] - 1 - apply_map(*position, last);
}

// The graph with one output: its logits, in f32.
Graph only_logits(Graph graph) {
  Builder ending{std::move(graph), step::kLogits, "cast"};
  ending.graph.outputs = {
      {step::kLogits, ending.cast(logits_of(ending.graph).value_or(0), DType::f32)}};
  ending.graph.requirements.clear();
  return std::move(ending.graph);
}

// Bounds the pool so that offsets in each of its tensors fit in 32 bits, if a context then does.
void size_pool(Graph& step, LanguageModel& model) {
  constexpr int64_t kMostElements = (int64_t{1} << 31) - (1 << 21);
  model.page_bytes = model.window_page_bytes = model.window = 0;
  for (const NodeId id : nodes_of(step, Op::attention))
    model.window = std::max(model.window, sliding_window(step[id], model.capacity));
  model.max_pages = 1 << 24;
  for (const NodeId id : nodes_of(step, Op::state)) {
    const TensorType& type = step[id].type;
    const int64_t elements =
        range_of(element_count({type.shape.begin() + 1, type.shape.end()})).max;
    model.page_bytes += elements * size_of(type.dtype);
    if (depends_on(type.shape[0], step::kWindowPoolPages))
      model.window_page_bytes += elements * size_of(type.dtype);
    model.max_pages = std::min(model.max_pages, kMostElements / std::max<int64_t>(elements, 1));
  }
  model.max_pages = std::max(model.max_pages, pages_for(model.capacity));
  for (Node& node : step.nodes) {
    if (node.op == Op::state || node.op == Op::cache_write)
      node.type.shape[0] = Size::symbol(to_string(node.shape()[0]), 1, model.max_pages);
  }
}

}  // namespace

int64_t longest_prompt(const Graph& graph, const Size& tokens) {
  int64_t longest = range_of(tokens).max;
  if (!is_symbol(tokens)) return longest;
  // For a very long prompt, a condition such as min(tokens, 1024) - tokens is limit - tokens.
  const Substitution very_long{
      {to_string(tokens), Size::symbol(to_string(tokens), kLargestSize / 2)}};
  const auto require = [&](const Size& nonnegative) {
    if (const auto limit = substitute(nonnegative + tokens, very_long).constant())
      longest = std::min(longest, *limit);
  };
  for (const Requirement& requirement : graph.requirements) require(requirement.nonnegative);
  for (const NodeId id : nodes_of(graph, Op::gather)) {
    if (const std::optional<Size> spare = rows_to_spare(graph, graph[id])) require(*spare);
  }
  return longest;
}

bool is_language_model(const Graph& graph) {
  const std::optional<NodeId> logits = logits_of(graph);
  if (!logits || nodes_of(graph, Op::input).size() != 1) return false;
  const TensorType& ids = ids_of(graph).type;
  const TensorType& type = graph[*logits].type;
  const auto is_plain = [](const Size& size) { return is_symbol(size) || size.constant() >= 1; };
  return is_integer(ids.dtype) && ids.rank() == 2 && is_float(type.dtype) && type.rank() == 3 &&
         std::equal(ids.shape.begin(), ids.shape.end(), type.shape.begin()) &&
         std::all_of(ids.shape.begin(), ids.shape.end(), is_plain) && type.shape[2].constant() >= 1;
}

LanguageModel describe_language_model(const Graph& graph, int64_t max_batch,
                                      std::optional<int64_t> max_context) {
  const Node& ids = ids_of(graph);
  const int64_t longest = longest_prompt(graph, ids.shape()[1]);
  const int64_t capacity = max_context.value_or(longest < kLargestSize ? longest : kDefaultContext);
  const int64_t shortest = std::max<int64_t>(range_of(ids.shape()[1]).min, 1);
  if (capacity > longest || capacity < shortest) {
    fail("[[max_context]] is {}, but the model takes from {} to {} tokens", capacity, shortest,
         longest);
  }
  const Range batch = range_of(ids.shape()[0]);
  if (max_batch > batch.max)
    fail("[[max_batch]] is {}, but the model takes at most {} rows", max_batch, batch.max);
  return {ids.name, range_of(graph[logits_of(graph).value_or(0)].shape()[2]).max, capacity,
          std::max(max_batch, batch.min)};
}

Graph with_bounds(const Graph& graph, const LanguageModel& model, int64_t rows) {
  Substitution bounded;
  for (int axis = 0; axis < 2; ++axis) {
    const Size& size = ids_of(graph).shape()[axis];
    const int64_t most = axis == 0 ? std::min(rows, range_of(size).max) : model.capacity;
    if (is_symbol(size))
      bounded[to_string(size)] =
          Size::symbol(to_string(size), std::max<int64_t>(range_of(size).min, 1), most);
  }
  return substitute(graph, bounded);
}

std::optional<Graph> derive_step(Graph graph, const TensorType& ids, const StepKind& kind,
                                 LanguageModel& model) {
  const Size& batch = ids.shape[0];
  const Size& tokens = ids.shape[1];
  if (!is_symbol(tokens) || batch == tokens || (!is_symbol(batch) && batch != 1)) {
    model.cache_obstacle = fmt::format("input \"{}\" is {}, whose sizes cannot vary freely",
                                       model.input, to_string(ids));
    return std::nullopt;
  }
  const Size rows = Size::symbol(step::kBatch, 1, model.max_batch);
  const Size each = Size::symbol(step::kTokens, 1, model.capacity);
  const Substitution renamed{
      {to_string(batch), kind.is_packed ? Size::symbol(kOneRow, 1, model.max_batch) : rows},
      {to_string(tokens), each}};
  // Steps check no requirement, so each must hold for every context.
  for (const Requirement& each : graph.requirements) {
    if (provably_le(0, substitute(each.nonnegative, renamed))) continue;
    model.cache_obstacle = fmt::format("some sizes are refused, by {}", each.message);
    return std::nullopt;
  }
  graph = extract_mild_bands(simplify(substitute(only_logits(std::move(graph)), renamed)));
  const Size context = Size::symbol(step::kContext, 1, model.capacity);
  const int64_t most =
      std::min(step::kMostTokens, (kind.is_packed ? model.max_batch : 1) * model.capacity);
  const Size kept = kind.scores ? Size::symbol(step::kScored, 1, most) : kind.is_packed ? rows : 1;
  const StepShape shape{rows, kind.is_packed ? each : (is_symbol(batch) ? rows : 1) * each, kept,
                        context};
  auto derived =
      derive_cache(graph, {shape, kind.makes_tables ? model.capacity : context, kind.is_packed});
  if (const auto* obstacle = std::get_if<std::string>(&derived)) {
    model.cache_obstacle = *obstacle;
    return std::nullopt;
  }
  // A table that cannot be hoisted is made in each step, and then only as far as its context.
  if (kind.makes_tables && has_oversized_table(std::get<Graph>(derived)))
    derived = derive_cache(graph, {shape, context, kind.is_packed});
  graph = std::get<Graph>(std::move(derived));
  if (kind.has_fp8_cache) graph = narrow_cache(graph);
  size_pool(graph, model);
  if (kind.is_packed || most < model.capacity) {
    const Size bounded = Size::symbol(kind.is_packed ? step::kPacked : step::kTokens, 1, most);
    graph = substitute(std::move(graph), {{step::kTokens, bounded}});
  }
  return keep_last_tokens(graph, kept, kind.is_packed ? std::optional(shape) : std::nullopt);
}

std::string usual_nan_cause(bool has_f16) {
  return has_f16
             ? "Most likely a value passed 65,504, the largest in f16: use the dtype bf16 or f32."
             : "Most likely a weight or a config value is wrong, as after training that diverged.";
}

std::string explain_nan(const Graph& graph) {
  const auto& nodes = graph.nodes;
  std::string causes = usual_nan_cause(
      std::ranges::any_of(nodes, [](const Node& node) { return node.type.dtype == DType::f16; }));
  const auto is_fp8 = [&](NodeId id) { return graph[id].type.dtype == DType::f8; };
  if (std::ranges::any_of(nodes_of(graph, Op::state), is_fp8)) {
    causes = fmt::format(
        "Either a key passed {} or a value {}, the largest in an FP8 cache: use a cache of the "
        "model's own dtype. Or else: {}",
        kLargestFp8 * kFp8KeyScale, kLargestFp8 * kFp8ValueScale, causes);
  }
  const auto masked =
      std::ranges::find_if(nodes, [](const Node& node) { return node.mask_fill.has_value(); });
  if (masked == nodes.end()) return causes;
  return fmt::format(
      "Either the best score of a row of an attention, such as \"{}\", came near its mask's fill "
      "of {}, so that "
      "later tokens would count: fill the mask with -inf. Or else: {}",
      masked->name, masked->mask_fill.value_or(0), causes);
}

Graph derive_scoring(Graph graph, const LanguageModel& model, int64_t part, bool finds_best) {
  if (!model.has_cache()) {
    graph = keep_last_tokens(simplify(only_logits(std::move(graph))),
                             Size::symbol(step::kScored, 1, model.capacity));
  }
  return score_targets(graph, part, finds_best || !model.has_cache());
}

}  // namespace tinyfuse
