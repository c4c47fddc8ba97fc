// Declares the passes from one graph to another, in the order that passes/compile.cpp runs them.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/bind.h"
#include "passes/graph/outline.h"
#include "passes/graph/quantize.h"
#include "passes/graph/rewrite.h"

namespace tinyfuse {

// Replaces matmul, pointwise work, softmax, matmul with `scores` and `attention` nodes. For each
// near match that it refuses, it adds the reason to `notes`. With `allows_log_sums`, the softmax's
// log-sum-exp may be used too, and becomes a node of its own.
Graph recognise_attention(const Graph& graph, std::vector<std::string>& notes,
                          bool allows_log_sums = false);
// Replaces each matmul that gives a gradient of an attention, from weights that the graph computes
// again out of the scores and their log-sum-exp, with an attention_backward node.
Graph recognise_attention_backward(const Graph& graph);

// Moves positional masks out of each attention's logits and into its band, so tiles can be skipped.
// It takes only masks whose fill no score can compete with, so results stay the same.
Graph extract_bands(const Graph& graph);
// The same for a mild fill, such as -1e4, which a KV cache cannot do without. It sets mask_fill.
Graph extract_mild_bands(const Graph& graph);

// A bool that is the same for all of an attention's queries, and masks keys with -inf.
struct PaddingMask {
  NodeId node;
  bool of_kept_keys;
  std::map<NodeId, double> where_kept;  // the nodes of the logits whose values then follow
};
std::optional<PaddingMask> find_padding_mask(const Graph& graph, NodeId attention);

// Undoes recognise_attention and extract_bands, for a graph whose attentions are not to be fused. A
// mask and a softmax take the names that they have in `source`.
Graph spell_out_attention(const Graph& graph, const Graph& source);

// Moves a norm's gain and shift into the weights of the matmul after it, unless those are `stored`.
Graph fold_norms(const Graph& graph, const StoredEncodings& stored = {});

// Rounds the inputs and results of norms whose results are also residuals to `dtype`.
Graph narrow_residuals(const Graph& graph, DType dtype);

// Gives matmul and attention operands, and embedding tables, the type `dtype`. Sums stay f32.
Graph set_precision(const Graph& graph, DType dtype);

// Makes one matmul of those that share an input and an encoding, and makes neighbours of columns
// that meet.
Graph merge_matmuls(const Graph& graph, MergedNames* names = nullptr,
                    const StoredEncodings& stored = {});

// Does so for matrices that are inputs, in nn.Linear's layout, where the matmul `suits`. Nothing
// prepares those, so they become a concat for which `is_stack` holds, and keep their order.
Graph merge_matmuls_by_inputs(const Graph& graph, const std::function<bool(NodeId)>& suits);
// Whether the node is a few input matrices, one below the other, that TMA can read where they are.
bool is_stack(const Graph& graph, NodeId id);

// Pads K, the inner dimension, of 16-bit matmuls to a size that tensor cores can take.
Graph pad_depth(const Graph& graph);
// Gives one matmul such operands. Below this K, plain threads take no longer than the copies.
void pad_operands(Builder& out, Node& matmul);
inline constexpr int64_t kLeastPadded = 64;

// Whether the graph has large and costly work that needs no input, and yet cannot be hoisted.
bool has_oversized_table(const Graph& graph);

// The work that runs once at load. All of a plan's programs share it.
class WeightGraph {
 public:
  struct Encodings {
    std::optional<Code> quantize;
    bool spares_head = false;  // a language model's loses too much by that
    StoredEncodings stored;
  };
  WeightGraph() = default;
  explicit WeightGraph(Encodings encodings) : encodings_(std::move(encodings)) {}

  // Moves the graph's weight-only work here, and gives it weight nodes that name the results.
  Graph hoist_from(const Graph& graph);
  Graph finish() const { return simplify(work_.builder.graph); }

 private:
  std::string publish(NodeId node, const std::string& wanted_name);
  std::optional<Quantized> encoded(NodeId by_column, bool is_head);

  Encodings encodings_;
  Simplifier work_;
  std::map<NodeId, std::optional<Quantized>> kept_;
  std::map<NodeId, Quantized> quantized_;
  std::map<NodeId, std::string> published_;
  std::set<std::string> names_;
};

}  // namespace tinyfuse
