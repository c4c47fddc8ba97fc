// Groups nodes into fused kernels, in one walk from the inputs to the outputs.
//
// A matmul, an attention or a reduction starts a group. A pointwise node joins the last group that
// it depends on, if that kernel has all the node's operands available at one point; then it is part
// of an epilogue, or of the work around a reduction. Otherwise it stays "loose": inlined into each
// kernel that reads it, unless it must be stored or costs too much: then it starts a map group.
//
// Kernels and loose values are bounded in size. So are NVRTC's time for each kernel, which grows
// far faster than the kernel does, and the depth of whatever follows loose nodes back.
#include "passes/fusion/fuse.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "passes/fusion/least_traffic.h"
#include "passes/fusion/leave_to_readers.h"
#include "passes/fusion/pair_rows.h"
#include "passes/fusion/prologues.h"
#include "passes/fusion/reduce_in_tiles.h"
#include "passes/graph/queries.h"

namespace tinyfuse {
namespace {

using Kind = Group::Kind;

// The most instructions an element that a loose node may cost, by how often it is recomputed.
constexpr int kCostIfReadOnce = 256;
constexpr int kCostIfReadAgain = 48;
constexpr int kCostInMatmul = 12;

// Limits on code size, as size_of_code counts it.
constexpr int kLargestLoose = 512;
constexpr int kLargestRepeated = 96;  // of a loose node that is broadcast, so not a sine
constexpr int kLargestKernel = 1024;
constexpr int kLargestEpilogue = 512;  // it is unrolled for each sum that a thread holds

// A node's code size, in roughly instructions, whether or not they run. No node counts as free.
int size_of_code(const Node& node) {
  if (node.op == Op::reduce) return 96;  // each pass over a row repeats the work before it
  if (node.op == Op::concat) return 8 * static_cast<int>(node.inputs.size());
  if (is_pointwise(node, Pointwise::sin) || is_pointwise(node, Pointwise::cos))
    return 110;  // with a slow path for large angles
  return 2 + (node.op == Op::pointwise ? info_of(node.function).cost : 0);
}

// Whether a node reads its operands at the position that it is computed for.
bool is_aligned(const Node& node) { return is_elementwise(node) || is_write(node); }

// The inputs that an attention reads for each pair of a query and a key.
std::vector<NodeId> by_pair(const Node& node) {
  if (!is_attention(node)) return {};
  if (node.inputs.size() <= backward::kSlopes) return {node.inputs[backward::kLogits]};
  return {node.inputs[backward::kLogits], node.inputs[backward::kSlopes]};
}

class Fuser {
 public:
  Fuser(const TemplateChoices& choices, const FusionOptions& options)
      : choices_(choices),
        graph_(choices.graph),
        enabled_(options.joins),
        recomputes_(options.recomputes),
        users_(users_of(graph_)),
        latest_(graph_.size(), kNoGroup),
        cost_(graph_.size(), 1),
        size_(graph_.size(), 1),
        counted_in_(graph_.size(), kNoGroup),
        in_attention_(graph_.size()),
        for_scores_(graph_.size()),
        from_scores_(graph_.size()) {
    fusion_.group_of.assign(graph_.size(), kNoGroup);
    fusion_.placements.resize(graph_.size());
  }

  Fusion run() {
    mark_attention_work();
    for (NodeId id = 0; id < graph_.size(); ++id) visit(id);
    if (!enabled_) return std::move(fusion_);
    if (recomputes_) leave_to_readers(choices_, latest_, fusion_);
    if (recomputes_) cut_for_least_traffic(choices_, fusion_);
    if (recomputes_) take_prologues(choices_, fusion_);
    reduce_in_tiles(choices_, fusion_);
    pair_rows(graph_, fusion_, kLargestKernel);
    return std::move(fusion_);
  }

 private:
  int group_of(NodeId id) const { return fusion_.group_of[id]; }
  int last_group() const { return static_cast<int>(fusion_.groups.size()) - 1; }

  // The shape that a node is computed over.
  const Shape& extent_of(const Node& node) const {
    return is_write(node) ? graph_[node.inputs[1]].shape() : node.shape();
  }

