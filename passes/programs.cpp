// Lists a plan's programs. Fusion and tiles differ between one row and thousands, so each range of
// sizes gets one.
#include "passes/programs.h"

#include <algorithm>

#include "passes/fusion/choose_templates.h"
#include "passes/graph/graph_passes.h"
#include "passes/graph/operands.h"
#include "passes/graph/queries.h"
#include "passes/lm/lm_passes.h"
#include "passes/lower/schedule.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// What a symbol is tuned for when nothing is known of it.
constexpr int64_t kTypicalSize = 1024;
// Rows that fill any card, so that more would take the same tiles.
constexpr int64_t kManyRows = 8192;

using SharedGraph = std::shared_ptr<const Graph>;
SharedGraph shared(Graph graph) { return std::make_shared<const Graph>(std::move(graph)); }

// What a forward call's tiles depend on: the rows of its first matmul by a weight, or else of its
// attention. Its fixed count of heads is left out.
std::optional<std::pair<Size, DType>> rows_of(const Graph& graph) {
  for (const NodeId id : nodes_of(graph, Op::matmul)) {
    const NodeId right = graph[id].inputs[1];
    if (graph[behind_dequantizing(graph, behind_views(graph, right))].op == Op::weight)
      return std::pair(operands_of(graph, id)[0].rows(graph), graph[right].type.dtype);
  }
  const std::vector<NodeId> attentions = nodes_of(graph, Op::attention);
  if (attentions.empty()) return std::nullopt;
  const Operand queries = operands_of(graph, attentions[0])[0];
  Size rows = queries.rows(graph);
  for (const Size& extent : queries.batch_shape(graph))
    rows = extent.constant() ? rows : rows * extent;
  return std::pair(rows, graph[queries.node].type.dtype);
}

bool meets_requirements(const Plan& plan, const Bindings& sizes) {
  return std::ranges::all_of(plan.requirements, [&](const Requirement& each) {
    return evaluate(each.nonnegative, sizes) >= 0;
  });
}

// Sizes that get a program of their own. Its tiles fill the card at `typical` rows.
struct RowRange {
  int64_t typical;
  int64_t most;
};

class ProgramLister {
 public:
  ProgramLister(const Plan& plan, std::vector<ProgramSource>& list) : plan_(plan), list_(list) {}

  void add_steps(const SharedGraph& graph, const LanguageModel& model) {
    const Size batch = Size::symbol(step::kBatch, 1, model.max_batch);
    const Size rows = batch * Size::symbol(step::kTokens, 1, model.capacity);
    const int64_t most_rows = model.max_batch * model.capacity;
    const auto sizes = [&](int64_t count, int64_t length, int64_t context) {
      return Bindings{{step::kBatch, count}, {step::kTokens, length}, {step::kContext, context}};
    };
    // It is tuned for `typical` rows, in as few sequences as hold them.
    const auto add_prefill = [&](std::string name, int64_t typical, std::vector<Size> conditions) {
      const int64_t length = std::min(typical, model.capacity);
      add({std::move(name), Role::prefill, std::move(conditions),
           sizes(std::min(typical / length, model.max_batch), length, length)},
          graph);
    };
    for (const auto& [typical, most] : ranges_below(most_rows, plan_.dtype.value()))
      add_prefill(fmt::format("prefill to {} rows", most), typical, {most - rows});
    add_prefill("prefill", kManyRows, {});

    for (const int64_t most :
         std::set<int64_t>{1, std::min<int64_t>(kFewRows, model.max_batch), model.max_batch}) {
      Graph one_token = simplify(substitute(
          *graph, {{step::kTokens, 1},
                   {step::kBatch, most == 1 ? 1 : Size::symbol(step::kBatch, 1, most)}}));
      for (Node& node : one_token.nodes) {
        if (node.remark == kLastTokensRemark) node.remark.clear();  // the last is the only one
      }
      const std::string name = most == 1 ? "decode" : fmt::format("decode to batch {}", most);
      add({name, Role::decode, {most - batch}, sizes(most, 1, model.capacity)},
          shared(std::move(one_token)));
    }
  }

  void add_score(const SharedGraph& graph, const Bindings& typical) {
    const Shape& ids = plan_.inputs[0].type.shape;
    Bindings sizes = shrunk(plan_.inputs, typical, element_count(ids), kManyRows);
    sizes[scoring::kScored] = evaluate(ids[1], sizes);
    add({"score", Role::score, {}, sizes}, graph);
  }

