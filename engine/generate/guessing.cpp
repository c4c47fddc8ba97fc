// Finds the longest recent match of a text's end, as an LZ77 compressor does, and weighs the tokens
// that its guesses would bring against the rows that checking them takes.
#include "engine/generate/guessing.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tinyfuse {
namespace {

constexpr int32_t kChains = 4096;
constexpr int64_t kLongestMatch = 16;  // a longer one is no likelier to go on
constexpr int kMostCandidates = 64;
constexpr double kWeightOfNewest = 0.1;  // in a hit rate
constexpr double kMostSavedTokens = 2;
// Stopping and starting again wait for the host twice, and the queued steps may outrun the match.
constexpr double kWaitsToStop = 3;

size_t class_of(int64_t matched) {
  const auto length = static_cast<uint64_t>(std::min(matched, kLongestMatch));
  return length < 4 ? length : std::bit_width(length) + 1;
}

struct Guesses {
  std::vector<int64_t> counts;
  double gain = 0;  // the time that they are expected to save, but for the wait for the host
};

double cost_of_row(const GuessingRow& row, const StepCosts& costs) {
  return costs.row + costs.cached_token * static_cast<double>(row.guesser.size()) +
         (row.sampling.temperature > 0 ? costs.draw : 0) +
         (row.sampling.repetition_penalty != 1 ? costs.penalty : 0);
}

// What a token takes in a plain step of these rows.
double worth_of_token(std::span<const GuessingRow> rows, const StepCosts& costs) {
  double time = costs.step - costs.row;
  for (const GuessingRow& row : rows)
    time += costs.row + costs.cached_token * static_cast<double>(row.guesser.size());
  return time / static_cast<double>(rows.size());
}

// Each spare row of the step goes to the guess that gains most.
Guesses best_guesses(std::span<const GuessingRow> rows, const StepCosts& costs) {
  const double worth = worth_of_token(rows, costs);
  Guesses best{std::vector<int64_t>(rows.size())};
  Guesses grown{best.counts, -costs.chain};
  std::vector<double> reach(rows.size(), 1);  // the chance that all of a row's guesses are right
  for (int64_t total = std::ssize(rows) + 1; total <= costs.chained_rows.back(); ++total) {
    std::optional<size_t> next;
    double gain = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      const double chance = reach[i] * rows[i].guesser.chance(grown.counts[i]);
      const double own = chance * worth - cost_of_row(rows[i], costs);
      if (chance == 0 || grown.counts[i] >= rows[i].most || (next && own <= gain)) continue;
      next = i;
      gain = own;
    }
    if (!next) break;
    reach[*next] *= rows[*next].guesser.chance(grown.counts[*next]++);
    grown.gain += gain;
    if (grown.gain > best.gain && std::ranges::count(costs.chained_rows, total) > 0) best = grown;
  }
  return best;
}

}  // namespace

void Guesser::read(std::span<const int32_t> text, int64_t prompt_tokens) {
  text_.resize(size_);
  newest_.resize(kChains);
  while (size_ < std::ssize(text)) {
    const int32_t token = text[size_];
    const bool is_hit = matched_ > 0 && text_[match_] == token;
    double& rate = hit_rates_[class_of(matched_)];
    rate += kWeightOfNewest * ((is_hit ? 1 : 0) - rate);
    matched_ = is_hit ? std::min(matched_ + 1, kLongestMatch) : 0;
    ++match_;
    text_.push_back(token);
    int32_t& newest = newest_[token % kChains];
    older_.push_back(std::exchange(newest, static_cast<int32_t>(++size_)));
    if (size_ >= prompt_tokens) find_match();
  }
}

// A match that has just held stays, unless another is longer. Of new ones, the latest is taken.
void Guesser::find_match() {
  int32_t place = older_.back();
  for (int tried = 0; place > 0 && tried < kMostCandidates && matched_ < kLongestMatch; ++tried) {
    int64_t length = 0;
    while (length < std::min<int64_t>(place, kLongestMatch) &&
           text_[place - 1 - length] == text_[size_ - 1 - length])
      ++length;
    if (length > matched_) {
      matched_ = length;
      match_ = place;
    }
    place = older_[place - 1];
  }
}

double Guesser::chance(int64_t index) const {
  return matched_ == 0 ? 0 : hit_rates_[class_of(matched_ + index)];
}

// A match near the end runs on into the guesses themselves.
std::span<const int32_t> Guesser::guess(int64_t count) {
  text_.resize(size_ + count);
  for (int64_t i = 0; i < count; ++i) text_[size_ + i] = text_[match_ + i];
  return extended().last(count);
}

void Guesser::spend(double time, double worth_of_token) {
  savings_ = std::max(savings_, 0.0) - time;
  worth_of_token_ = worth_of_token;
}

void Guesser::earn(int64_t kept) {
  savings_ = std::min(savings_ + static_cast<double>(kept) * worth_of_token_,
                      kMostSavedTokens * worth_of_token_);
}

// A step that repeats sees a match only several tokens late, by when a short one is over. So while
// guesses have lately paid for it, the device waits for the host after each step.
std::vector<int64_t> plan_guesses(std::span<const GuessingRow> rows, const StepCosts& costs) {
  Guesses best = best_guesses(rows, costs);
  const auto has_savings = [](const GuessingRow& row) { return row.guesser.has_savings(); };
  if (best.gain <= costs.host && std::ranges::none_of(rows, has_savings)) return {};
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i].guesser.spend(costs.host / static_cast<double>(rows.size()) +
                              static_cast<double>(best.counts[i]) * cost_of_row(rows[i], costs),
                          worth_of_token(rows, costs));
  }
  return std::move(best.counts);
}

bool is_worth_stopping(std::span<const GuessingRow> rows, const StepCosts& costs) {
  return best_guesses(rows, costs).gain > kWaitsToStop * costs.host;
}

}  // namespace tinyfuse
