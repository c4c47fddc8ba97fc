// Turns work on positions alone, such as rotary angles, into a table for the whole context. The
// table has a fixed size, so it is computed once at load, and a call reads its start.
#include <algorithm>

#include "passes/lm/lm_passes.h"
#include "passes/lm/token_axes.h"

namespace tinyfuse {

Graph tabulate_positions(const Graph& graph, const Shape& ids, int64_t capacity) {
  const auto found = find_token_axes(graph, ids);
  const auto* axes = std::get_if<std::vector<TokenAxis>>(&found);
  if (axes == nullptr || !(*axes)[graph.outputs[0].node].from_ids()) return graph;
  const std::string tokens = to_string(ids[1]);
  const auto has_tokens = [&](const Size& size) { return depends_on(size, tokens); };
  std::vector<bool> is_widened(graph.size());
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    Node node = out.with_new_inputs(id);
    // A table of pairs of positions is too large to keep, and each call would make all of it.
    is_widened[id] =
        !(*axes)[id].from_ids() && std::ranges::count_if(node.shape(), has_tokens) <= 1 &&
        std::ranges::all_of(graph[id].inputs, [&](NodeId input) { return is_widened[input]; });
    if (is_widened[id]) return out.add(substitute(std::move(node), {{tokens, capacity}}));
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Shape& shape = graph[graph[id].inputs[i]].shape();
      node.inputs[i] = out.view(node.inputs[i], shape, identity_index(shape));
    }
    return out.add(std::move(node));
  });
}

}  // namespace tinyfuse
