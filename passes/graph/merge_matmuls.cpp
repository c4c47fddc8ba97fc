// Merges matmuls of one input by several weights into one, whose weight is theirs side by side.
//
// Where columns of the result meet in pointwise work, as a gate meets what it gates and as rotary
// positions mix the halves of a head, the weight's columns are also reordered to make partners
// neighbours. Then one thread holds both sums, and that work can join the epilogue. The order is
// only a guess at what will pay: views undo it, and fusion proves what it relies on.
#include <algorithm>

#include "passes/graph/graph_passes.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// How far from a matmul its columns are followed.
constexpr int kMostSteps = 8;
constexpr size_t kMostStacked = 4;

// No tile may span two matrices of a stack.
bool can_be_stacked(const Node& matrix) {
  return matrix.op == Op::input && matrix.type.rank() == 2 && is_static(matrix.shape()) &&
         provably_le(1, element_count(matrix.shape())) && provably_multiple(matrix.shape()[0], 128);
}

struct Family {
  std::vector<NodeId> matmuls;
  std::map<NodeId, int64_t> first_column;
  int64_t columns = 0;
};

// "mlp.gate.product" and "mlp.up.product" give "mlp.gate_up".
std::string joint_name(const Graph& graph, const Family& family) {
  const std::string& first = graph[family.matmuls.front()].name;
  const std::string& last = graph[family.matmuls.back()].name;
  const auto differs = std::mismatch(first.begin(), first.end(), last.begin(), last.end()).first;
  if (differs == first.end()) return first;
  const std::string scope = first.substr(0, first.rfind('.', differs - first.begin()) + 1);
  std::string joint = scope;
  for (size_t i = 0; i < std::min<size_t>(family.matmuls.size(), 4); ++i) {
    const std::string& name = graph[family.matmuls[i]].name;
    const std::string rest = name.substr(name.starts_with(scope) ? scope.size() : 0);
    joint += (i > 0 ? "_" : "") + rest.substr(0, rest.find_first_of("._", 1));
  }
  return joint;
}

class Merger {
 public:
  Merger(const Graph& graph, MergedNames* names, const StoredEncodings& stored)
      : graph_(graph),
        names_(names),
        stored_(stored),
        users_(users_of(graph)),
        known_(known_at_load(graph)),
        out_(graph) {
    for (const Node& node : graph.nodes) taken_.insert(node.name);
  }

  Graph run() {
    return rewrite([&](NodeId id) {
      const auto is_projection = [&](NodeId each) {
        const NodeId weight = graph_[each].inputs[1];
        return !known_[each] && known_[weight] && graph_[weight].type.rank() == 2;
      };
      if (is_projection(id)) merge(family_of(id, is_projection));
    });
  }

  Graph run_on_inputs(const std::function<bool(NodeId)>& suits) {
    return rewrite([&](NodeId id) {
      const auto is_projection = [&](NodeId each) { return input_of(each) >= 0 && suits(each); };
      if (is_projection(id)) stack(family_of(id, is_projection, kMostStacked));
    });
  }

 private:
  template <class TryMatmul>
  Graph rewrite(TryMatmul try_matmul) {
    return out_.rewrite([&](NodeId id) {
      if (!merged_.contains(id) && graph_[id].op == Op::matmul) try_matmul(id);
      return merged_.contains(id) ? merged_[id] : out_.copy(id);
    });
  }

  // The input whose transpose a matmul multiplies by, or -1.
  NodeId input_of(NodeId matmul) const {
    const Node& right = graph_[graph_[matmul].inputs[1]];
    if (right.op != Op::view || right.type.rank() != 2) return -1;
    const Node& matrix = graph_[right.inputs[0]];
    const Index at = identity_index(right.shape());
    const bool is_transpose = right.map == Index{at[1], at[0]} &&
                              matrix.shape() == Shape{right.shape()[1], right.shape()[0]};
    return is_transpose && can_be_stacked(matrix) ? right.inputs[0] : -1;
  }

  // The input that is added to each of a matmul's rows before anything else reads them, or -1.
  NodeId bias_of(NodeId matmul) const {
    if (users_[matmul].size() != 1 || is_output(graph_, matmul)) return -1;
    const Node& sum = graph_[users_[matmul][0]];
    if (!is_pointwise(sum, Pointwise::add)) return -1;
    const Node& row = graph_[sum.inputs[sum.inputs[0] == matmul ? 1 : 0]];
    const bool is_bias = row.op == Op::view && graph_[row.inputs[0]].op == Op::input &&
                         graph_[row.inputs[0]].shape() == Shape{row.shape().back()} &&
                         row.map == Index{identity_index(row.shape()).back()};
    return is_bias ? row.inputs[0] : -1;
  }

