// Turns a dot product, a product with a vector or a batch of tiny matrices into a sum of products.
// Such work is bound by memory, which a reduction reads in whichever direction it runs.
#include "passes/lower/thin_matmuls.h"

#include <algorithm>

#include "passes/fusion/choose_templates.h"
#include "passes/graph/rewrite.h"

namespace tinyfuse {
namespace {

bool is_thin_matmul(const Graph& graph, NodeId id, const Target& target, const Bindings& typical) {
  constexpr int64_t kTinyResult = 64;
  constexpr int64_t kSmallResult = 256;  // in a large batch, where K is short too
  constexpr int64_t kShortDepth = 64;
  if (graph[id].op != Op::matmul || graph[id].paired) return false;
  const Problem problem = problem_of(graph, graph[id], target, typical);
  if (problem.encoding || problem.dtype == DType::f8 ||
      (problem.columns != 1 && has_few_rows(problem)))
    return false;
  const int64_t results = range_of(problem.rows * problem.columns).max;
  return problem.rows == 1 || problem.columns == 1 || results <= kTinyResult ||
         (results <= kSmallResult && provably_le(problem.depth, kShortDepth) &&
          evaluate(problem.matrices, typical) > kTypicalMultiprocessors);
}

NodeId add_as_reduction(Builder& out, const Node& matmul) {
  const DType dtype = is_float(matmul.type.dtype) ? DType::f32 : matmul.type.dtype;
  const int rank = matmul.type.rank();
  Shape shape = matmul.shape();
  shape.push_back(out[matmul.inputs[0]].shape().back());
  const Index at = identity_index(shape);
  Index right(at.begin(), at.begin() + out[matmul.inputs[1]].type.rank() - 2);
  right.insert(right.end(), {at[rank], at[rank - 1]});
  const NodeId products = out.pointwise(
      Pointwise::mul, {spread(out, out.cast(matmul.inputs[0], dtype), shape, rank - 1),
                       out.view(out.cast(matmul.inputs[1], dtype), shape, right)});
  return out.cast(out.reduce(Reduction::sum, products, rank), matmul.type.dtype);
}

}  // namespace

Graph reduce_thin_matmuls(const Graph& graph, const Target& target, const Bindings& typical) {
  const auto is_wanted = [&](NodeId id) { return is_thin_matmul(graph, id, target, typical); };
  if (std::ranges::none_of(nodes_of(graph, Op::matmul), is_wanted)) return graph;
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    return is_wanted(id) ? add_as_reduction(out, out.with_new_inputs(id)) : out.copy(id);
  });
}

}  // namespace tinyfuse
