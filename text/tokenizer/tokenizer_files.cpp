// Opens a tokenizer's files within limits, and reads tokens, ids and merges.
#include "text/tokenizer/tokenizer_files.h"

#include "support/error.h"
#include "support/io/text_file.h"

namespace tinyfuse::tokenizer_files {
namespace {

constexpr size_t kMaxFileBytes = size_t{128} << 20;
constexpr size_t kMaxTokenBytes = 4096;
// Far above any vocabulary, and low enough that a table by id stays small.
constexpr int64_t kMaxIds = 1 << 22;

void set_bytes(TokenizerTables& tables, int32_t id, std::string bytes) {
  if (bytes.size() > kMaxTokenBytes)
    fail("the token with the id {} is over the limit of {} bytes", id, kMaxTokenBytes);
  if (id >= tables.bytes.size()) tables.bytes.resize(id + 1);
  tables.bytes[id] = std::move(bytes);
}

}  // namespace

void with_text(const Path& file, const std::function<void(std::string_view)>& use) {
  const std::string bytes = read_text_file(file, kMaxFileBytes);
  with_error_context(file.string(), [&] { use(checked_text(bytes)); });
}

void with_json(const Path& file, const std::function<void(const Json&)>& use) {
  with_text(file, [&](std::string_view text) {
    const Json json = with_error_context("damaged, or not a tokenizer file",
                                         [&] { return parse_json(text, {.unique_depth = 0}); });
    if (!json.get_if<Json::Object>()) fail("not a tokenizer file: it holds no JSON object");
    use(json);
  });
}

bool flag_or(const Json& object, const char* name, bool fallback) {
  return object[name].is_null() ? fallback : object[name].flag(in_quotes(name));
}

std::string text_or(const Json& object, const char* name, const std::string& fallback) {
  return object[name].is_null() ? fallback : text_of(object, name);
}

const Json::List& items_of(const Json& object, const char* name) {
  static const Json::List none;
  return object[name].is_null() ? none : object.list_at(name);
}

const std::string& text_of(const Json& object, const char* name) {
  return object.at(name).text(in_quotes(name));
}

void refuse(std::string_view what, std::string_view value) {
  fail(
      "{} \"{:.60}\" is not supported. tinyfuse reads byte-level BPE tokenizers, such as those of "
      "GPT-2, Llama 3 and Qwen2.",
      what, value);
}

int32_t read_id(const Json& id, std::string_view token) {
  const auto* number = id.get_if<int64_t>();
  if (number == nullptr || *number < 0 || *number >= kMaxIds) {
    fail("the id of the token \"{:.60}\" must be an integer from 0 to {}, not {:.40}", token,
         kMaxIds - 1, to_line(id));
  }
  return static_cast<int32_t>(*number);
}

void read_vocabulary(const Json& vocabulary, TokenizerTables& tables) {
  const auto* tokens = vocabulary.get_if<Json::Object>();
  if (tokens == nullptr || tokens->empty()) fail("the vocabulary must map tokens to ids");
  tables.bpe.ids.reserve(tokens->size());
  tables.bpe.merges.reserve(tokens->size());
  for (const auto& [spelling, value] : *tokens) {
    const int32_t id = read_id(value, spelling);
    tables.bpe.ids.insert_or_assign(spelling, id);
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
    fail("the merge {:.60} must be two tokens with a space between them", in_quotes(line));
  }
  bpe.add_merge(std::string(line.substr(0, space)), std::string(line.substr(space + 1)), rank);
}

void add_token(const Json& options, const std::string& text, TokenizerTables& tables,
               std::optional<int32_t> id) {
  if (text.empty()) return;
  AddedToken& token =
      tables.added.try_emplace(text, AddedToken{tables.bpe.id_of(text)}).first->second;
  if (token.id == no_token) {
    token.id = id ? *id : read_id(json_of(tables.bytes.size()), text);
    set_bytes(tables, token.id, text);
  }
  const bool special = flag_or(options, "special", false);
  token.special = token.special || special;
  token.normalized = flag_or(options, "normalized", !special);
  token.single_word = flag_or(options, "single_word", false);
  token.strip_left = flag_or(options, "lstrip", false);
  token.strip_right = flag_or(options, "rstrip", false);
}

}  // namespace tinyfuse::tokenizer_files
