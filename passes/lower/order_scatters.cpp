// Makes a scatter give the same bits in every run, with no sort and in linear time.
//
// An atomic maximum, and an atomic sum of integers, come out the same in any order. A maximum of
// the updates' numbers finds the last at each position, and the others there then write its value.
// Floats are summed in fixed point, in a unit that the largest term at each position sets, unless
// the graph allows any order.
#include "passes/lower/order_scatters.h"

#include <cmath>
#include <utility>

#include "passes/graph/rewrite.h"

namespace tinyfuse {
namespace {

// By how much an integer rises with `variable`, if that is a known constant.
std::optional<int64_t> slope_of(const Graph& graph, const Element& given,
                                const std::string& variable, int steps = 6) {
  const auto [id, index] = behind_views(graph, given);
  const Node& node = graph[id];
  if (node.op == Op::constant || !depends_on(index, variable)) return 0;
  if (!is_integer(node.type.dtype) || steps == 0) return std::nullopt;
  if (node.op == Op::index) {
    const std::optional<Size> stride = stride_of(apply_map(node.map[0], index), variable);
    return stride ? stride->constant() : std::nullopt;
  }
  if (node.op != Op::cast && !is_pointwise(node, Pointwise::add)) return std::nullopt;
  int64_t sum = 0;
  for (const NodeId input : node.inputs) {
    const std::optional<int64_t> slope = slope_of(graph, {input, index}, variable, steps - 1);
    if (!slope || std::abs(*slope) > 1) return std::nullopt;
    sum += *slope;
  }
  return sum;
}

// A vector of positions along one axis of a table.
struct Positions {
  NodeId vector;
  int axis;
  bool from_end;
};

class ScatterOrderer {
 public:
  ScatterOrderer(Builder& out, Node scatter)
      : out_(out),
        scatter_(std::move(scatter)),
        axis_(scatter_.axes[0]),
        count_(out[scatter_.inputs[1]].shape()[axis_]) {}

  NodeId run(const Bindings& typical) {
    const NodeId table = scatter_.inputs[0];
    const NodeId updates = scatter_.inputs[1];
    Index map(scatter_.type.rank(), 0);
    map[axis_] = identity_index({count_})[0];
    const Positions at{out_.view(scatter_.inputs[2], {count_}, map), axis_, scatter_.from_end};
    const bool are_alike = out_[behind_views(out_.graph, updates)].op == Op::constant;
    if (scatter_.combines ? is_integer(scatter_.type.dtype) : are_alike || are_distinct(at))
      return out_.add(scatter_);
    if (!scatter_.combines) return write(table, at, read(updates, last_at(at)));
    if (are_distinct(at)) return write(table, at, apply(Pointwise::add, read(table, at), updates));

    if (scatter_.any_order && scatter_.type.dtype == DType::f32) return out_.add(scatter_);

    // The sums take up to 12 bytes an element. For a table far larger than its updates, it pays to
    // launch more kernels, and sum at the number of each position's last update.
    constexpr int64_t kSpareElements = 1 << 20;
    const Size spare = element_count(scatter_.shape()) - 2 * element_count(out_[updates].shape());
    if (evaluate(spare, typical) < kSpareElements) return add_up(table, at, updates);
    const Positions last = last_at(at);
    return write(table, at, read(add_up(read(table, at), last, updates), last));
  }

 private:
  // Whether they count up or down by one, as the positions of a cache's new tokens do.
  bool are_distinct(const Positions& at) const {
    if (provably_le(count_, 1)) return true;
    const auto slope = slope_of(out_.graph, {at.vector, identity_index({count_})}, axis_name(0));
    return slope && std::abs(*slope) == 1 &&
           (!at.from_end || provably_le(count_, scatter_.shape()[axis_]));
  }

  // For each update, the number of the last one with its position.
  Positions last_at(Positions at) {
    const DType dtype = provably_le(count_, INT32_MAX) ? DType::i32 : DType::i64;
    at.axis = 0;
    const NodeId numbers = out_.index(identity_index({count_})[0], {dtype, {count_}});
    const NodeId lasts =
        write(zeros(dtype, {scatter_.shape()[axis_]}), at, numbers, Reduction::max);
    out_.graph.nodes[lasts].remark = "It finds the last update at each index.";
    return {read(lasts, at), axis_, false};
  }

  NodeId add_up(NodeId table, const Positions& at, NodeId updates) {
    if (!scatter_.any_order) return add_exactly(table, at, updates);
    const NodeId wide = out_.cast(table, DType::f32);
    return out_.cast(write(wide, at, out_.cast(updates, DType::f32), Reduction::sum),
                     scatter_.type.dtype);
  }

