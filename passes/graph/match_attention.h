// Decides whether a matmul is the second of an attention, and names that attention's parts.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "passes/graph/pair_walker.h"

namespace tinyfuse {

struct AttentionMatch : Logits {
  // Which weights the graph sets to zero after the softmax.
  enum class Guard { none, masked_rows, nan };

  NodeId matmul;
  NodeId result;  // that matmul, or the division after it if the softmax was left unnormalised
  Guard guard = Guard::none;
  // A later node that is each row's log-sum-exp, and the row that each of its elements is of.
  std::optional<Element> log_sums;
};

// Whether a user would take this matmul for the end of an attention.
bool looks_like_attention(const Graph& graph, const Node& matmul);

// The match, or the reason that there is none.
std::variant<AttentionMatch, std::string> match_attention(
    const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId matmul,
    bool allows_log_sums);

// An element of Q or K, as a constant times an element that takes less work to make.
struct Unscaled {
  Element element;
  double scale = 1;
};

// Looks through views, constant factors and, if asked, casts from 16 bits to f32.
Unscaled without_scale(const Graph& graph, Element element, bool through_casts);

}  // namespace tinyfuse
