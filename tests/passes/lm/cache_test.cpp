// The derived KV cache: a prompt that is run in pieces must give the logits of the whole.
#include <algorithm>
#include <cmath>

#include "engine/run/cpu_instance.h"
#include "ir/eval/compare.h"
#include "ir/read/read_graph.h"
#include "tests/passes/graphs.h"
#include "tests/stepping.h"

namespace tinyfuse::testing {
namespace {

constexpr int64_t kVocabulary = 50;
constexpr int64_t kCapacity = 80;

// `edits` replace text in the file, for what a config cannot choose.
Graph model(Settings settings, const Settings& edits = {}) {
  settings["longest"] = std::to_string(kCapacity);
  std::string text = source_file("tests/passes/language_model.json");
  for (const auto& [from, to] : edits) {
    REQUIRE(contains(text, from));
    text = replaced(text, from, to);
  }
  return read_graph({"model.json", text, "", settings}).graph;
}

Tensors weights_of(const Graph& graph) {
  return random_leaves(graph, {{"batch", 1}, {"tokens", 1}, {"length", 1}});
}

// The oracle's logits after the last token of a text.
Tensor logits_after(const Graph& source, Tensors leaves, const std::vector<int32_t>& text) {
  const std::vector<Declared> inputs = inputs_of(source);
  const Tensor ids = make_ids(text, {1, static_cast<int64_t>(text.size())});
  leaves["ids"] = convert_ids(ids, inputs[0].type.dtype);
  const Bindings sizes = bind_sizes(inputs, source.requirements, {{"ids", leaves["ids"]}});
  const Tensor all = run(source, sizes, leaves).at("logits");
  Tensor last = Tensor::zeros(DType::f32, {kVocabulary});
  for (int64_t k = 0; k < kVocabulary; ++k) last.set(k, all.get(all.count() - kVocabulary + k));
  return last;
}

// Texts that grow in their own pages of one cache, which starts full of NaN.
class Texts {
 public:
  Texts(const Graph& source, double bound, std::byte unwritten = std::byte{0xff})
      : source_(source), weights_(weights_of(source)), bound_(bound), unwritten_(unwritten) {}
  const Tensors& weights() const { return weights_; }

  // Each pair is a text, and how many tokens it gains.
  void append(const Graph& step, Tensors leaves, const std::vector<std::pair<int, int>>& added) {
    static constexpr int32_t kPages[3][2] = {{4, 1}, {0, 5}, {3, 2}};
    std::vector<StepRow> rows;
    for (const auto& [text, tokens] : added) {
      const int64_t cached = std::ssize(texts_[text]);
      for (int k = 0; k < tokens; ++k)
        texts_[text].push_back(last_token_ =
                                   static_cast<int32_t>((last_token_ + 17) % kVocabulary));
      rows.push_back({texts_[text], cached, kPages[text]});
    }
    Bindings sizes = sizes_of(rows, {6});
    const int64_t batch = sizes.at(step::kBatch);
    // Any context that covers the rows must do.
    if (sizes.at(step::kPacked) == batch) sizes[step::kContext] = kCapacity;
    leaves.merge(step_tensors(rows, sizes));
    for (const NodeId id : nodes_of(step, Op::state))
      leaves[step[id].name] = state(step[id], sizes);
    const Tensor logits = run(step, sizes, leaves).at(step::kLogits);
    REQUIRE(logits.count() == batch * kVocabulary);
    for (int64_t row = 0; row < batch; ++row) {
      const Tensor actual = Tensor::zeros(DType::f32, {kVocabulary});
      for (int64_t k = 0; k < kVocabulary; ++k) actual.set(k, logits.get(row * kVocabulary + k));
      CHECK(compare(actual, logits_after(source_, weights_, texts_[added[row].first])).error <
            bound_);
    }
  }

 private:
  Tensor state(const Node& node, const Bindings& sizes) {
    const Tensor fresh = Tensor::zeros(node.type.dtype, evaluate(node.shape(), sizes));
    std::fill_n(fresh.data.get(), fresh.bytes(), unwritten_);
    return states_.try_emplace(node.name, fresh).first->second;
  }

