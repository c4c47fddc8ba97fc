// Lists a plan's programs. Fusion and tiles differ between one row and thousands, so each range of
// sizes gets one.
#include "passes/programs.h"

#include <algorithm>

#include "ir/plan/texts.h"
#include "passes/fusion/choose_templates.h"
#include "passes/graph/graph_passes.h"
#include "passes/graph/operands.h"
#include "passes/graph/queries.h"
#include "passes/lm/lm_passes.h"
#include "passes/lower/schedule.h"
#include "passes/variants.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// What a symbol is tuned for when nothing is known of it.
constexpr int64_t kTypicalSize = 1024;
// Rows that fill any card, so that more would take the same tiles.
constexpr int64_t kManyRows = 8192;
constexpr int64_t kTypicalPrompt = 256;    // among several that are read together
constexpr int64_t kTypicalContext = 4096;  // of a decode step. A longer one takes the same kernels.
constexpr int64_t kTypicalText = 128;      // that is embedded or classified among others
constexpr int64_t kTypicalQuery = 32;      // or alone

using SharedGraph = std::shared_ptr<const Graph>;
SharedGraph shared(Graph graph) { return std::make_shared<const Graph>(std::move(graph)); }

bool multiplies_by_weight(const Graph& graph, NodeId matmul) {
  const NodeId right = behind_views(graph, graph[matmul].inputs[1]);
  return graph[right].op == Op::weight;
}

