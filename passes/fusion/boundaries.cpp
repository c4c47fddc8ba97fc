// Words the reasons why fuse.cpp refuses a node. The node that starts a group has tried to join the
// last group that it reads, so each sentence is about that group.
#include "passes/fusion/boundaries.h"

#include <fmt/format.h>

#include "passes/graph/queries.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

constexpr const char* kDisabled = "Fusion is disabled, so each op has a kernel.";

class Boundary {
 public:
  Boundary(const TemplateChoices& choices, const Fusion& fusion, int group,
           const FusionOptions& options)
      : choices_(choices),
        graph_(choices.graph),
        fusion_(fusion),
        options_(options),
        group_(fusion.groups[group]),
        starter_(graph_[group_.starter]) {
    for (const NodeId input : starter_.inputs) find_source(input, group);
  }

  std::string explain() const {
    if (starter_.op == Op::matmul || is_attention(starter_)) return of_product();
    if (starter_.op == Op::scan) return "A running sum always starts a kernel.";
    if (group_.kind == Group::Kind::alone) {
      return starter_.op == Op::scatter ? "A scatter waits until its whole table is in memory."
                                        : "A copy that may be left out has a kernel to itself.";
    }
    if (!options_.joins) return kDisabled;
    if (source_ >= 0 && maker().is_full) {
      return fmt::format("The kernel that makes {} is full: a longer one would be slow to compile.",
                         source_name());
    }
    return starter_.op == Op::reduce ? of_reduction() : of_map();
  }

 private:
  // Finds the value of the latest other group that a node is made from.
  void find_source(NodeId id, int own) {
    if (!seen_.insert(id).second) return;
    const int group = fusion_.group_of[id];
    const bool is_inside = group == own || group == group_.prologue || group == group_.key_prologue;
    if (group == kNoGroup || is_inside) {
      for (const NodeId input : graph_[id].inputs) find_source(input, own);
    } else if (source_ < 0 || group > fusion_.group_of[source_]) {
      source_ = id;
    }
  }

  const Group& maker() const { return fusion_.groups[fusion_.group_of[source_]]; }
  bool comes_from_product() const {
    return maker().kind == Group::Kind::product || maker().is_epilogue;
  }
  // Such as `the matmul "mlp.up"`.
  std::string product_name() const {
    const int group = fusion_.group_of[source_];
    int host = group;
    while (maker().is_epilogue && std::ranges::count(fusion_.groups[host].epilogues, group) == 0)
      --host;
    const Node& node = graph_[fusion_.groups[host].starter];
    return fmt::format("the {} {}", node.op == Op::scan ? "running sum" : name_of(node.op),
                       quoted(node));
  }
  // An earlier kernel may have begun the starter's own op, such as a norm's squares. Then this
  // names the op's operand, since a node cannot be the reason for itself.
  std::string source_name() const {
    NodeId id = source_;
    while (graph_[id].name == starter_.name && !graph_[id].inputs.empty())
      id = behind_views(graph_, graph_[id].inputs[0]);
    return quoted(graph_[id]);
  }
  static std::string quoted(const Node& node) { return "\"" + without_layer(node.name) + "\""; }

  std::string of_product() const {
    if (source_ < 0) return "A matmul or an attention always starts a kernel.";
    const std::string value = source_name();
    if (starter_.op == Op::attention && group_.prologue >= 0)
      return fmt::format("Each block makes its query and key from a whole head of {}.", value);
    if (is_attention(starter_)) {
      return fmt::format(
          "An attention reads its operands from memory as it walks the keys, so {} is stored "
          "first.",
          value);
    }
    if (comes_from_product()) {
      return fmt::format("It sums along a whole axis of {}, which {} makes a tile at a time.",
                         value, product_name());
    }
    const Template& chosen = *choices_.templates.at(group_.starter);
    if (chosen.operand_alignment > 0) {
      return fmt::format(
          "Tensor cores take their tiles straight from memory, so {} is stored first.", value);
    }
    if (!options_.joins) return kDisabled;
    if (chosen.takes_prologue && maker().also_stored >= 0) {
      return fmt::format("Each block would make {} for itself, but {} is needed elsewhere too.",
                         value, quoted(graph_[maker().also_stored]));
    }
    if (choices_.must_store[source_])
      return fmt::format("{} must be stored anyway, so this reads it from memory.", value);
    return fmt::format("{} is computed once and stored, not again for each tile that reads it.",
                       value);
  }

  std::string of_reduction() const {
    const std::string own = fmt::format("{} along axis {}", to_string(group_.domain), group_.axis);
    if (source_ < 0)
      return fmt::format("It reduces {}, and needs nothing from an earlier kernel.", own);
    const std::string value = source_name();
    if (comes_from_product()) {
      return fmt::format(
          "It needs {} for a reduction along a whole axis, but {} ends a few columns at a time.",
          value, product_name());
    }
    if (maker().domain != group_.domain) {
      return fmt::format("It reduces {}, but the kernel that makes {} runs over {}.", own, value,
                         to_string(maker().domain));
    }
    if (maker().kind == Group::Kind::rows && maker().axis != group_.axis) {
      return fmt::format("It reduces axis {}, but the kernel that makes {} reduces axis {}.",
                         group_.axis, value, maker().axis);
    }
    return fmt::format("It reads {} at other places than the threads that make it hold.", value);
  }

  std::string of_map() const {
    const char* need = is_output(graph_, group_.starter)     ? "is an output"
                       : starter_.op == Op::cache_write      ? "goes to the cache"
                       : choices_.must_store[group_.starter] ? "must be in memory for its reader"
                       : !options_.recomputes ? "is stored, not computed in its readers"
                                              : "costs too much to compute in its readers";
    if (source_ >= 0 && maker().kind == Group::Kind::alone)
      return fmt::format("{} {}, and waits for a whole scatter.", quoted(starter_), need);
    if (source_ < 0)
      return fmt::format("{} {}, and needs nothing from an earlier kernel.", quoted(starter_),
                         need);
    return fmt::format("{} {}, and reads {} at other places than the threads that make it hold.",
                       quoted(starter_), need, source_name());
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  const Fusion& fusion_;
  const FusionOptions& options_;
  const Group& group_;
  const Node& starter_;
  std::set<NodeId> seen_;
  NodeId source_ = -1;
};

}  // namespace

std::string explain_boundary(const TemplateChoices& choices, const Fusion& fusion, int group,
                             const FusionOptions& options) {
  return Boundary(choices, fusion, group, options).explain();
}

}  // namespace tinyfuse