  // Work on [queries, keys] that only an attention needs is not stored.
  void mark_attention_work() {
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      const auto is_inside = [&](NodeId user) {
        if (is_attention(graph_[user])) return std::ranges::count(by_pair(graph_[user]), id) > 0;
        return in_attention_[user] && graph_[user].op != Op::scores &&
               graph_[user].shape() == graph_[id].shape();
      };
      const Node& node = graph_[id];
      in_attention_[id] =
          (is_elementwise(node) || node.op == Op::scores || node.op == Op::gather) &&
          !choices_.must_store[id] && std::all_of(users_[id].begin(), users_[id].end(), is_inside);
      for (const NodeId input : by_pair(node)) for_scores_[input] = true;
      if (!for_scores_[id] || !(is_elementwise(node) || node.op == Op::view)) continue;
      for (const NodeId input : node.inputs) for_scores_[input] = true;
    }
  }

  // Whether its readers would do much work on values that are in memory anyway: the sines of a
  // kernel's angles, which every head of Q and K reads, or a bias that each score would gather.
  bool is_better_stored(NodeId id) const {
    const Node& node = graph_[id];
    if (node.op == Op::gather && for_scores_[id] && !in_attention_[id]) {
      const NodeId positions = behind_views(graph_, node.inputs[1]);
      const Op op = graph_[positions].op;
      return op == Op::input || op == Op::weight || group_of(positions) != kNoGroup;
    }
    if (size_[id] <= kLargestRepeated || for_scores_[id] || latest_[id] == kNoGroup) return false;
    size_t readers = 0;
    for (const NodeId user : users_[id])
      readers += repeats_elements(graph_, graph_[user]) ? users_[user].size() : 0;
    return readers > 1;
  }

  int affordable_cost(NodeId id) const {
    int cost = std::set(users_[id].begin(), users_[id].end()).size() > 1 ? kCostIfReadAgain
                                                                         : kCostIfReadOnce;
    for (const NodeId user : users_[id]) {
      const Node& node = graph_[user];
      if (node.op == Op::view) cost = std::min(cost, affordable_cost(user));
      if (node.op == Op::gather || repeats_elements(graph_, node))
        cost = std::min(cost, kCostIfReadAgain);
      if (node.op == Op::matmul) cost = kCostInMatmul;
    }
    return recomputes_ || cost == kCostIfReadOnce ? cost : 0;
  }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (is_leaf(node)) return;
    cost_[id] = node.op == Op::pointwise ? info_of(node.function).cost
                : node.op == Op::gather  ? 4
                                         : 0;
    size_[id] = size_of_code(node);
    from_scores_[id] = node.op == Op::scores;
    for (const NodeId input : std::set(node.inputs.begin(), node.inputs.end())) {
      latest_[id] = std::max(latest_[id], latest_[input]);
      cost_[id] = std::min(cost_[id] + cost_[input], 2 * kCostIfReadOnce);
      size_[id] = std::min(size_[id] + size_[input], 2 * kLargestKernel);
      from_scores_[id] = from_scores_[id] || (from_scores_[input] && in_attention_[input]);
    }
    if (in_attention_[id] && (from_scores_[id] || size_[id] <= kLargestKernel)) return;
    if (node.op == Op::matmul || is_attention(node) || node.op == Op::scan)
      return visit_product(id);
    if (choices_.alone.contains(id))
      return join(id, start(id, Kind::alone, extent_of(node)), {identity_index(extent_of(node))});
    if (node.op == Op::reduce) return visit_reduction(id);
    const bool computes = is_elementwise(node) || node.op == Op::gather || node.op == Op::concat;
    const bool needs_place =
        choices_.must_store[id] ||
        (computes && (!enabled_ || size_[id] > kLargestLoose || cost_[id] > affordable_cost(id) ||
                      is_better_stored(id)));
    if (!needs_place && !is_elementwise(node)) return;
    if (enabled_ && try_join(id, latest_[id])) return;
    if (!needs_place) return;
    if (enabled_ && (try_join_row(id, latest_[id]) || try_join(id, last_group()))) return;
    join(id, start(id, Kind::map, extent_of(node)), {identity_index(extent_of(node))});
  }

