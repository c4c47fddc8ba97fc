// Recovers the source graph's ops from lowered primitives, which keep their source name and op.
#include "passes/graph/outline.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "passes/graph/queries.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// Whether a primitive is all of the op that it was written as.
bool is_whole(const Node& node) {
  return node.source_op == (node.op == Op::pointwise ? info_of(node.function).name
                            : node.op == Op::reduce  ? name_of(node.reduction)
                            : node.op == Op::scan    ? "cumsum"
                                                     : name_of(node.op));
}

// Writes out the ops that go by one name. Calls within calls can double that at each level, so only
// so many operands are looked at.
class Formula {
 public:
  explicit Formula(const Graph& graph) : graph_(graph) {}

  std::string of(NodeId id) {
    std::set<NodeId> seen;
    std::vector<std::string> operands;
    add_operands(id, !is_whole(graph_[id]), seen, operands);
    return fmt::format("{}({})", graph_[id].source_op, fmt::join(operands, ", "));
  }

 private:
  // Adds what the op that ends in `id` was given. The constants of a composite op are its own, and
  // it may read an operand many times.
  void add_operands(NodeId id, bool is_composite, std::set<NodeId>& seen,
                    std::vector<std::string>& operands) {
    const Node& node = graph_[id];
    if (!node.viewed.empty()) return operands.push_back(without_layer(node.viewed));
    for (const NodeId input : node.inputs) {
      if (--operands_left_ < 0) return operands.push_back("...");
      const Node& read = graph_[input];
      if (is_composite && node.op != Op::view && !seen.insert(input).second) continue;
      if (read.name != node.name || is_leaf(read)) {
        operands.push_back(without_layer(read.name));
      } else if (read.op == Op::constant) {
        if (!is_composite) operands.push_back(to_string(read.value));
      } else if (read.source_op == node.source_op && (is_composite || !is_whole(read))) {
        add_operands(input, is_composite, seen, operands);
      } else {
        operands.push_back(of(input));
      }
    }
  }

  const Graph& graph_;
  int operands_left_ = 200;
};

}  // namespace

Outline::Outline(const Graph& source) {
  std::vector<bool> reads_inputs(source.size());
  for (NodeId id = 0; id < source.size(); ++id) {
    const Node& node = source[id];
    reads_inputs[id] = node.op == Op::input || std::ranges::any_of(node.inputs, [&](NodeId input) {
                         return reads_inputs[input];
                       });
    if (is_leaf(node)) continue;
    Entry& entry = entries_[node.name];
    entry.last = id;
    if (node.op != Op::constant && node.op != Op::view) add_once(entry.node.ops, node.source_op);
    entry.computes = entry.computes || (reads_inputs[id] && node.op != Op::view);
    for (const NodeId input : node.inputs) {
      const std::string& read = source[behind_views(source, input)].name;
      if (read != node.name) add_once(entry.node.reads, read);
    }
  }
  for (auto& [name, entry] : entries_) {
    entry.node.name = name;
    if (entry.node.ops.empty()) entry.node.ops = {source[entry.last].source_op};
    entry.node.formula = Formula(source).of(entry.last);
  }
}

// A kernel that only converts or copies a value has that value's name, but its own formula.
std::vector<ComputedNode> Outline::as_written(const std::vector<ComputedNode>& nodes) const {
  std::vector<ComputedNode> written;
  std::map<std::string, size_t> places;
  for (const ComputedNode& node : nodes) {
    const auto parts = merged.find(node.name);
    const bool is_merged = parts != merged.end() && std::ranges::count(node.ops, "matmul") > 0;
    for (const std::string& name : is_merged ? parts->second : std::vector{node.name}) {
      const auto entry = entries_.find(name);
      const auto is_its_op = [&](const std::string& op) {
        return op == "attention" || std::ranges::count(entry->second.node.ops, op) > 0;
      };
      const bool is_written = entry != entries_.end() && std::ranges::any_of(node.ops, is_its_op);
      const auto [place, is_new] = places.emplace(name, written.size());
      if (is_new) written.push_back({name, {}, node.formula, node.reads});
      ComputedNode& listed = written[place->second];
      for (const std::string& op : node.ops)
        add_once(listed.ops, op == "attention" ? "matmul" : op);
      if (!is_written) continue;
      listed.formula = entry->second.node.formula;
      listed.reads = entry->second.node.reads;
    }
  }
  return written;
}

// What an attention reads and no launch names went into it when it was recognised.
std::vector<ComputedNode> Outline::with_absorbed(const std::vector<ComputedNode>& nodes,
                                                 const Counts& launches_of) const {
  std::vector<ComputedNode> all;
  std::set<std::string> seen;
  for (const ComputedNode& node : nodes) {
    std::map<NodeId, const ComputedNode*> absorbed;
    for (std::vector<std::string> pending = node.reads; !pending.empty();) {
      const auto found = entries_.find(pending.back());
      pending.pop_back();
      if (found == entries_.end() || !found->second.computes ||
          launches_of.contains(found->first) || !seen.insert(found->first).second)
        continue;
      const Entry& entry = found->second;
      absorbed[entry.last] = &entry.node;
      pending.insert(pending.end(), entry.node.reads.begin(), entry.node.reads.end());
    }
    for (const auto& each : absorbed) all.push_back(*each.second);
    all.push_back(node);
  }
  return all;
}

void Outline::account_for(std::vector<Launch>& launches) const {
  Counts launches_of;
  const auto is_written = [&](const ComputedNode& node) {
    const auto entry = entries_.find(node.name);
    return entry != entries_.end() && entry->second.node.formula == node.formula;
  };
  for (Launch& launch : launches) {
    launch.nodes = as_written(launch.nodes);
    for (const ComputedNode& node : launch.nodes) {
      if (is_written(node)) ++launches_of[node.name];
    }
  }
  for (Launch& launch : launches) {
    for (ComputedNode& node : launch.nodes)
      node.is_shared = is_written(node) && launches_of.at(node.name) > 1;
    if (std::ranges::count(launch.ops, "attention") > 0)
      launch.nodes = with_absorbed(launch.nodes, launches_of);
    account_for(launch.stages);
  }
}

}  // namespace tinyfuse
