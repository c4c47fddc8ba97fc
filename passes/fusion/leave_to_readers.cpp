// Walks the members from the last to the first, since leaving one out may free the one before it.
#include "passes/fusion/leave_to_readers.h"

#include <algorithm>

namespace tinyfuse {
namespace {

class Loosener {
 public:
  Loosener(const TemplateChoices& choices, const std::vector<int>& latest, Fusion& fusion)
      : choices_(choices),
        graph_(choices.graph),
        users_(users_of(graph_)),
        latest_(latest),
        fusion_(fusion) {}

  void run() {
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      if (!is_better_loose(id)) continue;
      std::erase(fusion_.groups[group_of(id)].members, id);
      fusion_.group_of[id] = kNoGroup;
      if (reads_weight(id)) left_affine_.insert(id);
    }
  }

 private:
  int group_of(NodeId id) const { return fusion_.group_of[id]; }

  // Whether any of the groups that compute the node's readers passes `test`.
  template <class Test>
  bool has_reader(NodeId id, Test test, NodeId except = -1) const {
    return std::any_of(users_[id].begin(), users_[id].end(), [&](NodeId user) {
      if (user == except) return false;
      const bool passes_on = graph_[user].op == Op::view || left_affine_.contains(user);
      return group_of(user) == kNoGroup && passes_on ? has_reader(user, test)
                                                     : test(group_of(user));
    });
  }

  bool reads_weight(NodeId id) const {
    return std::ranges::any_of(graph_[id].inputs, [&](NodeId input) {
      return graph_[behind_views(graph_, input)].op == Op::weight;
    });
  }

  // Whether to leave a node to its readers. Cheap work at the end of a group, such as a norm's
  // squares, would be stored beside its own input, so recomputing it moves fewer bytes.
  bool is_better_loose(NodeId id) const {
    const Node& node = graph_[id];
    const int group = group_of(id);
    if (group == kNoGroup || !is_elementwise(node) || choices_.must_store[id]) return false;
    if (is_widened(id, group, 2) && !is_read_in(group, id)) return true;
    return !has_reader(id, [&](int reader) { return reader == group || reader == kNoGroup; }) &&
           is_cheap_from_stored(id, node.type.dtype, 0);
  }

  bool is_read_in(int group, NodeId id) const {
    return std::ranges::any_of(readers_of(fusion_, users_, id),
                               [&](NodeId reader) { return group_of(reader) == group; });
  }

  // Whether a member is a few cheap steps in f32 from one 16-bit member, which is half its size.
  bool is_widened(NodeId id, int group, int steps) const {
    const Node& node = graph_[id];
    if (group_of(id) != group || node.type.dtype != DType::f32 || !is_elementwise(node) ||
        steps == 0 || (node.op == Op::pointwise && info_of(node.function).cost > 1))
      return false;
    std::set<NodeId> members;
    for (const NodeId operand : node.inputs) {
      const Node& read = graph_[operand];
      const bool is_small = read.op == Op::constant || repeats_elements(graph_, read);
      if (is_small && latest_[operand] < group) continue;
      members.insert(group_of(operand) == kNoGroup ? behind_views(graph_, operand) : operand);
    }
    if (members.size() != 1 || group_of(*members.begin()) != group) return false;
    return is_half(graph_[*members.begin()].type.dtype) ||
           is_widened(*members.begin(), group, steps - 1);
  }

  // Whether a member is cheap work on values that are stored anyway, or are narrower than `dtype`.
  // Work with a weight, such as a norm's gain and shift, may come between.
  bool is_cheap_from_stored(NodeId id, DType dtype, int steps) const {
    constexpr int kMostSteps = 2;
    const Node& node = graph_[id];
    const int group = group_of(id);
    if (!is_elementwise(node) || (node.op == Op::pointwise && info_of(node.function).cost > 2))
      return false;
    const bool is_affine = steps < kMostSteps && reads_weight(id);
    return std::ranges::all_of(node.inputs, [&](NodeId operand) {
      const NodeId input = group_of(operand) == kNoGroup ? behind_views(graph_, operand) : operand;
      const Node& source = graph_[input];
      if (source.op == Op::constant || (source.op == Op::weight && source.type.rank() == 1))
        return true;
      const auto is_elsewhere = [&](int reader) { return reader != group; };
      return group_of(input) == group &&
             (choices_.must_store[input] || size_of(source.type.dtype) < size_of(dtype) ||
              has_reader(input, is_elsewhere, id) ||
              (is_affine && is_cheap_from_stored(input, dtype, steps + 1)));
    });
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  std::vector<std::vector<NodeId>> users_;
  const std::vector<int>& latest_;
  Fusion& fusion_;
  std::set<NodeId> left_affine_;  // a gain or a shift that was left to its readers
};

}  // namespace

void leave_to_readers(const TemplateChoices& choices, const std::vector<int>& latest,
                      Fusion& fusion) {
  Loosener(choices, latest, fusion).run();
}

}  // namespace tinyfuse
