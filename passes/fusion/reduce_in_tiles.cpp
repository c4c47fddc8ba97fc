// Fuses the reductions just before and just after a tiled matmul into that matmul.
//
// A reduction after the matmul is a rows group over [..., parts, part]. It can run where the sums
// are if it reads each sum only at that sum's own place, needs nothing from a later kernel, and
// stores only what holds for a whole part.
//
// A reduction before it is a short rows group over [..., parts]. It can run in each tile if only
// the epilogue reads it, and only for its own row.
#include "passes/fusion/reduce_in_tiles.h"

#include <algorithm>

#include "ir/plan/kernel.h"
#include "passes/graph/queries.h"

namespace tinyfuse {
namespace {

Shape leading(const Shape& shape, int dropped) { return {shape.begin(), shape.end() - dropped}; }

Index row_of(const Shape& shape) {
  return unflatten(Size::index(variable::kRow, element_count(shape)), shape);
}

// Only a group that no matmul has taken yet counts.
bool reduces_last_axis(const Group& group) {
  return group.kind == Group::Kind::rows && !group.is_prologue && !group.is_epilogue &&
         !group.recomputes_members && group.axis + 1 == group.domain.size();
}

class Mover {
 public:
  Mover(const TemplateChoices& choices, Fusion& fusion,
        const std::vector<std::vector<NodeId>>& users, NodeId matmul)
      : choices_(choices),
        graph_(choices.graph),
        fusion_(fusion),
        users_(users),
        matmul_(matmul),
        product_(fusion.group_of[matmul]) {}

  void run() {
    Group& product = fusion_.groups[product_];
    if (product.paired || !find_reader() || !can_run_there()) return;
    // Pointwise work that no other kernel needs is computed as the reduction reads it.
    std::vector<NodeId> members{matmul_};
    for (const NodeId id : product.members) {
      if (!outlives(id)) continue;
      const Placement& placement = fusion_.placements[id];
      if (!placement.guard.empty() || placement.index != identity_index(product.domain) ||
          !provably_multiple(product.domain.back(), kPartColumns))
        return;
      if (id != matmul_) members.push_back(id);
    }
    for (const NodeId id : product.members) fusion_.group_of[id] = kNoGroup;
    for (const NodeId id : members) fusion_.group_of[id] = product_;
    product.members = std::move(members);
    product.epilogue = reader_;
    fusion_.groups[reader_].is_epilogue = true;
  }

 private:
  const Group& rows() const { return fusion_.groups[reader_]; }

  // The groups that read a node, directly or through loose nodes.
  std::set<int> groups_reading(NodeId id) const {
    std::set<int> groups;
    for (const NodeId reader : readers_of(fusion_, users_, id))
      groups.insert(fusion_.group_of[reader]);
    return groups;
  }

  bool find_reader() {
    for (const NodeId id : fusion_.groups[product_].members) {
      for (const int group : groups_reading(id)) {
        if (!has_parts(fusion_.groups[group])) continue;
        reader_ = group;
        return true;
      }
    }
    return false;
  }

  bool has_parts(const Group& group) const {
    const Shape& domain = group.domain;
    const Shape& result = graph_[matmul_].shape();
    if (!reduces_last_axis(group) || domain.size() < 3) return false;
    return domain.back() == kPartColumns &&
           domain.end()[-2] == ceil_div(result.back(), domain.back()) &&
           element_count(leading(domain, 2)) == element_count(leading(result, 1));
  }

  // Whether a member of the product must be stored for the rest of the program.
  bool outlives(NodeId id) const {
    return choices_.must_store[id] || std::ranges::any_of(groups_reading(id), [&](int group) {
             return group != product_ && group != reader_;
           });
  }

  bool is_read_elsewhere(NodeId id) const {
    return choices_.must_store[id] || std::ranges::any_of(users_[id], [&](NodeId user) {
             const int group = fusion_.group_of[user];
             return group == kNoGroup ? graph_[user].op != Op::view || is_read_elsewhere(user)
                                      : group != reader_;
           });
  }

  bool can_run_there() {
    const Index at = point_in_part(rows());
    return std::ranges::all_of(rows().members, [&](NodeId id) {
      const Placement& placement = fusion_.placements[id];
      const Index index = apply_map(placement.index, at);
      const bool by_column = depends_on(index, variable::kColumn);
      return placement.guard.empty() && !(by_column && is_read_elsewhere(id)) &&
             has_operands(id, graph_[id].op == Op::reduce ? at : index);
    });
  }

  bool has_operands(NodeId id, Index index) {
    const Node& node = graph_[id];
    if (node.op == Op::cache_write) return false;
    if (node.op == Op::view) return has(node.inputs[0], apply_map(node.map, index));
    for (const NodeId input : node.inputs) {
      // A gather may read its table anywhere.
      const bool is_table = node.op == Op::gather && input == node.inputs[0];
      if (is_table ? !is_in_memory(input) : !has(input, index)) return false;
      if (node.op == Op::concat)
        index[node.axis] = index[node.axis] - graph_[input].shape()[node.axis];
    }
    return true;
  }

