// Formats the commands' totals and tables.
#include "cli/commands/summaries.h"

#include <algorithm>
#include <cmath>

#include "support/format.h"
#include "support/phrases.h"
#include "support/table.h"

namespace tinyfuse::cli {

std::string list_candidates(const std::vector<TunedKernel>& kernels) {
  std::string text;
  for (const TunedKernel& kernel : kernels) {
    std::vector<Row> rows = {{"tile", "us a call", "change", ""}};
    const Candidate& untuned = kernel.candidates.front();
    for (const Candidate& each : kernel.candidates) {
      const double change = 100 * (each.microseconds / untuned.microseconds - 1);
      rows.push_back(!each.refusal.empty()
                         ? Row{to_string(each.tile), "", "", each.refusal}
                         : Row{to_string(each.tile), fmt::format("{:.1f}", each.microseconds),
                               &each == &untuned ? "untuned" : fmt::format("{:+.1f}%", change),
                               &each == &kernel.winner() ? "kept" : ""});
    }
    text += fmt::format("{}{}\n{}\n", kernel.key, kernel.is_from_cache ? " (from the cache)" : "",
                        format_table({rows, {1, 2}}));
  }
  return text;
}

std::string summarise(const std::vector<TunedKernel>& kernels) {
  if (kernels.empty()) return "nothing, since no kernel is left with a choice of tile";
  const auto changed = std::ranges::count_if(kernels, [](const TunedKernel& kernel) {
    return &kernel.winner() != &kernel.candidates.front();
  });
  return fmt::format("{}, {} from the cache; {} took another tile",
                     counted(std::ssize(kernels), "kernel"),
                     std::ranges::count(kernels, true, &TunedKernel::is_from_cache), changed);
}

std::string summarise(const Passages& passages, const Scoring& scoring) {
  Score all;
  double lines = 0;  // in which something was scored
  double greedy = 0;
  for (const Score& score : scoring.scores) {
    all = {all.logprob + score.logprob, all.count + score.count};
    lines += score.count > 0 ? 1 : 0;
    greedy += score.count > 0 && score.greedy ? 1 : 0;
  }
  std::vector<Row> rows = {
      {"read as", passages.is_json_lines ? "JSON Lines" : "plain text"},
      {"passages", std::to_string(passages.all.size())},
      {"context", fmt::format("{}, stride {}", scoring.context, scoring.stride)},
      {"tokens scored", std::to_string(all.count)},
      {"log-probability", fmt::format("{:.4f}", all.logprob)}};
  if (all.count > 0) {
    rows.push_back({"perplexity", fmt::format("{:.4f}", std::exp(-all.logprob /
                                                                 static_cast<double>(all.count)))});
  }
  // A set of continuations is judged by the line.
  if (lines > 0 && std::ranges::all_of(passages.all, [](const Passage& each) {
        return each.context.has_value();
      })) {
    rows.push_back({"perplexity a line", fmt::format("{:.4f}", std::exp(-all.logprob / lines))});
    rows.push_back({"greedy lines", fmt::format("{:.4f}", greedy / lines)});
  }
  rows.push_back({"seconds once loaded", fmt::format("{:.2f}", scoring.seconds)});
  return format_table({rows, {}});
}

std::string summarise(std::span<const Plan> plans) {
  std::string text;
  for (const Plan& plan : plans) {
    text += fmt::format("{}{} for {}", text.empty() ? "" : " and ",
                        counted(std::ssize(plan.kernels), "kernel"), plan.target.arch());
  }
  if (const std::optional<LanguageModel>& model = plans.front().language_model)
    text +=
        fmt::format(", at --max-batch {} and --max-context {}", model->max_batch, model->capacity);
  return text;
}

std::string summarise(const FileSummary& run) {
  std::string text =
      fmt::format("{} of {}", run.earlier + run.finished, counted(run.prompts, "prompt"));
  if (run.earlier > 0) text += fmt::format(", {} of them in an earlier run", run.earlier);
  if (run.finished == 0) return text;
  return text +
         fmt::format("; {} in {:.2f} s once loaded, at batch {}{}",
                     counted(run.new_tokens, "new token"), run.seconds, run.batch,
                     run.replicas > 1 ? fmt::format(" on each of {} replicas", run.replicas) : "");
}

}  // namespace tinyfuse::cli
