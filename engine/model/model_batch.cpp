// Continues a list of prompts. Its replicas stay loaded until a list needs more capacity.
#include <algorithm>
#include <utility>

#include "engine/model/loaded_model.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {

std::vector<LoadedModel::Outcome> LoadedModel::generate_many(std::vector<Request> requests,
                                                             std::optional<int64_t> batch,
                                                             bool is_strict,
                                                             const std::function<bool()>& goes_on) {
  const LanguageModel& language = language_model();
  std::vector<Outcome> outcomes(requests.size());
  std::vector<Job> jobs(requests.size());
  for (int64_t i = 0; i < std::ssize(jobs); ++i) jobs[i].label.index = i;
  const auto is_bad = [&](size_t i) { return std::holds_alternative<std::string>(outcomes[i]); };
  const auto for_good = [&](const std::function<void(size_t)>& work) {
    parallel_for(requests.size(), [&](size_t i) {
      try {
        if (!is_bad(i)) work(i);
      } catch (const Error& error) {
        outcomes[i] = error.what();
      }
    });
  };
  for_good([&](size_t i) {
    auto& [prompt, options] = requests[i];
    if (!options.stop.empty()) tokenizer();
    auto* ids = std::get_if<std::vector<int32_t>>(&prompt);
    if (ids) check_ids(*ids, language);
    jobs[i].prompt = ids ? std::move(*ids) : tokenizer().encode(std::get<std::string>(prompt));
    jobs[i].options = std::move(options);
  });

  const std::scoped_lock turn(batching_);
  const auto callers = keep_context();
  BatchNeeds needs{std::max(std::ssize(requests), language.max_batch),
                   replica_pool_ ? replica_pool_->capacity() : language.capacity, batch};
  for (const Job& job : jobs) needs.add(source_, std::ssize(job.prompt), job.options);
  const BatchSetup setup = set_up_batch(source_, asked_, needs);
  for_good([&](size_t i) { fit_job(jobs[i], vocabulary_, setup.limits, source_); });
  std::erase_if(jobs, [&](const Job& job) { return is_bad(job.label.index); });
  if (jobs.empty() || (is_strict && jobs.size() < requests.size())) return outcomes;

  if (!replica_pool_ || replica_pool_->capacity() < setup.limits.capacity ||
      (batch ? replica_pool_->batch() != setup.batch : replica_pool_->batch() < setup.batch))
    replica_pool_.emplace(source_, setup, replicas_.front().get());
  auto next = jobs.begin();
  replica_pool_->run(
      vocabulary_,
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