  bool is_in_memory(NodeId id) const {
    const int group = fusion_.group_of[id];
    return is_leaf(graph_[id]) || (group != kNoGroup && group < product_);
  }

  bool has(NodeId id, const Index& index) {
    const int group = fusion_.group_of[id];
    if (id == matmul_) return index == sum_in_part(rows(), graph_[id]);
    if (is_in_memory(id) || group == reader_ || !visited_.emplace(id, index).second) return true;
    return (group == kNoGroup || group == product_) && has_operands(id, index);
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  Fusion& fusion_;
  const std::vector<std::vector<NodeId>>& users_;
  NodeId matmul_;
  int product_;
  int reader_ = kNoGroup;
  std::set<std::pair<NodeId, Index>> visited_;
};

class RowValues {
 public:
  RowValues(const TemplateChoices& choices, Fusion& fusion,
            const std::vector<std::vector<NodeId>>& users, NodeId matmul)
      : choices_(choices), graph_(choices.graph), fusion_(fusion), users_(users), matmul_(matmul) {}

  void run() {
    Group& product = fusion_.groups[fusion_.group_of[matmul_]];
    if (product.epilogue >= 0 || graph_[graph_[matmul_].inputs[1]].type.rank() != 2) return;
    // Only the group just before it is tried, which is where defer_norms puts one.
    const int source = fusion_.group_of[matmul_] - 1;
    if (source < 0 || !is_short_row(fusion_.groups[source])) return;
    product.kept = read_by_epilogue(source);
    if (product.kept.empty()) return;
    product.prologue = source;
    fusion_.groups[source].is_prologue = true;
  }

 private:
  const Shape& shape() const { return graph_[matmul_].shape(); }

  bool is_short_row(const Group& group) const {
    return reduces_last_axis(group) && leading(group.domain, 1) == leading(shape(), 1) &&
           group.domain.back().constant().value_or(kLargestSize) <= kMostParts;
  }

  // Whether only the epilogue reads the node, each element beside the sum of the same place.
  bool meets_the_sums(NodeId id) const {
    return std::ranges::all_of(users_[id], [&](NodeId user) {
      if (!is_elementwise(graph_[user])) return false;
      if (fusion_.group_of[user] == kNoGroup) return meets_the_sums(user);
      return fusion_.group_of[user] == fusion_.group_of[matmul_] &&
             fusion_.placements[user].index == fusion_.placements[matmul_].index;
    });
  }

  // The members that the epilogue reads. Empty if others read any, or it reads another row's.
  std::vector<NodeId> read_by_epilogue(int source) const {
    const auto is_inside = [&](NodeId id) { return fusion_.group_of[id] == source; };
    std::set<NodeId> kept;
    for (const NodeId id : fusion_.groups[source].members) {
      if (choices_.must_store[id]) return {};
      for (const NodeId user : users_[id]) {
        if (is_inside(user)) continue;
        const Node& view = graph_[user];
        if (view.op != Op::view || fusion_.group_of[user] != kNoGroup) return {};
        if (std::ranges::all_of(users_[user], is_inside)) continue;
        const Placement& held = fusion_.placements[id];
        if (view.type != TensorType{DType::f32, shape()} || view.map != held.index ||
            !held.guard.empty() || varies_along(view, view.type.rank() - 1) ||
            !meets_the_sums(user))
          return {};
        kept.insert(id);
      }
    }
    return {kept.begin(), kept.end()};
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  Fusion& fusion_;
  const std::vector<std::vector<NodeId>>& users_;
  NodeId matmul_;
};

}  // namespace

Index point_in_row(const Group& rows) {
  Index at = row_of(leading(rows.domain, 1));
  at.push_back(Size::index(variable::kColumn, rows.domain.back()));
  return at;
}

Index point_in_part(const Group& rows) {
  Index at = row_of(leading(rows.domain, 2));
  at.push_back(Size::index(variable::kPart, rows.domain.end()[-2]));
  at.push_back(Size::index(variable::kColumn, rows.domain.back()));
  return at;
}

Index sum_in_part(const Group& rows, const Node& matmul) {
  const Index point = point_in_part(rows);
  Index at = row_of(leading(matmul.shape(), 1));
  at.push_back(point.end()[-2] * rows.domain.back() + point.back());
  return at;
}

void reduce_in_tiles(const TemplateChoices& choices, Fusion& fusion) {
  const std::vector<std::vector<NodeId>> users = users_of(choices.graph);
  for (const auto& [id, chosen] : choices.templates) {
    if (choices.graph[id].op != Op::matmul || chosen->takes_prologue) continue;
    Mover(choices, fusion, users, id).run();
    if (chosen->tier != Tier::plain) RowValues(choices, fusion, users, id).run();
  }
}

}  // namespace tinyfuse
