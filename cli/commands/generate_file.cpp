// Implements `generate --prompts`. The file is streamed three times and never held: to count its
// prompts, to check any earlier results, and to feed the model.
#include "cli/commands/generate_file.h"

#include <fmt/format.h>

#include <atomic>
#include <chrono>

#include "cli/commands/provenance.h"
#include "cli/commands/results_file.h"
#include "engine/load/capacity.h"
#include "engine/model/loaded_model.h"
#include "engine/package/own_files.h"
#include "support/error.h"
#include "support/parallel.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

class FileRun {
 public:
  FileRun(const Source& source, const Options& options, const FileRequest& request)
      : source_(source),
        options_(options),
        request_(request),
        file_(request.prompts, request.defaults) {
    if (request.output) {
      refuse_to_replace(request.prompts, *request.output, "the file of prompts");
      refuse_to_replace(source, *request.output);
      results_.emplace(*request.output, request.resumes);
    }
    vocabulary_.tokenizer = load_tokenizer(source.origins);
    vocabulary_.special = find_special_tokens(source, vocabulary_.tokenizer);
  }

  FileSummary run() {
    count_prompts();
    const Options options = set_up_batch();
    if (results_ && results_->earlier().prompts.size() > 0) {
      check_earlier_prompts();
      check_earlier_model();
    }
    // With nothing left to do, no model is loaded.
    std::vector<Job> first = next_jobs(1);
    if (first.empty()) {
      close();
      return summary_;
    }
    LoadedModel model(source_, options, {.run = false, .batch = summary_.batch}, vocabulary_);
    summary_.replicas = model.schedulers(true).size();
    model_hash();  // while the files are still those that were loaded

    const auto start = std::chrono::steady_clock::now();
    model.run_jobs(
        summary_.batch,
        [&](size_t count) {
          std::vector<Job> jobs = next_jobs(count);
          jobs.insert(jobs.begin(), first.begin(), first.end());
          first.clear();
          return jobs;
        },
        [&](std::span<FinishedJob> finished) { return write(finished); });
    close();
    summary_.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (truncated_ > 0)
      options_.note(fmt::format("{} of the prompts lost their start", truncated_.load()));
    if (filled_ > 0) {
      const std::optional<std::string> way_out = how_to_fit(source_, limits_.capacity + 1);
      options_.note(fmt::format("{} of the texts stopped at the context limit of {} tokens{}",
                                filled_, limits_.capacity, way_out ? ". " + *way_out : ""));
    }
    return summary_;
  }

 private:
  // What is kept of a prompt until its result is written.
  struct Running {
    int64_t line = 0;
    uint32_t settings_hash = 0;
  };

  bool is_finished(const Prompt& prompt) const {
    return results_ && results_->earlier().prompts.contains(prompt.label.index);
  }

  uint64_t model_hash() {
    if (!model_hash_) model_hash_ = hash_model(source_, options_, vocabulary_);
    return *model_hash_;
  }

  uint32_t settings_hash(const Prompt& prompt) const {
    return hash_settings(prompt, *vocabulary_.tokenizer, limits_.capacity);
  }

  // Finished prompts count too, so that a resumed run has the same kernels and gives the same bits.
  void count_prompts() {
    while (file_.next()) ++summary_.prompts;
    file_.rewind();
    for (const std::string& note : file_.notes()) options_.note(note);
  }

  // Gives the options with the limits for that batch.
  Options set_up_batch() {
    Options options = with_context_for(options_, source_, INT64_MAX);
    const bool on_gpu = source_.plan || choose_gpu(options, false).gpu;
    const int64_t batch =
        request_.batch.value_or(usual_batch(source_, options, summary_.prompts, on_gpu));
    options = request_.batch
                  ? with_error_context(phrase("[[batch={}]]", batch),
                                       [&] { return with_capacity_for(options, source_, batch); })
                  : with_batch_up_to(options, source_, batch);
    limits_ = limits_of(source_, options);
    if (source_.plan && !request_.batch && summary_.prompts > 1 && limits_.max_batch == 1)
      options.note(one_row_note());
    summary_.batch = std::min(batch, limits_.max_batch);
    return options;
  }

  void check_earlier_prompts() {
    const EarlierResults& earlier = results_->earlier();
    EarlierResults expected;
    while (const std::optional<Prompt> prompt = file_.next()) {
      const int64_t index = prompt->label.index;
      if (is_finished(*prompt)) expected.prompts.add(index, prompt->label.prompt_hash);
      if (earlier.settings.contains(index)) expected.settings.add(index, settings_hash(*prompt));
    }
    file_.check_unchanged();
    file_.rewind();
    summary_.earlier = expected.prompts.size();
    if (expected.prompts.digest() != earlier.prompts.digest()) {
      const int64_t line = first_line([](const Prompt& prompt, const ResultRecord& record) {
        return record.prompt_hash != prompt.label.prompt_hash;
      });
      fail(
          "{}: its results are not all for the prompts of {}, {}. Put back the lines that were "
          "changed, moved or removed, bad ones too, or name another file.",
          request_.output->string(), file_.name(),
          line > 0 ? fmt::format("whose line {} has changed", line) : "which now has too few");
    }
    if (expected.settings.digest() != earlier.settings.digest()) {
      const int64_t line = first_line([&](const Prompt& prompt, const ResultRecord& record) {
        return record.settings_hash && record.settings_hash != settings_hash(prompt);
      });
      fail(
          "{}: its result for line {} of {} was made with other settings (-n, sampling, --seed, "
          "--stop, or a context that the text did not fit) or has another id. Give those of the "
          "earlier run, or name another file.",
          request_.output->string(), line, file_.name());
    }
  }

