// Checks one core op as a graph writes it, and lowers it to the op IR.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "ir/read/read_expression.h"

namespace tinyfuse::reader {

// A tensor, or else a number or size whose type is settled by the op that uses it.
struct Operand {
  NodeId node = -1;
  Value number;
  std::string name;  // as it was written, for messages

  bool is_tensor() const { return node >= 0; }
};

// One node of the source graph, on its way into the builder.
struct Call {
  Builder& builder;
  const Json& json;
  const Lookup& lookup;
  std::string place;  // for the messages of requirements
  std::vector<Operand> operands;

  // An attribute, which is null if it is not written.
  Value attribute(const std::string& name) const;
  bool flag(const std::string& name) const;
  int axis(int fallback, int rank) const;

  NodeId tensor(int k) const;  // operand k; a number becomes a scalar
  Shape shape_of(NodeId x) const { return builder[x].shape(); }
  std::string describe(const Operand& operand) const;  // q is f32[batch, 64]
  std::string describe_operands() const;

  // Throws an Error at once if `nonnegative` cannot be so, and otherwise leaves it to each run.
  void require(const Size& nonnegative, const std::string& message) const;
  void require_equal(const Size& a, const Size& b, const std::string& message) const;
};

Names core_op_names();
Names attributes_of(const std::string& op);
// Throws an Error if the call does not fit the op.
NodeId lower_core_op(const std::string& op, const Call& call);

DType read_dtype(const Json& json, const Lookup& lookup);  // a type, or a value that names one
Shape read_shape(const Json& json, const Lookup& lookup);
void check_limits(const TensorType& type);
int checked_axis(int64_t axis, int rank);

// A tensor that holds a number everywhere. Throws an Error if the type cannot hold it.
NodeId fill(Builder& builder, const Value& number, const TensorType& type);

// The rest is in read_shape_ops.cpp.

// The size that two axes share, if they can. A size that a slice clamped, such as min(n, 1024),
// may meet n, under a requirement that they are equal.
std::optional<Size> common_size(const Call& call, const Size& a, const Size& b);
std::optional<Shape> broadcast_shapes(const Call& call, const Shape& a, const Shape& b);
// `shape` must come from those two functions.
NodeId broadcast_to(Builder& builder, NodeId x, const Shape& shape);
NodeId insert_axis(Builder& builder, NodeId x, int axis);

NodeId lower_iota(const Call& call);
NodeId lower_reshape(const Call& call);
NodeId lower_broadcast(const Call& call);
NodeId lower_transpose(const Call& call);
NodeId lower_slice(const Call& call);
NodeId lower_concat(const Call& call);
NodeId lower_gather(const Call& call);
NodeId lower_scatter(const Call& call);
NodeId lower_matmul(const Call& call);

}  // namespace tinyfuse::reader
