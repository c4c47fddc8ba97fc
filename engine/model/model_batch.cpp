// Continues a list of prompts.
#include <algorithm>
#include <utility>

#include "engine/model/loaded_model.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {

void fit_job(Job& job, const Vocabulary& vocabulary, const LanguageModel& limits,
             const Source& source) {
  check_options(job.options);
  check_biased_tokens(job.options.steering, limits);
  job.prompt = fit_prompt(std::move(job.prompt), job.options, vocabulary, limits);
  require_fit(job.prompt, limits, source);
}

void LoadedModel::run_jobs(int64_t batch, const JobSource& source, const JobSink& sink) {
  const auto callers = keep_context();
  tinyfuse::run_jobs(schedulers(true), batch, vocabulary_, source, sink);
}

std::vector<LoadedModel::Outcome> LoadedModel::generate_many(std::vector<ListItem> items,
                                                             std::optional<int64_t> batch,
                                                             bool is_strict,
                                                             const ListCallback& on_piece,
                                                             const std::function<bool()>& goes_on) {
  const LanguageModel& language = language_model();
  const SharedScheduler& scheduler = *schedulers(false).front();
  std::vector<Outcome> outcomes(items.size());
  std::vector<Job> jobs(items.size());
  parallel_for(items.size(), [&](size_t i) {
    auto& [prompt, options] = items[i];
    Job& job = jobs[i];
    job.label.index = static_cast<int64_t>(i);
    if (on_piece) job.on_piece = std::bind_front(std::cref(on_piece), job.label.index);
    try {
      if (!options.stop.empty()) tokenizer();
      auto* ids = std::get_if<std::vector<int32_t>>(&prompt);
      if (ids) check_ids(*ids, language);
      job.prompt = ids ? std::move(*ids) : tokenizer().encode(std::get<std::string>(prompt));
      job.options = std::move(options);
      fit_job(job, vocabulary_, language, source_);
      scheduler.require_room(std::ssize(job.prompt));
    } catch (const Error& error) {
      outcomes[i] = error.what();
    }
  });
  std::erase_if(jobs, [&](const Job& job) {
    return std::holds_alternative<std::string>(outcomes[job.label.index]);
  });
  if (jobs.empty() || (is_strict && jobs.size() < items.size())) return outcomes;

  if (source_.plan && batch) {
    with_error_context(phrase("[[batch={}]]", *batch),
                       [&] { return with_capacity_for(asked_, source_, *batch); });
  }
  if (source_.plan && !batch && jobs.size() > 1 && language.max_batch == 1)
    options_.note(one_row_note());
  if (batch > language.max_batch)
    options_.note(phrase("[[batch={}]] is cut to [[max_batch={}]]", *batch, language.max_batch));
  const int64_t usual = usual_batch(source_, asked_, std::ssize(items), on_gpu_ != nullptr);
  auto next = jobs.begin();
  run_jobs(
      std::min(batch.value_or(usual), language.max_batch),
      [&](size_t count) {
        const auto first =
            std::exchange(next, next + std::min<ptrdiff_t>(count, jobs.end() - next));
        return std::vector<Job>(std::make_move_iterator(first), std::make_move_iterator(next));
      },
      [&](std::span<FinishedJob> finished) {
        for (FinishedJob& job : finished) {
          outcomes[job.label.index] =
              job.error.empty() ? Outcome(std::move(job.completion)) : Outcome(job.error);
        }
        return goes_on();
      });
  return outcomes;
}

}  // namespace tinyfuse
