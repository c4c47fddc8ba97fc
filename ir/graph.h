// Defines the op IR: a list of nodes, each of which makes one tensor from tensors before it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/encoding.h"
#include "ir/pointwise.h"
#include "ir/shape.h"

namespace tinyfuse {

using NodeId = int;

// Below, `i` is a position in the result, and map(i) is the node's index map there.
enum class Op {
  input,     // given by the caller, under the node's name
  weight,    // read from a checkpoint or from the weight graph, under the node's name
  state,     // kept between calls, under the node's name; starts as zeros
  constant,  // `value` everywhere
  index,     // map(i)[0] as a number: an iota, or a size used as a value

  pointwise,  // `function` of the inputs, which all have the result's shape
  cast,       // the input, converted to the result's type
  view,       // input[map(i)]: every reshape, broadcast, transpose and slice
  // As a view, except that the position along axes[k] is the integer inputs[k + 1][i], and the map
  // holds 0 there. A position that is out of range is an error.
  gather,
  concat,  // along `axis`
  reduce,  // `reduction` along `axis`, which the result lacks; of nothing it is the identity
  scan,    // the sum of the elements up to and including this one along `axis`
  // inputs[0] after each inputs[1][j] in turn is written at the position that a gather would read
  // for j. The map is in the axes of inputs[1], and keeps all but the one in `axes`. The integers
  // inputs[2] vary only along that.
  scatter,

  // [..., m, k] x [k, n], or [..., m, k] x [..., k, n] with equal leading sizes. The operands share
  // a type. 16-bit operands are summed in f32 and may give an f32 result.
  matmul,
  // q[..., m, d] x k[..., n, d] transposed, typed as a matmul. It is never stored: only pointwise
  // ops and casts lie between it and the one attention that uses it.
  scores,
  // softmax(logits[..., m, n]) x v[..., n, e], over the keys in `band` alone. A third input,
  // i32[...], is the position of the first query, which is otherwise 0. With n = 0 it is zeros.
  //
  // Both have a packed form, in which the m queries are those of several sequences in turn, at
  // least one of each. Their last input, i32[sequences + 1], says where each starts. Then k and v
  // have a first axis of sequences, and the third input of attention is i32[sequences]. Or else
  // they have none, and are packed as the queries are. Then n is at least the longest sequence.
  attention,
  // The state inputs[0] after inputs[1][j] is written at the position that a gather would read
  // for j, with inputs[k + 2] as the integers. Here the map is in the axes of inputs[1]. The
  // write is in place, and nothing else reads the state node.
  cache_write,
  // The bytes of a weight with this `encoding`, from its codes [columns, depth] and, if it has
  // groups, their scales and zero points. The codes are i8, or else f32 that is rounded to fp8.
  encode,
  // The f32 logarithm of the sum of exponentials in each row of the attention inputs[0]. A row of
  // -inf gives -inf if that attention has `zero_if_masked`, and otherwise NaN.
  log_sum_exp,
  // A `gradient` of an attention, over the keys in `band` alone. See backward::Input.
  attention_backward,
};

// The inputs of attention_backward. With weights = exp(logits - log_sums), the gradient of the
// values is weights^T x incoming, and needs only the first three. That of the scores is
// weights * (incoming x values^T - deltas) * slopes. Times the keys it gives that of the queries,
// and its transpose times the queries gives that of the keys.
namespace backward {
enum Input {
  kLogits,    // [..., m, n], as for attention
  kLogSums,   // f32[..., m]
  kIncoming,  // [..., m, e], the gradient of the attention's result
  kValues,    // [..., n, e]
  kDeltas,    // f32[..., m]
  kSlopes,    // f32[..., m, n], pointwise work on the same scores: the derivative of the logits
  kFactors,   // those keys or queries, which are an operand of the scores
};
}  // namespace backward

// The last has the columns of both, side by side.
enum class Gradient { queries, keys, values, keys_and_values };

enum class Reduction { sum, max, min, argmax };

// The keys j that a query at position p attends to: p + low <= j <= p + high.
struct Band {
  std::optional<Size> low;
  std::optional<Size> high;
  bool operator==(const Band&) const = default;
};

struct Node {
  Op op = Op::constant;
  TensorType type;
  std::vector<NodeId> inputs;
  // The source graph's name for the value that this node is, or helps to make: "h.3.mlp.up".
  // Unique only among the inputs, weights and states.
  std::string name;
  std::string source_op;  // the op as the source graph wrote it, such as "layer_norm"
  std::string viewed;     // the name of the view that this one was written on, and has merged with
  std::string remark;     // a sentence for whoever reads its kernel, from a pass that changed it

  Scalar value = int64_t{0};  // in a slice of packed queries, the number of the first
  Pointwise function = Pointwise::neg;
  Reduction reduction = Reduction::sum;
  int axis = 0;
  Index map;
  std::vector<int> axes;
  Band band;
  // attention: the finite logit, if any, that the graph as written gives the keys outside the band.
  // Those would count in a row whose best logit is near it, so such a row is NaN.
  std::optional<double> mask_fill;
  // gather and scatter: a negative position counts from the end, or else is out of range.
  bool from_end = true;
  bool combines = false;  // scatter: it joins an update to what is there by `reduction`, sum or max
  bool any_order = false;       // scatter: its sums need not have the same bits in every run
  bool zero_if_masked = false;  // attention: a row of -inf has weights of 0 rather than NaN
  Gradient gradient = Gradient::queries;
  bool paired = false;  // matmul: a hint that columns 2i and 2i + 1 are used together
  // weight: it is stored so, and only a matmul template can read it.
  std::optional<WeightEncoding> encoding;

  const Shape& shape() const { return type.shape; }
  // What an attention's best logit must reach in each row.
  double least_top() const { return mask_fill.value() / 2; }
};

struct Output {
  std::string name;
  NodeId node;
};

// Something that the sizes of a call must satisfy, such as a reshape's dividing evenly.
struct Requirement {
  Size nonnegative;
  std::string message;  // names the node and the cause
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  std::vector<Requirement> requirements;

  const Node& operator[](NodeId id) const { return nodes[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes.size()); }
};

std::string_view name_of(Op op);
std::string_view name_of(Reduction reduction);
std::string_view name_of(Gradient gradient);
bool is_elementwise(const Node& node);          // pointwise or a cast
bool is_leaf(const Node& node);                 // already in memory
bool is_write(const Node& node);                // a scatter or a cache_write
bool is_attention(const Node& node);            // forward or backward
bool is_packed(const Node& node);               // scores or attention in that form
bool varies_along(const Node& node, int axis);  // whether its map depends on that axis
TensorType stored_type(const Node& node);       // its own, or that of an encoded weight's bytes
std::vector<NodeId> nodes_of(const Graph& graph, Op op);
// For each node, the nodes that read it, once for each operand.
std::vector<std::vector<NodeId>> users_of(const Graph& graph);

// Throws an InternalError that names the first node to break the rules above.
void verify(const Graph& graph);

std::string to_string(const Graph& graph);  // one line a node

}  // namespace tinyfuse
