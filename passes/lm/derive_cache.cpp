// Derives the KV cache from a graph that is written without one.
//
// `tokens` comes to mean only the new tokens. Work on single tokens is copied as it is. Each
// attention writes its keys and values to a cache and reads the whole context back. Whatever
// depends on positions alone (position embeddings, rotations, biases) becomes a table over the
// whole capacity, which each row reads from its own length on.
#include <algorithm>
#include <utility>

#include "ir/plan/plan.h"
#include "passes/lm/lm_passes.h"
#include "passes/lm/token_axes.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Kind = TokenAxis::Kind;

class CacheWriter {
 public:
  CacheWriter(const Graph& graph, const std::vector<TokenAxis>& axes, const CacheShape& cache,
              const Shape& ids)
      : graph_(graph),
        axes_(axes),
        cache_(cache),
        batch_(ids[0]),
        tokens_(ids[1]),
        context_(Size::symbol(step::kContext, 1, cache.capacity)),
        out_(graph),
        lengths_(out_.leaf(Op::input, step::kLengths, {DType::i32, {ids[0]}})),
        slots_(out_.leaf(Op::input, step::kSlots, {DType::i32, {ids[0]}})) {}

  Graph run() {
    return out_.rewrite([&](NodeId id) { return rewrite(id); });
  }

 private:
  NodeId rewrite(NodeId id) {
    const TokenAxis& token = axes_[id];
    const std::vector<NodeId>& in = graph_[id].inputs;
    Node node = out_.with_new_inputs(id);
    if (!token.from_ids())
      return out_.add(substitute(std::move(node), {{step::kTokens, cache_.capacity}}));
    if (node.op == Op::input)
      return out_.cast(out_.leaf(Op::input, step::kIds, {DType::i32, node.shape()}),
                       node.type.dtype);
    if (token.kind == Kind::per_pair) node.type.shape.back() = context_;
    if (node.op == Op::scores) {
      node.inputs[1] = through_cache(in[1], "keys");
    } else if (node.op == Op::attention) {
      node.inputs[1] = through_cache(in[1], "values");
      node.inputs.push_back(
          of_row(lengths_, {node.shape().begin(), node.shape().end() - 2}, token));
      ++attentions_;
    } else if (node.op != Op::matmul) {
      for (size_t i = node.op == Op::gather ? 1 : 0; i < in.size(); ++i) {
        if (axes_[in[i]].from_ids()) continue;
        const Shape& shape = token.kind == Kind::per_pair ? node.shape() : graph_[in[i]].shape();
        node.inputs[i] = at_positions(node.inputs[i], shape, token);
      }
    }
    return out_.add(std::move(node));
  }

  // Spreads one number for each row of the batch over a shape.
  NodeId of_row(NodeId vector, const Shape& shape, const TokenAxis& token) {
    return out_.view(vector, shape, {token.row});
  }

  // Where each new token stands in its row's context.
  NodeId positions(const Shape& shape, const TokenAxis& token) {
    out_.name = "position";
    out_.source_op.clear();
    const NodeId offset =
        out_.index(mod(identity_index(shape)[token.axis], tokens_), {DType::i32, shape});
    return out_.pointwise(Pointwise::add, {of_row(lengths_, shape, token), offset});
  }

  // The part of a table over the whole capacity that belongs to the new tokens.
  NodeId at_positions(NodeId table, const Shape& shape, const TokenAxis& token) {
    const Node& node = out_[table];
    Index map = identity_index(shape);
    const bool is_uniform =
        (node.op == Op::constant || node.op == Op::view || node.op == Op::index) &&
        !varies_along(node, token.axis);
    map[token.axis] = 0;
    if (is_uniform) return out_.view(table, shape, map);
    const std::string name = node.name;
    const NodeId at = positions(shape, token);
    out_.name = name;
    return out_.gather(table, map, {token.axis}, {at});
  }

  // Writes [..., tokens, size] to a cache of its own, and reads [..., context, size] back.
  NodeId through_cache(NodeId old, std::string_view what) {
    const Node& node = graph_[old];
    const TokenAxis& token = axes_[old];
    Shape read_shape = node.shape();
    read_shape[token.axis] = context_;
    Shape fresh_shape = node.shape();
    TensorType cache_type{node.type.dtype, {cache_.slots}};
    Index fresh_map;
    Index write_map{0};
    Index read_map{0};
    for (int axis = 0; axis < node.type.rank(); ++axis) {
      const Size read = Size::index(axis_name(axis), read_shape[axis]);
      const bool is_row = depends_on(token.row, axis_name(axis));
      const Size each = is_row ? floor_div(fresh_shape[axis], batch_) : fresh_shape[axis];
      const int64_t repeats = axis < token.axis ? repeats_along(node, axis, range_of(each).max) : 1;
      fresh_shape[axis] = floor_div(fresh_shape[axis], repeats);
      const Size written = Size::index(axis_name(axis), fresh_shape[axis]);
      fresh_map.push_back(written * repeats);
      if (!is_row) {
        cache_type.shape.push_back(axis == token.axis ? cache_.capacity
                                                      : range_of(fresh_shape[axis]).max);
        write_map.push_back(axis == token.axis ? 0 : written);
        read_map.push_back(floor_div(read, repeats));
      } else if (const Size heads = floor_div(each, repeats); heads != 1) {
        // The slot stands for the row, which leaves the heads that shared its axis.
        cache_type.shape.push_back(heads);
        write_map.push_back(mod(written, heads));
        read_map.push_back(mod(floor_div(read, repeats), heads));
      }
    }
    const TokenAxis fresh{token.kind, token.axis, apply_map(token.row, fresh_map)};
    const NodeId at = positions(fresh_shape, fresh);
    out_.name = fmt::format("cache.{}.{}", attentions_, what);
    out_.source_op = "cache_write";
    const NodeId written = out_.add({.op = Op::cache_write,
                                     .type = cache_type,
                                     .inputs = {out_.leaf(Op::state, out_.name, cache_type),
                                                out_.view(out_.now(old), fresh_shape, fresh_map),
                                                of_row(slots_, fresh_shape, fresh), at},
                                     .map = write_map,
                                     .axes = {0, cache_type.rank() - 2}});
    out_.source_op.clear();
    return out_.gather(written, read_map, {0}, {of_row(slots_, read_shape, token)});
  }

  const Graph& graph_;
  const std::vector<TokenAxis>& axes_;
  CacheShape cache_;
  Size batch_;
  Size tokens_;
  Size context_;
  Rewriter out_;
  NodeId lengths_;
  NodeId slots_;
  int attentions_ = 0;
};

}  // namespace

std::variant<Graph, std::string> derive_cache(const Graph& graph, const CacheShape& cache) {
  const std::vector<NodeId> inputs = nodes_of(graph, Op::input);
  if (inputs.empty()) return "the logits do not depend on the ids";
  const Shape& ids = graph[inputs[0]].shape();
  const auto found = find_token_axes(graph, ids);
  if (const auto* obstacle = std::get_if<std::string>(&found)) return *obstacle;
  const auto& axes = std::get<std::vector<TokenAxis>>(found);
  const NodeId logits = graph.outputs[0].node;
  if (axes[logits] != axes[inputs[0]])
    return fmt::format("node \"{}\" does not keep the rows and tokens in order",
                       graph[logits].name);
  return CacheWriter(graph, axes, cache, ids).run();
}

}  // namespace tinyfuse
