// Follows each token through a graph, to see where tokens meet. If that is only in causal
// attention, a prompt can be run a piece at a time. If it is only within a row, rows can be packed.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

struct TokenAxis {
  enum class Kind {
    table,      // not made from the ids, and the same at each position however long the prompt is
    varying,    // not made from the ids, but it changes with the prompt's length
    per_token,  // each element comes from one token, and those before it through attention
    per_pair,   // between an attention's scores and its softmax; `axis` is the query's
    per_row,    // made from many tokens of one row, as by pooling
  };
  Kind kind = Kind::table;
  int axis = 0;            // the position along it, modulo `tokens`, is the token's
  Size row;                // the row of the batch, in the node's axis variables
  bool is_padded = false;  // it brings tokens together, or reads a per_row value

  bool from_ids() const { return kind != Kind::table && kind != Kind::varying; }
  // With one row at most, a row may be spelled 0 or in any other way.
  bool has_row_of(const TokenAxis& other) const {
    return row == other.row || (provably_le(row, 0) && provably_le(other.row, 0));
  }
  bool operator==(const TokenAxis& other) const {
    return kind == other.kind && axis == other.axis && has_row_of(other);
  }
};

enum class Meeting { in_causal_attention, within_rows };

// One for each node, or a sentence that names the first node in which tokens meet otherwise than is
// `allowed`. The ids are [batch, tokens].
std::variant<std::vector<TokenAxis>, std::string> find_token_axes(const Graph& graph,
                                                                  const Shape& ids,
                                                                  Meeting allowed);

}  // namespace tinyfuse
