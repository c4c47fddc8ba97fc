// Builds a trie from sorted spellings, a level at a time.
#include "text/tokenizer/token_trie.h"

#include <algorithm>
#include <queue>

namespace tinyfuse {

TokenTrie::TokenTrie(std::vector<Entry> entries) : labels_(1, '\0') {
  std::ranges::stable_sort(entries, {}, &Entry::first);
  struct Group {  // The entries below a node, which agree in their first `depth` bytes.
    size_t start;
    size_t end;
    size_t depth;
  };
  std::queue<Group> groups;
  for (groups.push({0, entries.size(), 0}); !groups.empty(); groups.pop()) {
    auto [at, end, depth] = groups.front();
    nodes_.push_back({static_cast<Node>(labels_.size()), no_token});
    while (at < end && entries[at].first.size() == depth) nodes_.back().id = entries[at++].second;
    while (at < end) {
      const size_t start = at;
      labels_ += entries[start].first[depth];
      while (at < end && entries[at].first[depth] == labels_.back()) ++at;
      groups.push({start, at, depth + 1});
    }
  }
  nodes_.push_back({static_cast<Node>(labels_.size()), no_token});
}

TokenTrie::Node TokenTrie::node_of(std::string_view start) const {
  Node node = kRoot;
  for (size_t at = 0; at < start.size() && node != kNowhere; ++at) node = child(node, start[at]);
  return node;
}

int32_t TokenTrie::id_of(std::string_view spelling) const {
  const Node node = node_of(spelling);
  return node == kNowhere ? no_token : nodes_[node].id;
}

}  // namespace tinyfuse
