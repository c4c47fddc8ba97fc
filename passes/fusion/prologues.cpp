// Moves a rows group into the latency-bound kernel that reads it, which saves a launch or a stage.
//
// Each block of a few-row matmul computes all its rows. If later kernels need a value of the group,
// such as the residual after a norm, the first block stores it.
//
// Each block of a decode step's attention computes its heads' queries and newest key. One block of
// each KV head writes that key to the cache, where only later steps read it.
#include "passes/fusion/prologues.h"

#include <algorithm>

#include "passes/graph/queries.h"

namespace tinyfuse {
namespace {

class PrologueFinder {
 public:
  PrologueFinder(const TemplateChoices& choices, Fusion& fusion)
      : choices_(choices), graph_(choices.graph), fusion_(fusion), users_(users_of(graph_)) {}

  void visit_matmul(NodeId matmul) {
    const NodeId left = graph_[matmul].inputs[0];
    const int source = group_with_rows_of(left, graph_[left].shape());
    if (source == kNoGroup || fusion_.groups[source].kind != Group::Kind::rows) return;
    Group& rows = fusion_.groups[source];
    // Where half a warp takes a row, a long one would not stay in its registers between passes.
    constexpr int64_t kLongestShared = 512;
    const int in_block = rows_in_a_block(operands_of(graph_, matmul)[0].rows(graph_));
    const int64_t columns = range_of(rows.domain.back()).max;
    if (in_block > kFewRows && columns > kLongestShared) return;
    // A stage has room for so many, beside the weights that it streams.
    constexpr int64_t kMostInStage = 16384;
    if (choices_.templates.at(matmul)->is_stage() && in_block * columns > kMostInStage) return;
    // A long row and its residual would not both stay in registers. A group that waits for no other
    // is left alone.
    constexpr int64_t kMostWithResidual = 8192;
    const int host = group_of(matmul);
    const bool may_store = in_block <= kFewRows && in_block * columns <= kMostWithResidual &&
                           source > 0 && source + 1 == host;
    const auto is_served = [&](NodeId reader) {
      return reader == matmul || group_of(reader) == source ||
             (may_store && group_of(reader) > host);
    };
    for (const NodeId member : rows.members) {
      if (choices_.must_store[member] ||
          !std::ranges::all_of(readers_of(fusion_, users_, member), is_served)) {
        rows.also_stored = member;
        return;
      }
    }
    rows.is_prologue = true;
    fusion_.groups[host].prologue = source;
  }

  void visit_attention(NodeId attention) {
    const std::vector<Operand> operands = operands_of(graph_, attention);
    const NodeId query = operands[0].node;
    const NodeId keys = operands[1].node;
    const NodeId write = choices_.places.at(operands[1]).source;
    if (choices_.places.at(operands[0]).source != query || graph_[write].op != Op::cache_write ||
        !reads_by_head(graph_[keys], graph_[write]))
      return;
    const auto has_one_user = [&](NodeId id) {
      return users_[id].size() == 1 && group_of(id) != kNoGroup && !is_output(graph_, id);
    };
    if (!has_one_user(query) || !has_one_user(write) || users_[keys].size() != 1) return;
    const int of_query = group_with_rows_of(query, graph_[query].shape());
    const int of_key = group_with_rows_of(write, graph_[graph_[write].inputs[1]].shape());
    const auto feeds_only_attention = [&](int group) {
      const auto is_inside = [&](NodeId reader) { return group_of(reader) == group; };
      return group != kNoGroup &&
             std::ranges::all_of(fusion_.groups[group].members, [&](NodeId id) {
               return id == query || id == write ||
                      (!choices_.must_store[id] &&
                       std::ranges::all_of(readers_of(fusion_, users_, id), is_inside));
             });
    };
    if (!feeds_only_attention(of_query) || !feeds_only_attention(of_key)) return;
    fusion_.groups[of_query].is_prologue = fusion_.groups[of_key].is_prologue = true;
    fusion_.groups[group_of(attention)].prologue = of_query;
    fusion_.groups[group_of(attention)].key_prologue = of_key;
  }

 private:
  int group_of(NodeId id) const { return fusion_.group_of[id]; }

  // The rows or map group that has each row of a node as one of its own, if there is one.
  int group_with_rows_of(NodeId id, const Shape& shape) const {
    if (fusion_.placements[id].index != identity_index(shape)) return kNoGroup;
    // A member that was left to its readers keeps its placement, and reads only its old group.
    int group = group_of(id);
    for (const NodeId input : graph_[id].inputs) {
      if (group == kNoGroup) group = group_of(behind_views(graph_, input));
    }
    if (group == kNoGroup) return kNoGroup;
    const Group& rows = fusion_.groups[group];
    const bool has_rows = rows.kind == Group::Kind::map ||
                          (rows.kind == Group::Kind::rows && rows.axis + 1 == shape.size());
    const bool fits = has_rows && !rows.is_prologue && rows.domain == shape;
    return fits ? group : kNoGroup;
  }

  // Whether one new key [batch, heads..., 1, size] is written for each KV head, and the heads that
  // read it are neighbours.
  bool reads_by_head(const Node& keys, const Node& write) const {
    const Shape& written = graph_[write.inputs[1]].shape();
    const int rank = write.type.rank();
    if (keys.type.rank() != rank || written.size() != rank || written[rank - 2] != 1 ||
        written[0] != keys.shape()[0])
      return false;
    for (int axis = 1; axis < rank - 2; ++axis) {
      const Size repeats = floor_div(keys.shape()[axis], written[axis]);
      if (write.map[axis] != identity_index(written)[axis] ||
          keys.map[axis] != floor_div(identity_index(keys.shape())[axis], repeats))
        return false;
    }
    return true;
  }

  const TemplateChoices& choices_;
  const Graph& graph_;
  Fusion& fusion_;
  std::vector<std::vector<NodeId>> users_;
};

}  // namespace

void take_prologues(const TemplateChoices& choices, Fusion& fusion) {
  PrologueFinder finder(choices, fusion);
  for (const auto& [id, chosen] : choices.templates) {
    if (!chosen->takes_prologue) continue;
    if (choices.graph[id].op == Op::matmul) {
      finder.visit_matmul(id);
    } else {
      finder.visit_attention(id);
    }
  }
}

}  // namespace tinyfuse
