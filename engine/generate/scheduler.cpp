// Schedules requests. Each step goes to the kind of work that has waited longest for one. So a long
// prompt's chunks take turns with other requests' decoding.
//
// A decode step repeats on the device with no word from the host. A request that ends meanwhile
// keeps decoding until the step is over, and those tokens are discarded. A steered request needs
// the host for each token, so such requests decode in steps of their own, which do not repeat.
//
// A step that checks guesses is a decode step too. Each guess takes a further row, on its request's
// own pages. A text's `cached` moves only past the guesses that were right, so the keys of the
// others are written over before anything reads them.
#include "engine/generate/scheduler.h"

#include <algorithm>
#include <cmath>

#include "ir/plan/select_program.h"
#include "support/error.h"
#include "support/interruption.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

using step::kPageTokens;

constexpr int64_t kScoring = -1;  // the group of scores
// More repeats mean fewer waits for the host and larger prefills, but more work on ended requests.
constexpr int64_t kUsualRepeats = 8;
// A decode step is over where one in this many of its rows reaches its token limit.
constexpr size_t kEndedFraction = 16;
constexpr int64_t kPrefillsInARow = 8;
// The most that a prefill reads while someone waits on a stream of tokens.
constexpr int64_t kTokensBesideStreams = 2048;

}  // namespace

// A paused request reads all its text again. But a fixed one's own tokens were written by decode,
// so to get the same bits it decodes them again.
int64_t Scheduler::Entry::prefill_end() const {
  return group() == kScoring ? size() - 1 : group() == 0 ? size() : prompt_tokens;
}

// Pages hold no logits, so the tokens that need those are always read.
int64_t Scheduler::Entry::sharing_limit() const {
  return prefill_end() - std::max<int64_t>(request.scored, 1);
}

std::pair<int64_t, Scheduler::Kind> Scheduler::Entry::turn() const {
  if (needs_prefill()) return {group(), group() == 0 ? Kind::stream_prefill : Kind::plain};
  return {group(), request.steering.needs_logits() ? Kind::steered : Kind::plain};
}

Scheduler::Scheduler(Instance& model, std::optional<int64_t> cache_bytes)
    : model_(model),
      language_(model.language_model()),
      costs_(model.step_costs()),
      cache_(model, cache_bytes) {}

void Scheduler::add(int64_t id, Request request) {
  if (entries_.empty()) cache_.renew_limit();
  CachedText text{.tokens = std::move(request.text),
                  .writer = request.scored > 0 ? kScoring : request.fixed_batch,
                  .tenant = request.tenant};
  const int64_t length = std::ssize(text.tokens);
  entries_.push_back({id, std::move(request), std::move(text), length});
  has_arrivals_ = true;
}

int64_t Scheduler::count_waiting() const {
  return std::ranges::count_if(
      entries_, [](const Entry& entry) { return !entry.is_admitted && !entry.has_ended; });
}

void Scheduler::cancel(int64_t id) {
  const auto entry = std::ranges::find(entries_, id, &Entry::id);
  if (entry == entries_.end() || entry->has_ended) return;
  end(*entry, {});
  updates_.pop_back();
}

// Pages change hands only between steps, so they can be let go while one still writes them.
void Scheduler::end(Entry& entry, Update update) {
  update.request = entry.id;
  update.reused_tokens = entry.reused.value_or(0);
  update.has_ended = entry.has_ended = true;
  if (update.failure || update.gave_nan) {
    cache_.mark_spoilt(entry.text);
    cache_.release(entry.text);
  } else if (entry.request.sequence != 0 && entry.is_admitted) {
    cache_.keep(entry.request.sequence, entry.text);
  } else {
    cache_.release(entry.text);
  }
  entry.is_admitted = false;
  entry.request.steering = {};  // whose callback is its caller's
  updates_.push_back(std::move(update));
}

