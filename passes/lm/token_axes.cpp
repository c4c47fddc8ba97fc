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
  Tracer(const Graph& graph, const Shape& ids, Meeting allowed)
      : graph_(graph),
        batch_(ids[0]),
        tokens_(ids[1]),
        name_(to_string(tokens_)),
        is_causal_(allowed == Meeting::in_causal_attention) {}

  std::variant<std::vector<TokenAxis>, std::string> run() {
    for (const Node& node : graph_.nodes) {
      const auto has = [&](Kind kind) {
        return std::ranges::any_of(node.inputs, [&](NodeId x) { return axes_[x].kind == kind; });
      };
      const bool varying = has(Kind::varying);
      std::optional<TokenAxis> axis;
      if (node.op == Op::input || has(Kind::per_token) || has(Kind::per_pair) ||
          has(Kind::per_row)) {
        if (!varying && !has(Kind::per_row)) axis = trace(node);
        if (!axis && !varying) axis = as_padded(node);
      } else if (!varying && keeps_prefixes(node)) {
        axis = TokenAxis{Kind::table};
      } else {
        axis = (varying ? std::nullopt : as_padded(node)).value_or(TokenAxis{Kind::varying});
      }
      if (!axis) {
        const char* cause = varying       ? "reads a value that changes with the number of tokens"
                            : !is_causal_ ? "mixes rows, or depends on the number of tokens"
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
    if (node.op == Op::scatter)
      return !counts_tokens(node.shape()) && !counts_tokens(graph_[node.inputs[1]].shape());
    if (node.op == Op::scan)
      return node.shape()[node.axis] == tokens_ || !counts_tokens(node.shape()[node.axis]);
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

  // The axis of rows, if the node has one, and every other axis is of tokens or is fixed.
  std::optional<int> axis_of_rows(const Node& node) const {
    const Shape& shape = node.shape();
    const auto is_plain = [&](const Size& size) {
      return size == batch_ || size == tokens_ || size.constant();
    };
    if (!std::ranges::all_of(shape, is_plain) || std::ranges::count(shape, batch_) != 1)
      return std::nullopt;
    return std::ranges::find(shape, batch_) - shape.begin();
  }

  // Whether an operand can be had in its own shape, with each row's tokens followed by padding.
  bool can_be_padded(NodeId id) const {
    const Node& node = graph_[id];
    const TokenAxis& token = axes_[id];
    const std::optional<int> rows = axis_of_rows(node);
    if (token.kind == Kind::per_token) {
      return rows && node.shape()[token.axis] == tokens_ &&
             token.row == identity_index(node.shape())[*rows];
    }
    const auto is_plain = [&](const Size& size) { return size == tokens_ || size.constant(); };
    return token.kind != Kind::per_pair && (rows || std::ranges::all_of(node.shape(), is_plain));
  }

  // Whether a view reads only the element's own row, and there the first token or one that an axis
  // of its own counts. Then no token that is inside its row reads padding.
  bool stays_inside_rows(const Node& view) const {
    const Shape& source = graph_[view.inputs[0]].shape();
    const Index own = identity_index(view.shape());
    for (size_t axis = 0; axis < source.size(); ++axis) {
      const Size& read = view.map[axis];
      const auto same = std::ranges::find(own, read);
      const bool is_kept = same != own.end() && view.shape()[same - own.begin()] == source[axis];
      if (source[axis] == batch_ ? !is_kept : source[axis] == tokens_ && !is_kept && read != 0)
        return false;
      for (size_t other = 0; source[axis].constant() && other < own.size(); ++other) {
        if (!view.shape()[other].constant() && depends_on(read, axis_name(static_cast<int>(other))))
          return false;
      }
    }
    return !counts_tokens(view.map) && !depends_on(view.map, to_string(batch_));
  }

  // For a node that can be computed as it is written, on padded rows, if a reduction skips the
  // padding.
  std::optional<TokenAxis> as_padded(const Node& node) const {
    if (is_causal_ || !axis_of_rows(node) ||
        !std::ranges::all_of(node.inputs, [&](NodeId x) { return can_be_padded(x); }))
      return std::nullopt;
    const auto is_fixed = [&](size_t operand) {
      return !axes_[node.inputs[operand]].from_ids() &&
             is_static(graph_[node.inputs[operand]].shape());
    };
    const bool apart = is_elementwise(node) || node.op == Op::reduce ||
                       (node.op == Op::scan && node.shape()[node.axis] != batch_) ||
                       (node.op == Op::view && stays_inside_rows(node)) ||
                       (node.op == Op::concat && node.shape()[node.axis].constant()) ||
                       (node.op == Op::matmul && is_fixed(1));
    if (!apart) return std::nullopt;
    const Shape& shape = node.shape();
    const bool has_tokens = shape.size() >= 2 && shape[0] == batch_ && shape[1] == tokens_ &&
                            is_static({shape.begin() + 2, shape.end()});
    if (!has_tokens) return TokenAxis{.kind = Kind::per_row, .is_padded = true};
    return TokenAxis{Kind::per_token, 1, identity_index(shape)[0], true};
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
      case Op::scatter:
        return std::nullopt;
      case Op::scan:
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
        apart =
            first.kind == Kind::per_pair && is_by_token(node.inputs[1]) && first.has_row_of(last) &&
            (!is_causal_ || provably_le(node.band.high.value_or(1), 0)) &&
            !counts_tokens(node.band.high.value_or(0)) && !counts_tokens(node.band.low.value_or(0));
        break;
      default:
        break;
    }
    if (!apart || !token) return std::nullopt;
    return TokenAxis{token->kind, token->axis, token->row};
  }

  const Graph& graph_;
  Size batch_;
  Size tokens_;
  std::string name_;
  bool is_causal_;
  std::vector<TokenAxis> axes_;
};

}  // namespace

std::variant<std::vector<TokenAxis>, std::string> find_token_axes(const Graph& graph,
                                                                  const Shape& ids,
                                                                  Meeting allowed) {
  return Tracer(graph, ids, allowed).run();
}

}  // namespace tinyfuse