  void visit_product(NodeId id) {
    Shape domain = graph_[id].shape();
    if (!graph_[id].paired)
      return join(id, start(id, Kind::product, domain), {identity_index(domain)});
    domain.back() = floor_div(domain.back(), 2);
    domain.emplace_back(2);
    Index index = identity_index(domain);
    index.end()[-2] = 2 * index.end()[-2] + index.back();
    index.pop_back();
    join(id, start(id, Kind::product, domain), {index});
    fusion_.groups.back().paired = true;
  }

  void visit_reduction(NodeId id) {
    const Node& node = graph_[id];
    const NodeId operand = node.inputs[0];
    const Shape& domain = graph_[operand].shape();
    Index index = identity_index(domain);
    const auto can_host = [&](int candidate) {
      if (!enabled_ || candidate == kNoGroup) return false;
      const Group& group = fusion_.groups[candidate];
      const bool same_rows =
          group.kind == Kind::map || (group.kind == Kind::rows && group.axis == node.axis);
      return same_rows && group.domain == domain && has_in_hand(candidate, operand, {index}) &&
             reserve_capacity(candidate, id);
    };
    // The last group may be the merge of a split reduction, whose parts have the same rows as
    // these.
    const int before = last_group() - 1;
    const bool follows_merge = before >= 0 && fusion_.groups[before].kind == Kind::rows &&
                               fusion_.groups.back().kind == Kind::rows &&
                               group_of(graph_[fusion_.groups.back().starter].inputs[0]) == before;
    const int group = can_host(latest_[id])               ? latest_[id]
                      : can_host(last_group())            ? last_group()
                      : follows_merge && can_host(before) ? before
                                                          : start(id, Kind::rows, domain);
    fusion_.groups[group].kind = Kind::rows;
    fusion_.groups[group].axis = node.axis;
    for (const NodeId loose : computed_first_by(id)) join(loose, group, {index});
    index.erase(index.begin() + node.axis);
    join(id, group, {index});
  }

  // The loose work that a reduction's kernel is the first to compute, and that later kernels can
  // load instead: its operand, and behind that a value of several terms, such as the residual
  // before an RMS norm. Left loose, that one would gain terms with each layer.
  std::set<NodeId> computed_first_by(NodeId reduction) const {
    const auto is_loose = [&](NodeId id) {
      return group_of(id) == kNoGroup && is_elementwise(graph_[id]);
    };
    const NodeId operand = graph_[reduction].inputs[0];
    if (!is_loose(operand) || users_[operand].front() != reduction) return {};
    std::set<NodeId> found = {operand};
    for (const NodeId input : graph_[operand].inputs) {
      const auto is_served = [&](NodeId user) { return user == operand || user > reduction; };
      const auto is_term = [&](NodeId term) { return graph_[term].op != Op::constant; };
      if (is_loose(input) && std::ranges::count_if(graph_[input].inputs, is_term) > 1 &&
          std::ranges::all_of(users_[input], is_served))
        found.insert(input);
    }
    return found;
  }

  int start(NodeId starter, Kind kind, const Shape& domain) {
    fusion_.groups.push_back({.kind = kind, .domain = domain, .starter = starter});
    if (kind != Kind::product) reserve_capacity(last_group(), starter);
    return last_group();
  }

  // The code that a group does not have yet, of a node and of the loose nodes that it reads.
  int count_code(int group, NodeId id) {
    if (is_leaf(graph_[id]) || group_of(id) != kNoGroup) return 1;
    if (std::exchange(counted_in_[id], group) == group) return 0;
    int size = size_of_code(graph_[id]);
    for (const NodeId input : graph_[id].inputs) size += count_code(group, input);
    return size;
  }

  // Charges a node's code to a group's size limit. A group that refuses one node takes no more.
  bool reserve_capacity(int group, NodeId id) {
    Group& host = fusion_.groups[group];
    host.size += count_code(group, id);
    host.is_full = host.size > (host.kind == Kind::product ? kLargestEpilogue : kLargestKernel);
    return !host.is_full;
  }

  void join(NodeId id, int group, Placement placement) {
    fusion_.groups[group].members.push_back(id);
    fusion_.group_of[id] = latest_[id] = group;
    fusion_.placements[id] = std::move(placement);
    cost_[id] = size_[id] = 1;
  }