// Requests start in order, each when the cache has room for its text and for those before it.
void Scheduler::admit() {
  std::map<int64_t, int64_t> rows;
  PoolPages promised;
  for (const Entry& entry : entries_) {
    if (!entry.is_admitted) continue;
    ++rows[entry.group()];
    cache_.count_lacking(entry.text, entry.size() + 1, promised);
  }
  bool is_first = rows.empty();
  for (Entry& entry : entries_) {
    // Streams take turns at a step's rows, so none waits for another to end.
    const int64_t most = entry.group() > 0 ? entry.group() : language_.max_batch;
    if (entry.is_admitted || (entry.group() != 0 && rows[entry.group()] >= most)) continue;
    cache_.resume(entry.request.sequence, entry.text, entry.sharing_limit());
    cache_.count_lacking(entry.text, entry.size() + 1, promised);
    if (!std::exchange(is_first, false) && !cache_.has_room(promised)) return pause(entry);
    entry.is_admitted = true;
    ++rows[entry.group()];
  }
}

void Scheduler::pause(Entry& entry) {
  cache_.release(entry.text);
  entry.is_admitted = false;
}

// The newest request gives way, so the oldest always gets on. Says whether this one can.
bool Scheduler::reserve(Entry& entry, int64_t tokens) {
  while (!cache_.reserve(entry.text, tokens)) {
    Entry& newest = *std::find_if(entries_.rbegin(), entries_.rend(),
                                  [](const Entry& each) { return each.is_admitted; });
    if (std::ranges::count(entries_, true, &Entry::is_admitted) > 1) {
      pause(newest);
    } else {
      try {
        cache_.insist(entry.text, tokens);
      } catch (const Error& error) {
        end(entry, {.error = error.what()});
      }
    }
    if (!entry.is_admitted) return false;
  }
  return true;
}

void Scheduler::plan_prefill(int64_t group) {
  int64_t budget = model_.tokens_in_a_step();
  if (group > 0)
    budget = std::min(budget, fixed_sizes(language_, Role::prefill, group).at(step::kPacked));
  const auto streams = [](const Entry& each) {
    return each.is_admitted && each.group() == 0 && !each.needs_prefill();
  };
  if (std::ranges::any_of(entries_, streams)) budget = std::min(budget, kTokensBesideStreams);

  std::set<PagePool::Key> begun;
  for (Entry& entry : entries_) {
    if (!entry.is_admitted || entry.group() != group) continue;
    CachedText& text = entry.text;
    cache_.share(text, entry.sharing_limit());
    if (!entry.needs_prefill()) continue;
    // If this step writes the page that a request needs next, it waits to share that.
    if (language_.has_cache() && text.cached == text.capacity() &&
        text.cached + kPageTokens <= entry.prefill_end()) {
      const bool is_begun = !begun.insert(text.next_key()).second;
      if (is_begun && text.cached + kPageTokens <= entry.sharing_limit()) continue;
    }
    // A chunk ends with a page, so that the tiles of queries are the same wherever a text is cut.
    int64_t end = entry.prefill_end();
    if (language_.has_cache() && end > text.cached + budget)
      end = (text.cached + budget) / kPageTokens * kPageTokens;
    // A window's pages come back after each chunk, so a shorter one may fit.
    const int64_t least = served_.empty() ? pages_for(text.cached + 1) * kPageTokens : 0;
    end = std::min(end, std::max(cache_.reach(text, end), least));
    if (end <= text.cached || !reserve(entry, end)) break;
    const int64_t unscored = std::max(text.cached, entry.sharing_limit());
    served_.push_back({&entry, end - text.cached, std::max<int64_t>(end - unscored, 1)});
    budget -= end - text.cached;
    if (!language_.packs_rows || !language_.has_cache() ||
        std::ssize(served_) == language_.max_batch)
      break;
  }
}

std::vector<GuessingRow> Scheduler::guessing_rows() {
  std::vector<GuessingRow> rows;
  for (const Served& row : served_) {
    Entry& entry = *row.entry;
    if (entry.has_ended) continue;
    entry.guesser.read(entry.text.tokens, entry.prompt_tokens);
    rows.push_back({entry.guesser, entry.steps_left() - 1, entry.request.sampling});
  }
  return rows;
}

