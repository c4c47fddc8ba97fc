// Finds a model's BOS and EOS tokens. A chat model's may be only in generation_config.json.
#include "engine/load/special_tokens.h"

#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

// Leaves `tokens` alone if the config lacks the key.
void read_ids(const Json& config, std::string_view key, std::vector<int32_t>& tokens) {
  const Json* value = config.find(key);
  if (value == nullptr || value->get_if<std::monostate>()) return;
  tokens.clear();
  const auto* list = value->get_if<Json::List>();
  for (const Json& item : list ? *list : Json::List{*value}) {
    const auto* id = item.get_if<int64_t>();
    if (id == nullptr || *id > INT32_MAX) {
      fail("{} must be a token id or a list of them, not {:.60}.", key, to_string(*value));
    }
    if (*id >= 0) tokens.push_back(static_cast<int32_t>(*id));  // some configs write -1 for none
  }
}

void read_config(const std::string& place, const std::string& text, SpecialTokens& tokens) {
  with_error_context(place, [&] {
    const Json config = parse_json(text);
    config.object("the file");
    read_ids(config, "bos_token_id", tokens.starts);
    read_ids(config, "eos_token_id", tokens.ends);
  });
}

}  // namespace

std::optional<Path> find_generation_config(const Source& source) {
  const std::optional<Location>& weights = source.origins.weights;
  std::optional<Path> file = weights ? find_file(*weights, kGenerationConfig) : std::nullopt;
  // As with the tokenizer, the bundle's file is the fallback for weights that bring none.
  if (!file && source.plan && source.plan->origins.bundle)
    file = find_file({*source.plan->origins.bundle}, kGenerationConfig);
  return file;
}

SpecialTokens find_special_tokens(const Source& source, const std::optional<Tokenizer>& tokenizer) {
  SpecialTokens tokens;
  if (!source.text.config.empty()) {
    read_config(source.name + ": config.json", source.text.config, tokens);
  }
  if (const std::optional<Path> file = find_generation_config(source))
    read_config(file->string(), read_text_file(*file), tokens);
  const int32_t end_of_text = tokenizer ? tokenizer->find_token("<|endoftext|>").value_or(-1) : -1;
  if (tokens.ends.empty() && end_of_text >= 0) tokens.ends.push_back(end_of_text);
  tokens.starts.insert(tokens.starts.end(), tokens.ends.begin(), tokens.ends.end());
  if (end_of_text >= 0) tokens.starts.push_back(end_of_text);
  return tokens;
}

// Configs keep a default id when the vocabulary is made smaller, so not every one is a token.
int32_t start_token(const SpecialTokens& special, const LanguageModel& language) {
  for (const int32_t token : special.starts) {
    if (token < language.vocabulary) return token;
  }
  fail("the model has no bos_token_id or eos_token_id within its vocabulary. Give it some text.");
}

void check_vocabulary(std::span<const int32_t> tokens, const LanguageModel& language) {
  for (const int32_t token : tokens) {
    if (token < language.vocabulary) continue;
    fail(
        "it has the token {}, but the model's vocabulary has {}. Give the model's own tokenizer "
        "with [[tokenizer]].",
        token, language.vocabulary);
  }
}

}  // namespace tinyfuse
