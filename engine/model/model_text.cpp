// Continues one prompt with a loaded model, and scores text.
#include "engine/model/loaded_model.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {

SequenceCache LoadedModel::new_sequence() {
  language_model();
  return {++last_sequence_};
}

void LoadedModel::forget(const SequenceCache& sequence, bool erases) {
  const auto callers = keep_context();
  schedulers(false).front()->order(
      [number = sequence.number, erases](Scheduler& each) { each.cache().forget(number, erases); });
}

Generation LoadedModel::prepare(const Prompt& prompt, const FullOptions& options,
                                PieceCallback on_piece, RecentWords* words) const {
  const LanguageModel& language = language_model();
  const auto* text = std::get_if<std::string>(&prompt);
  if (text != nullptr || !options.stop.empty()) tokenizer();
  check_options(options);
  check_biased_tokens(options.steering, language);
  std::vector<int32_t> ids;
  with_error_context("the prompt", [&] {
    ids = text ? tokenizer().encode(*text, true, words) : std::get<std::vector<int32_t>>(prompt);
    text ? check_vocabulary(ids, language) : check_ids(ids, language);
  });
  ids = fit_prompt(std::move(ids), options, vocabulary_, language);
  require_fit(ids, language, source_);
  Generation generation(vocabulary_, language, std::move(ids), options, std::move(on_piece));
  if (options_.speculates) generation.allow_guesses();
  return generation;
}

FullCompletion LoadedModel::generate(SequenceCache& sequence, const Prompt& prompt,
                                     const FullOptions& options, const PieceCallback& on_piece) {
  Generation generation = prepare(prompt, options, on_piece, &sequence.words);
  if (generation.has_ended()) return generation.finish();
  Request request = generation.take_request();
  request.sequence = sequence.number;
  {
    const auto callers = keep_context();
    SharedScheduler::Caller caller(*schedulers(false).front());
    caller.add(std::move(request));
    while (!generation.has_ended()) {
      for (const Update& update : caller.wait()) generation.add(update);
    }
  }
  return generation.finish();
}

FullCompletion LoadedModel::generate(const Prompt& prompt, const FullOptions& options,
                                     const PieceCallback& on_piece) {
  return sequences_.lend(
      [&] { return new_sequence(); },
      [&](SequenceCache& sequence) { return generate(sequence, prompt, options, on_piece); });
}

std::vector<Score> LoadedModel::score(std::span<const Scorable> runs,
                                      std::span<const Window> windows, const Progress& progress) {
  const auto callers = keep_context();
  return score_windows(schedulers(windows.size() > 1), runs, windows, progress);
}

std::vector<Score> LoadedModel::score(std::span<const ScoreItem> items) {
  const LanguageModel& language = language_model();
  const auto about_item = [&](size_t i, const auto& work) {
    return items.size() == 1 ? work() : with_error_context(fmt::format("text {}", i), work);
  };
  std::vector<Scorable> runs(items.size());
  parallel_for(items.size(),
               [&](size_t i) { runs[i] = about_item(i, [&] { return scorable_of(items[i]); }); });
  const std::vector<Window> windows = cut_windows(runs, window_, default_stride(window_));
  const SharedScheduler& scheduler = *schedulers(false).front();
  for (const Window& window : windows)
    about_item(window.run, [&] { scheduler.require_room(window.end - window.begin - 1); });
  std::vector<Score> scores = score(runs, windows, [](std::string_view, int64_t, int64_t) {});
  for (size_t i = 0; i < scores.size(); ++i)
    about_item(i, [&] { check_logprob(scores[i].logprob, language); });
  return scores;
}

Scorable LoadedModel::scorable_of(const ScoreItem& item) const {
  using Ids = std::vector<int32_t>;
  const auto& [context, continuation] = item;
  if (context && context->index() != continuation.index())
    fail("a context and its continuation must both be texts, or both token ids");
  if (const auto* ids = std::get_if<Ids>(&continuation)) {
    return make_scorable(context ? std::get<Ids>(*context) : Ids(), *ids, vocabulary_.special,
                         language_model());
  }
  const Passage passage{"", context ? std::get<std::string>(*context) : "",
                        std::get<std::string>(continuation)};
  return make_scorable(passage, tokenizer(), vocabulary_.special, language_model());
}

}  // namespace tinyfuse
