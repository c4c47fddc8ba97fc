// Schedules continuous batching in rounds: prefill the free slots, run a few decode steps, and read
// their tokens. Within a round the GPU needs nothing from the host, so a finished sequence keeps
// decoding until the round ends; those tokens are discarded.
#include "engine/generate/scheduler.h"

#include <algorithm>
#include <utility>

#include "ir/plan/select_program.h"

namespace tinyfuse {
namespace {

// Longer rounds mean fewer host syncs and larger prefills, but more steps on finished sequences.
constexpr int64_t kMostSteps = 8;
// A round ends early at the step where one in this many sequences reaches its token limit.
constexpr size_t kFullFraction = 16;
// This many tokens of padding cost about as much as another prefill.
constexpr int64_t kFreePadding = 512;

struct SequenceState {
  JobLabel label;
  std::vector<int32_t> tokens;  // the prompt, then the generated tokens
  Sampling sampling;
  int64_t remaining;
  StopReason at_end;
  CompletionBuilder builder;
};

class Scheduler {
 public:
  Scheduler(Instance& model, int64_t size, const Vocabulary& vocabulary)
      : model_(model),
        vocabulary_(vocabulary),
        capacity_(model.language_model().capacity),
        prefill_tokens_(contexts_in_a_prefill(model.language_model(), size) * capacity_),
        slots_(size) {}

  size_t free_slots() const { return std::ranges::count(slots_, false, is_taken); }
  std::vector<FinishedJob> take_finished() { return std::exchange(finished_, {}); }

  void admit(std::vector<Job> jobs) {
    std::vector<BatchRow> rows;
    int32_t slot = 0;
    for (Job& job : jobs) {
      while (slots_[slot]) ++slot;
      if (occupy(slot, std::move(job))) rows.push_back(row_of(slot));
    }
    std::ranges::stable_sort(rows, std::greater(),
                             [](const BatchRow& row) { return row.text.size(); });
    for (std::span<const BatchRow> rest = rows; !rest.empty();) {
      const size_t count = rows_in_a_prefill(rest);
      model_.start_rows(rest.first(count));
      rest = rest.subspan(count);
    }
  }

  // Returns false if no sequence is running.
  bool run_round() {
    std::vector<BatchRow> rows;
    for (int32_t slot = 0; slot < slots_.size(); ++slot) {
      if (slots_[slot]) rows.push_back(row_of(slot));
    }
    if (rows.empty()) return false;
    const std::vector<Token> tokens = model_.advance_rows(rows, steps_in_a_round(rows));
    const size_t steps = tokens.size() / rows.size();
    for (size_t i = 0; i < rows.size(); ++i)
      extend(rows[i].slot, std::span(tokens).subspan(i * steps, steps));
    return true;
  }

 private:
  static bool is_taken(const std::optional<SequenceState>& slot) { return slot.has_value(); }

  BatchRow row_of(int32_t slot) const {
    return {slot, slots_[slot]->tokens, slots_[slot]->sampling};
  }

  // A job with no token to make is finished at once, and leaves the slot free.
  bool occupy(int32_t slot, Job job) {
    const int64_t length = std::ssize(job.prompt);
    const int64_t count = std::min(job.options.max_tokens, capacity_ - length);
    slots_[slot] =
        SequenceState{std::move(job.label),
                      std::move(job.prompt),
                      sampling_of(job.options),
                      count,
                      count < job.options.max_tokens ? StopReason::context : StopReason::length,
                      CompletionBuilder(vocabulary_, job.options, length)};
    if (count == 0) vacate(slot);
    return count > 0;
  }

  void vacate(int32_t slot, std::string error = {}) {
    SequenceState& text = *slots_[slot];
    finished_.push_back(
        {std::move(text.label), text.builder.finish(text.at_end), std::move(error)});
    slots_[slot].reset();
  }

  void extend(int32_t slot, std::span<const Token> tokens) {
    SequenceState& text = *slots_[slot];
    for (const Token& token : tokens) {
      try {
        check_logprob(token.logprob, model_.language_model());
      } catch (const Error& error) {
        return vacate(slot, error.what());
      }
      text.tokens.push_back(token.id);
      if (!text.builder.add(token) || --text.remaining == 0) return vacate(slot);
    }
  }

  // How many of `rows`, which are sorted longest first, go into the next prefill.
  size_t rows_in_a_prefill(std::span<const BatchRow> rows) const {
    const int64_t width = padded_width(rows.first(1), model_.language_model());
    int64_t count = 1;
    for (int64_t padding = 0; count < std::ssize(rows); ++count) {
      padding += std::ssize(rows[0].text) - std::ssize(rows[count].text);
      if ((count + 1) * width > prefill_tokens_ || padding > kFreePadding) break;
    }
    return count;
  }

  int64_t steps_in_a_round(std::span<const BatchRow> rows) const {
    int64_t steps = kMostSteps;
    std::vector<int64_t> remaining;
    for (const BatchRow& row : rows) {
      steps = std::min(steps, capacity_ - std::ssize(row.text));
      remaining.push_back(slots_[row.slot]->remaining);
    }
    const auto nth = remaining.begin() + static_cast<ptrdiff_t>((rows.size() - 1) / kFullFraction);
    std::nth_element(remaining.begin(), nth, remaining.end());
    return std::min(steps, *nth);
  }

  Instance& model_;
  const Vocabulary& vocabulary_;
  int64_t capacity_;
  int64_t prefill_tokens_;
  std::vector<std::optional<SequenceState>> slots_;
  std::vector<FinishedJob> finished_;
};

}  // namespace

void run_batch(Instance& model, int64_t size, const Vocabulary& vocabulary, JobQueue& queue) {
  Scheduler batch(model, size, vocabulary);
  while (std::optional<std::vector<Job>> jobs = queue.take(batch.free_slots())) {
    const bool has_new = !jobs->empty();
    batch.admit(std::move(*jobs));
    if (!batch.run_round() && !has_new) return;
    queue.hand_back(batch.take_finished());
  }
}

}  // namespace tinyfuse
