// Reads the files beside a tokenizer's vocabulary, as AutoTokenizer of transformers 5 does.
#include <algorithm>
#include <array>
#include <set>

#include "support/error.h"
#include "text/tokenizer/tokenizer_files.h"

namespace tinyfuse::tokenizer_files {
namespace {

// In the order in which those that the vocabulary lacks get their ids.
constexpr std::array<std::string_view, 7> kUsualNames = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

void if_present(const TokenizerFiles& files, const char* name,
                const std::function<void(const Json&)>& use) {
  if (const auto file = files.find(name); file != files.end()) with_json(file->second, use);
}

const TokenizerClass* class_of(const TokenizerFiles& files, const TokenizerTables& tables) {
  std::string name;
  std::string model_type;
  if_present(files, "config.json", [&](const Json& config) {
    name = text_or(config, "tokenizer_class", name);
    model_type = text_or(config, "model_type", model_type);
  });
  if_present(files, "tokenizer_config.json",
             [&](const Json& config) { name = text_or(config, "tokenizer_class", name); });
  return find_class(name, model_type, files.contains("tokenizer.json"), tables);
}

// A special token, as an object with its "content" and options. A file may give only the text.
Json special_token(const Json& written) {
  const Json& content = written.get_if<Json::Object>() ? written["content"] : written;
  if (!content.get_if<std::string>())
    fail("a special token must be a text, or an object with \"content\", not {:.60}",
         to_line(written));
  Json::Object token = {{"content", content}, {"special", true}};
  for (const char* option : {"normalized", "single_word", "lstrip", "rstrip"})
    token.emplace_back(option, flag_or(written, option, false));
  return {std::move(token)};
}

// The special tokens that the class and the files declare.
struct DeclaredTokens {
  std::map<std::string, Json, std::less<>> named;
  std::optional<std::vector<Json>> others;

  // Reads the fields that tokenizer_config.json and special_tokens_map.json share.
  void read(const Json& file) {
    for (const auto& [key, value] : file.object("the file")) {
      if (!key.ends_with("_token")) continue;
      if (value.is_null()) {
        named.erase(key);
      } else if (value.get_if<std::string>() || value.get_if<Json::Object>()) {
        named[key] = special_token(value);
      }
    }
    if (const auto* more = file["extra_special_tokens"].get_if<Json::Object>()) {
      for (const auto& [key, value] : *more) named[key] = special_token(value);
    }
    const auto* extra = file["extra_special_tokens"].get_if<Json::List>();
    const auto* listed = extra ? extra : file["additional_special_tokens"].get_if<Json::List>();
    if (listed == nullptr || (others && extra == nullptr)) return;
    if (!others) others.emplace();
    for (const Json& token : *listed) others->push_back(special_token(token));
  }