  NodeId result_of(NodeId matmul) const {
    return bias_of(matmul) >= 0 ? users_[matmul][0] : matmul;
  }

  bool only_attends(NodeId id) const {
    return std::ranges::all_of(users_[id], [&](NodeId user) {
      const Op op = graph_[user].op;
      return op == Op::scores || op == Op::attention || (op == Op::view && only_attends(user));
    });
  }

  template <class IsProjection>
  Family family_of(NodeId first, IsProjection is_projection, size_t most = SIZE_MAX) const {
    const auto kind_of = [&](NodeId id) {
      return std::tuple(graph_[id].inputs[0], graph_[id].type.dtype,
                        stored_encoding_behind(graph_, graph_[id].inputs[1], stored_));
    };
    Family family;
    for (const NodeId id : users_[graph_[first].inputs[0]]) {
      if (id < first || graph_[id].op != Op::matmul || family.first_column.contains(id) ||
          merged_.contains(id) || !is_projection(id) || kind_of(id) != kind_of(first))
        continue;
      family.matmuls.push_back(id);
      family.first_column[id] = family.columns;
      family.columns += range_of(graph_[id].shape().back()).max;
      if (family.matmuls.size() == most) break;
    }
    return family;
  }

  // Adds the columns of the family's first row that one element is computed from.
  void find_columns(const Family& family, const Element& element, int steps,
                    std::set<int64_t>& columns) const {
    const Node& node = graph_[element.node];
    if (family.first_column.contains(element.node)) {
      if (const auto column = flatten(element.index, node.shape()).constant())
        columns.insert(family.first_column.at(element.node) + *column);
    } else if (steps > 0 && is_elementwise(node)) {
      for (const NodeId input : std::set(node.inputs.begin(), node.inputs.end()))
        find_columns(family, {input, element.index}, steps - 1, columns);
    } else if (const auto source = source_of(graph_, element); source && steps > 0) {
      find_columns(family, *source, steps - 1, columns);
    }
  }

  // How far apart the two columns are that first meet, if all columns can be paired so.
  std::optional<int64_t> partner_distance(const Family& family) const {
    std::set<NodeId> reached(family.matmuls.begin(), family.matmuls.end());
    for (int step = 1; step <= kMostSteps; ++step) {
      std::set<NodeId> next;
      for (const NodeId id : reached) next.insert(users_[id].begin(), users_[id].end());
      const bool reduces =
          std::ranges::any_of(next, [&](NodeId id) { return graph_[id].op == Op::reduce; });
      std::erase_if(next, [&](NodeId id) {
        return !is_elementwise(graph_[id]) && graph_[id].op != Op::view &&
               graph_[id].op != Op::concat;
      });
      for (const NodeId id : next) {
        std::set<int64_t> columns;
        find_columns(family, {id, Index(graph_[id].type.rank())}, kMostSteps, columns);
        if (columns.size() != 2 || *columns.rbegin() >= family.columns) continue;
        const int64_t distance = *columns.rbegin() - *columns.begin();
        if (family.columns % (2 * distance) == 0 && *columns.begin() / distance % 2 == 0)
          return distance;
      }
      if (reduces) break;  // what follows a norm cannot join the epilogue
      reached = std::move(next);
    }
    return std::nullopt;
  }

  // A later matmul's weight may not have been copied yet.
  NodeId copy_early(NodeId weight) {
    const auto is_missing = [&](NodeId old) {
      return out_.now(old) < 0 && !copied_early_.contains(old);
    };
    const auto copy_of = [&](NodeId old) {
      return out_.now(old) >= 0 ? out_.now(old) : copied_early_.at(old);
    };
    for (std::vector<NodeId> pending{weight}; is_missing(weight);) {
      const std::vector<NodeId>& inputs = graph_[pending.back()].inputs;
      if (const auto next = std::ranges::find_if(inputs, is_missing); next != inputs.end()) {
        pending.push_back(*next);
        continue;
      }
      copied_early_[pending.back()] = out_.graph.size();
      for (NodeId& input : out_.graph.nodes.emplace_back(graph_[pending.back()]).inputs)
        input = copy_of(input);
      pending.pop_back();
    }
    return copy_of(weight);
  }

  void take_name(const Family& family) {
    out_.name = joint_name(graph_, family);
    if (out_.name != graph_[family.matmuls[0]].name) out_.name = claim_name(out_.name, taken_);
  }

