// Finds tokens by their spelling, and those that start a text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tinyfuse {

constexpr int32_t no_token = -1;

class TokenTrie {
 public:
  using Entry = std::pair<std::string_view, int32_t>;  // A spelling and its id.
  using Node = uint32_t;                               // Stands for the bytes that lead to it.
  static constexpr Node kRoot = 0;
  static constexpr Node kNowhere = UINT32_MAX;

  struct Match {
    int32_t id = no_token;
    size_t length = 0;
  };

  // Of entries that are spelled alike, the last counts.
  explicit TokenTrie(std::vector<Entry> entries = {});

  Node node_of(std::string_view start) const;  // kNowhere if no token starts so
  int32_t id_of(std::string_view spelling) const;

  // Visits the tokens that are spelled as `from` and then a start of `text`, shortest first.
  template <class Visit>
  void for_each_prefix(std::string_view text, Node from, Visit visit) const {
    for (size_t length = 0; from != kNowhere && length < text.size();) {
      from = child(from, text[length++]);
      if (from != kNowhere && nodes_[from].id != no_token) visit(Match{nodes_[from].id, length});
    }
  }

  Match longest_prefix(std::string_view text, Node from = kRoot) const {
    Match longest;
    for_each_prefix(text, from, [&](Match match) { longest = match; });
    return longest;
  }

 private:
  // Nodes are in breadth-first order, so one's children end where those of the next start.
  struct Branch {
    Node first_child;
    int32_t id;
  };

  Node child(Node node, char byte) const {
    const Node first = nodes_[node].first_child;
    const size_t at =
        std::string_view(labels_.data() + first, nodes_[node + 1].first_child - first).find(byte);
    return at == std::string_view::npos ? kNowhere : first + static_cast<Node>(at);
  }

  std::vector<Branch> nodes_;
  std::string labels_;  // The byte that leads to each node.
};

}  // namespace tinyfuse
