// Finds the product of queries and keys behind an element, and the operands behind that.
#include "passes/graph/pair_walker.h"

#include <algorithm>

namespace tinyfuse {
namespace {

// Adds the matmuls that an element is made from by pointwise work.
void collect_products(const Graph& graph, Element element, std::set<NodeId>& searched,
                      std::vector<Element>& products) {
  element = behind_views(graph, element);
  const Node& node = graph[element.node];
  if (searched.size() > kMostOps || !searched.insert(element.node).second) return;
  if (node.op == Op::matmul) products.push_back(element);
  if (!is_elementwise(node)) return;
  for (const NodeId input : node.inputs)
    collect_products(graph, {input, element.index}, searched, products);
}

}  // namespace

Shape rows_for(Shape pairs, Side side, const Size& columns) {
  if (side == Side::keys) pairs.rbegin()[1] = pairs.back();
  pairs.back() = columns;
  return pairs;
}

Element factor_of(const Graph& graph, const Product& product, const Shape& pairs, Side side) {
  const Node& matmul = graph[product.element.node];
  const int which = (side == Side::keys) != product.swapped ? 1 : 0;
  const Index axes = identity_index(rows_for(pairs, side, graph[matmul.inputs[0]].shape().back()));
  Index at = axes;
  // This side sees only one of query and key, so both can be its row.
  at.back() = axes.rbegin()[1];
  const Index element = apply_map(product.element.index, at);
  Index map(element.end() - 2, element.end());
  map[1 - which] = axes.back();
  map.insert(map.begin(), element.begin(),
             element.begin() + graph[matmul.inputs[which]].type.rank() - 2);
  return {matmul.inputs[which], map};
}

Element PairWalker::strip(Element element) const {
  while (true) {
    element = behind_views(graph_, element);
    const Node& node = graph_[element.node];
    const DType dtype = node.type.dtype;
    const bool harmless = dtype == DType::f32 || (is_half(dtype) && dtype == dtype_);
    if (node.op != Op::cast || !harmless || !is_float(graph_[node.inputs[0]].type.dtype))
      return element;
    element.node = node.inputs[0];
  }
}

std::optional<Product> PairWalker::as_product(const Element& element) const {
  const Node& matmul = graph_[element.node];
  if (matmul.op != Op::matmul) return std::nullopt;
  const Index& index = element.index;
  const Index left(index.begin(), index.end() - 1);
  Index right(index.begin(), index.begin() + graph_[matmul.inputs[1]].type.rank() - 2);
  right.push_back(index.back());
  const bool swapped = varies_along(left, 1) || varies_along(right, 2);
  if (swapped && (varies_along(left, 2) || varies_along(right, 1))) return std::nullopt;
  return Product{element, swapped};
}

std::optional<Product> PairWalker::find_product(const Element& logits) const {
  std::set<NodeId> searched;
  std::vector<Element> products;
  collect_products(graph_, logits, searched, products);
  std::stable_partition(products.begin(), products.end(), [&](const Element& product) {
    return varies_along(product.index, 1) && varies_along(product.index, 2);
  });
  for (const Element& each : products) {
    if (auto product = as_product(each)) return product;
  }
  return std::nullopt;
}

}  // namespace tinyfuse
