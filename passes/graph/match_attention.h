// Decides whether a matmul is the second of an attention, and names that attention's parts.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "passes/graph/queries.h"

namespace tinyfuse {

// Elements are at the position [..., query, key] of the weights.
struct AttentionMatch {
  // Which weights the graph sets to zero after the softmax.
  enum class Guard { none, masked_rows, nan };

  NodeId matmul;
  NodeId result;  // that matmul, or the division after it if the softmax was left unnormalised
  Element logits;
  Element product;       // of the first matmul
  bool swapped = false;  // that matmul is keys by queries
  Guard guard = Guard::none;
  DType operand_type;        // of Q, K and V; narrower than the matmuls' if they were cast up
  std::set<NodeId> between;  // the nodes from the first matmul up to the result
};

// Whether a user would take this matmul for the end of an attention.
bool looks_like_attention(const Graph& graph, const Node& matmul);

// The match, or the reason that there is none.
std::variant<AttentionMatch, std::string> match_attention(
    const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId matmul);

// An element of Q or K, as a constant times an element that takes less work to make.
struct Unscaled {
  Element element;
  double scale = 1;
};

// Looks through views, constant factors and, if asked, casts from 16 bits to f32.
Unscaled without_scale(const Graph& graph, Element element, bool through_casts);

}  // namespace tinyfuse
