// Declares the evaluator's ops on arrays. ir/graph.h gives their meaning.
#pragma once

#include <span>

#include "ir/array.h"
#include "ir/graph.h"

namespace tinyfuse::cpu {

// Any op but a leaf or a log_sum_exp. Its Errors name the node.
Array compute(const Node& node, const Bindings& sizes, std::span<const Array> inputs);

// Ops with an index map. A view is a gather with no positions.
Array index(const Node& node, const Bindings& sizes);
Array gather(const Node& node, const Bindings& sizes, const Array& table,
             std::span<const Array> positions);
void cache_write(const Node& node, const Bindings& sizes, const Array& state, const Array& values,
                 std::span<const Array> positions);
Array scatter(const Node& node, const Bindings& sizes, const Array& table, const Array& updates,
              std::span<const Array> positions);

Array pointwise(Pointwise function, std::span<const Array> operands, DType dtype);
Array cast(const Array& x, DType dtype);
Array reduce(Reduction reduction, const Array& x, int axis, DType dtype);
Array scan(const Array& x, int axis);

Array encode(const Node& node, std::span<const Array> parts);
Tensor decode(const Node& weight, const Tensor& bytes);  // the values of an encoded weight

Array transposed(Array array);  // its last two axes
Array matmul(const Array& a, const Array& b, DType dtype);
Array scores(const Node& node, const Bindings& sizes, std::span<const Array> inputs);
Array attention(const Node& node, const Bindings& sizes, std::span<const Array> inputs);
Array log_sum_exp(const Node& attention, const Bindings& sizes, const Array& logits);
Array attention_backward(const Node& node, const Bindings& sizes, std::span<const Array> inputs);

}  // namespace tinyfuse::cpu