  // Of the first prompt that `differs` from its result's record, or else 0.
  int64_t first_line(const std::function<bool(const Prompt&, const ResultRecord&)>& differs) {
    const std::map<int64_t, ResultRecord> records = results_->read_records();
    while (const std::optional<Prompt> prompt = file_.next()) {
      const auto record = records.find(prompt->label.index);
      if (record != records.end() && differs(*prompt, record->second)) return prompt->line;
    }
    return 0;
  }

  void check_earlier_model() {
    const EarlierResults& earlier = results_->earlier();
    for (const auto& [hash, line] : earlier.models) {
      if (hash == model_hash()) continue;
      fail(
          "{}: line {} was made by another model than {} (its weights, config or tokenizer), or in "
          "another precision (--dtype, --quantize, --cache-dtype or the CPU's). Give those of the "
          "earlier run, or "
          "name another file.",
          request_.output->string(), line, source_.name);
    }
    if (const int64_t unknown = earlier.prompts.size() - earlier.settings.size(); unknown > 0) {
      options_.note(fmt::format(
          "{}: the model and settings of {} are not recorded, and are taken to be this run's",
          request_.output->string(), counted(unknown, "result")));
    }
  }

  // Gives none only at the end of the file.
  std::vector<Job> next_jobs(size_t count) {
    std::vector<Job> jobs;
    for (bool has_more = true; jobs.empty() && has_more;) {
      std::vector<Prompt> prompts;
      while (prompts.size() < count && has_more) {
        std::optional<Prompt> prompt = file_.next();
        has_more = prompt.has_value();
        if (prompt && !is_finished(*prompt)) prompts.push_back(std::move(*prompt));
      }
      file_.check_unchanged();
      jobs = jobs_of(prompts);
    }
    return jobs;
  }

  std::vector<Job> jobs_of(std::span<Prompt> prompts) {
    std::vector<Job> made(prompts.size());
    std::vector<uint32_t> hashes(prompts.size());
    parallel_for(prompts.size(), [&](size_t i) {
      Prompt& prompt = prompts[i];
      if (!prompt.fault.empty()) return;
      try {
        made[i] = {prompt.label, vocabulary_.tokenizer->encode(prompt.text), prompt.options};
        const size_t whole = made[i].prompt.size();
        fit_job(made[i], vocabulary_, limits_, source_);
        if (made[i].prompt.size() < whole) ++truncated_;
        hashes[i] = settings_hash(prompt);
      } catch (const Error& error) {
        prompt.fault = error.what();
      }
    });
    std::vector<Job> jobs;
    for (size_t i = 0; i < prompts.size(); ++i) {
      const Prompt& prompt = prompts[i];
      if (prompt.fault.empty()) {
        jobs.push_back(std::move(made[i]));
        running_[prompt.label.index] = {prompt.line, hashes[i]};
      } else {
        report_bad_line(prompt.line, prompt.fault);
      }
    }
    return jobs;
  }

  void report_bad_line(int64_t line, const std::string& fault) {
    ++summary_.bad;
    request_.on_bad_line(fmt::format("{}: line {}: {}", file_.name(), line, fault));
  }

  bool write(std::span<FinishedJob> finished) {
    std::string lines;
    int64_t count = 0;
    for (const FinishedJob& job : finished) {
      const Running running = running_.extract(job.label.index).mapped();
      if (!job.error.empty()) {
        report_bad_line(running.line, job.error);
        continue;
      }
      lines += to_json_line(job, model_hash(), running.settings_hash);
      ++count;
      summary_.new_tokens += std::ssize(job.completion.tokens);
      if (job.completion.stop_reason == StopReason::context) ++filled_;
    }
    if (results_ && !lines.empty()) results_->append(lines);
    if (!results_ && !request_.print(lines)) return false;
    summary_.finished += count;
    const int64_t done =
        std::min(summary_.earlier + summary_.finished + summary_.bad, summary_.prompts);
    options_.progress(fmt::format("{} of {} prompts", done, summary_.prompts), done,
                      summary_.prompts);
    return true;
  }

  void close() {
    if (results_) results_->close();
    file_.check_unchanged();
  }

  const Source& source_;
  const Options& options_;
  const FileRequest& request_;
  PromptsFile file_;
  std::optional<ResultsFile> results_;
  Vocabulary vocabulary_;
  LanguageModel limits_;
  std::optional<uint64_t> model_hash_;
  std::map<int64_t, Running> running_;  // by index
  FileSummary summary_;
  std::atomic<int64_t> truncated_ = 0;
  int64_t filled_ = 0;  // sequences that stopped at the end of the context
};

}  // namespace

FileSummary generate_file(const Source& source, const Options& options,
                          const FileRequest& request) {
  require_language_model(source, "generate");
  check_options(request.defaults.options);
  return FileRun(source, options, request).run();
}

}  // namespace tinyfuse
