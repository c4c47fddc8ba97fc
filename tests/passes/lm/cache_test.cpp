// The derived KV cache: a prompt that is run in pieces must give the logits of the whole.
#include <algorithm>
#include <cmath>

#include "engine/run/cpu_instance.h"
#include "ir/eval/compare.h"
#include "ir/read/read_graph.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

constexpr int64_t kVocabulary = 50;
constexpr int64_t kCapacity = 24;

// `edits` replace text in the file, for what a config cannot choose.
Graph model(const Settings& settings, const Settings& edits = {}) {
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

// Texts that grow in their own slots of one cache, which starts full of NaN.
class Texts {
 public:
  Texts(const Graph& source, double bound, std::byte unwritten = std::byte{0xff})
      : source_(source), weights_(weights_of(source)), bound_(bound), unwritten_(unwritten) {}
  const Tensors& weights() const { return weights_; }

  void append(const Graph& step, Tensors leaves, const std::vector<int32_t>& slots,
              int64_t tokens) {
    std::vector<int32_t> ids;
    std::vector<int32_t> lengths;
    for (const int32_t slot : slots) {
      lengths.push_back(static_cast<int32_t>(texts_[slot].size()));
      for (int64_t k = 0; k < tokens; ++k) {
        last_token_ = static_cast<int32_t>((last_token_ + 17) % kVocabulary);
        ids.push_back(texts_[slot].emplace_back(last_token_));
      }
    }
    const auto batch = static_cast<int64_t>(slots.size());
    leaves[step::kIds] = make_ids(ids, {batch, tokens});
    leaves[step::kSlots] = make_ids(slots, {batch});
    leaves[step::kLengths] = make_ids(lengths, {batch});
    for (const NodeId id : nodes_of(step, Op::state)) leaves[step[id].name] = state(step[id]);
    // Any context that covers the rows must do.
    const int64_t context =
        tokens == 1 ? kCapacity : *std::max_element(lengths.begin(), lengths.end()) + tokens;
    const Bindings sizes{{step::kBatch, batch}, {step::kTokens, tokens}, {step::kContext, context}};
    const Tensor logits = run(step, sizes, leaves).at(step::kLogits);
    REQUIRE(logits.shape == std::vector<int64_t>{batch, 1, kVocabulary});
    for (int64_t row = 0; row < batch; ++row) {
      const Tensor actual = Tensor::zeros(DType::f32, {kVocabulary});
      for (int64_t k = 0; k < kVocabulary; ++k) actual.set(k, logits.get(row * kVocabulary + k));
      CHECK(compare(actual, logits_after(source_, weights_, texts_[slots[row]])).error < bound_);
    }
  }

 private:
  Tensor state(const Node& node) {
    const auto [entry, is_new] = states_.try_emplace(node.name);
    if (is_new) {
      entry->second = Tensor::zeros(node.type.dtype, evaluate(node.shape(), {}));
      std::fill_n(entry->second.data.get(), entry->second.bytes(), unwritten_);
    }
    return entry->second;
  }

  const Graph& source_;
  Tensors weights_;
  double bound_;
  std::byte unwritten_;
  Tensors states_;
  std::map<int32_t, std::vector<int32_t>> texts_;
  int32_t last_token_ = 0;
};

void fill_cache(Texts& texts, const Graph& prefill, const Graph& decode, const Tensors& weights,
                int64_t slots) {
  texts.append(prefill, weights, {0}, 5);
  if (slots > 1) {
    texts.append(prefill, weights, {2}, 2);
    texts.append(prefill, weights, {2, 0, 1}, 3);
    texts.append(decode, weights, {1, 2, 0}, 1);
    texts.append(decode, weights, {2, 1}, 1);
  } else {
    texts.append(prefill, weights, {0}, 3);
    texts.append(decode, weights, {0}, 1);
  }
  texts.append(prefill, weights, {0}, kCapacity - 10);
  texts.append(decode, weights, {0}, 1);
}

// Attention that is written out again multiplies what it masks by 0, so its cache starts as zeros.
void check_cache_unfused(const Graph& source, int64_t slots) {
  const Compilation compiled =
      compile(source, {.dtype = DType::f32, .max_batch = slots, .disabled = {"attention"}});
  for (const Graph& graph : compiled.graphs) CHECK(count_of(graph, Op::attention) == 0);
  Texts texts(source, 2e-5, std::byte{0});
  fill_cache(texts, compiled.graphs[0], compiled.graphs[compiled.graphs.size() - 3],
             run(compiled.plan.weights, {}, texts.weights()), slots);
}

// Checks the CPU's step, and the GPU's programs in two types.
void check_cache(const Graph& source, int64_t slots = 3) {
  const CpuGraphs cpu = prepare_for_cpu(source, {.max_batch = slots});
  const LanguageModel language = cpu.language_model.value_or(LanguageModel{});
  REQUIRE_MESSAGE(cpu.step.has_value(), language.cache_obstacle);
  REQUIRE(language.capacity == kCapacity);
  const Graph step = cpu.step.value_or(Graph{});
  Texts on_cpu(source, 2e-5);
  fill_cache(on_cpu, step, step, on_cpu.weights(), slots);
  check_cache_unfused(source, slots);
  for (const DType dtype : {DType::f32, DType::f16}) {
    const Compilation compiled = compile(source, {.dtype = dtype, .max_batch = slots});
    const size_t widest_decode = compiled.graphs.size() - 3;
    REQUIRE(compiled.plan.programs[widest_decode].role == Role::decode);
    Texts texts(source, dtype == DType::f32 ? 2e-5 : 1e-2);
    fill_cache(texts, compiled.graphs[0], compiled.graphs[widest_decode],
               run(compiled.plan.weights, {}, texts.weights()), slots);
  }
}

void check_recomputed(const Graph& source, const std::string& obstacle) {
  const Plan plan = compile(source, {}).plan;
  CHECK(std::ranges::none_of(plan.programs, is_step, &Program::role));
  const std::string given = plan.language_model.value_or(LanguageModel{}).cache_obstacle;
  CHECK_MESSAGE(contains(given, obstacle), given);

  const Tensors weights = weights_of(source);
  CpuInstance cpu(prepare_for_cpu(source, {}),
                  [&](const Node& node) { return weights.at(node.name); });
  const std::vector<int32_t> prompt{3, 1, 4};
  std::vector<int32_t> text = prompt;
  cpu.generate(prompt, 4, {.temperature = 0}, [&](const Token& token) {
    const Tensor logits = logits_after(source, weights, text);
    const float* first = logits.as<float>();
    CHECK(token.id == std::max_element(first, first + kVocabulary) - first);
    text.push_back(token.id);
    return true;
  });
  CHECK(text.size() == 7);
}

TEST_CASE("cache: GPT-2") { check_cache(small_gpt2()); }

TEST_CASE("cache: rotary positions, grouped heads, RMSNorm and a gated MLP") {
  const Graph source =
      model({{"positions", "rotary"}, {"kv_heads", "2"}, {"norm", "rms"}, {"gated", "true"}});
  check_cache(source);
  // Repeated heads are kept once.
  const Graph step = compile(source, {}).graphs[0];
  CHECK(count_of(step, Op::state) == 4);
  for (const NodeId id : nodes_of(step, Op::state))
    CHECK(to_string(step[id].type) == "f16[1, 2, 24, 16]");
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
    CHECK(element_count(step[id].shape()) == 3 * 2 * kCapacity * 16);
}

TEST_CASE("cache: a scale on K after its heads are repeated") {
  const Graph source = model({{"kv_heads", "2"}},
                             {{R"("in": ["k"])", R"("in": [{"op": "mul", "in": ["k", 0.6]}])"}});
  check_cache(source);
  const Graph step = compile(source, {}).graphs[0];
  CHECK(to_string(step[nodes_of(step, Op::state).at(0)].type) == "f16[1, 2, 24, 16]");
}

TEST_CASE("cache: the table of positions bounds a symbol that has no bound") {
  const Settings unbounded{{"\"max\": \"longest\"", "\"min\": 0"}, {"tokens", "length"}};
  check_cache(model({}, unbounded));
  check_cache(model({{"positions", "gathered"}}, unbounded));
  CHECK(contains(error_of([&] { compile(model({}, unbounded), {.max_context = 25}); }),
                 "from 1 to 24 tokens"));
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
