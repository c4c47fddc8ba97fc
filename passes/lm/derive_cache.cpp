// Derives the KV cache from a graph that is written without one.
//
// `tokens` comes to mean only the new tokens. Work on single tokens is copied as it is. Each
// attention writes its keys and values to a cache and reads the whole context back. Whatever
// depends on positions alone (position embeddings, rotations, biases) becomes a table over the
// whole capacity, which each row reads from its own length on.
//
// A cache is [pages, heads, 64, size]. A key is gathered from it by the page that its row's page
// table names, so sequences can share pages, and none needs memory for more than its length.
// Attentions with a sliding window have a pool and page tables of their own, from which the host
// drops the pages that the window has left.
//
// Work on single tokens does not care whose they are. So to pack a step, all its rows' tokens go
// through the graph as one long row, with an input for their positions. Only attention is told
// where each row starts.
#include <algorithm>
#include <utility>

#include "passes/lm/lm_passes.h"
#include "passes/lm/token_axes.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Kind = TokenAxis::Kind;

// The symbol of a pool's size, and the inputs that name its pages.
struct PoolNames {
  const char* size;
  const char* tables;
  const char* token_pages;
};
constexpr PoolNames kWholePool{step::kPoolPages, step::kPages, step::kTokenPages};
constexpr PoolNames kWindowPool{step::kWindowPoolPages, step::kWindowPages,
                                step::kTokenWindowPages};

class CacheWriter {
 public:
  CacheWriter(const Graph& graph, const std::vector<TokenAxis>& axes, const CacheShape& cache,
              const Shape& ids)
      : graph_(graph),
        axes_(axes),
        cache_(cache),
        batch_(ids[0]),
        tokens_(ids[1]),
        context_(cache.step.context),
        out_(graph) {
    for (const NodeId id : nodes_of(graph, Op::attention)) {
      if (sliding_window(graph[id], range_of(context_).max) == 0) continue;
      in_window_.insert(id);
      in_window_.merge(chain_of(graph, graph[id].inputs[0]));
    }
  }

  Graph run() {
    return out_.rewrite([&](NodeId id) { return rewrite(id); });
  }

 private:
  NodeId rewrite(NodeId id) {
    const TokenAxis& token = axes_[id];
    const std::vector<NodeId>& in = graph_[id].inputs;
    Node node = out_.with_new_inputs(id);
    if (!token.from_ids())
      return out_.add(substitute(std::move(node), {{step::kTokens, cache_.table_length}}));
    if (node.op == Op::input) {
      const NodeId ids = cache_.is_packed ? of_token(step::kIds, node.shape(), token)
                                          : out_.reshape(input(step::kIds), node.shape());
      return out_.cast(ids, node.type.dtype);
    }
    if (token.kind == Kind::per_pair) node.type.shape.back() = context_;
    const PoolNames& pool = in_window_.contains(id) ? kWindowPool : kWholePool;
    if (node.op == Op::scores) {
      node.inputs[1] = through_cache(in[1], "keys", pool);
      if (cache_.is_packed) node.inputs.push_back(input(step::kOffsets));
    } else if (node.op == Op::attention) {
      node.inputs[1] = through_cache(in[1], "values", pool);
      const NodeId lengths = input(step::kLengths);
      if (cache_.is_packed) {
        node.inputs.insert(node.inputs.end(), {lengths, input(step::kOffsets)});
      } else {
        node.inputs.push_back(
            out_.view(lengths, {node.shape().begin(), node.shape().end() - 2}, {token.row}));
      }
      node.remark = "Keys and values are read through each row's table of cache pages.";
      if (cache_.is_packed)
        node.remark += " The rows' queries are packed, and found by their offsets.";
      ++attentions_;
    } else if (node.op != Op::matmul) {
      for (size_t i = node.op == Op::gather ? 1 : 0; i < in.size(); ++i) {
        if (axes_[in[i]].from_ids()) continue;
        const Shape& shape = token.kind == Kind::per_pair ? node.shape() : graph_[in[i]].shape();
        node.inputs[i] = read_table(out_, node.inputs[i], shape, token.axis,
                                    [&] { return positions(shape, token); });
      }
    }
    return out_.add(std::move(node));
  }

  NodeId input(const char* name) { return add_step_input(out_, name, cache_.step); }

  Size token_in(const Shape& shape, const TokenAxis& token) const {
    return mod(identity_index(shape)[token.axis], tokens_);
  }

  // Spreads a packed input, which has a number for each token, over a shape.
  NodeId of_token(const char* name, const Shape& shape, const TokenAxis& token) {
    return out_.view(input(name), shape, {token_in(shape, token)});
  }

  // Where each new token stands in its row's context.
  NodeId positions(const Shape& shape, const TokenAxis& token) {
    out_.name = "position";
    out_.source_op.clear();
    if (cache_.is_packed) return of_token(step::kPositions, shape, token);
    const NodeId offset = out_.index(token_in(shape, token), {DType::i32, shape});
    return out_.pointwise(Pointwise::add,
                          {out_.view(input(step::kLengths), shape, {token.row}), offset});
  }

