// Defers a norm into the epilogue of the matmul after it, which then takes x as it is:
//   ((x - mean) * scale) @ W = (x @ W - mean * column sums of W) * scale
// The statistics are summed in parts of a row, which the matmul that makes x holds in its tiles.
// This only rewrites; fusion finds both places.
//
// They are statistics of x as the matmul reads it, rounded to 16 bits. So the result is the norm of
// that, and a difference of squares loses less than the rounding has.
#include "passes/lower/defer_norms.h"

#include <algorithm>

#include "passes/fusion/reduce_in_tiles.h"
#include "passes/graph/rewrite.h"
#include "passes/lower/matmul_tiles.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

// The sums for a weight W are the weight $W.column_sums.
constexpr std::string_view kColumnSums = ".column_sums";

// A residual can outgrow f16, where its norm cannot, so x is divided by this before it is rounded.
// Values of x under 0.001 then lose bits.
constexpr double kHeadroom = 16;

// cast((x - centre) * scale), where scale comes from the sum of (x - centre)^2.
struct Norm {
  NodeId x = -1;
  NodeId sum = -1;     // of x; neither this nor the centre is in an RMS norm
  NodeId centre = -1;  // like the scale, a view that repeats one value along each row
  NodeId squares = -1;
  NodeId scale = -1;
  NodeId operand = -1;

  // In the new graph, all divided by the headroom.
  NodeId rounded = -1;
  NodeId total = -1;
  NodeId total_of_squares = -1;
};

class Deferrer {
 public:
  Deferrer(const Graph& graph, const Target& target, const Bindings& typical)
      : graph_(graph), target_(target), typical_(typical), users_(users_of(graph)), out_(graph) {}

  Graph run(TileChooser& tiles, bool may_round) {
    const auto work_of = [&](NodeId matmul) {
      return work_by_weight(graph_, matmul, target_, tiles, typical_);
    };
    const auto splittable = [&](NodeId matmul) {
      return Splittable{graph_[matmul].name,
                        graph_[matmul].paired ? std::vector{1} : splits_that_fit(work_of(matmul))};
    };
    for (const NodeId id : nodes_of(graph_, Op::cast)) {
      const std::optional<Norm> norm = match(id);
      const NodeId maker = norm && !norm_after_.contains(norm->x) ? maker_of(norm->x) : -1;
      if (maker < 0 || !is_tiled(maker) || graph_[maker].paired) continue;
      // Taking the mean out afterwards needs the sums of a weight's values, and not of its bytes.
      const auto is_encoded = [&](NodeId matmul) { return work_of(matmul).encoding.has_value(); };
      if (norm->centre >= 0 && std::ranges::any_of(users_[id], is_encoded)) continue;
      std::vector<Splittable> readers;
      for (const NodeId matmul : users_[id]) readers.push_back(splittable(matmul));
      const bool is_usual = may_round && gains_by_norm(work_of(maker));
      if (!tiles.choose_norm(splittable(maker), work_of(maker).sizes(), readers, is_usual))
        continue;
      norm_after_[norm->x] = norms_.size();
      for (const NodeId sum : {norm->sum, norm->squares}) {
        if (sum < 0) continue;
        norm_of_[sum] = norms_.size();
        if (divides_by_number(users_[sum][0])) means_.insert(users_[sum][0]);
      }
      for (const NodeId matmul : users_[id]) {
        norm_of_[matmul] = norms_.size();
        if (!graph_[matmul].paired)
          tiles.finish_norm_in(graph_[matmul].name, work_of(matmul).sizes());
      }
      norms_.push_back(*norm);
    }
    if (norms_.empty()) return graph_;
    return out_.rewrite([&](NodeId id) {
      const NodeId result = replace(id);
      if (norm_after_.contains(id)) add_sums(norms_[norm_after_[id]], result);
      return result;
    });
  }

 private:
  NodeId replace(NodeId id) {
    // An exact division is a call, and these are computed in every tile.
    const std::vector<NodeId>& in = graph_[id].inputs;
    if (means_.contains(id)) return times(out_.now(in[0]), 1 / as_double(graph_[in[1]].value));
    if (!norm_of_.contains(id)) return out_.copy(id);
    const Norm& norm = norms_[norm_of_[id]];
    if (id == norm.sum) return times(norm.total, headroom(norm));
    return id == norm.squares ? centred_squares(norm) : multiply(norm, id);
  }

  bool is_tiled(NodeId id) const { return is_tiled_by_weight(graph_, id, target_, typical_); }

  bool is_by_row(NodeId id) const {
    return graph_[id].op == Op::view && !varies_along(graph_[id], graph_[id].type.rank() - 1);
  }

