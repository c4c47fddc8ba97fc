// Work on positions alone, such as rotary angles, is the same however many tokens there are. Done
// for a whole context it has a fixed size, so it can run once at load, and a call reads its start.
#include "passes/graph_passes.h"
#include "passes/token_axes.h"

namespace tinyfuse {

Graph tabulate_positions(const Graph& graph, const Shape& ids, int64_t capacity) {
  const auto found = find_token_axes(graph, ids);
  const auto* axes = std::get_if<std::vector<TokenAxis>>(&found);
  if (axes == nullptr || !(*axes)[graph.outputs[0].node].from_ids()) return graph;
  const Substitution whole{{to_string(ids[1]), capacity}};
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    Node node = out.with_new_inputs(id);
    if (!(*axes)[id].from_ids()) return out.add(substitute(std::move(node), whole));
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Shape& shape = graph[graph[id].inputs[i]].shape();
      node.inputs[i] = out.view(node.inputs[i], shape, identity_index(shape));
    }
    return out.add(std::move(node));
  });
}

}  // namespace tinyfuse
