// Which tokens sampling can draw, and how often.
#include "ir/sampling.h"

#include <set>

#include "tests/ir/eval/tensors.h"

namespace tinyfuse::testing {
namespace {

using Tokens = std::set<int>;

std::vector<float> logits_of(const Values& probabilities) {
  std::vector<float> logits;
  for (const double p : probabilities) logits.push_back(static_cast<float>(std::log(p) - 80));
  return logits;
}

Tokens drawn(const Values& probabilities, const Sampling& settings) {
  const std::vector<float> logits = logits_of(probabilities);
  Tokens tokens;
  for (int i = 0; i < 2000; ++i) tokens.insert(sample_token(logits, settings, i));
  return tokens;
}

TEST_CASE("temperature 0 takes the first of the largest, and NaN is never drawn") {
  CHECK(drawn({0.2, kNan, 0.4, 0.4}, {}) == Tokens{2});
  CHECK(drawn({kNan, 0.5, 0, 0.5}, {.temperature = 1}) == Tokens{1, 3});
  CHECK(drawn({kNan, 0, kNan}, {.temperature = 1}) == Tokens{0});
  CHECK(drawn({1, kInf, 1}, {.temperature = 1}) == Tokens{1});
}

TEST_CASE("top-p keeps the token that crosses p, and ties with it") {
  CHECK(drawn({0.15, 0.5, 0.05, 0.3}, {.temperature = 1, .top_p = 0.6f}) == Tokens{1, 3});
  CHECK(drawn({0.15, 0.5, 0.05, 0.3}, {.temperature = 1, .top_p = 0}) == Tokens{1});
  CHECK(drawn({0.2, 0.5, 0.1, 0.2}, {.temperature = 1, .top_p = 0.6f}) == Tokens{0, 1, 3});
  CHECK(drawn({0.15, 0.5, 0.05, 0.3}, {.temperature = 0.5f, .top_p = 0.6f}) == Tokens{1});
}

TEST_CASE("top-p is measured among the top k, and always leaves a token") {
  const Values p = {0.4, 0.3, 0.2, 0.1};
  CHECK(drawn(p, {.temperature = 1, .top_k = 2}) == Tokens{0, 1});
  CHECK(drawn(p, {.temperature = 1, .top_k = 9}) == Tokens{0, 1, 2, 3});
  CHECK(drawn(p, {.temperature = 1, .top_p = 0.5f, .top_k = 2}) == Tokens{0});
  CHECK(drawn(p, {.temperature = 1, .top_p = 0.99f, .top_k = 1}) == Tokens{0});
  CHECK(drawn({0.3, 0.1, 0.3, 0.3}, {.temperature = 1, .top_k = 2}) == Tokens{0, 2, 3});
}

TEST_CASE("min-p keeps a share of the largest probability, after the temperature") {
  const Values p = {0.4, 0.3, 0.2, 0.1};
  CHECK(drawn(p, {.temperature = 1, .min_p = 0.45f}) == Tokens{0, 1, 2});
  CHECK(drawn(p, {.temperature = 0.5f, .min_p = 0.45f}) == Tokens{0, 1});
  CHECK(drawn(p, {.temperature = 1, .top_p = 0.65f, .min_p = 0.45f}) == Tokens{0, 1});
  CHECK(drawn({0.4, 0.2, 0.4}, {.temperature = 1, .min_p = 1}) == Tokens{0, 2});
}

TEST_CASE("tokens are drawn with their probabilities, across positions and across seeds") {
  const Values p = {0.02, 0.4, 0.08, 0.25, 0.1, 0.15};
  const std::vector<float> logits = logits_of(p);
  const int draws = 30000;
  for (const float temperature : {0.7f, 1.0f, 2.0f}) {
    for (const bool vary_seed : {false, true}) {
      Values counts(p.size(), 0);
      for (int i = 0; i < draws; ++i) {
        const Sampling settings{.temperature = temperature, .seed = vary_seed ? i : 7ULL};
        ++counts[sample_token(logits, settings, vary_seed ? 3 : i)];
      }
      double total = 0;
      for (const double share : p) total += std::pow(share, 1 / temperature);
      double chi_squared = 0;
      for (size_t i = 0; i < p.size(); ++i) {
        const double expected = draws * std::pow(p[i], 1 / temperature) / total;
        chi_squared += std::pow(counts[i] - expected, 2) / expected;
      }
      CHECK(chi_squared < 20.5);  // the 99.9th percentile with five degrees of freedom
    }
  }
}

TEST_CASE("with min-p, the tokens that are kept keep their odds") {
  const std::vector<float> logits = logits_of({0.02, 0.4, 0.08, 0.25, 0.1, 0.15});
  const int draws = 30000;
  Values counts(logits.size(), 0);
  for (int i = 0; i < draws; ++i)
    ++counts[sample_token(logits, {.temperature = 1, .min_p = 0.3f}, i)];
  double chi_squared = 0;
  for (const auto& [token, share] : {std::pair(1, 0.5), {3, 0.3125}, {5, 0.1875}})
    chi_squared += std::pow(counts[token] - draws * share, 2) / (draws * share);
  CHECK(counts[1] + counts[3] + counts[5] == draws);
  CHECK(chi_squared < 13.8);  // the 99.9th percentile with two degrees of freedom
}

TEST_CASE("with top-k 50 and top-p 0.95, tokens are drawn with their exact probabilities") {
  // Zipf's law, over tokens in a scattered order. Of the 50 likeliest, 39 hold 94.5% and 40 hold
  // 95.1%.
  constexpr int kVocabulary = 211;
  constexpr int kKept = 40;
  constexpr int kDraws = 40000;
  const auto token_of = [](int rank) { return rank * 37 % kVocabulary; };
  std::vector<float> logits(kVocabulary);
  for (int rank = 1; rank <= kVocabulary; ++rank)
    logits[token_of(rank)] = -std::log(static_cast<float>(rank));
  Values counts(kVocabulary, 0);
  for (int i = 0; i < kDraws; ++i)
    ++counts[sample_token(logits, {.temperature = 1, .top_p = 0.95f, .top_k = 50, .seed = 11}, i)];

  double total = 0;
  for (int rank = 1; rank <= kKept; ++rank) total += 1.0 / rank;
  double drawn = 0;
  double chi_squared = 0;
  for (int rank = 1; rank <= kKept; ++rank) {
    const double expected = kDraws / (rank * total);
    drawn += counts[token_of(rank)];
    chi_squared += std::pow(counts[token_of(rank)] - expected, 2) / expected;
  }
  CHECK(drawn == kDraws);
  CHECK(chi_squared < 72.1);  // the 99.9th percentile with 39 degrees of freedom
}

TEST_CASE("the noise of a seed never changes") {
  CHECK(noise(0, 0, 0) == doctest::Approx(0.8509172));
  CHECK(noise(12345, 17, 50256) == doctest::Approx(-0.4942474));
}

TEST_CASE("a repetition penalty lowers each seen token once, whatever its sign") {
  const std::vector<float> logits = {4, -4, 4, -4, 0};
  CHECK(penalise(logits, mark_seen(std::vector{0, 1, 1, 4}, 5), 2) ==
        std::vector<float>{2, -8, 4, -4, 0});
}

TEST_CASE("a log-probability ignores a shared offset and -inf, but not NaN or inf") {
  const std::vector<float> logits = {-900, -900 + std::log(3.0F), -INFINITY};
  CHECK(log_probability(logits, 0) == doctest::Approx(std::log(0.25)).epsilon(1e-4));
  CHECK(std::isnan(log_probability(std::vector<float>{1, NAN}, 0)));
  CHECK(std::isnan(log_probability(std::vector<float>{1, INFINITY}, 1)));
  CHECK(std::isnan(log_probability(std::vector<float>{-INFINITY, -INFINITY}, 0)));
}

}  // namespace
}  // namespace tinyfuse::testing
