// Drops a batch's padding, for a graph that answers for whole texts.
//
// Work on single tokens does not care whose they are, so all the texts go through it as one long
// row. Attention is told where each starts. Work on positions alone becomes a table, which each
// token reads at its own position.
//
// What else brings a text's tokens together, such as pooling, keeps the padded shape that it was
// written in. It gathers its operands from the long row, and a reduction over tokens leaves out
// those past the text's end. The gathers are cheap, so they fuse, and no padded tensor is stored.
#include "passes/lm/unpad.h"

#include <algorithm>
#include <cmath>

#include "ir/plan/texts.h"
#include "ir/read/read_graph.h"
#include "passes/lm/language_model.h"
#include "passes/lm/lm_passes.h"
#include "passes/lm/token_axes.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

struct TextSizes {
  Size batch;
  Size tokens;  // of each row, in the graph as it is written
  Size packed;
  Size longest;

  explicit TextSizes(int64_t capacity)
      : batch(Size::symbol(step::kBatch, 1, texts::kMostTexts)),
        tokens(Size::symbol(step::kTokens, 1, capacity)),
        packed(Size::symbol(step::kPacked, 1, step::kMostTokens)),
        longest(Size::symbol(step::kContext, 1, capacity)) {}
};

// What a reduction passes over.
Scalar neutral_value(Reduction reduction, DType dtype) {
  if (reduction == Reduction::sum) return int64_t{0};
  const double bound = reduction == Reduction::min ? INFINITY : -INFINITY;
  return dtype == DType::boolean ? Scalar(int64_t{bound > 0}) : convert(bound, dtype);
}

class Packer {
 public:
  Packer(const Graph& graph, const std::vector<TokenAxis>& axes, const TextSizes& sizes,
         Size table_length)
      : graph_(graph),
        axes_(axes),
        sizes_(sizes),
        table_length_(std::move(table_length)),
        out_(graph) {}

  Graph run() {
    return out_.rewrite([&](NodeId id) {
      const TokenAxis& token = axes_[id];
      if (!token.from_ids()) return out_.add(with_sizes(id, 1, table_length_));
      if (!token.is_padded) return add_packed(id);
      const NodeId padded = add_padded(id);
      return token.kind == TokenAxis::Kind::per_row ? padded : packed_from(padded);
    });
  }

 private:
  Node with_sizes(NodeId id, const Size& batch, const Size& tokens) const {
    return substitute(out_.with_new_inputs(id), {{step::kBatch, batch}, {step::kTokens, tokens}});
  }

  NodeId offsets() {
    return out_.leaf(Op::input, step::kOffsets, {DType::i32, {sizes_.batch + 1}});
  }

  // Spreads an input that has a number for each token over a shape.
  NodeId of_token(const std::string& name, const Shape& shape, int axis) {
    return out_.view(out_.leaf(Op::input, name, {DType::i32, {sizes_.packed}}), shape,
                     {mod(identity_index(shape)[axis], sizes_.packed)});
  }

  NodeId add_packed(NodeId id) {
    const TokenAxis& token = axes_[id];
    const std::vector<NodeId>& in = graph_[id].inputs;
    Node node = with_sizes(id, 1, sizes_.packed);
    if (node.op == Op::input) return of_token(node.name, node.shape(), token.axis);
    if (token.kind == TokenAxis::Kind::per_pair) node.type.shape.back() = sizes_.longest;
    if (node.op == Op::attention) {
      node.inputs.push_back(out_.constant(int64_t{0}, {DType::i32, {sizes_.batch}}));
      node.remark = "The texts are packed, and found by their offsets.";
    }
    if (node.op == Op::attention || node.op == Op::scores) {
      node.inputs.push_back(offsets());
    } else if (node.op != Op::matmul) {
      for (size_t i = node.op == Op::gather ? 1 : 0; i < in.size(); ++i) {
        if (axes_[in[i]].from_ids()) continue;
        const Shape shape =
            node.op == Op::concat ? with_sizes(in[i], 1, sizes_.packed).shape() : node.shape();
        node.inputs[i] = read_table(out_, node.inputs[i], shape, token.axis,
                                    [&] { return of_token(step::kPositions, shape, token.axis); });
      }
    }
    return out_.add(std::move(node));
  }

  // Where the row of each element starts among the packed tokens, or with `next` where it ends.
  NodeId row_start(const Shape& shape, bool next) {
    const auto axis = std::ranges::find(shape, sizes_.batch) - shape.begin();
    return out_.view(offsets(), shape, {identity_index(shape)[axis] + (next ? 1 : 0)});
  }

  // The place of each element's token among the packed ones, which may be past its row's end.
  NodeId place_of(const Shape& shape, int axis) {
    const NodeId position = out_.index(identity_index(shape)[axis], {DType::i32, shape});
    return out_.pointwise(Pointwise::add, {row_start(shape, false), position});
  }

  // An operand in the shape that it was written in. Its padding repeats the row's last token.
  NodeId padded_operand(NodeId id) {
    const TokenAxis& token = axes_[id];
    if (token.kind == TokenAxis::Kind::per_row) return out_.now(id);
    const Shape shape = with_sizes(id, sizes_.batch, sizes_.longest).shape();
    Index map = identity_index(shape);
    for (size_t axis = 0; axis < shape.size(); ++axis)
      map[axis] = shape[axis] == sizes_.batch ? 0 : map[axis];
    if (!token.from_ids()) return out_.view(out_.now(id), shape, map);
    map[token.axis] = 0;
    const NodeId one = out_.constant(int64_t{1}, {DType::i32, shape});
    const NodeId last = out_.pointwise(Pointwise::sub, {row_start(shape, true), one});
    return out_.gather(out_.now(id), map, {token.axis},
                       {out_.pointwise(Pointwise::min, {place_of(shape, token.axis), last})});
  }

