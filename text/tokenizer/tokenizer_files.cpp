// Opens a tokenizer's files within limits, and reads tokens, ids and merges.
#include "text/tokenizer/tokenizer_files.h"

#include "support/error.h"
#include "support/io/text_file.h"
#include "support/utf8.h"

namespace tinyfuse::tokenizer_files {
namespace {

constexpr size_t kMaxTokenBytes = 4096;
// Far above any vocabulary, and low enough that a table by id stays small.
constexpr int64_t kMaxIds = 1 << 22;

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
      "{} \"{:.60}\" is not supported. tinyfuse reads BPE, WordPiece and Unigram tokenizers, such "
      "as those of GPT-2, Llama, BERT and XLM-R.",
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

void set_spelling(TokenizerTables& tables, int32_t id, std::string spelling) {
  // A byte-level vocabulary spells a byte as one character.
  if ((tables.is_byte_level() ? count_characters(spelling) : spelling.size()) > kMaxTokenBytes)
    fail("the token with the id {} is over the limit of {} bytes", id, kMaxTokenBytes);
  if (id >= tables.spellings.size()) tables.spellings.resize(id + 1);
  tables.spellings[id] = std::move(spelling);
}

void add_entry(std::string_view spelling, const Json& id, std::vector<TokenTrie::Entry>& entries,
               TokenizerTables& tables) {
  entries.emplace_back(spelling, read_id(id, spelling));
  set_spelling(tables, entries.back().second, std::string(spelling));
}

TokenTrie read_vocabulary(const Json& vocabulary, TokenizerTables& tables) {
  const auto* tokens = vocabulary.get_if<Json::Object>();
  if (tokens == nullptr || tokens->empty()) fail("the vocabulary must map tokens to ids");
  std::vector<TokenTrie::Entry> entries;
  for (const auto& [spelling, id] : *tokens) add_entry(spelling, id, entries, tables);
  return TokenTrie(std::move(entries));
}

Bpe& start_bpe(const Json& vocabulary, bool byte_level, TokenizerTables& tables) {
  Bpe& bpe = tables.model.emplace<Bpe>(TokenTrie(), byte_level);  // for set_spelling
  bpe = Bpe(read_vocabulary(vocabulary, tables), byte_level);
  bpe.merges.reserve(vocabulary.object("the vocabulary").size());
  return bpe;
}

int32_t unknown_token(const TokenTrie& vocabulary, std::string_view spelling) {
  const int32_t id = vocabulary.id_of(spelling);
  if (id == no_token) fail("the vocabulary lacks its unk_token, \"{:.60}\"", spelling);
  return id;
}

TokenDecoder metaspace_decoder(const pre_tokenizers::Metaspace& step) {
  return {step.marker, " ", step.prepend == pre_tokenizers::Metaspace::Prepend::never ? " " : ""};
}

TokenDecoder word_piece_decoder(const std::string& prefix, bool cleans) {
  return {.joins_with_spaces = true, .continuation = prefix, .cleans_tokens = cleans};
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
      tables.added.try_emplace(text, AddedToken{tables.vocabulary().id_of(text)}).first->second;
  if (token.id == no_token) {
    token.id = id ? *id : read_id(json_of(tables.spellings.size()), text);
    set_spelling(tables, token.id, tables.spell(text));
  }
  const bool special = flag_or(options, "special", false);
  token.special = token.special || special;
  token.normalized = flag_or(options, "normalized", !special);
  token.single_word = flag_or(options, "single_word", false);
  token.strip_left = flag_or(options, "lstrip", false);
  token.strip_right = flag_or(options, "rstrip", false);
}

}  // namespace tinyfuse::tokenizer_files
