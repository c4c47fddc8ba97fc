// Broadcasts as NumPy does, and lowers the core ops whose work is mostly about shapes.
#include <algorithm>
#include <numeric>
#include <set>

#include "ir/read/read_ops.h"
#include "support/error.h"
#include "support/work.h"

namespace tinyfuse::reader {
namespace {

bool is_clamped(const Size& size) {
  for (const Size::Term& term : size.terms()) {
    for (const auto& atom : term.factors) {
      if (atom->kind == Atom::Kind::min || atom->kind == Atom::Kind::max) return true;
      if (!atom->is_variable() && is_clamped(atom->left)) return true;
    }
  }
  return false;
}

// Such as the size of x[-1:], which is 1 unless x is empty.
bool is_one_or_empty(const Size& size) { return is_clamped(size) && provably_le(size, 1); }

std::optional<Size> broadcast_size(const Call& call, const Size& a, const Size& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (is_one_or_empty(a) == is_one_or_empty(b)) return common_size(call, a, b);
  const Size& narrow = is_one_or_empty(a) ? a : b;
  const Size& wide = is_one_or_empty(a) ? b : a;
  call.require(narrow - min(wide, 1),
               "an empty axis does not broadcast: " + call.describe_operands() + ".");
  return wide;
}

void require_sizes(const Call& call, const Shape& shape) {
  for (const Size& size : shape) {
    call.require(size, fmt::format("the size {} must not be negative.", to_string(size)));
  }
}

// The least of some sizes, with no min() for one that is provably not the least.
Size least_of(std::vector<Size> sizes) {
  for (size_t k = sizes.size(); k-- > 0;) {
    const auto covers = [&](const Size& other) {
      return &other != &sizes[k] && provably_le(other, sizes[k]);
    };
    if (std::any_of(sizes.begin(), sizes.end(), covers)) {
      sizes.erase(sizes.begin() + static_cast<ptrdiff_t>(k));
    }
  }
  Size least = sizes[0];
  for (size_t k = 1; k < sizes.size(); ++k) least = min(least, sizes[k]);
  return least;
}

// Exporters write the largest integer for "to the end", and sums with that would overflow.
std::optional<Size> slice_attribute(const Call& call, const std::string& name) {
  const Value value = call.attribute(name);
  if (std::holds_alternative<std::monostate>(value)) return std::nullopt;
  if (std::holds_alternative<Size>(value)) return std::get<Size>(value);
  return std::clamp(to_integer(value, in_quotes(name)), -kLargestSize, kLargestSize);
}

// A negative end of a slice counts from the end of the axis.
Size from_the_start(const Size& position, const Size& extent) {
  if (position == kLargestSize) return extent;
  if (position == -kLargestSize) return -1;
  // In the second case it is negative only on an empty axis, where it makes no difference.
  if (provably_le(0, position) || provably_le(extent - 1, position)) return position;
  if (provably_le(position, -1)) return position + extent;
  return position + extent * min(max(-position, 0), 1);
}

NodeId remove_axis(Builder& builder, NodeId x, int axis) {
  Shape shape = builder[x].shape();
  shape.erase(shape.begin() + axis);
  Index map = identity_index(shape);
  map.insert(map.begin() + axis, 0);
  return builder.view(x, shape, map);
}

// Whether the indices are an input of two axes, as token ids are, and the table is made of weights.
bool embeds_ids(const Builder& builder, NodeId table, NodeId indices) {
  while (builder[indices].op == Op::view || builder[indices].op == Op::cast)
    indices = builder[indices].inputs[0];
  if (builder[indices].op != Op::input || builder[indices].type.rank() != 2) return false;
  bool has_weight = false;
  for (std::set<NodeId> left{table}; !left.empty(); count_work(1)) {
    const Node& node = builder[left.extract(std::prev(left.end())).value()];
    if (node.op == Op::input) return false;
    has_weight = has_weight || node.op == Op::weight;
    left.insert(node.inputs.begin(), node.inputs.end());
  }
  return has_weight;
}

// Operand 1 of a gather or a scatter, whose table is operand 0.
NodeId indices_of(const Call& call, const Size& extent, bool from_end) {
  NodeId indices = call.operands[1].node;
  if (!call.operands[1].is_tensor()) {
    const Size index = to_size(call.operands[1].number, "an index");
    const std::string message = fmt::format("the index {} is out of range: {}.", to_string(index),
                                            call.describe(call.operands[0]));
    call.require(extent - 1 - index, message);
    call.require(from_end ? extent + index : index, message);
    indices = fill(call.builder, index, {DType::i64, {}});
  }
  if (!is_integer(call.builder[indices].type.dtype)) {
    fail("the indices must be i32 or i64, but {}. The table comes first, then the indices.",
         call.describe(call.operands[1]));
  }
  return indices;
}

// The shape of what the indices pick from a table.
Shape picked_shape(const TensorType& table, int axis, const Shape& indices) {
  Shape shape = table.shape;
  shape.insert(shape.erase(shape.begin() + axis), indices.begin(), indices.end());
  check_limits({table.dtype, shape});
  return shape;
}

NodeId stretched(const Call& call, NodeId x, const Shape& shape) {
  const Shape own = call.shape_of(x);
  bool fits = own.size() <= shape.size();
  for (size_t k = 0; fits && k < own.size(); ++k) {
    const Size& size = shape[shape.size() - own.size() + k];
    const bool may_stretch = own[k] == 1 || (size != 1 && !is_one_or_empty(size));
    fits = (may_stretch ? broadcast_size(call, own[k], size) : common_size(call, own[k], size))
               .has_value();
  }
  if (!fits) {
    fail("{}, which does not broadcast to {}. From the last axis, its sizes must be equal or 1.",
         call.describe(call.operands.back()), to_string(shape));
  }
  return broadcast_to(call.builder, x, shape);
}

}  // namespace

std::optional<Size> common_size(const Call& call, const Size& a, const Size& b) {
  if (a == b) return a;
  if (!is_clamped(a) && !is_clamped(b)) return std::nullopt;
  call.require_equal(a, b,
                     fmt::format("the sizes {} and {} must be equal: {}.", to_string(a),
                                 to_string(b), call.describe_operands()));
  return is_clamped(a) ? b : a;
}

std::optional<Shape> broadcast_shapes(const Call& call, const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(call, b, a);
  Shape shape = a;
  for (size_t k = 0; k < b.size(); ++k) {
    Size& size = shape[a.size() - b.size() + k];
    const std::optional<Size> wider = broadcast_size(call, size, b[k]);
    if (!wider) return std::nullopt;
    size = *wider;
  }
  return shape;
}

NodeId broadcast_to(Builder& builder, NodeId x, const Shape& shape) {
  const Shape own = builder[x].shape();
  if (own == shape) return x;
  const Index position = identity_index(shape);
  Index map;
  for (size_t k = 0; k < own.size(); ++k) {
    const size_t axis = shape.size() - own.size() + k;
    const bool stretches = own[k] != shape[axis] && (own[k] == 1 || is_one_or_empty(own[k]));
    map.push_back(stretches ? Size(0) : position[axis]);
  }
  return builder.view(x, shape, map);
}

NodeId insert_axis(Builder& builder, NodeId x, int axis) {
  Shape shape = builder[x].shape();
  shape.insert(shape.begin() + axis, 1);
  Index map = identity_index(shape);
  map.erase(map.begin() + axis);
  return builder.view(x, shape, map);
}

NodeId lower_iota(const Call& call) {
  const Shape shape = {
      to_size(value_of(call.json.at("size"), "\"size\"", call.lookup), "\"size\"")};
  require_sizes(call, shape);
  if (range_of(shape[0]).min > int64_t{1} << 31) {
    fail("the size {} is over the limit of 2^31, since the result is i32.", to_string(shape[0]));
  }
  return call.builder.index(identity_index(shape)[0], {DType::i32, shape});
}

NodeId lower_reshape(const Call& call) {
  const NodeId x = call.tensor(0);
  Shape shape = read_shape(call.json.at("shape"), call.lookup);
  const std::string asked =
      fmt::format("{} and \"shape\" is {}", call.describe_operands(), to_string(shape));
  const Size count = element_count(call.shape_of(x));
  check_complexity(count);
  if (std::count(shape.begin(), shape.end(), Size(-1)) > 1)
    fail("only one size may be -1: {}.", asked);
  const auto inferred = std::find(shape.begin(), shape.end(), Size(-1));
  if (inferred != shape.end()) *inferred = 1;
  require_sizes(call, shape);
  if (inferred != shape.end()) {
    const Size rest = element_count(shape);
    if (rest == 0) fail("-1 is ambiguous beside a size of 0: {}. Write the size out.", asked);
    *inferred = floor_div(count, rest);
  }
  call.require_equal(count, element_count(shape),
                     fmt::format("the numbers of elements differ: {}.", asked));
  return call.builder.reshape(x, shape);
}

NodeId lower_broadcast(const Call& call) {
  const NodeId x = call.tensor(0);
  const Shape shape = read_shape(call.json.at("shape"), call.lookup);
  require_sizes(call, shape);
  return stretched(call, x, shape);
}

NodeId lower_transpose(const Call& call) {
  const NodeId x = call.tensor(0);
  const int rank = call.builder[x].type.rank();
  std::vector<int> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  if (!call.json.find("perm")) return call.builder.transpose(x, {axes.rbegin(), axes.rend()});
  std::vector<int> permutation;
  for (const Json& axis : call.json.list_at("perm")) {
    permutation.push_back(
        checked_axis(to_integer(value_of(axis, "an axis", call.lookup), "an axis"), rank));
  }
  if (!std::is_permutation(axes.begin(), axes.end(), permutation.begin(), permutation.end())) {
    fail("\"perm\" must name each of the {} axes once: {}.", rank, call.describe_operands());
  }
  return call.builder.transpose(x, permutation);
}

NodeId lower_slice(const Call& call) {
  const NodeId x = call.tensor(0);
  Shape shape = call.shape_of(x);
  const int axis = call.axis(0, static_cast<int>(shape.size()));
  const Size n = shape[axis];
  const Size step = slice_attribute(call, "step").value_or(1);
  const bool backwards = step != 0 && provably_le(step, 0);
  const Size stride = backwards ? -step : step;
  call.require(stride - 1, "\"step\" must not be 0, or change its sign.");
  const auto end = [&](const std::string& name, const Size& fallback) {
    const std::optional<Size> written = slice_attribute(call, name);
    return written ? from_the_start(*written, n) : fallback;
  };
  const Size start = end("start", backwards ? n - 1 : 0);
  const Size stop = end("stop", backwards ? -1 : n);
  // The slice covers what [low, high) shares with [0, n).
  const Size low = backwards ? stop + 1 : start;
  const Size high = backwards ? start + 1 : stop;
  shape[axis] = ceil_div(max(least_of({high - low, high, n - low, n}), 0), stride);
  const Size first = backwards ? min(start, n - 1) : max(start, 0);
  Index map = identity_index(shape);
  map[axis] = shape[axis] == 0 ? Size(0) : first + step * map[axis];
  return call.builder.view(x, shape, map);
}

NodeId lower_concat(const Call& call) {
  std::vector<NodeId> parts;
  parts.reserve(call.operands.size());
  for (int k = 0; k < call.operands.size(); ++k) parts.push_back(call.tensor(k));
  Shape shape = call.shape_of(parts[0]);
  const int axis = call.axis(0, static_cast<int>(shape.size()));
  for (size_t k = 1; k < parts.size(); ++k) {
    const Shape own = call.shape_of(parts[k]);
    bool fits = own.size() == shape.size();
    for (int other = 0; fits && other < shape.size(); ++other) {
      if (other == axis) continue;
      const std::optional<Size> size = common_size(call, shape[other], own[other]);
      fits = size.has_value();
      shape[other] = size.value_or(0);
    }
    if (!fits) {
      fail("shapes may differ only along axis {}: {} and {}.", axis,
           call.describe(call.operands[0]), call.describe(call.operands[k]));
    }
  }
  for (NodeId& part : parts) {
    shape[axis] = call.shape_of(part)[axis];
    part = broadcast_to(call.builder, part, shape);
  }
  return parts.size() == 1 ? parts[0] : call.builder.concat(parts, axis);
}

NodeId lower_gather(const Call& call) {
  Builder& builder = call.builder;
  const NodeId table = call.tensor(0);
  const int axis = call.axis(0, builder[table].type.rank());
  const Operand& given = call.operands[1];
  const bool from_end = call.json.find("from_end") != nullptr
                            ? call.flag("from_end")
                            : !given.is_tensor() || !embeds_ids(builder, table, given.node);
  const NodeId indices = indices_of(call, call.shape_of(table)[axis], from_end);
  const TensorType type = builder[indices].type;
  const Shape shape = picked_shape(builder[table].type, axis, type.shape);
  // The indices take the result's axes from `axis` on, and the table takes the others.
  Index map = identity_index(shape);
  const auto begin = map.begin() + axis;
  const NodeId positions = builder.view(indices, shape, {begin, begin + type.rank()});
  map.insert(map.erase(begin, begin + type.rank()), 0);
  const NodeId gathered = builder.gather(table, map, {axis}, {positions});
  builder.graph.nodes[gathered].from_end = from_end;
  return gathered;
}

NodeId lower_scatter(const Call& call) {
  Builder& builder = call.builder;
  const NodeId table = call.tensor(0);
  const TensorType type = builder[table].type;
  const int axis = call.axis(0, type.rank());
  const bool from_end = call.json.find("from_end") == nullptr || call.flag("from_end");
  const bool accumulates = call.flag("accumulate");
  if (accumulates && type.dtype == DType::boolean)
    fail("it adds numbers, but {}. Cast to i32 to count.", call.describe(call.operands[0]));
  const NodeId indices = indices_of(call, type.shape[axis], from_end);
  const Shape picked = picked_shape(type, axis, call.shape_of(indices));
  const Operand& given = call.operands[2];
  const NodeId updates = given.is_tensor() ? stretched(call, given.node, picked)
                                           : fill(builder, given.number, {type.dtype, picked});
  const Shape flat = {element_count(call.shape_of(indices))};
  const NodeId positions = builder.reshape(indices, flat);
  const NodeId scattered = builder.scatter(
      table, axis, positions, builder.reshape(updates, picked_shape(type, axis, flat)),
      accumulates ? std::optional(Reduction::sum) : std::nullopt);
  builder.graph.nodes[scattered].from_end = from_end;
  builder.graph.nodes[scattered].any_order = call.flag("any_order") && accumulates;
  return scattered;
}

NodeId lower_matmul(const Call& call) {
  Builder& builder = call.builder;
  NodeId a = call.tensor(0);
  NodeId b = call.tensor(1);
  if (builder[a].shape().empty() || builder[b].shape().empty()) {
    fail("each operand needs an axis: {}. Use mul to scale by a scalar.", call.describe_operands());
  }
  if (builder[a].type.dtype == DType::boolean) {
    fail("it takes numbers, but {}. Cast them first.", call.describe_operands());
  }
  const bool a_is_vector = builder[a].type.rank() == 1;
  const bool b_is_vector = builder[b].type.rank() == 1;
  if (a_is_vector) a = insert_axis(builder, a, 0);
  if (b_is_vector) b = insert_axis(builder, b, 1);
  const Shape left = call.shape_of(a);
  const Shape right = call.shape_of(b);
  const std::optional<Size> inner = common_size(call, left.back(), right.end()[-2]);
  if (!inner) {
    const std::string& name = call.operands[1].name;
    fail("inner sizes differ: {}. {}", call.describe_operands(),
         left.back() == right.back() && !b_is_vector
             ? fmt::format("Transpose the last two axes of {}.", name)
             : "It takes [..., m, k] and [..., k, n].");
  }
  const std::optional<Shape> batch =
      broadcast_shapes(call, {left.begin(), left.end() - 2}, {right.begin(), right.end() - 2});
  if (!batch) {
    fail("the leading sizes do not broadcast: {}. They must be equal or 1.",
         call.describe_operands());
  }
  const auto matrices = [&](NodeId x, Shape shape, const Size& rows, const Size& columns) {
    shape.insert(shape.end(), {rows, columns});
    return broadcast_to(builder, x, shape);
  };
  a = matrices(a, *batch, left.end()[-2], *inner);
  b = matrices(b, right.size() == 2 ? Shape{} : *batch, *inner, right.back());
  NodeId y = builder.matmul(a, b);
  const int row_axis = static_cast<int>(batch->size());
  if (b_is_vector) y = remove_axis(builder, y, row_axis + 1);
  return a_is_vector ? remove_axis(builder, y, row_axis) : y;
}

}  // namespace tinyfuse::reader
