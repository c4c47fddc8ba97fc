// Finds each node's token axis from those of its operands, with one rule for each op.
#include "passes/lm/token_axes.h"

#include <algorithm>

#include "passes/graph/queries.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Kind = TokenAxis::Kind;

class Tracer {
 public:
  Tracer(const Graph& graph, const Shape& ids)
      : graph_(graph), batch_(ids[0]), tokens_(ids[1]), name_(to_string(tokens_)) {}

  std::variant<std::vector<TokenAxis>, std::string> run() {
    for (const Node& node : graph_.nodes) {
      const auto has = [&](auto test) {
        return std::any_of(node.inputs.begin(), node.inputs.end(), test);
      };
      const bool varying = has([&](NodeId input) { return axes_[input].kind == Kind::varying; });
      if (node.op != Op::input && !has([&](NodeId input) { return axes_[input].from_ids(); })) {
        axes_.push_back({!varying && keeps_prefixes(node) ? Kind::table : Kind::varying});
        continue;
      }
      const std::optional<TokenAxis> axis = varying ? std::nullopt : trace(node);
      if (!axis) {
        const char* cause = varying ? "reads a value that changes with the number of tokens"
                            : node.op == Op::attention ? "is attention that is not provably causal"
                                                       : "mixes tokens outside causal attention";
        return fmt::format("node \"{}\" ({}) {}", node.name, node.source_op, cause);
      }
      axes_.push_back(*axis);
    }
    return axes_;
  }

 private:
  bool counts_tokens(const Size& size) const { return depends_on(size, name_); }
  bool counts_tokens(const std::vector<Size>& sizes) const { return depends_on(sizes, name_); }

  // The n for which a size is n * tokens.
  std::optional<Size> tokens_times(const Size& size) const {
    const std::optional<Size> n = stride_of(size, name_);
    return n && *n * tokens_ == size ? n : std::nullopt;
  }

  // Whether a longer prompt only makes the node longer, leaving the elements that it had.
  bool keeps_prefixes(const Node& node) const {
    for (int axis = 0; axis < node.type.rank(); ++axis) {
      const Size& size = node.shape()[axis];
      if (size == tokens_ || !counts_tokens(size)) continue;
      // Where rows and tokens share an axis, elements move as it grows, so all must be alike.
      if (!tokens_times(size) || varies_along(node, axis)) return false;
    }
    if (node.op == Op::reduce || node.op == Op::concat) {
      return std::none_of(node.inputs.begin(), node.inputs.end(), [&](NodeId input) {
        return counts_tokens(graph_[input].shape()[node.axis]);
      });
    }
    if (node.op == Op::matmul) return !counts_tokens(graph_[node.inputs[0]].shape().back());
    // A negative position counts from the end, which moves.
    if (node.op == Op::gather) return !counts_tokens(graph_[node.inputs[0]].shape());
    return node.op != Op::scores && !counts_tokens(node.map);
  }

  static bool crosses(const TokenAxis& token, int axis) {
    return token.axis == axis || depends_on(token.row, axis_name(axis));
  }

  // The one place that all operands made from the ids agree on.
  std::optional<TokenAxis> agreed(const Node& node) const {
    std::optional<TokenAxis> common;
    for (const NodeId input : node.inputs) {
      if (!axes_[input].from_ids()) continue;
      if (common && *common != axes_[input]) return std::nullopt;
      common = axes_[input];
    }
    return common;
  }

  // The output axis, if any, whose position carries the source's token and affects nothing else.
  std::optional<TokenAxis> through_view(const Node& node, const TokenAxis& source) const {
    const Size token = Size::index("$token", tokens_);
    for (int axis = 0; axis < node.type.rank(); ++axis) {
      const std::optional<Size> rows = tokens_times(node.shape()[axis]);
      Shape others = node.shape();
      others[axis] = rows.value_or(0);
      if (!rows || counts_tokens(others)) continue;
      Index at = identity_index(others);
      at[axis] = at[axis] * tokens_ + token;
      Index read = apply_map(node.map, at);
      if (mod(read[source.axis], tokens_) != token) continue;
      read[source.axis] = floor_div(read[source.axis], tokens_);
      if (!counts_tokens(read) && !depends_on(read, "$token"))
        return TokenAxis{Kind::per_token, axis, apply_map(source.row, node.map)};
    }
    return std::nullopt;
  }

  // Whether an attention operand is [..., tokens, head size], and each row of the batch has a part
  // of it of one fixed shape. The rows' axis may hold heads too, as in [batch * heads, ...].
  bool is_by_token(NodeId id) const {
    const TokenAxis& token = axes_[id];
    const Shape& shape = graph_[id].shape();
    if (token.kind != Kind::per_token || token.axis != graph_[id].type.rank() - 2 ||
        shape[token.axis] != tokens_)
      return false;
    for (int axis = 0; axis < token.axis; ++axis) {
      const bool has_rows = depends_on(token.row, axis_name(axis));
      const Size each = has_rows ? floor_div(shape[axis], batch_) : shape[axis];
      // With one row at most, batch * heads shows no row, and is fixed all the same.
      if (range_of(each).min != range_of(each).max) return false;
      if (has_rows && token.row != floor_div(identity_index(shape)[axis], each)) return false;
    }
    return true;
  }

  std::optional<TokenAxis> trace(const Node& node) const {
    if (node.op == Op::input) return TokenAxis{Kind::per_token, 1, identity_index(node.shape())[0]};
    const TokenAxis& first = axes_[node.inputs[0]];
    const TokenAxis& last = axes_[node.inputs.back()];
    std::optional<TokenAxis> token = agreed(node);
    bool apart = true;
    switch (node.op) {
      case Op::view:
        return through_view(node, first);
      case Op::gather:
        apart = !first.from_ids() && !counts_tokens(graph_[node.inputs[0]].shape()) && token &&
                !varies_along(node, token->axis);
        break;
      case Op::concat:
        apart = token && !crosses(*token, node.axis);
        break;
      case Op::reduce: {
        if (crosses(first, node.axis)) return std::nullopt;
        Index at = identity_index(node.shape());
        at.insert(at.begin() + node.axis, 0);
        return TokenAxis{Kind::per_token, first.axis - (first.axis > node.axis ? 1 : 0),
                         apply_map(first.row, at)};
      }
      case Op::matmul:
        apart = !last.from_ids() && !counts_tokens(graph_[node.inputs[1]].shape()) &&
                !crosses(first, node.type.rank() - 1);
        break;
      case Op::scores:
        apart = is_by_token(node.inputs[0]) && is_by_token(node.inputs[1]);
        if (token) token->kind = Kind::per_pair;
        break;
      case Op::attention:
        token = last;
        apart = first.kind == Kind::per_pair && is_by_token(node.inputs[1]) &&
                first.has_row_of(last) && node.band.high && provably_le(*node.band.high, 0) &&
                !counts_tokens(*node.band.high) && !counts_tokens(node.band.low.value_or(0));
        break;
      default:
        break;
    }
    return apart ? token : std::nullopt;
  }

  const Graph& graph_;
  Size batch_;
  Size tokens_;
  std::string name_;
  std::vector<TokenAxis> axes_;
};

}  // namespace

std::variant<std::vector<TokenAxis>, std::string> find_token_axes(const Graph& graph,
                                                                  const Shape& ids) {
  return Tracer(graph, ids).run();
}

}  // namespace tinyfuse
