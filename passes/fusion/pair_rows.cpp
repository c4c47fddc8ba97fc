// Pairs independent rows groups of different shapes, such as the norms of Q and K with grouped
// heads. Some of the kernel's blocks run the first, and the rest the second.
#include "passes/fusion/pair_rows.h"

#include <algorithm>

namespace tinyfuse {

void pair_rows(const Graph& graph, Fusion& fusion, int largest) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  // Rows that run across memory need a template of their own.
  const auto runs_across = [&](NodeId id) {
    return graph[id].op == Op::reduce &&
           contiguous_axis(graph, graph[id].inputs[0]) != graph[id].axis;
  };
  const auto is_free = [&](const Group& group) {
    return group.kind == Group::Kind::rows && group.axis + 1 == group.domain.size() &&
           !group.is_prologue && !group.is_epilogue && !group.is_second &&
           std::ranges::none_of(group.members, runs_across);
  };
  for (int next = 1; next < fusion.groups.size(); ++next) {
    Group& first = fusion.groups[next - 1];
    Group& second = fusion.groups[next];
    const auto feeds_second = [&](NodeId member) {
      return std::ranges::any_of(readers_of(fusion, users, member),
                                 [&](NodeId reader) { return fusion.group_of[reader] == next; });
    };
    if (!is_free(first) || !is_free(second) || first.size + second.size > largest ||
        std::ranges::any_of(first.members, feeds_second))
      continue;
    first.second = next;
    second.is_second = true;
  }
}

}  // namespace tinyfuse