// Says whether the step is not to repeat. No request gives way for the pages of a guess.
bool Scheduler::add_guesses() {
  const std::vector<int64_t> counts = plan_guesses(guessing_rows(), costs_);
  for (size_t i = 0; i < counts.size(); ++i) {
    if (!cache_.reserve(served_[i].entry->text, served_[i].entry->size() + counts[i])) return false;
  }
  for (size_t i = 0; i < counts.size(); ++i)
    served_[i].guesses = served_[i].entry->guesser.guess(counts[i]);
  return !counts.empty();
}

// Gives how often the step may repeat.
int64_t Scheduler::plan_decode(std::pair<int64_t, Kind> turn) {
  std::vector<Entry*> ready;
  for (Entry& entry : entries_) {
    if (entry.is_admitted && entry.turn() == turn && !entry.needs_prefill())
      ready.push_back(&entry);
  }
  if (std::ssize(ready) > language_.max_batch) {
    std::ranges::stable_sort(ready, {}, &Entry::served_at);
    ready.resize(language_.max_batch);
    std::ranges::sort(ready, {}, &Entry::id);
  }
  for (Entry* entry : ready) {
    if (entry->is_admitted && reserve(*entry, entry->text.cached + 1))
      served_.push_back({entry, 1, 1});
  }
  const bool others_wait = served_.size() < entries_.size();
  if (served_.empty()) return 0;
  // Beside other work, a step that did not repeat would give these requests less of their turn.
  const bool may_guess =
      !others_wait && turn == std::pair(int64_t{0}, Kind::plain) && !costs_.chained_rows.empty() &&
      std::ssize(served_) < costs_.chained_rows.back() &&
      std::ranges::all_of(served_, [](const Served& row) { return row.entry->request.may_guess; });
  const bool needs_host = turn.second == Kind::steered || (may_guess && add_guesses());
  watches_for_guesses_ = may_guess && !needs_host;
  std::vector<int64_t> left;
  for (const Served& row : served_) left.push_back(row.entry->steps_left());
  const auto nth = left.begin() + static_cast<ptrdiff_t>((left.size() - 1) / kEndedFraction);
  std::nth_element(left.begin(), nth, left.end());
  const int64_t most = others_wait ? 0 : step::kMostRepeats / std::ssize(served_);
  int64_t repeats = needs_host ? 1 : std::min(*nth, std::max(most, kUsualRepeats));
  for (const Served& row : served_) {
    CachedText& text = row.entry->text;
    repeats = std::min(repeats, language_.capacity - text.cached);
    if (!cache_.reserve(text, text.cached + repeats)) repeats = text.capacity() - text.cached;
  }
  // A request stays in its row where it can, since the device keeps the tokens that a row has seen.
  for (size_t i = 0; i < served_.size(); ++i) {
    for (int64_t own = served_[i].entry->row;
         own >= 0 && own < std::ssize(served_) && served_[own].entry->row != own;
         own = served_[i].entry->row)
      std::swap(served_[i], served_[own]);
  }
  for (int64_t i = 0; const Served& row : served_) row.entry->row = i++;
  return repeats;
}

// Streams' prefill and decode each have a turn, and so has any other group. A batch spends its turn
// on filling its rows, but not so often that those which are ready stall for long.
bool Scheduler::takes_prefill(const Entry& next) {
  Turn& turn = turns_[next.turn()];
  turn.taken_at = ++clock_;
  const auto any_with = [&](bool needs_prefill) {
    return std::ranges::any_of(entries_, [&](const Entry& each) {
      return each.is_admitted && each.turn() == next.turn() &&
             each.needs_prefill() == needs_prefill;
    });
  };
  const bool prefills = any_with(true) && (turn.prefills < kPrefillsInARow || !any_with(false));
  turn.prefills = prefills ? turn.prefills + 1 : 0;
  return prefills;
}

