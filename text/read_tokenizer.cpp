// Reads tokenizer files. A step that would change the tokens is honoured or refused by name.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "support/text_file.h"
#include "text/tokenizer_tables.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

using Json = nlohmann::json;

constexpr std::string_view byte_level_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Far above any vocabulary, and low enough that a table by id stays small.
constexpr int64_t id_limit = 1 << 22;

// An absent field and a null one mean the same.
const Json& field(const Json& object, const char* name) {
  static const Json null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

template <class Value>
Value field_or(const Json& object, const char* name, const Value& fallback) {
  const Json& value = field(object, name);
  return value.is_null() ? fallback : value.get<Value>();
}

std::string type_of(const Json& step) { return field_or<std::string>(step, "type", "none"); }

[[noreturn]] void refuse(std::string_view what, std::string_view value) {
  fail(
      "{} \"{}\" is not supported. tinyfuse reads byte-level BPE tokenizers, such as those of "
      "GPT-2, Llama 3 and Qwen2.",
      what, value);
}

// Gives `use` the file's JSON, and names the file in whatever goes wrong.
template <class Use>
void with_json(const Path& file, const Use& use) {
  const std::string text = read_file(file);
  in_place(file.string(), [&] {
    try {
      const Json json = Json::parse(checked_text(text));
      if (!json.is_object()) fail("not a tokenizer file: it holds no JSON object");
      use(json);
    } catch (const Json::exception& error) {
      const std::string_view cause = error.what();
      fail("damaged, or not a tokenizer file: {}", cause.substr(cause.find("] ") + 2));
    }
  });
}

// The steps of a stage, with its Sequences flattened.
std::vector<const Json*> steps_of(const Json& stage, const char* list) {
  std::vector<const Json*> steps;
  std::vector<const Json*> stack = {&stage};
  while (!stack.empty()) {
    const Json* step = stack.back();
    stack.pop_back();
    if (type_of(*step) == "Sequence") {
      const Json& parts = step->at(list);
      for (size_t i = parts.size(); i-- > 0;) stack.push_back(&parts.at(i));
    } else if (!step->is_null()) {
      steps.push_back(step);
    }
  }
  return steps;
}

int32_t read_id(const Json& id, std::string_view token) {
  if (!id.is_number_integer() || id.get<int64_t>() < 0 || id.get<int64_t>() >= id_limit) {
    fail("the id of the token \"{}\" must be an integer from 0 to {}, not {:.40}", token,
         id_limit - 1, id.dump());
  }
  return id.get<int32_t>();
}

void set_bytes(TokenizerTables& tables, int32_t id, std::string bytes) {
  if (id >= tables.bytes.size()) tables.bytes.resize(id + 1);
  tables.bytes[id] = std::move(bytes);
}

void read_vocabulary(const Json& vocabulary, TokenizerTables& tables) {
  if (!vocabulary.is_object() || vocabulary.empty()) fail("the vocabulary must map tokens to ids");
  tables.bpe.ids.reserve(vocabulary.size());
  tables.bpe.merges.reserve(vocabulary.size());
  for (const auto& [spelling, value] : vocabulary.get_ref<const Json::object_t&>()) {
    const int32_t id = read_id(value, spelling);
    tables.bpe.ids.emplace(spelling, id);
    set_bytes(tables, id, bytes_spelled(spelling).value_or(spelling));
  }
  for (int byte = 0; byte < 256; ++byte) {
    tables.bpe.byte_ids[byte] =
        tables.bpe.id_of(spell_bytes(std::string(1, static_cast<char>(byte))));
  }
}

void add_merge_line(std::string_view line, int32_t rank, Bpe& bpe) {
  const size_t space = line.find(' ');
  if (space == std::string_view::npos || space != line.rfind(' ')) {
    fail("the merge {} must be two tokens with a space between them",
         Json(line).dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  bpe.add_merge(std::string(line.substr(0, space)), std::string(line.substr(space + 1)), rank);
}

void read_model(const Json& model, TokenizerTables& tables) {
  // Old files give no type, and only BPE has merges.
  const auto type =
      field_or<std::string>(model, "type", model.contains("merges") ? "BPE" : "without merges");
  if (type != "BPE") refuse("the model", type);
  if (field_or(model, "dropout", 0.0) != 0) refuse("the BPE option", "dropout");
  if (field_or(model, "byte_fallback", false)) refuse("the BPE option", "byte_fallback");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!field_or<std::string>(model, affix, "").empty()) refuse("the BPE option", affix);
  }
  read_vocabulary(model.at("vocab"), tables);
  Bpe& bpe = tables.bpe;
  bpe.ignore_merges = field_or(model, "ignore_merges", false);
  bpe.fuse_unknown = field_or(model, "fuse_unk", false);
  if (const Json& unknown = field(model, "unk_token"); !unknown.is_null()) {
    bpe.unknown = bpe.id_of(unknown.get<std::string>());
  }
  int32_t rank = 0;
  for (const Json& merge : model.at("merges")) {
    if (merge.is_string()) {
      add_merge_line(merge.get_ref<const std::string&>(), rank++, bpe);
    } else {
      bpe.add_merge(merge.at(0).get<std::string>(), merge.at(1).get<std::string>(), rank++);
    }
  }
}

SplitStep read_split(const Json& step) {
  const Json& pattern = step.at("pattern");
  SplitStep split{pattern.contains("Regex")
                      ? Pattern(pattern.at("Regex").get<std::string>())
                      : Pattern(pattern.at("String").get<std::string>(), Pattern::Syntax::literal)};
  const auto behavior = step.at("behavior").get<std::string>();
  if (behavior == "Removed") {
    split.keep_matches = field_or(step, "invert", false);
    split.keep_rest = !split.keep_matches;
  } else if (behavior != "Isolated") {
    refuse("the Split behavior", behavior);
  }
  return split;
}

void read_pre_tokenizer(const Json& stage, TokenizerTables& tables) {
  bool byte_level = false;
  for (const Json* step : steps_of(stage, "pretokenizers")) {
    const std::string type = type_of(*step);
    if (byte_level) refuse("after ByteLevel, the pre_tokenizer", type);
    if (type == "ByteLevel") {
      byte_level = true;
      tables.add_prefix_space = field_or(*step, "add_prefix_space", true);
      if (field_or(*step, "use_regex", true)) tables.words.emplace(byte_level_words);
    } else if (type == "Digits") {
      const bool individual = field_or(*step, "individual_digits", false);
      tables.splits.push_back({Pattern(individual ? R"(\p{N})" : R"(\p{N}+)")});
    } else if (type == "Split") {
      tables.splits.push_back(read_split(*step));
    } else {
      refuse("the pre_tokenizer", type);
    }
  }
  if (!byte_level) refuse("a pre_tokenizer without", "ByteLevel");
}

// A template wraps whatever earlier steps have made.
void read_template(const Json& step, TokenizerTables& tables) {
  std::vector<int32_t> first;
  int texts = 0;
  for (const Json& item : step.at("single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const auto name = item.at("SpecialToken").at("id").get<std::string>();
    for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
      (texts == 0 ? first : tables.last_tokens).push_back(read_id(id, name));
    }
  }
  if (texts != 1) fail("the post_processor's template must hold the text exactly once");
  tables.first_tokens.insert(tables.first_tokens.begin(), first.begin(), first.end());
}

// A later mention of the same text changes nothing.
void add_token(const Json& options, std::string text, int32_t id, TokenizerTables& tables) {
  if (text.empty()) return;
  if (const int32_t known = tables.bpe.id_of(text); known != no_token) {
    id = known;
  } else {
    set_bytes(tables, id, text);
  }
  const bool normalized = field_or(options, "normalized", !field_or(options, "special", true));
  if (normalized && tables.nfc) text = to_nfc(text);
  const auto first = static_cast<uint8_t>(text[0]);
  for (const AddedTokens* known : {&tables.raw_tokens, &tables.normalized_tokens}) {
    const auto same = [&](const AddedToken& other) { return other.text == text; };
    if (std::any_of((*known)[first].begin(), (*known)[first].end(), same)) return;
  }
  std::vector<AddedToken>& list =
      (normalized ? tables.normalized_tokens : tables.raw_tokens)[first];
  const auto shorter = std::partition_point(list.begin(), list.end(), [&](const AddedToken& other) {
    return other.text.size() >= text.size();
  });
  list.insert(shorter, {std::move(text), id, field_or(options, "single_word", false),
                        field_or(options, "lstrip", false), field_or(options, "rstrip", false)});
}

// Makes a token of the vocabulary match whole. `token` is its text, or an object with options.
int32_t add_special_token(const Json& token, TokenizerTables& tables) {
  const auto text = (token.is_object() ? token.at("content") : token).get<std::string>();
  int32_t id = tables.bpe.id_of(text);
  if (id == no_token) {
    const auto added = std::find(tables.bytes.begin(), tables.bytes.end(), text);
    if (added == tables.bytes.end()) return no_token;
    id = static_cast<int32_t>(added - tables.bytes.begin());
  }
  add_token(token, text, id, tables);
  return id;
}

// Reads the fields that tokenizer_config.json and special_tokens_map.json share.
void read_special_tokens(const Json& config, TokenizerTables& tables) {
  for (const char* role : {"bos_token", "eos_token", "unk_token", "pad_token", "sep_token",
                           "cls_token", "mask_token"}) {
    if (!field(config, role).is_null()) add_special_token(config.at(role), tables);
  }
  for (const Json& token : field(config, "additional_special_tokens"))
    add_special_token(token, tables);
}

void read_config(const Json& config, TokenizerTables& tables) {
  // Without tokenizer.json, the class is all that says how text is cut into words.
  const auto kind = field_or<std::string>(config, "tokenizer_class", "GPT2Tokenizer");
  if (!kind.starts_with("GPT2Tokenizer")) refuse("without a tokenizer.json, the class", kind);
  tables.add_prefix_space = field_or(config, "add_prefix_space", false);
  for (const auto& entry : field(config, "added_tokens_decoder").items()) {
    const auto text = entry.value().at("content").get<std::string>();
    add_token(entry.value(), text, read_id(Json::parse(entry.key()), text), tables);
  }
}

void read_merges_file(const Path& file, Bpe& bpe) {
  const std::string bytes = read_file(file);
  std::string_view rest = in_place(file.string(), [&] { return checked_text(bytes); });
  for (int32_t number = 1; !rest.empty(); ++number) {
    std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : rest.empty() ? 0 : 1);
    // A token spells its white space as other characters, so none at the ends is part of one.
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    if (line.empty() || line.starts_with("#version")) continue;
    try {
      add_merge_line(line, number, bpe);
    } catch (const Error& error) {
      fail("{}: line {}: {}", file.string(), number, error.what());
    }
  }
}

