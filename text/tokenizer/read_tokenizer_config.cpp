// Reads the files beside a tokenizer's vocabulary, as AutoTokenizer of transformers 5 does.
#include <algorithm>
#include <array>
#include <set>

#include "support/error.h"
#include "text/tokenizer/tokenizer_files.h"

namespace tinyfuse::tokenizer_files {
namespace {

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kEndOfText = "<|endoftext|>";

// In the order in which those that the vocabulary lacks get their ids.
constexpr std::array<std::string_view, 7> kUsualNames = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

// A class of transformers that has defaults of its own. Each has kEndOfText as its eos_token and
// unk_token.
struct TokenizerClass {
  std::string_view name;
  std::vector<std::string_view> model_types;  // that take it where no file names a class
  const char* bos_token = nullptr;
  const char* pad_token = nullptr;
  bool nfc = false;            // These two count only without a tokenizer.json.
  std::string_view split;      // in place of GPT-2's words
  bool drops_options = false;  // of its special tokens, such as lstrip
};

const std::vector<TokenizerClass>& known_classes() {
  static const std::vector<TokenizerClass> classes = {
      {.name = "GPT2Tokenizer",
       .model_types = {"gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"},
       .bos_token = kEndOfText},
      {.name = "GPTNeoXTokenizer",
       .model_types = {"gpt_neox", "mpt", "olmo", "olmoe"},
       .bos_token = kEndOfText,
       .pad_token = "<|padding|>",
       .nfc = true},
      {.name = "Qwen2Tokenizer",
       .model_types = {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe"},
       .pad_token = kEndOfText,
       .nfc = true,
       .split = kQwen2Words,
       .drops_options = true}};
  return classes;
}

void if_present(const TokenizerFiles& files, const char* name,
                const std::function<void(const Json&)>& use) {
  if (const auto file = files.find(name); file != files.end()) with_json(file->second, use);
}

// Null for a class that adds nothing to tokenizer.json.
const TokenizerClass* find_class(const TokenizerFiles& files) {
  std::string name;
  std::string model_type;
  if_present(files, "config.json", [&](const Json& config) {
    name = text_or(config, "tokenizer_class", name);
    model_type = text_or(config, "model_type", model_type);
  });
  if_present(files, "tokenizer_config.json",
             [&](const Json& config) { name = text_or(config, "tokenizer_class", name); });
  if (model_type == "qwen2") name.clear();  // Its fine-tunes often name a wrong class.
  for (const TokenizerClass& each : known_classes()) {
    if (name.empty() ? std::ranges::count(each.model_types, model_type) > 0
                     : name.starts_with(each.name))
      return &each;
  }
  if (files.contains("tokenizer.json")) return nullptr;
  if (!name.empty()) refuse("without a tokenizer.json, the class", name);
  return &known_classes().front();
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

// Makes the class's defaults hold, which the files may then override.
void apply_class(const TokenizerClass& kind, bool has_steps, DeclaredTokens& special,
                 TokenizerTables& tables) {
  const auto or_null = [](const char* text) { return text != nullptr ? Json{text} : Json{}; };
  special.read({Json::Object{{"bos_token", or_null(kind.bos_token)},
                             {"eos_token", kEndOfText},
                             {"unk_token", kEndOfText},
                             {"pad_token", or_null(kind.pad_token)}}});
  tables.add_prefix_space = false;
  if (has_steps) return;
  tables.nfc = kind.nfc;
  if (kind.split.empty()) {
    tables.words.emplace(kGpt2Words);
  } else {
    tables.splits.push_back({Pattern(kind.split)});
  }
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

// Puts the token of this name around every text, if there is one.
void wrap_in(const char* name, const TokenizerTables& tables, std::vector<int32_t>& tokens) {
  const auto found = tables.named.find(name);
  if (found != tables.named.end() && !found->second.empty())
    tokens = {tables.added_id(found->second)};
}

}  // namespace

void read_tokenizer_config(const TokenizerFiles& files, TokenizerTables& tables) {
  const bool has_steps = files.contains("tokenizer.json");
  const TokenizerClass* kind = find_class(files);
  DeclaredTokens special;
  if (kind != nullptr) apply_class(*kind, has_steps, special, tables);

  bool has_decoder = false;
  bool adds_bos = false;
  bool adds_eos = false;
  if_present(files, "tokenizer_config.json", [&](const Json& config) {
    special.read(config);
    if (kind != nullptr) tables.add_prefix_space = flag_or(config, "add_prefix_space", false);
    tables.raw_tokens.splits_special = flag_or(config, "split_special_tokens", false);
    tables.normalized_tokens.splits_special = tables.raw_tokens.splits_special;
    adds_bos = !has_steps && flag_or(config, "add_bos_token", false);
    adds_eos = !has_steps && flag_or(config, "add_eos_token", false);
    has_decoder = config.find("added_tokens_decoder") != nullptr;
    read_added_tokens_decoder(config["added_tokens_decoder"], tables);
  });
  if (!has_decoder) {  // which took the place of these two files
    if_present(files, "special_tokens_map.json", [&](const Json& map) { special.read(map); });
    if_present(files, "added_tokens.json",
               [&](const Json& ids) { read_added_tokens(ids, special, tables); });
  }
  tables.listed_ids = tables.bytes.size();
  with_error_context("the special tokens", [&] {
    add_special_tokens(special, kind != nullptr && kind->drops_options, tables);
  });
  if (adds_bos) wrap_in("bos_token", tables, tables.first_tokens);
  if (adds_eos) wrap_in("eos_token", tables, tables.last_tokens);
}

}  // namespace tinyfuse::tokenizer_files
