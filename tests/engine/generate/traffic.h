// Throws seeded arrivals, cancellations and shared prefixes at a scheduler with a tiny pool.
#pragma once

#include <cmath>
#include <map>
#include <random>

#include "tests/stepping.h"
#include "tests/testing.h"

namespace tinyfuse::testing {

// Passes steps on to a model, and keeps count of them.
class Watched final : public Instance {
 public:
  struct Seen {
    Role role;
    int64_t rows;
    int64_t tokens;
    int64_t repeats = 0;
  };

  explicit Watched(Instance& model) : Instance({}, {}, model.language_model()), model_(model) {}

  std::unique_ptr<Instance> another() const override { return model_.another(); }
  int64_t tokens_in_a_step() const override { return most_tokens; }
  // Guesses cost nothing, so each that can be checked is.
  StepCosts step_costs() const override { return {model_.step_costs().chained_rows, 1}; }
  int64_t spare_bytes() const override { return spare.value_or(model_.spare_bytes()); }
  void grow_cache(const PoolPages& pages) override { model_.grow_cache(pages); }
  void clear_page(int32_t page, bool in_window) override { model_.clear_page(page, in_window); }

  void begin_step(const Step& step) override {
    steps.push_back({step.role, std::ssize(step.rows), sizes_of(step.rows).at(step::kPacked)});
    for (const StepRow& row : step.rows) {
      if (row.chained > 0) continue;
      int64_t& reached = reached_[row.owner];
      went_back += row.cached < reached ? 1 : 0;
      reached = std::ssize(row.text);
      const int64_t slid = std::ranges::count(row.window_pages, step::kNoPage);
      if (language_model().window > 0) most_slid = std::max(most_slid, slid);
    }
    model_.begin_step(step);
  }

  std::vector<Token> next_tokens(bool goes_on) override {
    std::vector<Token> tokens = model_.next_tokens(goes_on);
    steps.back().repeats += tokens.empty() ? 0 : 1;
    if (tokens.size() > nan_row) tokens[nan_row].logprob = NAN;
    return tokens;
  }

  Tensor last_logits() override { return model_.last_logits(); }

  int64_t most_tokens = 8192;
  std::optional<int64_t> spare;
  size_t nan_row = SIZE_MAX;  // of any step that has it
  std::vector<Seen> steps;
  int64_t went_back = 0;  // rows that read tokens again, having been paused
  int64_t most_slid = 0;  // pages that a row's window had left

 private:
  Tensors forward(Role, const Tensors&, const Bindings&) override { return {}; }

  Instance& model_;
  std::map<int64_t, int64_t> reached_;
};

// Checks that a request that guesses gets the tokens of one that does not, also when its sequence
// goes on from pages that held wrong guesses. `bound` is on log-probabilities.
inline void check_guessing(Instance& model, Request request, double bound) {
  const std::unique_ptr<Instance> other = model.another();
  Watched watched(model);
  Scheduler guessing(watched, std::nullopt);
  Scheduler plain(*other, std::nullopt);
  request.sequence = 1;
  int64_t guessed = 0;
  int64_t kept = 0;
  for (int64_t id = 1; id <= 2; ++id) {
    request.may_guess = false;
    const std::vector<Token> expected = run_alone(plain, request);
    request.may_guess = true;
    guessing.add(id, request);
    size_t made = 0;
    for (bool has_ended = false; !has_ended;) {
      guessing.advance();
      for (const Update& update : guessing.take_updates()) {
        if (update.failure) std::rethrow_exception(update.failure);
        REQUIRE(update.tokens.at(0).id == expected.at(made).id);
        CHECK(std::abs(update.tokens[0].logprob - expected[made++].logprob) <= bound);
        request.text.push_back(update.tokens[0].id);
        guessed += update.guessed;
        kept += update.was_guessed ? 1 : 0;
        has_ended = update.has_ended;
      }
    }
    guessing.settle();
    CHECK(made == expected.size());
  }
  CHECK(kept > 0);
  CHECK(kept < guessed);
}

// The model needs a context of 256, and a max_batch of 3 or more.
class Traffic {
 public:
  static constexpr int64_t kPoolPages = 6;

  // `bound` is on log-probabilities. With 0, all requests are of the kind that promises its bits.
  Traffic(Instance& model, uint32_t seed, int kinds, int most_new, double bound)
      : watched_(model),
        scheduler_(watched_, kPoolPages * model.language_model().page_bytes),
        alone_(model.another()),
        random_(seed),
        bound_(bound) {
    watched_.most_tokens = 128;
    for (int i = 0; i < kinds; ++i) kinds_.push_back(draw_request(most_new));
  }

  int64_t guessed() const { return guessed_; }

