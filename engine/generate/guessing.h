// Guesses a text's next tokens by looking its last few up in itself (prompt-lookup decoding), and
// decides how many guesses a step should check. Nothing here reads a clock, so a lone request takes
// the same steps each time.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "engine/run/instance.h"

namespace tinyfuse {

class Guesser {
 public:
  // Takes in the text's new tokens. Each after the prompt shows whether a guess would have been
  // right, whether or not one was checked.
  void read(std::span<const int32_t> text, int64_t prompt_tokens);
  int64_t size() const { return size_; }
  // That the guess at this index is right, if those before it are. It is 0 if there is no guess.
  double chance(int64_t index) const;
  // These last until the next `read`: so many guesses, and the text with those at its end.
  std::span<const int32_t> guess(int64_t count);
  std::span<const int32_t> extended() const { return text_; }

  // The time that recent guesses have saved, less what the steps that do not repeat have cost.
  bool has_savings() const { return savings_ > 0; }
  void spend(double time, double worth_of_token);
  void earn(int64_t kept);

 private:
  void find_match();

  std::vector<int32_t> text_;
  int64_t size_ = 0;  // of that, without guesses
  // Hash chains of the places where a guess may start, by the token before. 0 ends a chain.
  std::vector<int32_t> newest_;
  std::vector<int32_t> older_;
  // The text's last `matched_` tokens also come before the place `match_`.
  int64_t match_ = 0;
  int64_t matched_ = 0;
  // Recent hit rates for a match of 0, 1, 2, 3, 4 to 7, 8 to 15 and more tokens. They start at
  // about what SmolLM2's answers have.
  std::array<double, 7> hit_rates_ = {0, 0.2, 0.45, 0.6, 0.75, 0.85, 0.92};
  double savings_ = 0;
  double worth_of_token_ = 0;
};

// A request of a decode step.
struct GuessingRow {
  Guesser& guesser;  // which has read its text
  int64_t most;      // guesses
  const Sampling& sampling;
};

// How many guesses each row should check, in a step that does not repeat, and which is charged to
// their savings. It is empty if a plain step should repeat instead.
std::vector<int64_t> plan_guesses(std::span<const GuessingRow> rows, const StepCosts& costs);
// Whether a step that is repeating should stop for guesses.
bool is_worth_stopping(std::span<const GuessingRow> rows, const StepCosts& costs);

}  // namespace tinyfuse