  // Whether a group can get this element of a node from earlier kernels or its own registers. With
  // a `budget` of instructions, it may also compute a member again for an element that it lacks.
  bool has_in_hand(int group, NodeId id, const Placement& wanted, int* budget = nullptr) const {
    if (latest_[id] < group) return true;
    const Node& node = graph_[id];
    const auto has = [&](const Element& element) {
      return has_in_hand(group, element.node, {element.index, wanted.guard}, budget);
    };
    const auto has_operands = [&] {
      return is_elementwise(node) &&
             std::ranges::all_of(std::set(node.inputs.begin(), node.inputs.end()),
                                 [&](NodeId input) {
                                   return has({input, wanted.index});
                                 });
    };
    if (group_of(id) == kNoGroup) {
      if (const auto source = source_of(graph_, {id, wanted.index})) return has(*source);
      if (node.op != Op::concat || budget == nullptr) return has_operands();
      const std::vector<Element> parts = wrapped_parts(graph_, {id, wanted.index});
      return !parts.empty() && std::ranges::all_of(parts, has);
    }
    if (group_of(id) != group || is_write(node)) return false;
    const auto is_implied = [&](const Size& condition) { return implies(wanted.guard, condition); };
    for (const Placement& held : by_side(fusion_.groups[group], fusion_.placements[id])) {
      if (held.index == wanted.index && std::ranges::all_of(held.guard, is_implied)) return true;
    }
    if (budget == nullptr) return false;
    *budget -= size_of_code(node);
    return *budget > 0 && has_operands();
  }

  // Where a group holds a member, a view of one, or two halves that it holds on its two sides.
  std::optional<Placement> placement_in(int group, NodeId id) const {
    if (group_of(id) == group) return fusion_.placements[id];
    const Node& node = graph_[id];
    if (group_of(id) != kNoGroup || (node.op != Op::view && node.op != Op::concat))
      return std::nullopt;
    const Shape& shape = graph_[node.inputs[0]].shape();
    const auto inner = placement_in(group, node.inputs[0]);
    if (!inner) return std::nullopt;
    if (node.op == Op::view) return invert_view(node, shape, *inner);

    const Group& host = fusion_.groups[group];
    std::vector<Placement> sides = by_side(host, *inner);
    if (!host.paired || sides.size() != 1 || node.shape()[node.axis] != 2 * shape[node.axis])
      return std::nullopt;
    Size& position = sides[0].index[node.axis];
    position = position + shape[node.axis] * identity_index(host.domain).back();
    return sides[0];
  }

  bool try_join(NodeId id, int group) {
    if (group == kNoGroup || fusion_.groups[group].is_full) return false;
    const Node& node = graph_[id];
    const Group& host = fusion_.groups[group];
    const bool views_log_sums = node.op == Op::view && node.inputs[0] == host.starter &&
                                graph_[host.starter].op == Op::log_sum_exp;
    if (host.kind == Kind::alone && !views_log_sums) return false;
    const std::vector<NodeId> reads = is_aligned(node) ? node.inputs : std::vector{id};
    std::vector<std::optional<Placement>> candidates;
    candidates.reserve(reads.size() + 1);
    for (const NodeId read : reads) candidates.push_back(placement_in(group, read));
    if (host.kind != Kind::product && host.domain == extent_of(node))
      candidates.emplace_back(Placement{identity_index(host.domain)});
    const auto is_served = [&](const Placement& side) {
      return std::all_of(reads.begin(), reads.end(),
                         [&](NodeId read) { return has_in_hand(group, read, side); });
    };
    for (const auto& candidate : candidates) {
      if (!candidate) continue;
      const std::vector<Placement> sides = by_side(host, *candidate);
      if (sides.empty() || !std::all_of(sides.begin(), sides.end(), is_served)) continue;
      if (!reserve_capacity(group, id)) return false;
      join(id, group, *candidate);
      return true;
    }
    return false;
  }

  // Where a group holds an operand of the pointwise work that makes a node, at all its points.
  std::optional<Placement> placement_behind(int group, NodeId id) const {
    if (latest_[id] < group) return std::nullopt;
    if (auto own = placement_in(group, id); own && tidy_guard(own->guard).empty()) return own;
    if (group_of(id) != kNoGroup || !is_aligned(graph_[id])) return std::nullopt;
    for (const NodeId input : std::set(graph_[id].inputs.begin(), graph_[id].inputs.end())) {
      if (auto found = placement_behind(group, input)) return found;
    }
    return std::nullopt;
  }