  // A language model's short calls are its steps. Any other graph gets programs for fewer rows.
  void add_forward(const SharedGraph& graph, Bindings typical) {
    if (const auto rows = rows_of(*graph); rows && !plan_.language_model) {
      // The last program handles any number, so its tiles are for as many as fill the card.
      typical = grown(typical, rows->first);
      for (const RowRange& range : ranges_below(evaluate(rows->first, typical), rows->second))
        add_shorter_forward(*graph, typical, rows->first, range);
    }
    add({"forward", Role::forward, {}, typical}, graph);
  }

 private:
  // Only tensor cores have a choice of tiles.
  std::vector<RowRange> ranges_below(int64_t rows, DType dtype) const {
    std::vector<RowRange> ranges = {{kShortRows / 2, kShortRows}};
    if (has_tensor_cores(plan_.target, dtype))
      ranges.insert(ranges.end(), {{512, 512}, {1024, 1024}, {2048, 2048}});
    std::erase_if(ranges, [&](const RowRange& range) { return range.most >= rows; });
    return ranges;
  }

  // Doubles sizes until there are many rows, as far as the graph allows.
  Bindings grown(Bindings sizes, const Size& rows) const {
    for (const auto& [name, symbol] : variables_of(rows)) {
      const int64_t most = std::min(range_of(symbol).max, kManyRows);
      while (sizes.at(name) > 0 && sizes.at(name) < most && evaluate(rows, sizes) < kManyRows) {
        Bindings larger = sizes;
        larger[name] = std::min(2 * sizes.at(name), most);
        if (!meets_requirements(plan_, larger)) break;
        sizes = std::move(larger);
      }
    }
    return sizes;
  }

  void add_shorter_forward(const Graph& graph, const Bindings& typical, const Size& rows,
                           const RowRange& range) {
    const Bindings fewer = shrunk(plan_.inputs, typical, rows, range.typical);
    if (evaluate(rows, fewer) > range.most) return;
    Program program{
        fmt::format("forward to {} rows", range.most), Role::forward, {range.most - rows}, fewer};
    // Bounds on its sizes let its kernels count in 32 bits.
    Substitution bounded;
    for (const auto& [name, symbol] : variables_of(rows)) {
      const int64_t most = std::min(range_of(symbol).max, std::max(range.most, fewer.at(name)));
      bounded[name] = Size::symbol(name, range_of(symbol).min, most);
      program.conditions.push_back(most - symbol);
    }
    add(std::move(program), shared(simplify(substitute(graph, bounded))));
  }

  void add(Program header, SharedGraph graph) {
    list_.push_back({std::move(header), std::move(graph)});
  }

  const Plan& plan_;
  std::vector<ProgramSource>& list_;
};

Bindings sizes_up_to(const Plan& plan, int64_t most) {
  Bindings sizes;
  for (const Declared& input : plan.inputs) {
    const bool has_many =
        input.type.rank() > 2 && variables_of(element_count(input.type.shape)).size() > 2;
    const int64_t usual = has_many ? std::min<int64_t>(64, most) : most;
    for (const Size& size : input.type.shape) {
      for (const auto& [name, symbol] : variables_of(size))
        sizes.try_emplace(name, std::clamp(usual, range_of(symbol).min, range_of(symbol).max));
    }
  }
  return sizes;
}

// A graph may bound a symbol only by what it does, as by slicing a table of positions.
Bindings typical_sizes(const Plan& plan) {
  for (int64_t most = kTypicalSize; most > 0; most /= 2) {
    Bindings sizes = sizes_up_to(plan, most);
    if (meets_requirements(plan, sizes)) return sizes;
  }
  return sizes_up_to(plan, kTypicalSize);
}

}  // namespace

void list_programs(const Plan& plan, Role role, Graph graph, std::vector<ProgramSource>& list) {
  ProgramLister lister(plan, list);
  const SharedGraph of_role = shared(std::move(graph));
  if (is_step(role)) lister.add_steps(of_role, plan.language_model.value());
  if (role == Role::forward) lister.add_forward(of_role, typical_sizes(plan));
  if (role == Role::score) lister.add_score(of_role, typical_sizes(plan));
}

}  // namespace tinyfuse
