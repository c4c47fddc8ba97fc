// Scores passages. Each is checked before any weight is downloaded.
#include "cli/commands/score_text.h"

#include <algorithm>
#include <chrono>

#include "engine/load/capacity.h"
#include "engine/model/loaded_model.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMostWindows = 256;  // of a step, unless --max-batch says otherwise

}  // namespace

Scoring score_passages(const Source& source, const Options& options,
                       std::span<const Passage> passages, std::optional<int64_t> stride) {
  require_language_model(source, "score");
  const Tokenizer tokenizer = load_tokenizer(source.origins);
  const SpecialTokens special = find_special_tokens(source, tokenizer);
  const LanguageModel language = limits_of(source, options);
  if (stride > language.capacity) {
    fail("--stride is {}, but the context holds {} tokens, so some would go unscored. {}", *stride,
         language.capacity, how_to_fit(source, *stride).value_or("Give a smaller one."));
  }

  const Clock::time_point start = Clock::now();
  std::vector<Scorable> runs(passages.size());
  parallel_for(runs.size(), [&](size_t i) {
    runs[i] = with_error_context(passages[i].place, [&] {
      return make_scorable(passages[i], tokenizer, special, language);
    });
  });
  Scoring scoring{.context = language.capacity,
                  .stride = stride.value_or(default_stride(language.capacity))};
  const std::vector<Window> windows = cut_windows(runs, scoring.context, scoring.stride);
  const auto is_empty = [](const Scorable& run) {
    return run.first_scored >= std::ssize(run.tokens);
  };
  if (const auto first = std::ranges::find_if(runs, is_empty); first != runs.end()) {
    options.note(fmt::format(
        "{} of the passages had no token to score, which takes a continuation or a text of two "
        "tokens. The first is {}.",
        std::ranges::count_if(runs, is_empty), passages[first - runs.begin()].place));
  }
  const auto cut = std::ranges::count_if(windows, [&](const Window& window) {
    return window.begin > 0 && window.first_scored == runs[window.run].first_scored;
  });
  if (cut > 0) {
    options.note(fmt::format("{} of the contexts lost their start, to fit in {} tokens", cut,
                             language.capacity));
  }
  const Clock::duration tokenizing = Clock::now() - start;

  LoadedModel model(source, with_batch_up_to(options, source, kMostWindows),
                    {.run = false, .generate = false, .score = true},
                    Vocabulary{tokenizer, special});
  if (source.plan && windows.size() > 1 && language.max_batch == 1) options.note(one_row_note());
  model.schedulers(true);  // so that loading the replicas is not timed
  const Clock::time_point loaded = Clock::now();
  scoring.scores =
      with_error_context(source.name, [&] { return model.score(runs, windows, options.progress); });
  for (size_t i = 0; i < passages.size(); ++i) {
    try {
      check_logprob(scoring.scores[i].logprob, model.language_model());
    } catch (const Error& error) {
      scoring.errors[i] = fmt::format("{}: {}", passages[i].place, error.what());
    }
  }
  scoring.seconds = std::chrono::duration<double>(Clock::now() - loaded + tokenizing).count();
  return scoring;
}

}  // namespace tinyfuse
