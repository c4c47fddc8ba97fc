// Pointwise work joins the first kernel that can hold it, and what later kernels need of it is then
// stored. A matmul that feeds the gradient of a norm would so store three tensors of f32, where its
// own 16 bits would do. This tries each point from which on the cheap members of a group are left
// to their readers, and counts the bytes.
#include "passes/fusion/least_traffic.h"

#include <algorithm>
#include <optional>

namespace tinyfuse {
namespace {

class TrafficCutter {
 public:
  TrafficCutter(const TemplateChoices& choices, Fusion& fusion)
      : choices_(choices), graph_(choices.graph), users_(users_of(graph_)), fusion_(fusion) {}

  void cut(int group) {
    constexpr int64_t kLeastGain = 2 << 20;  // in bytes; less than that stays in L2
    constexpr size_t kMostLeft = 16;
    Group& own = fusion_.groups[group];
    if (own.kind == Group::Kind::map || own.paired || own.recomputes_members) return;
    std::vector<NodeId> cheap;  // the last first
    std::copy_if(own.members.rbegin(), own.members.rend(), std::back_inserter(cheap),
                 [&](NodeId id) { return is_cheap(id); });
    cheap.resize(std::min(cheap.size(), kMostLeft));
    std::set<int> kernels;
    for (const NodeId id : cheap) {
      for (const NodeId reader : readers_of(fusion_, users_, id))
        kernels.insert(fusion_.group_of[reader]);
    }
    kernels.erase(group);
    if (kernels.empty()) return;
    for (const NodeId id : own.members) {
      for (const NodeId reader : readers_of(fusion_, users_, id))
        kernels.insert(fusion_.group_of[reader]);
    }
    kernels.insert(group);

    left_.clear();
    std::set<NodeId> best;
    int64_t least = traffic_of(group, kernels).value() - kLeastGain;
    for (const NodeId id : cheap) {
      left_.insert(id);
      const std::optional<int64_t> bytes = traffic_of(group, kernels);
      if (!bytes || *bytes >= least) continue;
      least = *bytes;
      best = left_;
    }
    for (const NodeId id : best) {
      std::erase(own.members, id);
      fusion_.group_of[id] = kNoGroup;
    }
  }

 private:
  bool is_cheap(NodeId id) const {
    const Node& node = graph_[id];
    return !choices_.must_store[id] &&
           (node.op == Op::cast || (node.op == Op::pointwise && info_of(node.function).cost <= 2));
  }

  int64_t bytes_of(NodeId id) const {
    const TensorType& type = graph_[id].type;
    return evaluate(element_count(type.shape), choices_.typical) * size_of(type.dtype);
  }

  // Adds what a node is made from to `seen`, as far back as members and leaves.
  void follow(NodeId id, std::set<NodeId>& seen) const {
    for (const NodeId input : graph_[id].inputs) {
      if (seen.insert(input).second && !is_held(input)) follow(input, seen);
    }
  }
  bool is_held(NodeId id) const {
    return is_leaf(graph_[id]) || (fusion_.group_of[id] != kNoGroup && !left_.contains(id));
  }

  // What these kernels load, and what `group` stores for them. There is no answer if a matmul or an
  // attention would compute its operand, since it would do so many times.
  std::optional<int64_t> traffic_of(int group, const std::set<int>& kernels) const {
    int64_t bytes = 0;
    std::set<NodeId> stored;
    for (const int kernel : kernels) {
      std::set<NodeId> seen;
      for (const NodeId member : fusion_.groups[kernel].members) {
        if (!left_.contains(member)) follow(member, seen);
        const bool is_product = graph_[member].op == Op::matmul || is_attention(graph_[member]);
        if (is_product && std::ranges::any_of(left_, [&](NodeId id) { return seen.contains(id); }))
          return std::nullopt;
      }
      for (const NodeId id : seen) {
        if (!is_held(id) || fusion_.group_of[id] == kernel) continue;
        bytes += bytes_of(id);
        if (fusion_.group_of[id] == group && !choices_.must_store[id]) stored.insert(id);
      }
    }
    for (const NodeId id : stored) bytes += bytes_of(id);
    return bytes;
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  std::vector<std::vector<NodeId>> users_;
  Fusion& fusion_;
  std::set<NodeId> left_;  // the members that are supposed loose
};

}  // namespace

void cut_for_least_traffic(const TemplateChoices& choices, Fusion& fusion) {
  TrafficCutter cutter(choices, fusion);
  for (auto group = static_cast<int>(fusion.groups.size()) - 1; group >= 0; --group)
    cutter.cut(group);
}

}  // namespace tinyfuse
