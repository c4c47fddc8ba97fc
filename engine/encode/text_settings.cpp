// Takes its defaults from transformers' pipelines and from sentence-transformers.
#include "engine/encode/text_settings.h"

#include <map>
#include <set>

#include "engine/load/task_settings.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

Json config_of(const Source& source) {
  return source.text.config.empty() ? Json() : parse_json(source.text.config);
}

std::string text_or_empty(const Json& object, const char* key) {
  return object[key].is_null() ? "" : object[key].text(key);
}

int64_t width_of(const Source& source) {
  return source.graph()[source.loaded.task.value().result].shape().back().constant().value();
}

bool has_chat_template(const Source& source) {
  const std::optional<Location> tokenizer = find_tokenizer(source.origins);
  const TokenizerFiles files = tokenizer ? find_tokenizer_files(*tokenizer) : TokenizerFiles();
  if (files.contains("chat_template.jinja")) return true;
  const auto config = files.find("tokenizer_config.json");
  if (config == files.end()) return false;
  return with_error_context(config->second.string(), [&] {
    return !parse_json(read_text_file(config->second))["chat_template"].is_null();
  });
}

}  // namespace

void require_task(const Source& source, std::string_view command) {
  const std::optional<TaskResult>& task = source.loaded.task;
  const std::string pooling = fmt::format("{}.pooling", kSentenceSettings);
  for (const std::string& why : {why_texts_are_refused(source.text), source.loaded.why_no_task}) {
    if (!why.empty()) fail("{}: {}", source.name, why);
  }
  if (is_language_model(source.graph()) && command == "embed") {
    fail(
        "{}: it is a language model, with no files that say how to pool its tokens. To embed with "
        "it anyway, give [[set={}=lasttoken]].",
        source.name, pooling);
  }
  if (!task || is_language_model(source.graph())) {
    fail("{}: {} needs a checkpoint that was trained for it, and a graph with a \"task\".{}",
         source.name, command,
         source.plan ? " If this plan's checkpoint is one, compile it again from that." : "");
  }
  if (task->kind == Task::embed && command != "embed")
    fail("{}: it has no classifier's head, so it cannot {}. It can embed.", source.name, command);
  if (task->kind != Task::embed && command == "embed") {
    fail("{}: it is a classifier. To embed with its hidden states anyway, give [[set={}=mean]].",
         source.name, pooling);
  }
  if (command == "rerank" && (task->kind != Task::classify || width_of(source) != 1)) {
    fail(
        "{}: rerank needs a cross-encoder, which gives one score for a pair of texts. This has {}, "
        "so it can classify.",
        source.name, counted(width_of(source), "label"));
  }
  if (command == "rerank" && has_chat_template(source)) {
    fail(
        "{}: it has a chat template, which CrossEncoder would put around each pair, and rerank "
        "does not. "
        "Write each pair as the model expects it, and classify those texts.",
        source.name);
  }
}

TextSettings text_settings_of(const Source& source) {
  const Json config = config_of(source);
  const Json& own = config[kSentenceSettings];
  TextSettings settings{source.loaded.task.value().kind, width_of(source)};
  with_error_context(source.name, [&] {
    if (!own["max_seq_length"].is_null())
      settings.max_tokens = own["max_seq_length"].integer("max_seq_length");
    settings.prompt = text_or_empty(own, "prompt");
    settings.lowers_case =
        !own["do_lower_case"].is_null() && own["do_lower_case"].flag("do_lower_case");
    settings.for_ranking = text_or_empty(own, "activation_fn");
    if (settings.for_ranking.empty())
      settings.for_ranking = text_or_empty(config, "sbert_ce_default_activation_function");
    std::map<std::string, Json> names;
    if (const auto* listed = config["id2label"].get_if<Json::Object>()) {
      for (const auto& [id, label] : *listed) names[id] = label;
    }
    for (int64_t i = 0; settings.task != Task::embed && i < settings.width; ++i) {
      const Json& label = names[std::to_string(i)];
      settings.labels.push_back(label.is_null()               ? fmt::format("LABEL_{}", i)
                                : label.get_if<std::string>() ? label.text("a label")
                                                              : to_line(label));
    }
    if (settings.task != Task::classify) return;
    // Scores go by label, so a name that is repeated gets its number.
    std::set<std::string> seen;
    for (size_t i = 0; i < settings.labels.size(); ++i) {
      if (!seen.insert(settings.labels[i]).second) settings.labels[i] += fmt::format(" ({})", i);
    }
    const std::string problem = text_or_empty(config, "problem_type");
    if (problem == "multi_label_classification" || settings.width == 1)
      settings.for_labels = Activation::sigmoid;
    if (problem == "regression") settings.for_labels = Activation::none;
  });
  return settings;
}

}  // namespace tinyfuse
