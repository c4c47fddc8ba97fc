// Embeds, classifies and reranks lists of texts.
#include "engine/encode/answers.h"
#include "engine/model/loaded_model.h"
#include "support/error.h"

namespace tinyfuse {

TaskRunner& LoadedModel::encoder(std::string_view command) const {
  const std::scoped_lock lock(commands_mutex_);
  if (!commands_.contains(command)) require_task(source_, command);
  commands_.emplace(command);
  return *encoder_;
}

void LoadedModel::settle(TextReport report, TextErrors* errors) const {
  if (errors == nullptr && !report.errors.empty())
    fail("text {}: {}", report.errors.begin()->first, report.errors.begin()->second);
  if (errors != nullptr) *errors = std::move(report.errors);
  if (report.truncated > 0) options_.note(truncation_note(*encoder_, report.truncated));
}

void LoadedModel::embed(const TextRequest& request, std::span<float> rows,
                        TextErrors* errors) const {
  const auto callers = keep_context();
  settle(embed_texts(encoder("embed"), request, rows), errors);
}

std::vector<Classification> LoadedModel::classify(const TextRequest& request,
                                                  TextErrors* errors) const {
  const auto callers = keep_context();
  std::vector<Classification> classes;
  settle(classify_texts(encoder("classify"), request, classes), errors);
  return classes;
}

std::vector<float> LoadedModel::relevance(const TextRequest& pairs, TextErrors* errors) const {
  const auto callers = keep_context();
  std::vector<float> scores;
  settle(score_pairs(encoder("rerank"), pairs, scores), errors);
  return scores;
}

std::vector<RankedText> LoadedModel::rerank(std::string_view query,
                                            std::span<const std::string> texts) const {
  std::vector<TextItem> pairs;
  pairs.reserve(texts.size());
  for (const std::string& text : texts) pairs.push_back({std::string(query), text});
  const std::vector<float> scores = relevance({pairs});
  std::vector<RankedText> ranks;
  ranks.reserve(scores.size());
  for (const float score : scores) ranks.push_back({std::ssize(ranks), score});
  sort_ranks(ranks);
  return ranks;
}

}  // namespace tinyfuse
