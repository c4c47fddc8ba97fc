// Applies the activations of transformers' pipelines, and joins labelled tokens into spans.
#include "engine/encode/answers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/error.h"
#include "support/phrases.h"
#include "support/utf8.h"

namespace tinyfuse {
namespace {

std::vector<float> activate(std::span<const float> logits, Activation activation) {
  std::vector<float> scores(logits.begin(), logits.end());
  if (activation == Activation::none) return scores;
  const float largest = std::ranges::max(logits);
  for (float& score : scores)
    score =
        activation == Activation::sigmoid ? 1 / (1 + std::exp(-score)) : std::exp(score - largest);
  const double total =
      activation == Activation::softmax ? std::accumulate(scores.begin(), scores.end(), 0.0) : 1;
  for (float& score : scores) score = static_cast<float>(score / total);
  return scores;
}

size_t place_of_best(std::span<const float> logits) {
  return std::ranges::max_element(logits) - logits.begin();
}

// Neighbours with one label join, unless the later is tagged "B-". Those labelled "O" are dropped.
std::vector<Span> find_spans(const TaskRunner& encoder, const std::string& text,
                             std::span<const float> logits) {
  const TextSettings& settings = encoder.settings();
  std::vector<Span> spans;
  int joined = 0;  // tokens in the last span
  size_t token = 0;
  for (const auto& [begin, end] : encoder.places_of_tokens(text)) {
    const std::span<const float> own = logits.subspan(token++ * settings.width, settings.width);
    if (end == 0) continue;
    const size_t best = place_of_best(own);
    const float score = activate(own, Activation::softmax)[best];
    std::string_view label = settings.labels[best];
    const bool begins = label.starts_with("B-");
    if (begins || label.starts_with("I-")) label.remove_prefix(2);
    if (begins || spans.empty() || spans.back().label != label) {
      spans.push_back({std::string(label), 0, begin, end});
      joined = 0;
    }
    spans.back().end = end;
    spans.back().score += (score - spans.back().score) / static_cast<float>(++joined);
  }
  std::erase_if(spans, [](const Span& span) { return span.label == "O"; });
  for (Span& span : spans) {
    if (span.label.find('-') == 1) span.label.erase(0, 2);  // as "S-" and "E-" in other schemes
  }
  return spans;
}

Activation ranking_activation(const std::string& name) {
  if (name.empty() || name.ends_with(".Sigmoid")) return Activation::sigmoid;
  if (name.ends_with(".Identity")) return Activation::none;
  fail("the cross-encoder's activation {} is not supported, but only Sigmoid and Identity.",
       in_quotes(name));
}

}  // namespace

TextReport embed_texts(TaskRunner& encoder, const TextRequest& request, std::span<float> rows) {
  const int64_t width = encoder.settings().width;
  TextReport report = encoder.run(request, [&](int64_t index, std::span<const float> values) {
    std::ranges::copy(values, rows.begin() + index * width);
  });
  for (const auto& error : report.errors)
    std::fill_n(rows.begin() + error.first * width, width, NAN);
  return report;
}

TextReport classify_texts(TaskRunner& encoder, const TextRequest& request,
                          std::vector<Classification>& classes) {
  const TextSettings& settings = encoder.settings();
  const auto is_ids = [](const TextItem& item) {
    return !std::holds_alternative<std::string>(item.text);
  };
  if (settings.task == Task::classify_tokens && std::ranges::any_of(request.items, is_ids))
    fail("the model labels spans of a text, so it takes no token ids.");
  classes.assign(request.items.size(), {});
  return encoder.run(request, [&](int64_t index, std::span<const float> logits) {
    if (settings.task == Task::classify_tokens) {
      classes[index].spans =
          find_spans(encoder, std::get<std::string>(request.items[index].text), logits);
    } else {
      classes[index] = {settings.labels[place_of_best(logits)],
                        activate(logits, settings.for_labels)};
    }
  });
}

TextReport score_pairs(TaskRunner& encoder, const TextRequest& request,
                       std::vector<float>& scores) {
  const Activation activation = ranking_activation(encoder.settings().for_ranking);
  scores.assign(request.items.size(), NAN);
  TextRequest pairs = request;
  pairs.keeps_empty_pairs = true;
  return encoder.run(pairs, [&](int64_t index, std::span<const float> logit) {
    scores[index] = activate(logit, activation)[0];
  });
}

Span in_characters(Span span, std::string_view text) {
  span.start = static_cast<int64_t>(count_characters(text.substr(0, span.start)));
  span.end = static_cast<int64_t>(count_characters(text.substr(0, span.end)));
  return span;
}

void sort_ranks(std::vector<RankedText>& ranks) {
  std::ranges::stable_sort(ranks, std::greater(), &RankedText::score);
}

std::string truncation_note(const TaskRunner& encoder, int64_t truncated) {
  if (truncated == 0) return "";
  return fmt::format("{} {} cut to {} tokens", counted(truncated, "text"),
                     truncated == 1 ? "was" : "were", encoder.max_tokens());
}

}  // namespace tinyfuse