void Scheduler::begin_step() {
  std::erase_if(entries_, [](const Entry& entry) { return entry.has_ended; });
  admit();
  const auto next = std::ranges::min_element(entries_, {}, [&](const Entry& each) {
    return each.is_admitted ? turns_[each.turn()].taken_at : INT64_MAX;
  });
  if (next == entries_.end()) return;
  const int64_t group = next->group();
  watches_for_guesses_ = false;
  Step step{.fixed_batch = std::max<int64_t>(group, 0)};
  if (takes_prefill(*next)) {
    step.role = group == kScoring ? Role::score : Role::prefill;
    plan_prefill(group);
  } else {
    step.role = Role::decode;
    step.repeats = plan_decode(next->turn());
  }
  std::vector<StepRow> rows;
  for (const Served& row : served_) {
    Entry& entry = *row.entry;
    const std::span<const int32_t> tokens = entry.text.tokens;
    const int64_t end = entry.text.cached + row.added;
    const bool is_chunk = step.role != Role::decode && end < entry.prefill_end();
    const bool draws = !is_chunk && !entry.request.steering.changes_logits();
    rows.push_back({tokens.first(end), entry.text.cached, entry.text.pages,
                    draws ? entry.request.sampling : Sampling(),
                    group == kScoring ? tokens.first(end + 1).last(row.kept) : tokens.first(0),
                    entry.id, entry.text.window_pages});
    for (int64_t chained = 1; chained <= std::ssize(row.guesses); ++chained) {
      StepRow further = rows.back();
      further.text = entry.guesser.extended().first(end + chained);
      further.cached += 1;
      further.chained = chained;
      rows.push_back(further);
    }
    entry.served_at = clock_;
    if (!entry.reused) entry.reused = entry.text.cached;
  }
  step.rows = rows;
  repeats_done_ = 0;
  has_arrivals_ = false;
  if (!rows.empty()) model_.begin_step(step);
}

// The device has chosen a token for each row, whose log-probability gives those of all the others.
void Scheduler::steer_rows(std::span<const Token> tokens) {
  std::vector<size_t> rows;
  for (size_t i = 0; i < served_.size(); ++i) {
    const Entry& entry = *served_[i].entry;
    if (entry.request.steering.needs_logits() && !std::isnan(tokens[i].logprob) &&
        entry.text.cached + served_[i].added == entry.size())
      rows.push_back(i);
  }
  if (rows.empty()) return;
  model_.next_tokens(false);
  const Tensor all = model_.last_logits();
  parallel_for(rows.size(), [&](size_t i) {
    const Entry& entry = *served_[rows[i]].entry;
    const Steering& steering = entry.request.steering;
    const std::span logits(all.as<float>() + rows[i] * language_.vocabulary, language_.vocabulary);
    const Token drawn = tokens[rows[i]];
    const float log_total = logits[drawn.id] - drawn.logprob;
    Update& update = served_[rows[i]].steered.emplace();
    try {
      const int32_t token = steering.changes_logits()
                                ? steer(steering, entry.request.sampling, entry.text.tokens,
                                        entry.prompt_tokens, logits)
                                : drawn.id;
      update.tokens = {{token, logits[token] - log_total}};
    } catch (const Error& error) {
      update.error = error.what();
    }
    update.likeliest = likeliest_tokens(logits, steering.top_logprobs, log_total);
  });
}

void Scheduler::add_best(std::span<const Token> tokens) {
  std::vector<Token> best;
  int64_t first = 0;
  for (Served& row : served_) {
    if (row.entry->group() == kScoring && row.entry->request.steering.top_logprobs > 0) {
      if (best.empty()) best = model_.last_best();
      const auto own = [&](std::span<const Token> all) {
        return std::vector(all.begin() + first, all.begin() + first + row.kept);
      };
      row.steered = {.tokens = own(tokens), .likeliest = own(best)};
    }
    first += row.kept;
  }
}

