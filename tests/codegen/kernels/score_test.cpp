// The head matmul with the reduction after it, in each template that has tiles.
#include <cmath>

#include "engine/weights/random.h"
#include "tests/codegen/kernels/running.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

// logits = table[ids] @ head + bias
struct Head {
  static constexpr int kIds = 40;

  explicit Head(int vocabulary)
      : vocabulary(vocabulary),
        graph(read_graph({"head.json", fmt::format(R"({{"format": 1,
          "inputs": {{"ids": {{"dtype": "i32", "shape": ["batch", "tokens"]}}}},
          "weights": {{"table": {{"shape": [{0}, 72]}}, "head": {{"shape": [72, {1}]}},
                       "bias": {{"shape": [{1}]}}}},
          "nodes": [{{"out": "x", "op": "gather", "in": ["table", "ids"]}},
                    {{"out": "product", "op": "matmul", "in": ["x", "head"]}},
                    {{"out": "logits", "op": "add", "in": ["product", "bias"]}}],
          "outputs": ["logits"]}})",
                                                   kIds, vocabulary)})
                  .graph) {
    // These are exact in f16, so only the order of the sums differs from the oracle's.
    const auto halves = [](const char* name, const std::vector<int64_t>& shape, double deviation) {
      return convert(random_floats(name, DType::f16, shape, 0, deviation), DType::f32);
    };
    leaves = {{"table", halves("table", {kIds, 72}, 1)},
              {"head", halves("head", {72, vocabulary}, 0.5)},
              {"bias", random_floats("bias", DType::f32, {vocabulary}, -100, 1)}};
  }

  // The targets take turns: the likeliest, the first, the last, and any.
  void check(const CompileOptions& options, int64_t batch, int64_t tokens, int64_t scored) {
    INFO(name_of(options.target.tier), " tier, vocabulary ", vocabulary);
    const LeafSource source = [&](const Node& leaf) { return leaves.at(leaf.name); };
    leaves["ids"] = random_integers("ids", DType::i32, {batch, tokens}, kIds);
    const Tensor logits =
        evaluate(graph, {{"batch", batch}, {"tokens", tokens}}, source).at("logits");
    const Tensor targets = random_integers("targets", DType::i32, {batch, scored}, vocabulary);
    const auto row_of = [&](int64_t i) {
      const int64_t row = i / scored * tokens + tokens - scored + i % scored;
      return std::span<const float>(logits.as<float>() + row * vocabulary, vocabulary);
    };
    for (int64_t i = 0; i < targets.count(); ++i) {
      const int64_t best = std::ranges::max_element(row_of(i)) - row_of(i).begin();
      if (i % 4 < 3) targets.set(i, i % 4 == 0 ? best : i % 4 == 1 ? 0 : vocabulary - 1);
    }
    GpuInstance model = load_on(require_gpu(), graph, options, source);
    const Tensors actual = score(model, leaves["ids"], targets);
    int wrong = 0;
    for (int64_t i = 0; i < targets.count(); ++i) {
      double total = 0;
      for (const double logit : row_of(i)) total += std::exp(logit);
      const float logit = row_of(i)[targets.as<int32_t>()[i]];
      const double expected = logit - std::log(total);
      const double given = actual.at(step::kLogprob).as<float>()[i];
      const bool is_greedy = logit == std::ranges::max(row_of(i)) && !std::isnan(total);
      const bool is_close = std::isnan(expected)
                                ? std::isnan(given)
                                : given == expected || std::abs(given - expected) < 2e-4;
      const int64_t first = std::ranges::max_element(row_of(i)) - row_of(i).begin();
      const Token best{actual.at(step::kBest).as<int32_t>()[i],
                       actual.at(step::kBestLogprob).as<float>()[i]};
      wrong +=
          std::isfinite(total) && total > 0 &&
          (best.id != first || std::abs(best.logprob - row_of(i)[first] + std::log(total)) > 2e-4);
      wrong += !is_close || is_greedy != (actual.at(step::kGreedy).as<uint8_t>()[i] != 0);
    }
    CHECK(wrong == 0);
  }

  void check_each_tier(int64_t batch, int64_t tokens, int64_t scored) {
    for (const Target& target : targets_of(require_gpu()))
      check({.target = target, .max_batch = 3, .max_context = 100}, batch, tokens, scored);
  }

  int vocabulary;
  Graph graph;
  Tensors leaves;
};

TEST_CASE("scores over ragged rows and a ragged vocabulary") {
  Head(449).check_each_tier(3, 61, 47);
  Head(128).check_each_tier(1, 1, 1);
  Head(5).check_each_tier(2, 9, 9);
}

TEST_CASE("scores on each shape of tile") {
  if (require_gpu().capability != 90) return;
  for (const char* tile : {"128x192,ping-pong,pairs", "128x256", "256x128", "64x64,ping-pong"}) {
    CAPTURE(tile);
    Head(449).check({.max_batch = 3, .max_context = 100, .tiles = {{{"", parse_tile(tile)}}}}, 3,
                    99, 90);
  }
}

TEST_CASE("tokens that are ruled out weigh nothing, and a NaN spoils its row") {
  Head head(449);
  for (int token = 0; token < 140; ++token) head.leaves["bias"].set(token, -INFINITY);
  head.leaves["table"].set(3 * 72, NAN);
  head.check_each_tier(2, 50, 50);
}

}  // namespace
}  // namespace tinyfuse::testing
