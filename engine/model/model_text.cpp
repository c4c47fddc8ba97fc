// Continues one prompt with a loaded model, and scores text.
#include "engine/model/loaded_model.h"
#include "support/error.h"
#include "support/interruption.h"

namespace tinyfuse {

SequenceCache LoadedModel::new_sequence() const {
  language_model();
  const auto callers = keep_context();
  return {replicas_.front()->another()};
}

Completion LoadedModel::generate(SequenceCache& sequence, const Prompt& prompt,
                                 const GenerateOptions& options,
                                 const PieceCallback& on_piece) const {
  const LanguageModel& language = language_model();
  const auto* text = std::get_if<std::string>(&prompt);
  if (text != nullptr || !options.stop.empty()) tokenizer();
  check_options(options);
  std::vector<int32_t> ids;
  with_error_context("the prompt", [&] {
    ids = text ? tokenizer().encode(*text, true, &sequence.words)
               : std::get<std::vector<int32_t>>(prompt);
    text ? check_vocabulary(ids, language) : check_ids(ids, language);
  });
  ids = fit_prompt(std::move(ids), options, vocabulary_, language);
  require_fit(ids, language, source_);
  const auto callers = keep_context();
  return complete(*sequence.instance, vocabulary_, ids, options, on_piece);
}

Completion LoadedModel::generate(const Prompt& prompt, const GenerateOptions& options,
                                 const PieceCallback& on_piece) {
  return sequences_.lend(
      [&] { return new_sequence(); },
      [&](SequenceCache& sequence) { return generate(sequence, prompt, options, on_piece); });
}

std::vector<Score> LoadedModel::score(std::span<const Scorable> runs,
                                      std::span<const Window> windows, const Progress& progress) {
  const std::scoped_lock turn(scoring_);
  const auto callers = keep_context();
  return score_windows(replicas_, runs, windows, progress);
}

Score LoadedModel::score(std::string_view context, std::string_view continuation) {
  const Passage passage{"", std::string(context), std::string(continuation)};
  const std::vector<Scorable> runs = {
      make_scorable(passage, tokenizer(), vocabulary_.special, language_model())};
  const int64_t window = asked_context_.value_or(language_model().capacity);
  const auto after_batch = [](std::string_view, int64_t, int64_t) { check_interruption(); };
  const Score result =
      score(runs, cut_windows(runs, window, default_stride(window)), after_batch).front();
  check_logprob(result.logprob, language_model());
  return result;
}

}  // namespace tinyfuse
