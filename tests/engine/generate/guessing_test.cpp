// What is guessed, and when that is thought to pay. models_test.cpp has the steps that check it.
#include "engine/generate/guessing.h"

#include <numeric>

#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

using Counts = std::vector<int64_t>;

std::vector<int32_t> guess_after(const std::vector<int32_t>& text, int64_t count) {
  Guesser guesser;
  guesser.read(text, std::ssize(text));
  if (guesser.chance(0) == 0) return {};
  const std::span<const int32_t> guesses = guesser.guess(count);
  return {guesses.begin(), guesses.end()};
}

// A text whose last 20 tokens copy its first.
struct Copying {
  Copying() {
    std::iota(text.begin(), text.begin() + 80, 0);
    std::iota(text.begin() + 80, text.end(), 0);
    guesser.read(text, 100);
  }

  Counts plan(int64_t most = 99) {
    return plan_guesses(std::vector<GuessingRow>{{guesser, most, sampling}}, costs);
  }

  void add(int32_t token) {
    text.push_back(token);
    guesser.read(text, 100);
  }

  std::vector<int32_t> text = std::vector<int32_t>(100);
  Guesser guesser;
  Sampling sampling;
  StepCosts costs{.chained_rows = {4, 8}, .step = 300, .row = 25, .penalty = 300, .host = 40};
};

TEST_CASE("a guess is what followed the longest match, and of equals the latest") {
  CHECK(guess_after({1, 2, 3, 4, 9, 2, 5, 6, 1, 2}, 2) == std::vector{3, 4});
  CHECK(guess_after({1, 2, 3, 4, 9, 2, 5, 6, 7, 2}, 2) == std::vector{5, 6});
  CHECK(guess_after({7, 8, 7}, 5) == std::vector{8, 7, 8, 7, 8});
  CHECK(guess_after({1, 2, 3}, 2).empty());
  CHECK(guess_after({1, 2, 1 + 4096}, 2).empty());  // which shares a hash chain
}

TEST_CASE_FIXTURE(Copying, "a step has as many guesses as pay for their rows") {
  CHECK(plan() == Counts{7});
  CHECK(plan(5) == Counts{3});
  CHECK(plan(2).empty());
  costs.row = 220;
  CHECK(plan() == Counts{3});
  costs.cached_token = 100;
  CHECK(plan().empty());
  costs = Copying().costs;
  sampling.repetition_penalty = 2;
  CHECK(plan().empty());
}

TEST_CASE_FIXTURE(Copying, "requests share a step's spare rows by their chances") {
  Copying other;
  other.add(50);
  const std::vector<GuessingRow> rows = {{guesser, 99, sampling}, {other.guesser, 99, sampling}};
  CHECK(plan_guesses(rows, costs) == Counts{6, 0});
  CHECK(is_worth_stopping(rows, costs));
  CHECK(!is_worth_stopping(std::span(rows).last(1), costs));
}

TEST_CASE_FIXTURE(Copying, "guesses that would have missed count, though none was checked") {
  const double before = guesser.chance(0);
  for (int32_t miss = 1000; miss < 1030; ++miss) {
    add(miss);
    for (int32_t token = 0; token < 20; ++token) add(token);
  }
  CHECK(guesser.chance(0) < before);
  const double of_long_match = guesser.chance(0);
  for (int32_t miss = 2000; miss < 2030; ++miss) {
    add(miss);
    add(60);
  }
  CHECK(guesser.chance(0) < 0.05);
  CHECK(guesser.chance(15) < of_long_match);
  CHECK(plan().empty());
}

TEST_CASE_FIXTURE(Copying, "steps wait for the host only while kept guesses have paid for it") {
  REQUIRE(plan() == Counts{7});
  guesser.earn(7);
  add(999);
  int waits = 0;
  while (plan() == Counts{0} && waits < 99) ++waits;
  CHECK(waits == 15);  // two tokens' time
}

}  // namespace
}  // namespace tinyfuse::testing
