// Opening a tokenizer's files within limits, and reading tokens, ids and merges.
#include "text/tokenizer/tokenizer_files.h"

#include "support/error.h"
#include "support/json_extent.h"
#include "support/io/text_file.h"

namespace tinyfuse::tokenizer_files {
namespace {

constexpr size_t kMaxFileBytes = size_t{128} << 20;
constexpr size_t kMaxValues = 8'000'000;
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
    check_json_extent(text, kMaxValues);
    try {
      const Json json = Json::parse(text);
      if (!json.is_object()) fail("not a tokenizer file: it holds no JSON object");
      use(json);
    } catch (const Json::exception& error) {
      const std::string_view cause = error.what();
      fail("damaged, or not a tokenizer file: {:.300}", cause.substr(cause.find("] ") + 2));
    }
  });
}

const Json& field(const Json& object, const char* name) {
  static const Json null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

void refuse(std::string_view what, std::string_view value) {
  fail(
      "{} \"{:.60}\" is not supported. tinyfuse reads byte-level BPE tokenizers, such as those of "
      "GPT-2, Llama 3 and Qwen2.",
      what, value);
}

int32_t read_id(const Json& id, std::string_view token) {
  if (!id.is_number_integer() || id.get<int64_t>() < 0 || id.get<int64_t>() >= kMaxIds) {
    fail("the id of the token \"{:.60}\" must be an integer from 0 to {}, not {:.40}", token,
         kMaxIds - 1, id.dump());
  }
  return id.get<int32_t>();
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
    fail("the merge {:.60} must be two tokens with a space between them",
         Json(line).dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  bpe.add_merge(std::string(line.substr(0, space)), std::string(line.substr(space + 1)), rank);
}

void add_token(const Json& options, const std::string& text, TokenizerTables& tables,
               std::optional<int32_t> id) {
  if (text.empty()) return;
  AddedToken& token =
      tables.added.try_emplace(text, AddedToken{tables.bpe.id_of(text)}).first->second;
  if (token.id == no_token) {
    token.id = id ? *id : read_id(tables.bytes.size(), text);
    set_bytes(tables, token.id, text);
  }
  const bool special = field_or(options, "special", false);
  token.special = token.special || special;
  token.normalized = field_or(options, "normalized", !special);
  token.single_word = field_or(options, "single_word", false);
  token.strip_left = field_or(options, "lstrip", false);
  token.strip_right = field_or(options, "rstrip", false);
}

}  // namespace tinyfuse::tokenizer_files