// What a forward call's tiles depend on: the rows of its first matmul by a weight, or else of its
// attention. Its fixed count of heads is left out.
std::optional<std::pair<Size, DType>> rows_of(const Graph& graph) {
  for (const NodeId id : nodes_of(graph, Op::matmul)) {
    if (multiplies_by_weight(graph, id))
      return std::pair(operands_of(graph, id)[0].rows(graph),
                       graph[graph[id].inputs[1]].type.dtype);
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
  ProgramLister(const Plan& plan, Role role, std::vector<ProgramSource>& list)
      : plan_(plan), origin_(subject::graph_of(role)), list_(list) {}

  // Where rows are packed, these prefills are left with a lone row, which needs no offsets.
  void add_steps(const SharedGraph& graph, const LanguageModel& model) {
    const Size batch = Size::symbol(step::kBatch, 1, model.max_batch);
    const int64_t most_rows = model.packs_rows ? 1 : model.max_batch;
    const SharedGraph prefill =
        model.packs_rows ? shared(simplify(substitute(*graph, {{step::kBatch, 1}}))) : graph;
    if (has_tensor_cores(plan_.target, plan_.dtype.value()) && model.capacity > kFewRows)
      add_few_tokens(*graph, model);
    // Each is tuned for as few sequences as hold its tokens.
    add_prefills("prefill", prefill, most_rows, most_rows - batch, ranges_for(model, most_rows),
                 [&](int64_t tokens) { return std::max<int64_t>(tokens / model.capacity, 1); });

    std::set<int64_t> batches = {1, model.max_batch};
    for (int64_t rows = 2; rows < model.max_batch; rows *= 2) batches.insert(rows);
    for (const int64_t most : batches) {
      Graph one_token = simplify(substitute(
          *graph, {{step::kTokens, 1},
                   {step::kBatch, most == 1 ? 1 : Size::symbol(step::kBatch, 1, most)}}));
      for (Node& node : one_token.nodes) {
        const size_t at = node.remark.find(std::string(" ") + kLastTokensRemark);
        if (at != std::string::npos) node.remark.erase(at);  // the last is the only one
      }
      const std::string name = most == 1 ? "decode" : fmt::format("decode to batch {}", most);
      const int64_t context = std::min(model.capacity, kTypicalContext);
      add({name, Role::decode, {most - batch}, even_sizes(most, 1, context)},
          shared(std::move(one_token)));
    }
  }

  void add_packed_prefills(const SharedGraph& graph, const LanguageModel& model) {
    std::vector<RowRange> ranges = ranges_for(model, model.max_batch);
    std::erase_if(ranges, [](const RowRange& range) { return range.most == 2 * kShortRows; });
    add_prefills("packed prefill", graph, model.max_batch, 0, ranges,
                 [](int64_t tokens) { return std::max<int64_t>(tokens / kTypicalPrompt, 2); });
  }

  void add_cached_score(const SharedGraph& graph, const LanguageModel& model) {
    const int64_t tokens = std::min(model.capacity, kTypicalSize);
    const int64_t rows = std::min(kManyRows / tokens, model.max_batch);
    Bindings sizes = even_sizes(rows, tokens, tokens);
    sizes[step::kScored] = model.packs_rows ? rows * tokens : tokens;
    add({"score", Role::score, {}, sizes}, graph);
  }

  void add_score(const SharedGraph& graph, const Bindings& typical) {
    const Shape& ids = plan_.inputs[0].type.shape;
    Bindings sizes = shrunk(plan_.inputs, typical, element_count(ids), kManyRows);
    sizes[step::kScored] = evaluate(ids[1], sizes);
    add({"score", Role::score, {}, sizes}, graph);
  }

  // A language model's short calls are its steps. Any other graph gets programs for fewer rows.
  void add_forward(const SharedGraph& graph, Bindings typical) {
    // A weight's gradient sums over a batch's tokens, and two guesses multiplied are far too many.
    for (const NodeId id : nodes_of(*graph, Op::matmul)) {
      const Size& depth = (*graph)[(*graph)[id].inputs[0]].shape().back();
      if (!depth.constant()) typical = shrunk(plan_.inputs, typical, depth, kManyRows);
    }
    if (const auto rows = rows_of(*graph); rows && !plan_.language_model) {
      // The last program handles any number, so its tiles are for as many as fill the card.
      typical = grown(typical, rows->first);
      for (const RowRange& range : ranges_below(evaluate(rows->first, typical), rows->second))
        add_shorter_forward(*graph, typical, rows->first, range);
    }
    if (plan_.language_model) add_forward_of_one_row(*graph, typical);
    // A model's sizes are its rows, for which it has programs already.
    const auto is_weight = [&](NodeId id) { return multiplies_by_weight(*graph, id); };
    if (plan_.language_model || std::ranges::any_of(nodes_of(*graph, Op::matmul), is_weight))
      return add({"forward", Role::forward, {}, typical}, graph);
    for (const auto& [name, conditions, sizes, known] : variants_of(*graph, typical)) {
      add({"forward" + name, Role::forward, conditions, sizes},
          known.empty() ? graph : shared(simplify(substitute(*graph, known))));
    }
  }

  // One for a short text or two, and one for all else. Texts are only ever few, or many.
  void add_texts(const SharedGraph& graph, int64_t capacity, const std::string& obstacle) {
    const int64_t tokens = std::min(capacity, kTypicalText);
    const Size batch = Size::symbol(step::kBatch, 1, texts::kMostTexts);
    const Size packed = Size::symbol(step::kPacked, 1, step::kMostTokens);
    const std::vector<Size> limits = {
        (obstacle.empty() ? texts::kMostTexts : 1) - batch,
        capacity - Size::symbol(step::kContext, 1, step::kMostTokens)};
    const auto sizes = [](int64_t rows, int64_t each) {
      return Bindings{{step::kBatch, rows},
                      {step::kTokens, each},
                      {step::kPacked, rows * each},
                      {step::kContext, each}};
    };
    Program few{fmt::format("encode to {} rows", kShortRows), Role::encode, limits,
                sizes(1, std::min(tokens, kTypicalQuery))};
    few.conditions.push_back(kShortRows - packed);
    Program many{"encode", Role::encode, limits,
                 obstacle.empty() ? sizes(std::min(kManyRows / tokens, texts::kMostTexts), tokens)
                                  : sizes(1, std::min(capacity, kTypicalSize))};
    few.reason = many.reason = obstacle;
    if (obstacle.empty()) add(std::move(few), graph);
    add(std::move(many), graph);
  }

 private:
  static Bindings even_sizes(int64_t rows, int64_t tokens, int64_t context) {
    return {{step::kBatch, rows},
            {step::kTokens, tokens},
            {step::kPacked, rows * tokens},
            {step::kScored, rows},
            {step::kContext, context},
            {step::kPoolPages, rows * pages_for(context)},
            {step::kWindowPoolPages, rows * pages_for(context)}};
  }

  // A few tokens after a long text, as in typing, are a decode step's kind of work. So this takes
  // its templates, whose attention splits the keys between blocks.
  void add_few_tokens(const Graph& graph, const LanguageModel& model) {
    Bindings sizes = even_sizes(1, kFewRows, std::min(model.capacity, kTypicalContext));
    add({fmt::format("prefill to {} rows", kFewRows),
         Role::prefill,
         {1 - Size::symbol(step::kBatch, 1, model.max_batch),
          kFewRows - Size::symbol(step::kPacked, 1, step::kMostTokens)},
         std::move(sizes)},
        shared(simplify(substitute(
            graph,
            {{step::kBatch, 1}, {step::kTokens, Size::symbol(step::kTokens, 1, kFewRows)}}))));
  }

  std::vector<RowRange> ranges_for(const LanguageModel& model, int64_t most_rows) const {
    return ranges_below(most_rows * model.capacity, plan_.dtype.value());
  }

  // One for each range and one for more. rows_for(tokens) is how many sequences those typically
  // are.
  template <class RowsFor>
  void add_prefills(const std::string& name, const SharedGraph& graph, int64_t most_rows,
                    const Size& condition, const std::vector<RowRange>& ranges, RowsFor rows_for) {
    const auto sizes = [&](int64_t tokens) {
      const int64_t rows = std::min(rows_for(tokens), most_rows);
      const int64_t each = std::min(tokens / rows, plan_.language_model.value().capacity);
      return even_sizes(rows, each, each);
    };
    const Size tokens = Size::symbol(step::kPacked, 1, step::kMostTokens);
    for (const auto& [typical, most] : ranges) {
      add({fmt::format("{} to {} rows", name, most),
           Role::prefill,
           {condition, most - tokens},
           sizes(typical)},
          graph);
    }
    add({name, Role::prefill, {condition}, sizes(kManyRows)}, graph);
  }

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

  // Where the batch is left open, the usual call still gets 32-bit indices and tiles for its size.
  void add_forward_of_one_row(const Graph& graph, Bindings typical) {
    const Shape& ids = plan_.inputs[0].type.shape;
    if (range_of(ids[0]).max <= plan_.language_model.value().max_batch) return;
    Program program{"forward of one row", Role::forward};
    Substitution bounded;
    for (int axis = 0; axis < 2; ++axis) {
      for (const auto& [name, symbol] : variables_of(ids[axis])) {
        const Range range = range_of(symbol);
        const int64_t most = std::clamp(axis == 0 ? 1 : kTypicalContext, range.min, range.max);
        bounded[name] = most == range.min ? most : Size::symbol(name, range.min, most);
        program.conditions.push_back(most - symbol);
        typical[name] = std::min(typical.at(name), most);
      }
    }
    program.typical = std::move(typical);
    add(std::move(program), shared(simplify(substitute(graph, bounded))));
  }

  void add(Program header, SharedGraph graph) {
    list_.push_back({std::move(header), std::move(graph), origin_});
  }

  const Plan& plan_;
  std::string origin_;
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

void list_text_programs(const Plan& plan, Unpadded texts, int64_t capacity,
                        std::vector<ProgramSource>& list) {
  ProgramLister(plan, Role::encode, list)
      .add_texts(shared(std::move(texts.graph)), capacity, texts.obstacle);
}

void list_programs(const Plan& plan, Role role, Graph graph, std::vector<ProgramSource>& list) {
  ProgramLister lister(plan, role, list);
  const SharedGraph of_role = shared(std::move(graph));
  if (role == Role::forward) return lister.add_forward(of_role, typical_sizes(plan));
  const LanguageModel& model = plan.language_model.value();
  if (role == Role::decode) return lister.add_steps(of_role, model);
  if (role == Role::prefill) return lister.add_packed_prefills(of_role, model);
  if (model.has_cache()) return lister.add_cached_score(of_role, model);
  lister.add_score(of_role, typical_sizes(plan));
}

}  // namespace tinyfuse