// merges.txt has no end mark, and without its last lines it gives other tokens and no error. What
// shows is tokens that are two others joined, though no merge makes them. A vocabulary that was
// extended by hand has a few.
void check_merges_are_whole(const Path& file, const TokenizerTables& tables) {
  const Bpe& bpe = tables.bpe;
  std::vector<bool> reached(tables.bytes.size());
  for (const auto& merge : bpe.merges) reached[merge.second.result] = true;
  for (const AddedTokens* added : {&tables.raw_tokens, &tables.normalized_tokens}) {
    for (const std::vector<AddedToken>& list : *added) {
      for (const AddedToken& token : list) reached[token.id] = true;
    }
  }
  size_t lacking = 0;
  for (const auto& [spelling, id] : bpe.ids) {
    for (size_t cut = 1; cut < spelling.size() && !reached[id]; ++cut) {
      reached[id] =
          bpe.ids.contains(spelling.substr(0, cut)) && bpe.ids.contains(spelling.substr(cut));
      lacking += reached[id] ? 1 : 0;
    }
  }
  if (lacking > bpe.ids.size() / 200) {
    fail(
        "{}: it lacks the merges for {} tokens of vocab.json, so it is cut off or is another "
        "model's. Download or copy both again.",
        file.string(), lacking);
  }
}

}  // namespace

