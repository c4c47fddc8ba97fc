// Applies split-K. A matmul with few rows and columns has too few tiles to fill the card. Split
// along K, the inner dimension, it becomes a batch of matmuls, which its reader adds up.
#include <algorithm>

#include "passes/fusion/choose_templates.h"
#include "passes/fusion/f32_parts.h"
#include "passes/graph/rewrite.h"
#include "passes/lower/matmul_tiles.h"
#include "passes/lower/schedule.h"
#include "passes/lower/split_depth.h"

namespace tinyfuse {
namespace {

constexpr int64_t kMostAdded = 8;  // parts, by each reader of their sum

// Whether a reduction reads the node through pointwise work alone, as the norm after a residual
// does. That kernel can add the parts up.
bool feeds_a_reduction(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId id,
                       int steps = 6) {
  return steps > 0 && std::ranges::any_of(users[id], [&](NodeId user) {
           return graph[user].op == Op::reduce ||
                  (is_elementwise(graph[user]) && feeds_a_reduction(graph, users, user, steps - 1));
         });
}

// So many parts of K, each of that length. What is left is a matmul of its own.
struct Cut {
  Size parts = 1;
  int64_t length = 0;
};

// Of a symbolic K, something is always left, since tensor cores cannot take an empty matmul.
int least_rest(const Size& depth) { return provably_multiple(depth, 8) ? 8 : 1; }

// Tries each count of parts, which are multiples of `unit` long. cycles(parts, length) predicts a
// batch of them.
template <class Cycles>
Cut cheapest_cut(int64_t depth, int64_t unit, int64_t most_parts, Cycles cycles) {
  Cut best;
  double least = cycles(1, depth);
  for (int64_t parts = 2; parts <= most_parts; ++parts) {
    const int64_t length = depth % (unit * parts) == 0 ? depth / parts : depth / parts / 64 * 64;
    const int64_t rest = depth - parts * length;
    const double time = cycles(parts, length) + (rest > 0 ? cycles(1, rest) : 0);
    if (time >= least) continue;
    least = time;
    best = {parts, length};
  }
  return best;
}

Cut cut_of(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId id,
           const Target& target, const Bindings& typical, TileChooser& chooser) {
  constexpr int64_t kLongestTuned =
      32768;  // K, for which the few factors that can be tuned suffice
  const Problem problem = problem_of(graph, graph[id], target, typical);
  if (graph[id].paired || !is_float(problem.dtype) || has_few_rows(problem)) return {};
  if (is_half(problem.dtype) && is_whole_stack(graph, operands_of(graph, id)[1])) return {};
  MatmulWork work{target,
                  chooser.multiprocessors,
                  evaluate(problem.matrices, typical),
                  evaluate(problem.rows, typical),
                  evaluate(problem.columns, typical),
                  evaluate(in_halves(problem.depth, problem.dtype), typical)};
  work.planes = gains_by_parts(problem) ? 3 : 1;
  work.encoding = problem.encoding;
  // A weight is stored along K, but any other right operand may be read as it lies.
  const NodeId by = graph[id].inputs[1];
  work.transposed_right = is_half(problem.dtype) &&
                          graph[behind_views(graph, by)].op != Op::weight &&
                          contiguous_axis(graph, by) == graph[by].type.rank() - 1;
  const NodeId left = graph[id].inputs[0];
  const bool is_left_transposed = contiguous_axis(graph, left) == graph[left].type.rank() - 2;
  work.straddles = is_half(problem.dtype) && !work.encoding &&
                   ((is_left_transposed ? work.rows : work.depth) % 64 != 0 ||
                    (work.transposed_right ? work.columns : work.depth) % 64 != 0);
  const bool is_fp8 = problem.dtype == DType::f8;
  const bool in_tiles = is_fp8 || has_tensor_cores(target, problem.dtype);
  const bool takes_a_launch = !feeds_a_reduction(graph, users, id);
  const Shape& right = graph[graph[id].inputs[1]].shape();
  const int64_t tiles = std::max<int64_t>(
      evaluate(problem.matrices * ceil_div(problem.rows, 64) * ceil_div(problem.columns, 64),
               typical),
      1);
  const bool wants_many_parts = !is_fp8 && !work.encoding && work.depth > 4096 && tiles <= 8;
  if (in_tiles && right.size() == 2 && is_static(right) && work.depth % 128 == 0 &&
      work.depth <= kLongestTuned && !wants_many_parts) {
    const int splits =
        chooser.choose_splits(graph[id].name, work.sizes(), rank_splits(work, takes_a_launch));
    return {splits, evaluate(problem.depth, typical) / splits};
  }
  if (is_fp8) return {};
  const auto cycles = [&](int64_t parts, int64_t length) {
    const bool sums_apart = takes_a_launch || parts > kMostAdded;
    if (in_tiles || work.planes > 1) return split_cycles(work, parts, length, sums_apart);
    // A plain block takes about 50 cycles for each value of K.
    const int64_t waves = divide_up(tiles * parts, work.multiprocessors);
    return static_cast<double>(waves * length * 50 +
                               (parts > 1 ? 2 : 1) * int64_t{work.costs().launch_cycles});
  };
  const int64_t most_parts = std::min({8 * work.multiprocessors / tiles, 2 * work.multiprocessors,
                                       work.depth / (in_tiles ? 256 : 64)});
  Cut cut = cheapest_cut(work.depth, std::max(problem.per_packet(), 16), most_parts, cycles);
  if (problem.depth.constant() || cut.parts == 1) return cut;
  const int64_t length = cut.length / 64 * 64;
  return {floor_div(max(problem.depth - least_rest(problem.depth), 0), length), length};
}

// The sum of the products of `parts` parts of K, each of `length`, from `first` on.
NodeId add_parts(Builder& out, const Node& matmul, const Size& first, const Size& parts,
                 const Size& length) {
  const Shape left = out[matmul.inputs[0]].shape();
  const int axis = out[matmul.inputs[1]].type.rank() - 2;
  const Shape batch(left.begin(), left.begin() + axis);
  const Size rows = element_count({left.begin() + axis, left.end() - 1});
  const Size& columns = matmul.shape().back();
  const auto in_batch = [&](const Shape& last) {
    Shape shape = batch;
    shape.insert(shape.end(), last.begin(), last.end());
    return shape;
  };
  // `along` is which of the operand's last two axes is K.
  const auto cut = [&](NodeId operand, const Shape& matrix, int along) {
    const Shape shape = in_batch({parts, matrix[0], matrix[1]});
    Index map = identity_index(shape);
    map[axis + 1 + along] = first + map[axis] * length + map[axis + 1 + along];
    map.erase(map.begin() + axis);
    return out.view(operand, shape, map);
  };
  Node batched = matmul;
  batched.type = {DType::f32, in_batch({parts, rows, columns})};
  batched.inputs = {
      cut(out.reshape(matmul.inputs[0], in_batch({rows, left.back()})), {rows, length}, 1),
      cut(matmul.inputs[1], {length, columns}, 0)};
  batched.remark = "Its depth is cut into a batch of parts, whose results the next kernel adds up.";
  const NodeId products = out.add(std::move(batched));
  if (!parts.constant() || !provably_le(parts, kMostAdded))
    return out.reduce(Reduction::sum, products, axis);
  const Shape shape = in_batch({rows, columns});
  NodeId sum = -1;
  for (int64_t part = 0; part < parts.constant(); ++part) {
    Index at = identity_index(shape);
    at.insert(at.begin() + axis, part);
    const NodeId term = out.view(products, shape, at);
    sum = part == 0 ? term : out.pointwise(Pointwise::add, {sum, term});
  }
  return sum;
}

NodeId add_in_parts(Builder& out, const Node& matmul, const Cut& cut) {
  const Size whole = cut.parts * cut.length;
  const Size depth = out[matmul.inputs[0]].shape().back();
  const int least = least_rest(depth);
  const Size rest =
      depth.constant() ? depth - whole : min(mod(depth - least, cut.length) + least, depth);
  NodeId sum = add_parts(out, matmul, 0, cut.parts, cut.length);
  if (rest != 0) sum = out.pointwise(Pointwise::add, {sum, add_parts(out, matmul, whole, 1, rest)});
  return out.cast(out.reshape(sum, matmul.shape()), matmul.type.dtype);
}

}  // namespace

Graph split_depth(const Graph& graph, const Target& target, const Bindings& typical,
                  TileChooser& tiles) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  std::map<NodeId, Cut> cuts;
  for (const NodeId id : nodes_of(graph, Op::matmul)) {
    const Cut cut = cut_of(graph, users, id, target, typical, tiles);
    if (cut.parts != 1) cuts.emplace(id, cut);
  }
  if (cuts.empty()) return graph;
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    return cuts.contains(id) ? add_in_parts(out, out.with_new_inputs(id), cuts.at(id))
                             : out.copy(id);
  });
}

}  // namespace tinyfuse