  NodeId add_product(const Family& family, NodeId weight, DType dtype, bool is_paired) {
    Node product = graph_[family.matmuls[0]];
    product.name = out_.name;
    product.inputs = {out_.now(product.inputs[0]), weight};
    product.type.dtype = dtype;
    product.type.shape.back() = family.columns;
    product.paired = is_paired;
    return out_.add(std::move(product));
  }

  // Where two results meet, as a gate's do, the second matmul's epilogue already reads the first.
  void stack(const Family& family) {
    if (family.matmuls.size() == 1 ||
        partner_distance(family).value_or(0) >= family.first_column.at(family.matmuls[1]))
      return;
    take_name(family);
    std::vector<NodeId> matrices;
    matrices.reserve(family.matmuls.size());
    for (const NodeId id : family.matmuls) matrices.push_back(copy_early(input_of(id)));
    const NodeId weight = out_.transpose(out_.concat(matrices, 0), {1, 0});
    NodeId all = add_product(family, weight, DType::f32, false);
    if (std::ranges::any_of(family.matmuls, [&](NodeId id) { return bias_of(id) >= 0; })) {
      std::vector<NodeId> biases;
      for (const NodeId id : family.matmuls) {
        const TensorType type{graph_[id].type.dtype, {graph_[id].shape().back()}};
        biases.push_back(bias_of(id) >= 0 ? copy_early(bias_of(id)) : out_.constant(0.0, type));
      }
      const Shape shape = out_[all].shape();
      const NodeId bias = out_.cast(out_.concat(biases, 0), DType::f32);
      all = out_.pointwise(Pointwise::add,
                           {all, out_.view(bias, shape, {identity_index(shape).back()})});
    }
    // What is rounded is stored. Unless attention reads all in place, that is each by itself.
    const DType dtype = graph_[family.matmuls[0]].type.dtype;
    if (std::ranges::all_of(family.matmuls, [&](NodeId id) { return only_attends(result_of(id)); }))
      all = out_.cast(all, dtype);
    for (const NodeId id : family.matmuls) {
      const NodeId result = result_of(id);
      Index map = identity_index(graph_[id].shape());
      map.back() = family.first_column.at(id) + map.back();
      out_.name = graph_[result].name;
      merged_[id] = merged_[result] = out_.cast(out_.view(all, graph_[id].shape(), map), dtype);
    }
  }

  void merge(const Family& family) {
    const std::optional<int64_t> distance = partner_distance(family);
    if (family.matmuls.size() == 1 && !distance) return;
    take_name(family);
    std::vector<NodeId> weights;
    weights.reserve(family.matmuls.size());
    for (const NodeId id : family.matmuls) weights.push_back(copy_early(graph_[id].inputs[1]));
    NodeId weight = weights.size() == 1 ? weights[0] : out_.concat(weights, 1);

    // In each block of twice the distance, the two halves are shuffled together like cards.
    const int64_t half = distance.value_or(1);
    const Shape shape = out_[weight].shape();
    const Index at = identity_index(shape);
    const Size block = floor_div(at[1], 2 * half) * 2 * half;
    weight = out_.view(weight, shape,
                       {at[0], block + mod(floor_div(at[1], 2), half) + mod(at[1], 2) * half});
    const auto place_of = [&](const Size& column) {
      return floor_div(column, 2 * half) * 2 * half + 2 * mod(column, half) +
             mod(floor_div(column, half), 2);
    };

    const NodeId all =
        add_product(family, weight, graph_[family.matmuls[0]].type.dtype, distance.has_value());
    for (const NodeId id : family.matmuls) {
      Index map = identity_index(graph_[id].shape());
      map.back() = place_of(family.first_column.at(id) + map.back());
      if (names_ != nullptr) (*names_)[out_[all].name].push_back(graph_[id].name);
      out_.name = graph_[id].name;
      merged_[id] = out_.view(all, graph_[id].shape(), map);
    }
  }

  const Graph& graph_;
  MergedNames* names_;
  const StoredEncodings& stored_;
  std::set<std::string> taken_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<bool> known_;
  Rewriter out_;
  std::map<NodeId, NodeId> merged_;
  std::map<NodeId, NodeId> copied_early_;
};

}  // namespace

Graph merge_matmuls(const Graph& graph, MergedNames* names, const StoredEncodings& stored) {
  return Merger(graph, names, stored).run();
}

Graph merge_matmuls_by_inputs(const Graph& graph, const std::function<bool(NodeId)>& suits) {
  return simplify(Merger(graph, nullptr, {}).run_on_inputs(suits));
}

bool is_stack(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  return node.op == Op::concat && node.axis == 0 && node.inputs.size() <= kMostStacked &&
         std::ranges::all_of(node.inputs, [&](NodeId each) { return can_be_stacked(graph[each]); });
}

}  // namespace tinyfuse
