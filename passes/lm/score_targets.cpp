// Rewrites logits into targets' log-probabilities: the logit less the log-sum-exp of all. That has
// two levels: each part of the vocabulary gives four numbers, and a row's parts are then merged.
// The first level needs only what one tile of the head holds, so fusion moves it into that matmul.
#include <limits>

#include "passes/lm/lm_passes.h"

namespace tinyfuse {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// x[batch, scored, vocabulary] as [batch, scored, parts, part], filled up with -inf.
NodeId in_parts(Builder& out, NodeId x, int64_t part) {
  Shape shape = out[x].shape();
  const Size parts = ceil_div(shape[2], part);
  shape[2] = parts * part - shape[2];
  const NodeId padded = out.concat({x, out.constant(-kInfinity, {DType::f32, shape})}, 2);
  shape = {shape[0], shape[1], parts, part};
  const Index at = identity_index(shape);
  return out.view(padded, shape, {at[0], at[1], at[2] * part + at[3]});
}

// `x`, which lacks the last axis of `like`, repeated along it.
NodeId spread_like(Builder& out, NodeId x, NodeId like) {
  return spread(out, x, out[like].shape(), out[x].type.rank());
}

NodeId along_last(Builder& out, Reduction reduction, NodeId x) {
  return out.reduce(reduction, x, out[x].type.rank() - 1);
}

NodeId weights_against(Builder& out, NodeId x, NodeId top) {
  return out.pointwise(Pointwise::exp,
                       {out.pointwise(Pointwise::sub, {x, spread_like(out, top, x)})});
}

// The least of `ids` where `x` is `top`.
NodeId first_at(Builder& out, NodeId x, NodeId top, NodeId ids) {
  const NodeId is_top = out.pointwise(Pointwise::eq, {x, spread_like(out, top, x)});
  const NodeId none = out.constant(int64_t{1} << 30, out[ids].type);
  return along_last(out, Reduction::min, out.pointwise(Pointwise::where, {is_top, ids, none}));
}

}  // namespace

Graph score_targets(const Graph& graph, int64_t part, bool finds_best) {
  Builder out{graph, "logits"};
  const NodeId logits = in_parts(out, graph.outputs[0].node, part);
  const TensorType type = out[logits].type;
  const Shape scored = {type.shape[0], type.shape[1]};
  out.name = "targets";
  const NodeId flat = add_step_input(out, step::kTargets, {.scored = element_count(scored)});
  const NodeId targets = out.reshape(flat, scored);

  out.name = "part.top";
  out.source_op = "max";
  const NodeId largest = along_last(out, Reduction::max, logits);
  // A part that is all -inf must weigh 0, and not NaN.
  const double lowest = std::numeric_limits<float>::lowest();
  const NodeId tops =
      out.pointwise(Pointwise::max, {largest, out.constant(lowest, out[largest].type)});
  out.name = "part.total";
  out.source_op = "sum of exp";
  const NodeId totals = along_last(out, Reduction::sum, weights_against(out, logits, tops));
  out.name = "part.target";
  out.source_op = "gather";
  const Shape parts = out[tops].shape();
  const NodeId starts = out.index(identity_index(parts)[2] * part, {DType::i32, parts});
  const NodeId wanted = out.pointwise(Pointwise::sub, {spread_like(out, targets, tops), starts});
  const NodeId columns = out.index(identity_index(type.shape)[3], {DType::i32, type.shape});
  const NodeId is_target =
      out.pointwise(Pointwise::eq, {columns, spread_like(out, wanted, logits)});
  const NodeId found =
      along_last(out, Reduction::sum,
                 out.pointwise(Pointwise::where, {is_target, logits, out.constant(0.0, type)}));
  out.name = "part.best";
  out.source_op = "argmax";
  const NodeId firsts = first_at(out, logits, tops, columns);

  out.name = step::kLogprob;
  out.source_op = "log_softmax";
  const NodeId top = along_last(out, Reduction::max, tops);
  const NodeId total =
      along_last(out, Reduction::sum,
                 out.pointwise(Pointwise::mul, {totals, weights_against(out, tops, top)}));
  const NodeId target = along_last(out, Reduction::sum, found);
  const NodeId log_total = out.pointwise(Pointwise::log, {total});
  const NodeId logprob =
      out.pointwise(Pointwise::sub, {out.pointwise(Pointwise::sub, {target, top}), log_total});
  out.name = step::kBestLogprob;
  const NodeId best_logprob = out.pointwise(Pointwise::neg, {log_total});
  out.name = step::kBest;
  out.source_op = "argmax";
  const NodeId best = first_at(out, tops, top, out.pointwise(Pointwise::add, {starts, firsts}));
  out.name = step::kGreedy;
  out.source_op = "eq";
  const NodeId greedy = out.pointwise(Pointwise::eq, {target, top});
  out.graph.outputs = {{step::kLogprob, logprob}, {step::kGreedy, greedy}};
  if (finds_best) {
    out.graph.outputs.insert(out.graph.outputs.end(),
                             {{step::kBest, best}, {step::kBestLogprob, best_logprob}});
  }
  return simplify(std::move(out.graph));
}

}  // namespace tinyfuse
