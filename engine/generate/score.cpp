// Scores windows of tokens through the scheduler, which packs them and shares their prefixes.
#include "engine/generate/score.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "ir/plan/select_program.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

constexpr size_t kWindowsAtOnce = 256;  // on a replica: enough to fill a step with short ones

Request request_for(const Scorable& run, const Window& window) {
  return {.text = {run.tokens.begin() + window.begin, run.tokens.begin() + window.end},
          .scored = window.end - window.first_scored};
}

void add_to(Score& score, const Update& update) {
  if (update.failure) std::rethrow_exception(update.failure);
  if (update.gave_nan) score.logprob = NAN;
  if (!update.gave_nan && !update.error.empty()) throw Error(update.error);
  for (const Token& token : update.tokens) {
    score.logprob += token.logprob;
    score.greedy = score.greedy && token.id != 0;
    ++score.count;
  }
}

// A text's first token has nothing before it, unless the model has a token to start from.
Scorable with_start(Scorable run, const SpecialTokens& special, const LanguageModel& language) {
  if (run.first_scored == 0) {
    if (!run.tokens.empty()) run.tokens.insert(run.tokens.begin(), start_token(special, language));
    run.first_scored = 1;
  }
  return run;
}

}  // namespace

// Context and continuation are tokenized together. A token that spans both is scored.
Scorable make_scorable(const Passage& passage, const Tokenizer& tokenizer,
                       const SpecialTokens& special, const LanguageModel& language) {
  Scorable run{tokenizer.encode(passage.context.value_or("") + passage.text)};
  if (passage.context) {
    const std::vector<int32_t> context = tokenizer.encode(*passage.context);
    run.first_scored = std::ranges::mismatch(context, run.tokens).in1 - context.begin();
  }
  check_vocabulary(run.tokens, language);
  return with_start(std::move(run), special, language);
}

Scorable make_scorable(std::vector<int32_t> context, std::span<const int32_t> continuation,
                       const SpecialTokens& special, const LanguageModel& language) {
  int64_t first_scored = std::ssize(context);
  if (context.empty() && !continuation.empty()) {
    const auto start = std::ranges::find_if(
        special.starts, [&](int32_t token) { return token < language.vocabulary; });
    if (start == special.starts.end() || *start == continuation[0]) first_scored = 1;
  }
  context.insert(context.end(), continuation.begin(), continuation.end());
  check_ids(context, language);
  return with_start({std::move(context), first_scored}, special, language);
}

std::vector<Window> cut_windows(std::span<const Scorable> runs, int64_t context, int64_t stride) {
  // Adjacent windows overlap by at least one token, or the first of each would go unscored.
  const int64_t span = std::max(context, stride + 1);
  std::vector<Window> windows;
  for (size_t run = 0; run < runs.size(); ++run) {
    const int64_t length = std::ssize(runs[run].tokens);
    int64_t next = runs[run].first_scored;
    // A context that is too long loses its start.
    int64_t begin = std::max<int64_t>(std::min(length - span, next - (span - stride)), 0);
    for (; next < length; begin += stride) {
      windows.push_back({run, begin, next, std::min(begin + span, length)});
      next = windows.back().end;
    }
  }
  return windows;
}

std::vector<Score> score_windows(std::span<SharedScheduler* const> replicas,
                                 std::span<const Scorable> runs, std::span<const Window> windows,
                                 const Progress& progress) {
  int64_t total = 0;
  for (const Window& window : windows) total += window.length();
  std::vector<Score> of_windows(windows.size());
  std::mutex mutex;
  size_t next = 0;
  int64_t done = 0;
  const size_t at_once = std::min(kWindowsAtOnce, windows.size() / replicas.size() + 1);
  const auto serve = [&](size_t replica) {
    SharedScheduler::Caller caller(*replicas[replica]);
    std::map<int64_t, size_t> running;  // the window of each request
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex);
      for (; next < windows.size() && running.size() < at_once; ++next)
        running[caller.add(request_for(runs[windows[next].run], windows[next]))] = next;
      if (running.empty()) return;
      lock.unlock();
      const std::vector<Update> updates = caller.wait();
      lock.lock();
      for (const Update& update : updates) {
        const size_t window = running.at(update.request);
        add_to(of_windows[window], update);
        if (update.has_ended) done += windows[running.extract(update.request).mapped()].length();
      }
      progress("scoring", done, total);
    }
  };
  parallel_for(
      replicas.size(),
      [&](size_t replica) {
        try {
          serve(replica);
        } catch (...) {
          const std::scoped_lock lock(mutex);
          next = windows.size();  // so that the other replicas stop too
          throw;
        }
      },
      replicas.size());
  std::vector<Score> scores(runs.size());
  for (size_t i = 0; i < windows.size(); ++i) {
    Score& score = scores[windows[i].run];
    score.logprob += of_windows[i].logprob;
    score.count += of_windows[i].count;
    score.greedy = score.greedy && of_windows[i].greedy;
  }
  return scores;
}

}  // namespace tinyfuse
