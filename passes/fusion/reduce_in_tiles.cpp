// Fuses the reductions just before and just after a tiled matmul into that matmul.
//
// A reduction after the matmul is a rows group whose rows are parts of the matmul's, such as the
// heads of its queries. It can run where the sums are if it needs nothing from a later kernel, and
// reads only sums that the same thread holds. Several groups may each take some of the parts.
//
// A reduction before it is a short rows group over [..., parts]. It can run in each tile if only
// the epilogue reads it, and only for its own row.
#include "passes/fusion/reduce_in_tiles.h"

#include <algorithm>
#include <bit>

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
         group.axis + 1 == group.domain.size();
}

// A warp holds a whole part. One of 256 columns would fit on Hopper, but its few large tiles and
// their spilled registers cost more than the launch that they save.
int64_t widest_part(Tier tier) { return tier == Tier::plain ? kPartColumns : 128; }

class Mover {
 public:
  Mover(const TemplateChoices& choices, Fusion& fusion,
        const std::vector<std::vector<NodeId>>& users, NodeId matmul)
      : choices_(choices),
        graph_(choices.graph),
        fusion_(fusion),
        users_(users),
        matmul_(matmul),
        product_(fusion.group_of[matmul]),
        tier_(choices.templates.at(matmul)->tier) {}

  void run() {
    Group& product = fusion_.groups[product_];
    if (product.paired) return;
    find_readers();
    if (readers_.empty()) return;
    // Pointwise work that no other kernel needs is computed as the reductions read it.
    std::vector<NodeId> members{matmul_};
    for (const NodeId id : product.members) {
      if (!outlives(id)) continue;
      if (!provably_multiple(product.domain.back(), range_of(columns_).max)) return;
      if (id != matmul_) members.push_back(id);
    }
    for (const NodeId id : product.members) fusion_.group_of[id] = kNoGroup;
    for (const NodeId id : members) fusion_.group_of[id] = product_;
    product.members = std::move(members);
    for (auto& [reader, place] : readers_) {
      product.epilogues.push_back(reader);
      fusion_.groups[reader].is_epilogue = true;
      fusion_.groups[reader].in_tiles = std::move(place);
    }
  }

 private:
  const Group& rows() const { return fusion_.groups[reader_]; }
  Index sum() const { return sum_in_part(graph_[matmul_], columns_); }

  // The groups that read a node, directly or through loose nodes.
  std::set<int> groups_reading(NodeId id) const {
    std::set<int> groups;
    for (const NodeId reader : readers_of(fusion_, users_, id))
      groups.insert(fusion_.group_of[reader]);
    return groups;
  }

  void find_readers() {
    std::set<int> candidates;
    for (const NodeId id : fusion_.groups[product_].members) candidates.merge(groups_reading(id));
    for (const int group : candidates) {
      reader_ = group;
      if (!reduces_last_axis(rows()) || (!readers_.empty() && rows().domain.back() != columns_))
        continue;
      columns_ = rows().domain.back();
      const int64_t columns = columns_.constant().value_or(0);
      if (columns < kPartColumns || columns > widest_part(tier_) ||
          !std::has_single_bit<uint64_t>(columns))
        continue;
      place_ = find_place();
      if (place_ && can_run_there(place_->point)) readers_[group] = *place_;
    }
  }

  // The reader's point at each sum, if its rows are whole parts.
  std::optional<InTiles> find_place() const {
    const Shape& domain = rows().domain;
    const Shape& result = graph_[matmul_].shape();
    const std::optional<NodeId> view = view_read();
    if (auto place = view ? inverse_of(*view) : std::nullopt) return place;
    // Or it takes all parts in order, and then the last may be ragged.
    if (domain.size() < 3 || domain.end()[-2] != ceil_div(result.back(), columns_) ||
        element_count(leading(domain, 2)) != element_count(leading(result, 1)))
      return std::nullopt;
    Index at = row_of(leading(domain, 2));
    at.push_back(Size::index(variable::kPart, domain.end()[-2]));
    at.push_back(Size::index(variable::kColumn, columns_));
    return InTiles{at, sum()};
  }

  // The view of the matmul's result, or of work on it, from which the first reduction's terms come.
  std::optional<NodeId> view_read() const {
    const auto first = std::ranges::find_if(rows().members,
                                            [&](NodeId id) { return graph_[id].op == Op::reduce; });
    for (const NodeId id : chain_of(graph_, graph_[*first].inputs[0])) {
      if (graph_[id].op == Op::view && fusion_.group_of[graph_[id].inputs[0]] == product_)
        return id;
    }
    return std::nullopt;
  }

  std::optional<InTiles> inverse_of(NodeId view) const {
    const NodeId source = graph_[view].inputs[0];
    const auto place =
        invert_view(graph_[view], graph_[source].shape(), fusion_.placements[source]);
    const auto parts = floor_div(graph_[matmul_].shape().back(), columns_).constant();
    if (!place || !parts || *parts * columns_ != graph_[matmul_].shape().back())
      return std::nullopt;
    InTiles at{.sum = sum(), .guard = by_part(apply_map(place->guard, sum()), columns_)};
    // A whole warp reduces, so all its rows must take the same parts.
    if (depends_on(at.guard, variable::kColumn) || depends_on(at.guard, variable::kRow))
      return std::nullopt;
    // A view of a lone part, as of one KV head, has no axis for parts.
    const Size part = Size::index(variable::kPart, *parts);
    const Index start = apply_map(graph_[view].map, Index(graph_[view].type.rank()));
    const auto first = floor_div(flatten(start, graph_[source].shape()), columns_).constant();
    if (first && implies(at.guard, part - *first) && implies(at.guard, *first - part))
      at.sum = substitute(sum(), {{variable::kPart, *first}});
    at.point = apply_map(place->index, at.sum);
    if (at.point.back() != Size::index(variable::kColumn, columns_) ||
        depends_on(leading(at.point, 1), variable::kColumn))
      return std::nullopt;
    return at;
  }

