// Fusion is greedy. After a 16-bit matmul it takes a cast to f32 and the first steps of rotary
// positions, say, though it cannot finish them, and must then store each. This gives them back.
#include "passes/fusion/store_narrow.h"

#include <algorithm>

namespace tinyfuse {
namespace {

// The group's members that are made from `first`, if all are cheap and none must be stored.
std::set<NodeId> cheap_work_after(const TemplateChoices& choices, const Fusion& fusion,
                                  const std::vector<std::vector<NodeId>>& users, NodeId first) {
  constexpr int kMostCost = 12;
  std::set<NodeId> work;
  int cost = 0;
  for (std::vector<NodeId> pending{first}; !pending.empty();) {
    const NodeId last = pending.back();
    pending.pop_back();
    for (const NodeId id : readers_of(fusion, users, last)) {
      if (fusion.group_of[id] != fusion.group_of[first] || !work.insert(id).second) continue;
      const Node& node = choices.graph[id];
      cost += node.op == Op::pointwise ? info_of(node.function).cost : 0;
      if (!is_elementwise(node) || choices.must_store[id] || cost > kMostCost) return {};
      pending.push_back(id);
    }
  }
  return work;
}

}  // namespace

void store_narrow_values(const TemplateChoices& choices, Fusion& fusion) {
  const Graph& graph = choices.graph;
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  for (Group& group : fusion.groups) {
    if (group.kind != Group::Kind::product || group.paired) continue;
    const auto is_stored = [&](NodeId id) {
      return choices.must_store[id] ||
             std::ranges::any_of(readers_of(fusion, users, id), [&](NodeId reader) {
               return fusion.group_of[reader] != fusion.group_of[id];
             });
    };
    for (const NodeId narrow : std::vector(group.members)) {
      if (fusion.group_of[narrow] == kNoGroup || !is_half(graph[narrow].type.dtype)) continue;
      const std::set<NodeId> work = cheap_work_after(choices, fusion, users, narrow);
      const auto is_stored_wide = [&](NodeId id) {
        return size_of(graph[id].type.dtype) > 2 && is_stored(id);
      };
      // One wide result, such as a residual, would have to be stored by its reader anyway.
      if (std::ranges::count_if(work, is_stored_wide) < 2) continue;
      std::erase_if(group.members, [&](NodeId id) { return work.contains(id); });
      for (const NodeId id : work) fusion.group_of[id] = kNoGroup;
    }
  }
}

}  // namespace tinyfuse