  const Graph& source_;
  Tensors weights_;
  double bound_;
  std::byte unwritten_;
  Tensors states_;
  std::map<int, std::vector<int32_t>> texts_;
  int32_t last_token_ = 0;
};

using GraphFor = std::function<const Graph&(Role role, int64_t rows)>;

void fill_cache(Texts& texts, const GraphFor& graph_for, const Tensors& weights,
                const LanguageModel& language) {
  const auto append = [&](Role role, std::vector<std::pair<int, int>> added) {
    added.resize(std::min(std::ssize(added), language.max_batch));
    for (auto& each : added) each.second = language.packs_rows ? each.second : added[0].second;
    texts.append(graph_for(role, std::ssize(added)), weights, added);
  };
  append(Role::prefill, {{0, 5}});
  append(Role::prefill, {{2, 2}});
  append(Role::prefill, {{2, 3}, {0, 1}, {1, 7}});
  append(Role::decode, {{1, 1}, {2, 1}, {0, 1}});
  append(Role::prefill, {{1, 59 - (language.packs_rows ? 3 : 0)}});
  append(Role::decode, {{1, 1}, {2, 1}});
  append(Role::prefill, {{0, 60}, {2, 2}});
  append(Role::decode, {{0, 1}});
}

void check_programs(const Graph& source, const CompileOptions& options, double bound,
                    std::byte unwritten = std::byte{0xff}) {
  const Compilation compiled = compile(source, options);
  for (const Graph& graph : compiled.graphs)
    CHECK((count_of(graph, Op::attention) > 0) == options.runs("attention"));
  Texts texts(source, bound, unwritten);
  const auto graph_for = [&](Role role, int64_t rows) -> const Graph& {
    return compiled.graphs
        [select_step(compiled.plan, role, {{step::kBatch, rows}, {step::kPacked, rows}}).program];
  };
  fill_cache(texts, graph_for, run(compiled.plan.weights, {}, texts.weights()),
             compiled.plan.language_model.value());
}

// Checks the CPU's step, and the GPU's programs in two types.
void check_cache(const Graph& source, int64_t rows = 3) {
  const CpuGraphs cpu = prepare_for_cpu(source, {.max_batch = rows});
  const LanguageModel language = cpu.language_model.value_or(LanguageModel{});
  REQUIRE_MESSAGE(cpu.step.has_value(), language.cache_obstacle);
  REQUIRE(language.capacity == kCapacity);
  CHECK(language.packs_rows == (rows > 1));
  Texts on_cpu(source, 2e-5);
  fill_cache(
      on_cpu, [&](Role, int64_t) -> const Graph& { return cpu.step.value(); }, on_cpu.weights(),
      language);
  check_programs(source, {.dtype = DType::f32, .max_batch = rows}, 2e-5);
  check_programs(source, {.dtype = DType::f16, .max_batch = rows}, 1e-2);
  // Attention that is written out again multiplies what it masks by 0, so its cache starts as
  // zeros.
  check_programs(source, {.dtype = DType::f32, .max_batch = rows, .disabled = {"attention"}}, 2e-5,
                 std::byte{0});
}

TEST_CASE("an FP8 cache takes half the bytes of a 16-bit one, and keeps the logits near") {
  constexpr double kRounding = 1.0 / 16;  // of E4M3
  for (const Settings& settings : {Settings{{"positions", "rotary"}, {"kv_heads", "2"}},
                                   Settings{{"positions", "alibi"}, {"mask", "window"}}}) {
    const Graph source = model(settings);
    CompileOptions options{.dtype = DType::bf16, .max_batch = 3};
    const int64_t whole = compile(source, options).plan.language_model.value().page_bytes;
    options.has_fp8_cache = true;
    CHECK(2 * compile(source, options).plan.language_model.value().page_bytes == whole);
    check_programs(source, options, kRounding);
    options.disabled = {"attention"};
    check_programs(source, options, kRounding, std::byte{0});
  }
}

void check_recomputed(const Graph& source, const std::string& obstacle) {
  const Plan plan = compile(source, {}).plan;
  CHECK(std::ranges::none_of(plan.programs, samples, &Program::role));
  const std::string given = plan.language_model.value_or(LanguageModel{}).cache_obstacle;
  CHECK_MESSAGE(contains(given, obstacle), given);

  const Tensors weights = weights_of(source);
  CpuInstance cpu(prepare_for_cpu(source, {}),
                  [&](const Node& node) { return weights.at(node.name); });
  const std::vector<int32_t> prompt{3, 1, 4};
  std::vector<int32_t> text = prompt;
  for (const Token& token : generate(cpu, prompt, 4)) {
    const Tensor logits = logits_after(source, weights, text);
    const float* first = logits.as<float>();
    CHECK(token.id == std::max_element(first, first + kVocabulary) - first);
    text.push_back(token.id);
  }
  CHECK(text.size() == 7);
}

TEST_CASE("cache: GPT-2") { check_cache(small_gpt2({{"n_positions", "80"}})); }

TEST_CASE("cache: rotary positions, grouped heads, RMSNorm and a gated MLP") {
  const Graph source =
      model({{"positions", "rotary"}, {"kv_heads", "2"}, {"norm", "rms"}, {"gated", "true"}});
  check_cache(source);
  // Repeated heads are kept once.
  const Graph step = compile(source, {}).graphs[0];
  CHECK(count_of(step, Op::state) == 4);
  for (const NodeId id : nodes_of(step, Op::state))
    CHECK(to_string(step[id].type) == "f16[$pool_pages, 2, 64, 16]");
}

TEST_CASE("cache: one head of keys and values") { check_cache(model({{"kv_heads", "1"}})); }
TEST_CASE("cache: ALiBi") { check_cache(model({{"positions", "alibi"}})); }
TEST_CASE("cache: a sliding window") { check_cache(model({{"mask", "window"}})); }
TEST_CASE("cache: an additive mask") { check_cache(model({{"mask", "additive"}})); }
TEST_CASE("cache: a finite fill") { check_cache(model({{"mask", "finite"}})); }
TEST_CASE("cache: a batch fixed at 1") { check_cache(model({}, {{"\"batch\"", "1"}}), 1); }
TEST_CASE("cache: i64 ids") { check_cache(model({}, {{"\"i32\"", "\"i64\""}})); }
TEST_CASE("cache: rows merged with tokens") { check_cache(model({{"merge_rows", "true"}})); }
TEST_CASE("cache: rows merged with heads") { check_cache(model({{"merge_heads", "true"}})); }

TEST_CASE("cache: one row merged with grouped heads") {
  check_cache(model({{"merge_heads", "true"}, {"kv_heads", "2"}}), 1);
}

TEST_CASE("cache: rows merged with grouped heads, which are still kept once") {
  const Graph source = model({{"merge_heads", "true"}, {"kv_heads", "2"}});
  check_cache(source);
  const Graph step = compile(source, {.max_batch = 3}).graphs[0];
  CHECK(count_of(step, Op::state) == 4);
  for (const NodeId id : nodes_of(step, Op::state))
    CHECK(element_count(step[id].shape()) == Size::symbol(step::kPoolPages) * 2 * 64 * 16);
}

TEST_CASE("cache: a scale on K after its heads are repeated") {
  const Graph source = model({{"kv_heads", "2"}},
                             {{R"("in": ["k"])", R"("in": [{"op": "mul", "in": ["k", 0.6]}])"}});
  check_cache(source);
  const Graph step = compile(source, {}).graphs[0];
  CHECK(to_string(step[nodes_of(step, Op::state).at(0)].type) == "f16[$pool_pages, 2, 64, 16]");
}

TEST_CASE("cache: the table of positions bounds a symbol that has no bound") {
  const Settings unbounded{{"\"max\": \"longest\"", "\"min\": 0"}, {"tokens", "length"}};
  check_cache(model({}, unbounded));
  check_cache(model({{"positions", "gathered"}}, unbounded));
  CHECK(contains(error_of([&] { compile(model({}, unbounded), {.max_context = 81}); }),
                 "from 1 to 80 tokens"));
}

TEST_CASE("a running sum keeps the cache unless it is along the tokens") {
  const auto summed = [](int axis) {
    return graph_of(fmt::format(
        "input ids i32 `batch`, `tokens`;  weight table f32 16, 16;  x = gather table ids;  "
        "logits = cumsum x | `axis`: {};  output logits;",
        axis));
  };
  const Plan plan = compile(summed(2), {.target = make_target("sm_90a"), .max_context = 8}).plan;
  CHECK(plan.language_model.value().has_cache());
  for (const Program& program : plan.programs) {
    if (program.role == Role::decode) CHECK(contains(program.reason, "(cumsum) cannot be a stage"));
  }
  CHECK(
      contains(prepare_for_cpu(summed(1), {.max_context = 8}).language_model.value().cache_obstacle,
               "(cumsum) mixes tokens"));
}

TEST_CASE("where no cache can be derived, the op is named and generation recomputes") {
  check_recomputed(model({{"subtract_mean", "true"}}), "\"centred\" (reduce_mean) mixes tokens");
  check_recomputed(model({{"mask", "none"}}),
                   "\"h.0.mix\" (attention) is attention that is not provably causal");
  check_recomputed(model({{"positions", "from_end"}}),
                   "\"placed\" (add) reads a value that changes");
  check_recomputed(model({}, {{"sqrt(size)", "tokens"}}),
                   "\"h.0.scores\" (div) reads a value that changes");
  check_recomputed(model({}, {{"\"stop\": \"tokens\"", "\"start\": \"longest - tokens\""}}),
                   "\"placed\" (add)");
}

}  // namespace
}  // namespace tinyfuse::testing
