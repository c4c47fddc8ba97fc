// Spells --dtype out as casts, so that every later pass sees only types.
#include "passes/graph/graph_passes.h"

namespace tinyfuse {

Graph set_precision(const Graph& graph, DType dtype) {
  const std::vector<bool> known = known_at_load(graph);
  Rewriter out(graph);

  // The cast goes beneath a view of a weight, and beneath a view that repeats its source. Then one
  // copy feeds all the views, and repeated heads are not spelled out in memory.
  const auto operand = [&](NodeId old) {
    const Node& node = graph[old];
    const NodeId source = behind_views(graph, old);
    if (node.op == Op::view && (known[source] || repeats_elements(graph, node))) {
      out.name = graph[source].name;
      return out.view(out.cast(out.now(source), dtype), node.shape(), node.map);
    }
    out.name = node.name;
    return out.cast(out.now(old), dtype);
  };

  return out.rewrite([&](NodeId id) {
    out.source_op.clear();  // these casts are not the source's
    Node node = out.with_new_inputs(id);
    const std::vector<NodeId>& in = graph[id].inputs;
    const DType written = node.type.dtype;
    if (known[id] || !is_float(written)) return out.add(std::move(node));
    if (node.op == Op::matmul || node.op == Op::scores || node.op == Op::attention) {
      if (graph[in[1]].type.dtype == dtype) return out.add(std::move(node));
      if (node.op != Op::attention) node.inputs[0] = operand(in[0]);
      node.inputs[1] = operand(in[1]);
      node.type.dtype = DType::f32;
    } else if (node.op == Op::attention_backward) {
      if (graph[in[backward::kIncoming]].type.dtype == dtype) return out.add(std::move(node));
      for (const size_t input : {backward::kIncoming, backward::kValues, backward::kFactors}) {
        if (input < in.size()) node.inputs[input] = operand(in[input]);
      }
      node.type.dtype = DType::f32;
    } else if (node.op == Op::log_sum_exp) {
      if (out[node.inputs[0]].op == Op::cast) node.inputs = out[node.inputs[0]].inputs;
    } else if (node.op == Op::gather && graph[behind_views(graph, in[0])].op == Op::weight &&
               is_half(dtype)) {
      node.inputs[0] = operand(in[0]);
      node.type.dtype = dtype;
    }
    out.name = node.name;
    return out.cast(out.add(std::move(node)), written);
  });
}

}  // namespace tinyfuse