  bool divides_by_number(NodeId id) const {
    return is_pointwise(graph_[id], Pointwise::div) &&
           graph_[graph_[id].inputs[1]].op == Op::constant;
  }

  NodeId row_sum_of(NodeId id) const {
    for (const NodeId user : users_[id]) {
      const Node& node = graph_[user];
      if (node.op == Op::reduce && node.reduction == Reduction::sum &&
          node.axis == node.type.rank())
        return user;
    }
    return -1;
  }

  // Whether the node is no output, and only `readers` read it.
  bool serves_only(NodeId id, const std::set<NodeId>& readers) const {
    return std::set(users_[id].begin(), users_[id].end()) == readers && !is_output(graph_, id);
  }

  // Whether a statistic goes into nothing but `end`.
  bool leads_only_to(NodeId id, NodeId end) const {
    while (id != end && users_[id].size() == 1 && serves_only(id, {users_[id][0]}))
      id = users_[id][0];
    return id == end;
  }

  std::optional<Norm> match(NodeId operand) const {
    const NodeId normal = graph_[operand].inputs[0];
    if (users_[operand].empty() ||
        !std::ranges::all_of(users_[operand], [&](NodeId user) { return is_tiled(user); }) ||
        !is_pointwise(graph_[normal], Pointwise::mul) || !serves_only(normal, {operand}) ||
        graph_[normal].type.dtype != DType::f32)
      return std::nullopt;
    const int64_t columns = graph_[normal].shape().back().constant().value_or(0);
    if (columns % kPartColumns != 0 || columns > int64_t{kPartColumns} * kMostParts)
      return std::nullopt;

    const std::vector<NodeId>& factors = graph_[normal].inputs;
    const int side = is_by_row(factors[0]) ? 1 : 0;
    const NodeId centred = factors[side];
    const auto square = std::ranges::find_if(users_[centred], [&](NodeId user) {
      return is_pointwise(graph_[user], Pointwise::mul) &&
             graph_[user].inputs == std::vector{centred, centred};
    });
    if (!is_by_row(factors[1 - side]) || square == users_[centred].end()) return std::nullopt;
    Norm norm{.x = centred,
              .squares = row_sum_of(*square),
              .scale = factors[1 - side],
              .operand = operand};
    if (norm.squares < 0 || !leads_only_to(norm.squares, normal)) return std::nullopt;
    const Node& difference = graph_[centred];
    if (!is_pointwise(difference, Pointwise::sub) || !is_by_row(difference.inputs[1])) return norm;
    norm.x = difference.inputs[0];
    norm.centre = difference.inputs[1];
    norm.sum = row_sum_of(norm.x);
    if (norm.sum < 0 || !leads_only_to(norm.sum, centred) ||
        !serves_only(centred, {*square, normal}))
      return std::nullopt;
    return norm;
  }

  // Looks back from x through a few pointwise ops, and gives the latest other op there, or -1.
  NodeId maker_of(NodeId x, int steps = 4) const {
    if (graph_[behind_views(graph_, x)].inputs.empty()) return -1;
    if (!is_elementwise(graph_[x])) return x;
    if (steps == 0) return -1;
    NodeId last = -1;
    for (const NodeId input : graph_[x].inputs) last = std::max(last, maker_of(input, steps - 1));
    return last;
  }

  double headroom(const Norm& norm) const {
    return graph_[norm.operand].type.dtype == DType::f16 ? kHeadroom : 1;
  }

  NodeId times(NodeId x, double factor) {
    if (factor == 1) return x;
    return out_.pointwise(Pointwise::mul, {x, out_.constant(factor, out_[x].type)});
  }

  // A part of the norm with a name of its own, which is no further op of the source.
  NodeId named(NodeId id, const char* part) {
    out_.graph.nodes[id].name = out_.name + part;
    out_.graph.nodes[id].source_op.clear();
    return id;
  }

  // The one value of each row of a view that repeats it.
  NodeId by_row(NodeId view) {
    Shape rows = graph_[view].shape();
    rows.pop_back();
    Index at = identity_index(rows);
    at.emplace_back(0);
    return out_.view(out_.now(view), rows, at);
  }

