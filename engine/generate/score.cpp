// Scores windows of tokens in batches. Padding goes on the right, where causal attention hides it.
#include "engine/generate/score.h"

#include <algorithm>
#include <mutex>

#include "support/parallel.h"

namespace tinyfuse {
namespace {

// How many of the windows, which are sorted, make the next batch.
size_t batch_size(const Instance& model, std::span<const Window> windows) {
  const LanguageModel& language = model.language_model();
  const int64_t length = windows.front().length();
  const int64_t most = std::clamp<int64_t>(model.tokens_in_a_batch() / length, 1,
                                           std::min(language.max_batch, std::ssize(windows)));
  // Only a model with a cache is known to be causal.
  const int64_t shortest = language.cache_obstacle.empty() ? length / 2 : length;
  int64_t rows = 1;
  while (rows < most && windows[rows].length() >= shortest) ++rows;
  return rows;
}

// Adds to `scores`, which has one for each window.
void score_batch(Instance& model, std::span<const Scorable> runs, std::span<const Window> batch,
                 std::span<Score> scores) {
  const int64_t length = batch.front().length();
  int64_t skipped = length;  // leading positions at which no row has a target
  for (const Window& window : batch)
    skipped = std::min(skipped, window.first_scored - 1 - window.begin);
  const int64_t scored = length - skipped;
  const auto place_of = [&](int64_t row, int64_t token) {
    return row * scored + token - 1 - batch[row].begin - skipped;
  };

  const Tensor ids = Tensor::zeros(DType::i32, {std::ssize(batch), length});
  const Tensor targets = Tensor::zeros(DType::i32, {std::ssize(batch), scored});
  for (int64_t row = 0; row < std::ssize(batch); ++row) {
    const Window& window = batch[row];
    const int32_t* tokens = runs[window.run].tokens.data();
    std::copy_n(tokens + window.begin, window.length(), ids.as<int32_t>() + row * length);
    std::copy(tokens + window.first_scored, tokens + window.end,
              targets.as<int32_t>() + place_of(row, window.first_scored));
  }
  const Tensors results = model.score(ids, targets);
  const auto* logprobs = results.at(scoring::kLogprob).as<float>();
  const auto* greedy = results.at(scoring::kGreedy).as<uint8_t>();
  for (int64_t row = 0; row < std::ssize(batch); ++row) {
    Score& score = scores[row];
    for (int64_t token = batch[row].first_scored; token < batch[row].end; ++token) {
      score.logprob += logprobs[place_of(row, token)];
      score.greedy = score.greedy && greedy[place_of(row, token)] != 0;
      ++score.count;
    }
  }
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
  if (run.first_scored == 0) {
    if (!run.tokens.empty()) run.tokens.insert(run.tokens.begin(), start_token(special, language));
    run.first_scored = 1;
  }
  check_vocabulary(run.tokens, language);
  return run;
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
  std::ranges::stable_sort(windows, {}, [](const Window& window) {
    return std::pair(-window.length(), window.first_scored - window.begin);
  });
  return windows;
}

std::vector<Score> score_windows(std::span<const std::unique_ptr<Instance>> replicas,
                                 std::span<const Scorable> runs, std::span<const Window> windows,
                                 const Progress& progress) {
  const auto tokens_in = [](std::span<const Window> some) {
    int64_t tokens = 0;
    for (const Window& window : some) tokens += window.length();
    return tokens;
  };
  const int64_t total = tokens_in(windows);
  std::vector<Score> of_windows(windows.size());
  std::mutex mutex;
  size_t next = 0;
  int64_t done = 0;
  parallel_for(
      replicas.size(),
      [&](size_t replica) {
        Instance& model = *replicas[replica];
        std::unique_lock<std::mutex> lock(mutex);
        while (next < windows.size()) {
          const size_t first = next;
          const size_t count = batch_size(model, windows.subspan(first));
          next += count;
          lock.unlock();
          try {
            score_batch(model, runs, windows.subspan(first, count),
                        std::span(of_windows).subspan(first, count));
          } catch (...) {
            lock.lock();
            next = windows.size();  // so that the other replicas stop too
            throw;
          }
          lock.lock();
          progress("scoring", done += tokens_in(windows.subspan(first, count)), total);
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
