// Decides which requests each step serves. Requests join, stream and leave between any two.
#pragma once

#include <exception>
#include <list>
#include <map>
#include <utility>

#include "engine/generate/guessing.h"
#include "engine/generate/kv_cache.h"
#include "engine/generate/steering.h"

namespace tinyfuse {

struct Request {
  std::vector<int32_t> text;  // not empty, and of the model's tokens
  int64_t new_tokens = 0;     // at least 1, and within the context with the text
  Sampling sampling;
  int64_t scored = 0;  // in place of new tokens: how many of the text's last to score, but not all
  // Unless it is 0, the request keeps to the programs for a batch of this size, and to pages that
  // they wrote. It then has the same bits in any company.
  int64_t fixed_batch = 0;
  int64_t sequence = 0;  // unless it is 0, the pages are kept for the next request with this number
  Steering steering;
  int64_t tenant = 0;      // 0 or more. Only one tenant's requests share pages.
  bool may_guess = false;  // its tokens, unless it is steered or has a fixed batch
};

// What a step brought to a request.
struct Update {
  int64_t request = 0;
  std::vector<Token> tokens;  // as Instance::next_tokens gives them
  int64_t reused_tokens = 0;  // of its text, which the cache held already
  bool has_ended = false;
  std::string error;           // why this request alone could not go on
  bool gave_nan = false;       // which is then the error
  std::exception_ptr failure;  // of the whole step
  // At the new token's position, as many as Steering asks for. A score gets one at each position.
  std::vector<Token> likeliest;
  int64_t guessed = 0;       // tokens that the step checked, in the first of its updates
  bool was_guessed = false;  // the new token
};

// One thread uses it at a time. shared_scheduler.h is for several.
class Scheduler {
 public:
  Scheduler(Instance& model, std::optional<int64_t> cache_bytes);

  void add(int64_t id, Request request);  // ids are above 0, and rise
  void cancel(int64_t id);                // which gets no further update
  KvCache& cache() { return cache_; }
  const KvCache& cache() const { return cache_; }
  int64_t count_waiting() const;  // requests that hold no pages

  // Starts a step if none is under way, and waits for one token for each of its rows, and one more
  // for each guess that was right. Each has an update of its own. If it is interrupted, the step is
  // as if it had never begun.
  void advance();
  // Ends the step under way if all its requests have ended, so that the device is left idle.
  void settle();
  std::vector<Update> take_updates() { return std::exchange(updates_, {}); }

 private:
  // One group's requests take turns by their kind.
  enum class Kind { plain, stream_prefill, steered };

  struct Entry {
    int64_t id;
    Request request;  // whose text has moved to `text`
    CachedText text;
    int64_t prompt_tokens;
    std::optional<int64_t> reused;
    bool is_admitted = false;  // only then does it hold pages
    bool has_ended = false;
    int64_t served_at = 0;
    int64_t row = -1;  // in its last decode step
    Guesser guesser;

    int64_t size() const { return std::ssize(text.tokens); }
    int64_t group() const { return text.writer; }  // only one group's requests share a step
    int64_t prefill_end() const;
    int64_t sharing_limit() const;
    int64_t steps_left() const { return prompt_tokens + request.new_tokens - 1 - text.cached; }
    bool needs_prefill() const { return text.cached < prefill_end() - (group() == 0 ? 1 : 0); }
    std::pair<int64_t, Kind> turn() const;
  };

  struct Turn {
    int64_t taken_at = 0;
    int64_t prefills = 0;  // since its last decode step
  };

  // A row of the step under way.
  struct Served {
    Entry* entry;
    int64_t added;  // tokens, by each repeat
    int64_t kept;
    bool has_strayed = false;
    std::optional<Update> steered;     // what the host made of its logits
    std::span<const int32_t> guesses;  // after its text, each of which takes one more row
  };

  void admit();
  bool reserve(Entry& entry, int64_t tokens);
  void pause(Entry& entry);
  bool takes_prefill(const Entry& next);
  void begin_step();
  void plan_prefill(int64_t group);
  int64_t plan_decode(std::pair<int64_t, Kind> turn);
  std::vector<GuessingRow> guessing_rows();
  bool add_guesses();
  void collect(bool goes_on);
  void steer_rows(std::span<const Token> tokens);
  void add_best(std::span<const Token> tokens);
  void accept(Served& row, std::span<const Token> tokens);
  void accept_guesses(Served& row, std::span<const Token> tokens);
  void end(Entry& entry, Update update);

  Instance& model_;
  const LanguageModel& language_;
  const StepCosts costs_;
  KvCache cache_;
  std::list<Entry> entries_;  // the oldest first
  std::vector<Update> updates_;
  int64_t clock_ = 0;
  std::map<std::pair<int64_t, Kind>, Turn> turns_;

  std::vector<Served> served_;
  int64_t repeats_done_ = 0;
  bool has_arrivals_ = false;         // since the step began
  bool watches_for_guesses_ = false;  // as the step repeats
};

}  // namespace tinyfuse