  std::vector<Json> in_order() const {
    std::vector<Json> tokens;
    for (const std::string_view name : kUsualNames) {
      if (const auto found = named.find(name); found != named.end())
        tokens.push_back(found->second);
    }
    for (const auto& entry : named) tokens.push_back(entry.second);
    if (others) tokens.insert(tokens.end(), others->begin(), others->end());
    return tokens;
  }
};

// The files may override these.
DeclaredTokens default_tokens(const TokenizerClass::Tokens& tokens) {
  const std::array texts = {tokens.bos, tokens.eos, tokens.unk, tokens.sep,
                            tokens.pad, tokens.cls, tokens.mask};
  DeclaredTokens special;
  for (size_t i = 0; i < texts.size(); ++i) {
    if (texts[i] != nullptr) special.named.emplace(kUsualNames[i], special_token({texts[i]}));
  }
  return special;
}

// The ids that these two files state give only the order in which new tokens take the free ones.
void read_added_tokens_decoder(const Json& decoder, TokenizerTables& tables) {
  std::map<int32_t, const Json*> by_id;
  if (decoder.is_null()) return;
  for (const auto& [id, token] : decoder.object("\"added_tokens_decoder\""))
    by_id[read_id(parse_json(id.substr(0, 20), {}), text_of(token, "content"))] = &token;
  for (const auto& [id, token] : by_id) add_token(*token, text_of(*token, "content"), tables);
}

void read_added_tokens(const Json& ids, const DeclaredTokens& special, TokenizerTables& tables) {
  std::map<int32_t, std::string> by_id;
  for (const auto& [text, id] : ids.object("the file")) by_id[read_id(id, text)] = text;
  for (const auto& entry : tables.added) by_id.erase(entry.second.id);
  std::set<std::string> special_texts;
  for (const Json& token : special.in_order()) special_texts.insert(text_of(token, "content"));
  for (const auto& [id, text] : by_id)
    add_token({Json::Object{{"special", special_texts.contains(text)}}}, text, tables);
}

void add_special_tokens(const DeclaredTokens& special, bool drops_options,
                        TokenizerTables& tables) {
  for (const Json& token : special.in_order()) {
    const std::string& text = text_of(token, "content");
    if (drops_options) {
      add_token(special_token({text}), text, tables);
    } else if (const auto known = tables.added.find(text); known != tables.added.end()) {
      known->second.special = true;
    } else {
      add_token(token, text, tables);
    }
  }
  for (const auto& [name, token] : special.named) tables.named[name] = text_of(token, "content");
}

// The options that hold whatever the class is.
void read_options(const Json& config, bool has_steps, TokenizerTables& tables) {
  if (!has_steps) {
    const auto id_if = [&](const char* option, const char* name) {
      return flag_or(config, option, false) ? tables.named_id(name) : no_token;
    };
    const int32_t bos = id_if("add_bos_token", "bos_token");
    tables.post_processor.wrap(bos, id_if("add_eos_token", "eos_token"), bos, 1);
  }
  tables.splits_special = flag_or(config, "split_special_tokens", false);
  const std::string side =
      text_or(config, "truncation_side", tables.truncates_left ? "left" : "right");
  if (side != "left" && side != "right") refuse("the truncation_side", side);
  tables.truncates_left = side == "left";
  // Where there is no limit, transformers writes 1e30.
  const double most =
      config[config.find("model_max_length") ? "model_max_length" : "max_len"].number().value_or(0);
  if (most >= 1 && most <= INT32_MAX) tables.max_length = static_cast<int64_t>(most);
  if (!config["model_input_names"].is_null())
    tables.gives_type_ids =
        std::ranges::count(config.names_at("model_input_names"), "token_type_ids") > 0;
}

}  // namespace

void read_tokenizer_config(const TokenizerFiles& files, TokenizerTables& tables) {
  const TokenizerClass* kind = class_of(files, tables);
  DeclaredTokens special = kind != nullptr ? default_tokens(kind->tokens) : DeclaredTokens();
  Json config;
  if_present(files, "tokenizer_config.json", [&](const Json& json) {
    config = json;
    special.read(config);
    read_added_tokens_decoder(config["added_tokens_decoder"], tables);
  });
  if (!config.find("added_tokens_decoder")) {  // which took the place of these two files
    if_present(files, "special_tokens_map.json", [&](const Json& map) { special.read(map); });
    if_present(files, "added_tokens.json",
               [&](const Json& ids) { read_added_tokens(ids, special, tables); });
  }
  tables.listed_ids = tables.spellings.size();
  with_error_context("the special tokens", [&] {
    add_special_tokens(special, kind != nullptr && kind->drops_options, tables);
  });

  const auto file = files.find("tokenizer_config.json");
  with_error_context(file != files.end() ? file->second.string() : "the tokenizer", [&] {
    tables.gives_type_ids = kind != nullptr && kind->gives_type_ids;
    read_options(config, files.contains("tokenizer.json"), tables);
    if (kind != nullptr) kind->set_steps(config, tables);
    tables.decoder.cleans_text = !std::holds_alternative<Bpe>(tables.model) &&
                                 flag_or(config, "clean_up_tokenization_spaces", false);
  });
}

}  // namespace tinyfuse::tokenizer_files