  // A term is a whole number of steps. Where one is not finite, the sum counts those that pull it
  // up in its low half and down in its high half, and NaN does both.
  NodeId add_exactly(NodeId table, const Positions& at, NodeId updates) {
    using enum Pointwise;
    constexpr double kHighHalf = 0x1p32;
    const TensorType type = out_[table].type;
    const NodeId x = out_.cast(updates, DType::f32);
    const NodeId units =
        write(zeros(DType::f32, type.shape), at, out_.pointwise(binade, {x}), Reduction::max);
    out_.graph.nodes[units].remark = "The largest term at each element sets the unit of its sum.";
    const NodeId unit = read(units, at);
    const NodeId steps = apply(mul, apply(div, x, unit), steps_in_unit(x));
    const NodeId wild = out_.pointwise(where, {apply(lt, unit, INFINITY), like(x, 0), x});
    const auto count_unless = [&](NodeId holds) {
      return out_.cast(out_.pointwise(logical_not, {holds}), DType::i64);
    };
    const NodeId pulls = apply(add, count_unless(apply(lt, wild, INFINITY)),
                               apply(mul, count_unless(apply(gt, wild, -INFINITY)), kHighHalf));
    const NodeId sums = write(zeros(DType::i64, type.shape), at,
                              apply(add, out_.cast(steps, DType::i64), pulls), Reduction::sum);
    out_.graph.nodes[sums].remark = "It sums in fixed point, so the order does not matter.";

    const NodeId old = out_.cast(table, DType::f32);
    const NodeId finite =
        add_multiple(old, apply(div, out_.cast(sums, DType::f32), steps_in_unit(units)), units);
    const auto infinite_if = [&](NodeId holds) {
      return out_.pointwise(where, {holds, like(units, INFINITY), like(units, 0)});
    };
    const NodeId infinite = apply(sub, infinite_if(apply(ne, apply(mod, sums, kHighHalf), 0.0)),
                                  infinite_if(apply(ge, sums, kHighHalf)));
    const NodeId total =
        out_.pointwise(where, {apply(lt, units, INFINITY), finite, apply(add, old, infinite)});
    const NodeId sum = out_.cast(total, type.dtype);
    return out_.pointwise(where, {apply(eq, units, 0.0), table, sum});  // which keeps a -0
  }

  // x + count * unit. Where the product alone would overflow, both terms are scaled down first.
  NodeId add_multiple(NodeId x, NodeId count, NodeId unit) {
    using enum Pointwise;
    const NodeId fits = apply(lt, out_.pointwise(abs, {apply(mul, count, unit)}), INFINITY);
    const NodeId down = out_.pointwise(where, {fits, like(x, 1), like(x, 0x1p-64)});
    const NodeId up = out_.pointwise(where, {fits, like(x, 1), like(x, 0x1p64)});
    return apply(mul, apply(add, apply(mul, x, down), apply(mul, count, apply(mul, unit, down))),
                 up);
  }

  // A term is under two units, so all of them together stay under 2^62 steps.
  NodeId steps_in_unit(NodeId shaped) {
    const TensorType type = out_[shaped].type;
    const std::optional<int64_t> fixed = count_.constant();
    const NodeId count = fixed ? out_.constant(*fixed, type) : out_.index(count_, type);
    return apply(Pointwise::div, like(shaped, 0x1p60), out_.pointwise(Pointwise::binade, {count}));
  }

  NodeId zeros(DType dtype, const Shape& shape) { return out_.constant(0.0, {dtype, shape}); }
  NodeId like(NodeId x, double value) { return out_.constant(value, out_[x].type); }
  NodeId apply(Pointwise function, NodeId a, NodeId b) { return out_.pointwise(function, {a, b}); }
  NodeId apply(Pointwise function, NodeId a, double b) { return apply(function, a, like(a, b)); }

  NodeId read(NodeId table, const Positions& at) {
    Shape shape = out_[table].shape();
    shape[at.axis] = count_;
    Index map = identity_index(shape);
    const NodeId positions = out_.view(at.vector, shape, {std::exchange(map[at.axis], 0)});
    const NodeId gathered = out_.gather(table, map, {at.axis}, {positions});
    out_.graph.nodes[gathered].from_end = at.from_end;
    return gathered;
  }

  NodeId write(NodeId table, const Positions& at, NodeId updates,
               std::optional<Reduction> reduction = std::nullopt) {
    const NodeId written = out_.scatter(table, at.axis, at.vector, updates, reduction);
    out_.graph.nodes[written].from_end = at.from_end;
    return written;
  }

  Builder& out_;
  Node scatter_;
  int axis_;
  Size count_;  // of the positions
};

}  // namespace

Graph order_scatters(const Graph& graph, const Bindings& typical) {
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    if (graph[id].op != Op::scatter) return out.copy(id);
    return ScatterOrderer(out, out.with_new_inputs(id)).run(typical);
  });
}

}  // namespace tinyfuse