  void add_sums(Norm& norm, NodeId x) {
    out_.name = graph_[norm.operand].name;
    out_.source_op = graph_[norm.squares].source_op;
    norm.rounded = out_.cast(times(x, 1 / headroom(norm)), graph_[norm.operand].type.dtype);
    Shape shape = out_[x].shape();
    const auto axis = static_cast<int>(shape.size());
    shape.back() = floor_div(shape.back(), kPartColumns);
    shape.emplace_back(kPartColumns);
    const NodeId parts = out_.cast(out_.reshape(norm.rounded, shape), DType::f32);
    const NodeId sums = named(out_.reduce(Reduction::sum, parts, axis), ".sums");
    const NodeId squares =
        named(out_.reduce(Reduction::sum, out_.pointwise(Pointwise::mul, {parts, parts}), axis),
              ".squares");
    out_.graph.nodes[sums].remark = fmt::format(
        "It only starts the norm: it stores the norm's input{} in 16 bits, and that value's sums "
        "and sums of squares over each {} columns.",
        headroom(norm) == 1 ? "" : fmt::format(" / {}", headroom(norm)), kPartColumns);
    norm.total = out_.reduce(Reduction::sum, sums, axis - 1);
    norm.total_of_squares = out_.reduce(Reduction::sum, squares, axis - 1);
  }

  // The sum of (x - c)^2 is that of x^2, plus c * (count * c - 2 * the sum of x).
  NodeId centred_squares(const Norm& norm) {
    const NodeId squares = times(norm.total_of_squares, headroom(norm) * headroom(norm));
    if (norm.centre < 0) return squares;
    const auto count = static_cast<double>(graph_[norm.x].shape().back().constant().value_or(0));
    const NodeId centre = by_row(norm.centre);
    const NodeId excess =
        out_.pointwise(Pointwise::sub, {times(centre, count), times(out_.now(norm.sum), 2)});
    const NodeId sum =
        out_.pointwise(Pointwise::add, {squares, out_.pointwise(Pointwise::mul, {centre, excess})});
    return out_.pointwise(Pointwise::max, {sum, out_.constant(0.0, out_[sum].type)});
  }

  NodeId multiply(const Norm& norm, NodeId matmul) {
    Node node = out_.with_new_inputs(matmul);
    const TensorType type = node.type;
    const auto along_rows = [&](NodeId view, const char* name, double factor) {
      return spread(out_, named(times(by_row(view), factor), name), type.shape, type.rank() - 1);
    };
    out_.name = graph_[norm.operand].name;
    out_.source_op = graph_[norm.squares].source_op;
    const NodeId scale = along_rows(norm.scale, ".scale", headroom(norm));
    const NodeId centre =
        norm.centre < 0 ? -1 : along_rows(norm.centre, ".centre", 1 / headroom(norm));
    node.inputs[0] = norm.rounded;
    node.type.dtype = DType::f32;
    node.remark = fmt::format(
        "It multiplies the norm's input x, and ends the norm after that, from the sums of each "
        "row: {} * scale. The norm's gain is folded into W.",
        centre < 0 ? "(x @ W)" : "(x @ W - mean * the column sums of W)");
    NodeId product = out_.add(std::move(node));
    if (centre >= 0) {
      const std::string& weight = graph_[behind_views(graph_, graph_[matmul].inputs[1])].name;
      const NodeId sums = out_.leaf(Op::weight, "$" + weight + std::string(kColumnSums),
                                    {DType::f32, {type.shape.back()}});
      const NodeId offset =
          out_.pointwise(Pointwise::mul, {centre, out_.broadcast(sums, type.shape)});
      product = out_.pointwise(Pointwise::sub, {product, offset});
    }
    return out_.cast(out_.pointwise(Pointwise::mul, {product, scale}), type.dtype);
  }

  const Graph& graph_;
  const Target& target_;
  const Bindings& typical_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<Norm> norms_;
  std::map<NodeId, size_t> norm_after_;  // for each x
  std::map<NodeId, size_t> norm_of_;     // for their sums, and the matmuls that read them
  std::set<NodeId> means_;
  Rewriter out_;
};

}  // namespace

Graph defer_norms(const Graph& graph, const Target& target, const Bindings& typical,
                  TileChooser& tiles, bool may_round) {
  return Deferrer(graph, target, typical).run(tiles, may_round);
}

void add_column_sums(Plan& plan) {
  Builder work{std::move(plan.weights)};
  std::map<std::string, NodeId> published;
  for (const Output& output : work.graph.outputs) published[output.name] = output.node;
  for (const Program& program : plan.programs) {
    for (const Buffer& buffer : program.buffers) {
      if (buffer.storage != Storage::weight || published.contains(buffer.name)) continue;
      // A weight is stored with each column's values side by side.
      const NodeId weight =
          published.at(buffer.name.substr(1, buffer.name.size() - 1 - kColumnSums.size()));
      work.name = buffer.name;
      published[buffer.name] = work.reduce(Reduction::sum, work.cast(weight, DType::f32), 1);
      work.graph.outputs.push_back({buffer.name, published[buffer.name]});
    }
  }
  plan.weights = std::move(work.graph);
}

}  // namespace tinyfuse