  NodeId add_padded(NodeId id) {
    Node node = with_sizes(id, sizes_.batch, sizes_.longest);
    const std::vector<NodeId>& in = graph_[id].inputs;
    for (size_t i = 0; i < in.size(); ++i) node.inputs[i] = padded_operand(in[i]);
    if (node.op == Op::reduce && graph_[in[0]].shape()[node.axis] == sizes_.tokens) {
      const TensorType type = out_[node.inputs[0]].type;
      const NodeId is_inside = out_.pointwise(
          Pointwise::lt, {place_of(type.shape, node.axis), row_start(type.shape, true)});
      const NodeId neutral = out_.constant(neutral_value(node.reduction, type.dtype), type);
      node.inputs[0] = out_.pointwise(Pointwise::where, {is_inside, node.inputs[0], neutral});
    }
    return out_.add(std::move(node));
  }

  // From [batch, longest, ...] to [1, packed, ...].
  NodeId packed_from(NodeId padded) {
    Shape shape = out_[padded].shape();
    shape[0] = 1;
    shape[1] = sizes_.packed;
    Index map = identity_index(shape);
    map[1] = 0;
    return out_.gather(
        padded, map, {0, 1},
        {of_token(texts::kTokenRows, shape, 1), of_token(step::kPositions, shape, 1)});
  }

  const Graph& graph_;
  const std::vector<TokenAxis>& axes_;
  const TextSizes& sizes_;
  Size table_length_;
  Rewriter out_;
};

Graph for_one_text(const Graph& graph, int64_t capacity) {
  const Graph one = substitute(
      graph, {{step::kBatch, 1}, {step::kTokens, Size::symbol(step::kPacked, 1, capacity)}});
  Rewriter out(one);
  return out.rewrite([&](NodeId id) {
    const Node& node = one[id];
    if (node.op != Op::input) return out.copy(id);
    return out.reshape(out.leaf(Op::input, node.name, {DType::i32, {node.shape()[1]}}),
                       node.shape());
  });
}

// Empty if the result has the rows, and any tokens, in order.
std::string check_result(const Graph& graph, const std::vector<TokenAxis>& axes) {
  const NodeId result = graph.outputs[0].node;
  const Shape& shape = graph[result].shape();
  const TokenAxis in_order{TokenAxis::Kind::per_token, 1, identity_index(shape)[0]};
  if (axes[result].kind == TokenAxis::Kind::per_row || axes[result] == in_order) return "";
  return fmt::format("node \"{}\" does not keep the rows and tokens in order", graph[result].name);
}

const Shape& shape_of_ids(const Graph& graph) {
  return graph[nodes_of(graph, Op::input).at(0)].shape();
}

}  // namespace

int64_t text_capacity(const Graph& graph, std::optional<int64_t> asked) {
  const int64_t longest =
      std::min(longest_prompt(graph, shape_of_ids(graph)[1]), step::kMostTokens);
  return std::min(asked.value_or(longest), longest);
}

IdBounds id_bounds(const Graph& graph) {
  IdBounds bounds;
  for (const NodeId id : nodes_of(graph, Op::gather)) {
    const Node& gather = graph[id];
    const Node& by = graph[behind_views(graph, gather.inputs[1])];
    if (by.op != Op::input || by.name == kMaskInput) continue;
    int64_t& bound = by.name == kTypesInput ? bounds.types : bounds.ids;
    bound = std::min(bound, range_of(graph[gather.inputs[0]].shape()[gather.axes[0]]).max);
  }
  return bounds;
}

Graph without_padding(const Graph& graph, NodeId result, int64_t capacity) {
  const Shape& ids = shape_of_ids(graph);
  const TextSizes sizes(capacity);
  Graph own =
      substitute(graph, {{to_string(ids[0]), sizes.batch}, {to_string(ids[1]), sizes.tokens}});
  for (const Requirement& each : std::exchange(own.requirements, {})) {
    if (!provably_le(0, each.nonnegative))
      fail("a graph with a task must take texts of any length, unlike {}", each.message);
  }
  own.outputs = {{texts::kResult, result}};
  Rewriter out(own);
  return out.rewrite([&](NodeId id) {
    const Node& node = own[id];
    const bool is_input = node.op == Op::input;
    if (is_input && node.name == kMaskInput) return out.constant(int64_t{1}, node.type);
    if (!is_input) return id == result ? out.cast(out.copy(id), DType::f32) : out.copy(id);
    const char* name = node.name == kTypesInput ? texts::kTypeIds : step::kIds;
    return out.cast(out.leaf(Op::input, name, {DType::i32, node.shape()}), node.type.dtype);
  });
}

Unpadded unpad(const Graph& graph, int64_t capacity, bool makes_tables, bool packs) {
  const TextSizes sizes(capacity);
  const auto found = find_token_axes(graph, {sizes.batch, sizes.tokens}, Meeting::within_rows);
  const auto* axes = std::get_if<std::vector<TokenAxis>>(&found);
  const std::string obstacle = !packs ? phrase("it needs the pass that [[disable=pack]] skips")
                               : axes ? check_result(graph, *axes)
                                      : std::get<std::string>(found);
  if (!obstacle.empty()) return {for_one_text(graph, capacity), obstacle};
  if (makes_tables) {
    Graph packed = Packer(graph, *axes, sizes, capacity).run();
    if (!has_oversized_table(packed)) return {std::move(packed)};
  }
  return {Packer(graph, *axes, sizes, sizes.longest).run()};
}

}  // namespace tinyfuse