// "truncation" and "padding" are left unread: they record how a batch was last encoded, and
// transformers too applies them only on request.
TokenizerTables read_tokenizer_json(const Path& file) {
  TokenizerTables tables;
  with_json(file, [&](const Json& json) {
    read_model(json.at("model"), tables);
    for (const Json* step : steps_of(field(json, "normalizer"), "normalizers")) {
      if (type_of(*step) != "NFC") refuse("the normalizer", type_of(*step));
      tables.nfc = true;
    }
    read_pre_tokenizer(field(json, "pre_tokenizer"), tables);
    for (const Json* step : steps_of(field(json, "post_processor"), "processors")) {
      if (type_of(*step) == "TemplateProcessing") {
        read_template(*step, tables);
      } else if (type_of(*step) != "ByteLevel") {  // That one only adjusts offsets.
        refuse("the post_processor", type_of(*step));
      }
    }
    for (const Json* step : steps_of(field(json, "decoder"), "decoders")) {
      if (type_of(*step) != "ByteLevel") refuse("the decoder", type_of(*step));
    }
    for (const Json& token : field(json, "added_tokens")) {
      const auto text = token.at("content").get<std::string>();
      add_token(token, text, read_id(token.at("id"), text), tables);
    }
  });
  return tables;
}

TokenizerTables read_vocab_and_merges(const Path& folder) {
  TokenizerTables tables;
  tables.words.emplace(byte_level_words);
  with_json(folder / "vocab.json", [&](const Json& json) { read_vocabulary(json, tables); });
  read_merges_file(folder / "merges.txt", tables.bpe);

  const auto if_present = [&](const char* name, const auto& use) {
    if (is_present(folder / name)) with_json(folder / name, use);
  };
  const Json end_of_text = "<|endoftext|>";  // The class's default for every role.
  if_present("tokenizer_config.json", [&](const Json& json) { read_config(json, tables); });
  if_present("added_tokens.json", [&](const Json& json) {
    for (const auto& entry : json.items()) {
      add_token({}, entry.key(), read_id(entry.value(), entry.key()), tables);
    }
  });
  if_present("special_tokens_map.json",
             [&](const Json& json) { read_special_tokens(json, tables); });
  if_present("tokenizer_config.json", [&](const Json& json) {
    read_special_tokens(json, tables);
    const auto wrap = [&](const char* option, const char* role, std::vector<int32_t>& tokens) {
      if (!field_or(json, option, false)) return;
      tokens = {
          add_special_token(field(json, role).is_null() ? end_of_text : json.at(role), tables)};
      if (tokens[0] == no_token) fail("{} is set, but the vocabulary lacks the {}", option, role);
    };
    wrap("add_bos_token", "bos_token", tables.first_tokens);
    wrap("add_eos_token", "eos_token", tables.last_tokens);
  });
  add_special_token(end_of_text, tables);
  check_merges_are_whole(folder / "merges.txt", tables);
  return tables;
}

}  // namespace tinyfuse
