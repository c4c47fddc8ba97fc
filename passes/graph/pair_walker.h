// Follows one pair of a query and a key backwards through a graph, for the matchers of attention.
//
// Each view on the way only changes the index of that element, [..., query, key]. So transposes,
// reshapes and repeated heads need no rules of their own, and a softmax over the wrong axis shows
// as an index that does not match.
#pragma once

#include <optional>
#include <set>

#include "passes/graph/queries.h"

namespace tinyfuse {

inline constexpr int kLargestHead = 256;
inline constexpr int kMostOps = 256;  // between two matmuls

inline bool is_head(const Size& size) {
  return size.constant() >= 1 && size.constant() <= kLargestHead;
}

inline bool widens(const Graph& graph, const Node& node) {
  return node.op == Op::cast && node.type.dtype == DType::f32 &&
         is_half(graph[node.inputs[0]].type.dtype);
}

// A matmul's element that is the product of a row for the query and a row for the key.
struct Product {
  Element element;
  bool swapped = false;  // the matmul is keys by queries
};

enum class Side { queries, keys };

// A matrix for each head of `pairs`, with a row for each query or key.
Shape rows_for(Shape pairs, Side side, const Size& columns);
// The element of a product's operand at each position of such matrices.
Element factor_of(const Graph& graph, const Product& product, const Shape& pairs, Side side);

// Pointwise work on the product of queries and keys, as a matcher finds it.
struct Logits {
  Shape shape;  // [..., queries, keys]
  Element logits;
  Product product;
  DType operand_type;        // of Q, K and V; narrower than the matmuls' if they were cast up
  std::set<NodeId> between;  // the nodes from that product on
};

class PairWalker {
 protected:
  // `dtype` is that of the matmul which the walk starts from.
  PairWalker(const Graph& graph, Shape shape, DType dtype)
      : graph_(graph), shape_(std::move(shape)), dtype_(dtype) {}

  // Looks through views, and through casts that round no more than that type does.
  Element strip(Element element) const;
  Element operand(const Element& of, int which) const {
    return strip({graph_[of.node].inputs[which], of.index});
  }
  bool is(const Element& element, Pointwise function) const {
    return is_pointwise(graph_[element.node], function);
  }
  bool is_constant(const Element& element, double value) const {
    return graph_[element.node].op == Op::constant &&
           as_double(graph_[element.node].value) == value;
  }
  // The key's axis is the first from the end, and the query's the second.
  bool varies_along(const Index& index, int from_end) const {
    return depends_on(index, axis_name(static_cast<int>(shape_.size()) - from_end));
  }
  // The same element, if it is a matmul's whose one side is blind to the key, and the other to the
  // query.
  std::optional<Product> as_product(const Element& element) const;
  // Looks for one behind the logits. A bias may be a matmul too, so one that varies with both comes
  // first.
  std::optional<Product> find_product(const Element& logits) const;

  const Graph& graph_;
  Shape shape_;  // [..., queries, keys]
  DType dtype_;
};

}  // namespace tinyfuse