  // The page that each new token goes to, and its place in that page.
  std::pair<NodeId, NodeId> places(const Shape& shape, const TokenAxis& token,
                                   const PoolNames& pool) {
    const NodeId at = positions(shape, token);
    out_.name = "slot";
    const NodeId slots =
        out_.index(mod(identity_index({context_})[0], step::kPageTokens), {DType::i32, {context_}});
    const NodeId slot = out_.gather(slots, {0}, {0}, {at});
    out_.name = "page";
    if (cache_.is_packed) return {of_token(pool.token_pages, shape, token), slot};
    const Shape contexts = {batch_, context_};
    const Index key = identity_index(contexts);
    return {out_.gather(pages_of(pool, contexts, key[0], key[1]), {token.row, 0}, {1}, {at}), slot};
  }

  NodeId pages_of(const PoolNames& pool, const Shape& shape, const Size& row, const Size& key) {
    return out_.view(input(pool.tables), shape, {row, floor_div(key, step::kPageTokens)});
  }

  // Writes [..., tokens, size] to a cache of its own, and reads [..., context, size] back. Packed,
  // that has one more axis in front, for the step's rows.
  NodeId through_cache(NodeId old, std::string_view what, const PoolNames& pool) {
    const Node& node = graph_[old];
    const TokenAxis& token = axes_[old];
    Shape read_shape = node.shape();
    read_shape[token.axis] = context_;
    if (cache_.is_packed) read_shape.insert(read_shape.begin(), cache_.step.batch);
    const Index read_at = identity_index(read_shape);
    const std::span<const Size> own_axes = std::span(read_at).last(node.type.rank());
    Shape fresh_shape = node.shape();
    TensorType cache_type{node.type.dtype, {Size::symbol(pool.size, 1)}};
    Index fresh_map;
    Index write_map{0};
    Index read_map{0};
    for (int axis = 0; axis < node.type.rank(); ++axis) {
      const Size& read = own_axes[axis];
      const bool is_row = depends_on(token.row, axis_name(axis));
      const Size each = is_row ? floor_div(fresh_shape[axis], batch_) : fresh_shape[axis];
      const int64_t repeats = axis < token.axis ? repeats_along(node, axis, range_of(each).max) : 1;
      fresh_shape[axis] = floor_div(fresh_shape[axis], repeats);
      const Size written = Size::index(axis_name(axis), fresh_shape[axis]);
      fresh_map.push_back(written * repeats);
      if (axis == token.axis) {
        cache_type.shape.emplace_back(step::kPageTokens);
        write_map.emplace_back(0);
        read_map.push_back(mod(read, step::kPageTokens));
      } else if (!is_row) {
        cache_type.shape.emplace_back(range_of(fresh_shape[axis]).max);
        write_map.push_back(written);
        read_map.push_back(floor_div(read, repeats));
      } else if (const Size heads = floor_div(each, repeats); heads != 1) {
        // The page stands for the row, which leaves the heads that shared its axis.
        cache_type.shape.push_back(heads);
        write_map.push_back(mod(written, heads));
        read_map.push_back(mod(floor_div(read, repeats), heads));
      }
    }
    const TokenAxis fresh{token.kind, token.axis, apply_map(token.row, fresh_map)};
    const auto [page, slot] = places(fresh_shape, fresh, pool);
    out_.name = fmt::format("cache.{}.{}", attentions_, what);
    out_.source_op = "cache_write";
    const NodeId written =
        out_.add({.op = Op::cache_write,
                  .type = cache_type,
                  .inputs = {out_.leaf(Op::state, out_.name, cache_type),
                             out_.view(out_.now(old), fresh_shape, fresh_map), page, slot},
                  .map = write_map,
                  .axes = {0, cache_type.rank() - 2}});
    out_.source_op.clear();
    const Size row = cache_.is_packed ? read_at[0] : token.row;
    return out_.gather(written, read_map, {0},
                       {pages_of(pool, read_shape, row, own_axes[token.axis])});
  }

  const Graph& graph_;
  const std::vector<TokenAxis>& axes_;
  CacheShape cache_;
  Size batch_;
  Size tokens_;
  Size context_;
  Rewriter out_;
  std::set<NodeId> in_window_;  // the attentions with a sliding window, and their scores
  int attentions_ = 0;
};

}  // namespace

int64_t sliding_window(const Node& attention, int64_t capacity) {
  if (!attention.band.low) return 0;
  const int64_t earlier = std::clamp<int64_t>(-range_of(*attention.band.low).min, 0, capacity);
  return pages_for(earlier) + 1 < pages_for(capacity) ? earlier + 1 : 0;
}

std::variant<Graph, std::string> derive_cache(const Graph& graph, const CacheShape& cache) {
  const std::vector<NodeId> inputs = nodes_of(graph, Op::input);
  if (inputs.empty()) return "the logits do not depend on the ids";
  const Shape& ids = graph[inputs[0]].shape();
  const auto found = find_token_axes(graph, ids, Meeting::in_causal_attention);
  if (const auto* obstacle = std::get_if<std::string>(&found)) return *obstacle;
  const auto& axes = std::get<std::vector<TokenAxis>>(found);
  const NodeId logits = graph.outputs[0].node;
  if (axes[logits] != axes[inputs[0]])
    return fmt::format("node \"{}\" does not keep the rows and tokens in order",
                       graph[logits].name);
  return CacheWriter(graph, axes, cache, ids).run();
}

}  // namespace tinyfuse