  // Whether a member of the product must be stored for the rest of the program.
  bool outlives(NodeId id) const {
    return choices_.must_store[id] || std::ranges::any_of(groups_reading(id), [&](int group) {
             return group != product_ && !readers_.contains(group);
           });
  }

  bool can_run_there(const Index& at) {
    visited_.clear();
    return std::ranges::all_of(rows().members, [&](NodeId id) {
      const Index index = apply_map(fusion_.placements[id].index, at);
      return has_operands(id, graph_[id].op == Op::reduce ? at : index);
    });
  }

  bool has_operands(NodeId id, Index index) {
    const Node& node = graph_[id];
    if (const auto source = source_of(graph_, {id, index})) return has(source->node, source->index);
    if (node.op == Op::concat && rows().recomputes_members) {
      const std::vector<Element> parts = wrapped_parts(graph_, {id, index});
      return !parts.empty() && std::ranges::all_of(parts, [&](const Element& part) {
        return has(part.node, part.index);
      });
    }
    for (const NodeId input : node.inputs) {
      // A gather may read its table anywhere.
      const bool is_table = node.op == Op::gather && input == node.inputs[0];
      if (is_table ? !is_ready(input) : !has(input, index)) return false;
      if (node.op == Op::concat)
        index[node.axis] = index[node.axis] - graph_[input].shape()[node.axis];
    }
    return true;
  }

  bool is_in_memory(NodeId id) const {
    const int group = fusion_.group_of[id];
    return is_leaf(graph_[id]) || (group != kNoGroup && group < product_);
  }

  // Whether all of a node can be had before the product runs.
  bool is_ready(NodeId id) const {
    const Node& node = graph_[behind_views(graph_, id)];
    return is_in_memory(behind_views(graph_, id)) || node.inputs.empty();
  }

  // On tensor cores, a thread also holds the sums at multiples of 32 columns from its own.
  bool holds_sum(const Index& index) const {
    constexpr int kApart = 32;
    const Index& own = place_.value().sum;
    if (index == own) return true;
    if (tier_ == Tier::plain || !rows().recomputes_members || leading(index, 1) != leading(own, 1))
      return false;
    const int64_t columns = range_of(columns_).max;
    const auto offset_at = [&](int64_t column) {
      return substitute(index.back() - own.back(), {{variable::kColumn, column}}).constant();
    };
    for (int64_t column = 0; column < columns; ++column) {
      // All threads of a team run the same code, so a run of 32 columns must move as one.
      const std::optional<int64_t> further = offset_at(column);
      if (!further || further != offset_at(column / kApart * kApart) || *further % kApart != 0 ||
          column + *further < 0 || column + *further >= columns)
        return false;
    }
    return true;
  }

  bool has(NodeId id, const Index& index) {
    const int group = fusion_.group_of[id];
    if (id == matmul_) return holds_sum(index);
    if (is_in_memory(id) || !visited_.emplace(id, index).second) return true;
    if (group == reader_)
      return !rows().recomputes_members || !is_elementwise(graph_[id]) || has_operands(id, index);
    // Of the product's own members, only pointwise ones are computed again for other columns.
    return (group == kNoGroup || (group == product_ && !is_write(graph_[id]) &&
                                  (is_elementwise(graph_[id]) || !rows().recomputes_members))) &&
           has_operands(id, index);
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  Fusion& fusion_;
  const std::vector<std::vector<NodeId>>& users_;
  NodeId matmul_;
  int product_;
  Tier tier_;
  std::map<int, InTiles> readers_;
  Size columns_;                  // of a part
  int reader_ = kNoGroup;         // that is being tried
  std::optional<InTiles> place_;  // and where
  std::set<std::pair<NodeId, Index>> visited_;
};

class RowValues {
 public:
  RowValues(const TemplateChoices& choices, Fusion& fusion,
            const std::vector<std::vector<NodeId>>& users, NodeId matmul)
      : choices_(choices), graph_(choices.graph), fusion_(fusion), users_(users), matmul_(matmul) {}

  void run() {
    Group& product = fusion_.groups[fusion_.group_of[matmul_]];
    if (graph_[graph_[matmul_].inputs[1]].type.rank() != 2) return;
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
    return reduces_last_axis(group) && !group.recomputes_members &&
           leading(group.domain, 1) == leading(shape(), 1) &&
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

Index sum_in_part(const Node& matmul, const Size& part_columns) {
  const Size part = Size::index(variable::kPart, ceil_div(matmul.shape().back(), part_columns));
  Index at = row_of(leading(matmul.shape(), 1));
  at.push_back(part * part_columns + Size::index(variable::kColumn, part_columns));
  return at;
}

std::vector<Size> by_part(std::vector<Size> guard, const Size& part_columns) {
  for (Size& condition : guard) {
    const Size coarse = floor_div(condition, part_columns);
    if (depends_on(condition, variable::kColumn) && !depends_on(coarse, variable::kColumn))
      condition = coarse;
  }
  return guard;
}

void reduce_in_tiles(const TemplateChoices& choices, Fusion& fusion) {
  const std::vector<std::vector<NodeId>> users = users_of(choices.graph);
  for (const auto& [id, chosen] : choices.templates) {
    if (choices.graph[id].op != Op::matmul || chosen->takes_prologue) continue;
    if (chosen->tier != Tier::plain) RowValues(choices, fusion, users, id).run();
    Mover(choices, fusion, users, id).run();
  }
}

}  // namespace tinyfuse
