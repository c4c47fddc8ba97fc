// The reduction is a rows group over [..., parts, part]. It can run where the sums are if it reads
// each sum only at that sum's own place, needs nothing from a later kernel, and stores only what
// holds for a whole part.
#include "passes/reduce_in_tiles.h"

#include <algorithm>

#include "ir/kernel.h"
#include "passes/rewrite.h"

namespace tinyfuse {
namespace {

Shape leading(const Shape& shape, int dropped) { return {shape.begin(), shape.end() - dropped}; }

Index row_of(const Shape& shape) {
  return unflatten(Size::index(variable::kRow, element_count(shape)), shape);
}

class Mover {
 public:
  Mover(const Layout& layout, Fusion& fusion, const std::vector<std::vector<NodeId>>& users,
        NodeId matmul)
      : layout_(layout),
        graph_(layout.graph),
        fusion_(fusion),
        users_(users),
        matmul_(matmul),
        product_(fusion.group_of[matmul]) {}

  void run() {
    Group& product = fusion_.groups[product_];
    if (product.paired || !find_reader() || !has_parts() || !can_run_there()) return;
    // The pointwise work before the reduction is computed as that reads it.
    for (const NodeId member : product.members) fusion_.group_of[member] = kNoGroup;
    product.members = {matmul_};
    fusion_.group_of[matmul_] = product_;
    product.epilogue = reader_;
    fusion_.groups[reader_].is_epilogue = true;
  }

 private:
  const Group& rows() const { return fusion_.groups[reader_]; }

  // Whether all that is made from the sums ends in one other group.
  bool find_reader() {
    std::set<NodeId> seen;
    for (std::vector<NodeId> pending{matmul_}; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      const int group = fusion_.group_of[id];
      if (group != kNoGroup && group != product_) {
        if (reader_ != kNoGroup && reader_ != group) return false;
        reader_ = group;
      } else if (seen.insert(id).second) {
        if (layout_.must_store[id]) return false;
        pending.insert(pending.end(), users_[id].begin(), users_[id].end());
      }
    }
    return reader_ != kNoGroup;
  }

  bool has_parts() const {
    const Shape& domain = rows().domain;
    const Shape& result = graph_[matmul_].shape();
    if (rows().kind != Group::Kind::rows || rows().is_prologue || domain.size() < 3 ||
        rows().axis + 1 != domain.size())
      return false;
    return domain.back() == kPartColumns &&
           domain.end()[-2] == ceil_div(result.back(), domain.back()) &&
           element_count(leading(domain, 2)) == element_count(leading(result, 1));
  }

  bool is_read_elsewhere(NodeId id) const {
    return layout_.must_store[id] || std::ranges::any_of(users_[id], [&](NodeId user) {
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
      const bool by_column = std::ranges::any_of(
          index, [](const Size& size) { return depends_on(size, variable::kColumn); });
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

  const Layout& layout_;
  const Graph& graph_;
  Fusion& fusion_;
  const std::vector<std::vector<NodeId>>& users_;
  NodeId matmul_;
  int product_;
  int reader_ = kNoGroup;
  std::set<std::pair<NodeId, Index>> visited_;
};

}  // namespace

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

void reduce_in_tiles(const Layout& layout, Fusion& fusion) {
  const std::vector<std::vector<NodeId>> users = users_of(layout.graph);
  for (const auto& [id, chosen] : layout.templates) {
    if (layout.graph[id].op == Op::matmul && chosen != Template::matmul_few_rows)
      Mover(layout, fusion, users, id).run();
  }
}

}  // namespace tinyfuse