void Scheduler::accept(Served& row, std::span<const Token> tokens) {
  Entry& entry = *row.entry;
  CachedText& text = entry.text;
  if (entry.has_ended || row.has_strayed) return;
  text.cached += row.added;
  const bool scores = entry.group() == kScoring;
  const bool is_new = scores ? text.cached > entry.sharing_limit() : text.cached == entry.size();
  try {
    for (const Token& token : is_new ? tokens : tokens.first(0))
      check_logprob(token.logprob, language_);
  } catch (const Error& error) {
    return end(entry, {.error = error.what(), .gave_nan = true});
  }
  // A chunk gives no result, but the pages that leave its window may go to another text.
  if (std::isnan(tokens[0].logprob)) cache_.mark_spoilt(text);
  cache_.publish(text, entry.group() > 0 ? entry.prompt_tokens : text.cached);
  if (!is_new) {
    // A paused request that decodes its tokens again may part from them, on the CPU at a near tie.
    row.has_strayed = !scores && tokens[0].id != text.tokens[text.cached];
    return;
  }
  Update update = row.steered ? *row.steered : Update{.tokens = {tokens.begin(), tokens.end()}};
  if (!update.error.empty()) return end(entry, {.error = update.error});
  if (scores) entry.request.scored -= std::ssize(tokens);  // so that a pause repeats none
  if (!scores) text.tokens.push_back(update.tokens[0].id);
  update.request = entry.id;
  update.reused_tokens = entry.reused.value_or(0);
  const bool is_whole = scores ? !entry.needs_prefill() : entry.steps_left() == 0;
  is_whole ? end(entry, std::move(update)) : updates_.push_back(std::move(update));
}

// A row's token counts only if the sampler chose each guess before it.
void Scheduler::accept_guesses(Served& row, std::span<const Token> tokens) {
  Entry& entry = *row.entry;
  if (entry.has_ended) return;
  const int64_t kept =
      std::ranges::mismatch(row.guesses, tokens, {}, {}, &Token::id).in1 - row.guesses.begin();
  entry.guesser.earn(kept);
  for (int64_t i = 0; i <= kept && !entry.has_ended; ++i) {
    accept(row, tokens.subspan(i, 1));
    updates_.back().guessed = i == 0 ? std::ssize(row.guesses) : 0;
    updates_.back().was_guessed = i < kept;
  }
  // A wrong guess is no error, but any NaN that it left past the text's end must go.
  const auto is_nan = [](const Token& token) { return std::isnan(token.logprob); };
  if (entry.has_ended || std::ranges::none_of(tokens, is_nan)) return;
  cache_.mark_spoilt(entry.text);
  pause(entry);
}

void Scheduler::collect(bool goes_on) {
  const std::vector<Token> tokens = model_.next_tokens(goes_on);
  if (tokens.empty()) served_.clear();
  ++repeats_done_;
  steer_rows(tokens);
  add_best(tokens);
  std::span<const Token> rest = tokens;
  for (Served& row : served_) {
    const std::span<const Token> own = rest.first(row.kept + row.guesses.size());
    row.guesses.empty() ? accept(row, own) : accept_guesses(row, own);
    rest = rest.subspan(own.size());
  }
}

void Scheduler::advance() try {
  settle();
  if (served_.empty()) begin_step();
  if (served_.empty()) return;
  // The device runs ahead, so a step that is told to stop halfway through its usual repeats does
  // them all.
  const bool admits = has_arrivals_ && repeats_done_ >= kUsualRepeats / 2;
  collect(!admits && !(watches_for_guesses_ && is_worth_stopping(guessing_rows(), costs_)));
} catch (const Interrupted&) {
  served_.clear();
  throw;
} catch (...) {
  for (const Served& row : std::exchange(served_, {})) {
    if (!row.entry->has_ended) end(*row.entry, {.failure = std::current_exception()});
  }
  if (updates_.empty()) throw;
}

void Scheduler::settle() {
  const auto has_ended = [](const Served& row) { return row.entry->has_ended; };
  try {
    while (!served_.empty() && std::ranges::all_of(served_, has_ended)) collect(false);
  } catch (const Error&) {  // of a step that nobody waits for
    served_.clear();
  }
}

}  // namespace tinyfuse