  // Joins a rows group whose members the node reads at other columns than a thread holds.
  bool try_join_row(NodeId id, int group) {
    if (!recomputes_ || group == kNoGroup || !is_aligned(graph_[id])) return false;
    Group& host = fusion_.groups[group];
    if (host.kind != Kind::rows || host.is_full) return false;
    const std::optional<Placement> place = placement_behind(group, id);
    int budget = kCostIfReadOnce;
    const auto has = [&](NodeId input) { return has_in_hand(group, input, *place, &budget); };
    if (!place || !std::ranges::all_of(graph_[id].inputs, has)) return false;
    host.size += kCostIfReadOnce - budget;
    if (!reserve_capacity(group, id)) return false;
    host.recomputes_members = true;
    join(id, group, {place->index});
    return true;
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  bool enabled_;
  bool recomputes_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<int> latest_;      // the last group that a node is in or needs
  std::vector<int> cost_;        // of reading one element
  std::vector<int> size_;        // of the code for that
  std::vector<int> counted_in_;  // the last group whose size includes a loose node
  std::vector<bool> in_attention_;
  std::vector<bool> for_scores_;   // an attention reads it for each score
  std::vector<bool> from_scores_;  // so it cannot be anywhere else
  Fusion fusion_;
};

}  // namespace

std::vector<Placement> by_side(const Group& group, const Placement& placement) {
  if (!group.paired) return {{placement.index, tidy_guard(placement.guard)}};
  std::vector<Placement> sides;
  for (const int side : {0, 1}) {
    const Substitution on_side{{axis_name(static_cast<int>(group.domain.size()) - 1), side}};
    Placement held{substitute(placement.index, on_side),
                   tidy_guard(substitute(placement.guard, on_side))};
    if (std::none_of(held.guard.begin(), held.guard.end(),
                     [](const Size& condition) { return provably_le(condition, -1); }))
      sides.push_back(std::move(held));
  }
  return sides;
}

std::set<NodeId> readers_of(const Fusion& fusion, const std::vector<std::vector<NodeId>>& users,
                            NodeId node) {
  std::set<NodeId> readers;
  std::set<NodeId> seen;
  for (std::vector<NodeId> pending = users[node]; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (fusion.group_of[id] != kNoGroup) {
      readers.insert(id);
    } else if (seen.insert(id).second) {
      pending.insert(pending.end(), users[id].begin(), users[id].end());
    }
  }
  return readers;
}

std::vector<Element> wrapped_parts(const Graph& graph, const Element& element) {
  const Node& concat = graph[element.node];
  std::vector<Element> parts;
  Size position = element.index[concat.axis];
  for (const NodeId part : concat.inputs) {
    const Size& extent = graph[part].shape()[concat.axis];
    if (!provably_le(1, extent)) return {};
    parts.push_back({part, element.index});
    parts.back().index[concat.axis] = mod(position, extent);
    position = position - extent;
  }
  return parts;
}

Fusion fuse(const TemplateChoices& choices, const FusionOptions& options) {
  return Fuser(choices, options).run();
}

std::string to_string(const TemplateChoices& choices, const Fusion& fusion) {
  constexpr std::array<std::string_view, 4> kKinds = {"map", "rows", "product", "map"};
  std::string text =
      to_string(choices.graph) + "# A node in no group is computed by each that reads it.\n";
  for (size_t i = 0; i < fusion.groups.size(); ++i) {
    const Group& group = fusion.groups[i];
    if (group.members.empty()) continue;
    text += fmt::format("group {} = {} over {}: %{}", i, kKinds[static_cast<int>(group.kind)],
                        to_string(group.domain), fmt::join(group.members, ", %"));
    if (group.prologue >= 0) text += fmt::format(", with group {} before it", group.prologue);
    if (group.key_prologue >= 0)
      text += fmt::format(", with group {} for its key", group.key_prologue);
    if (group.second >= 0) text += fmt::format(", with group {} beside it", group.second);
    for (const int after : group.epilogues) text += fmt::format(", with group {} after it", after);
    text += "\n";
  }
  return text;
}

}  // namespace tinyfuse