  void run(int arrivals, size_t at_once = 9) {
    for (int64_t id = 1; id <= arrivals || !running_.empty();) {
      const int event = below(8);
      if (event < 3 && id <= arrivals && running_.size() < at_once) {
        arrive(id++);
      } else if (event == 3 && below(8) == 0 && !running_.empty()) {
        const auto victim = std::next(running_.begin(), below(static_cast<int>(running_.size())));
        scheduler_.cancel(victim->first);
        leave(victim->first, false);
      } else {
        scheduler_.advance();
        for (const Update& update : scheduler_.take_updates()) take_in(update);
      }
    }
    scheduler_.settle();
    for (const int64_t sequence : {1, 2, 3}) scheduler_.cache().forget(sequence, sequence == 1);
    const LanguageModel& model = watched_.language_model();
    const PagePool& whole = scheduler_.cache().pool();
    const PagePool& window = scheduler_.cache().window_pool();
    CHECK(PoolPages{whole.size(), window.size()}.bytes(model) == kPoolPages * model.page_bytes);
    CHECK(whole.available() == whole.size());
    CHECK(window.available() == window.size());
    // The traffic did what it is for.
    CHECK(watched_.went_back > 0);
    CHECK(cancelled_ > 0);
    CHECK((watched_.most_slid > 0) == (model.window > 0));
    CHECK(reused_ > step::kPageTokens * arrivals / 10);
  }

 private:
  struct Running {
    int kind;
    int64_t sequence;
    std::vector<Token> tokens;
  };

  int below(int count) { return static_cast<int>(random_() % count); }

  // Texts are cut from a few that start alike, and most end near the edge of a page.
  Request draw_request(int most_new) {
    const int vocabulary = static_cast<int>(watched_.language_model().vocabulary);
    const int family = below(3);
    const int length = below(4) == 0 ? 2 + below(190) : 64 * (1 + below(3)) + 1 - below(most_new);
    Request request;
    for (int i = 0; i < length; ++i)
      request.text.push_back((i * i + (i < 64 ? family / 2 : family) * 7) % vocabulary);
    if (below(2) == 0) request.text.back() = below(vocabulary);
    const int use = bound_ == 0 ? 1 : below(8);
    if (use == 0) request.scored = 1 + below(length - 1);
    if (use == 0) return request;
    request.fixed_batch = use < 4 ? 3 : 0;
    request.new_tokens = 1 + below(most_new);
    request.sampling = {.temperature = below(2) == 0 ? 0.0F : 1.0F,
                        .repetition_penalty = below(3) == 0 ? 1.5F : 1.0F,
                        .seed = random_()};
    return request;
  }

  void arrive(int64_t id) {
    const int kind = below(static_cast<int>(kinds_.size()));
    Request request = kinds_[kind];
    const int64_t sequence = below(4);
    const auto uses_it = [&](const auto& each) { return each.second.sequence == sequence; };
    if (request.scored == 0 && request.fixed_batch == 0 && std::ranges::none_of(running_, uses_it))
      request.sequence = sequence;
    request.may_guess = true;
    running_[id] = {kind, request.sequence};
    scheduler_.add(id, std::move(request));
  }

  void take_in(const Update& update) {
    if (update.failure) std::rethrow_exception(update.failure);
    REQUIRE(update.error == "");
    std::vector<Token>& tokens = running_.at(update.request).tokens;
    tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
    guessed_ += update.guessed;
    if (!update.has_ended) return;
    reused_ += update.reused_tokens;
    leave(update.request, true);
  }

  void leave(int64_t id, bool is_whole) {
    const Running ended = running_.extract(id).mapped();
    cancelled_ += is_whole ? 0 : 1;
    if (!expected_.contains(ended.kind)) {
      Scheduler fresh(*alone_, std::nullopt);
      expected_[ended.kind] = run_alone(fresh, kinds_[ended.kind]);
    }
    const std::vector<Token>& expected = expected_[ended.kind];
    INFO("request ", id);
    REQUIRE((ended.tokens.size() == expected.size() || !is_whole));
    const auto agree = [&](const Token& a, const Token& b) {
      return a.id == b.id && std::abs(a.logprob - b.logprob) <= bound_;
    };
    REQUIRE(std::equal(ended.tokens.begin(), ended.tokens.end(), expected.begin(), agree));
  }

  Watched watched_;
  Scheduler scheduler_;
  std::unique_ptr<Instance> alone_;
  std::mt19937 random_;
  double bound_;
  std::vector<Request> kinds_;
  std::map<int, std::vector<Token>> expected_;
  std::map<int64_t, Running> running_;
  int64_t cancelled_ = 0;
  int64_t reused_ = 0;
  int64_t guessed_ = 0;
};

}  // namespace tinyfuse::testing
