// Encodes text in four steps: added tokens, normalisation, cutting into words, then BPE.
#include "text/tokenizer/tokenizer.h"

#include <utility>

#include "support/error.h"
#include "support/interruption.h"
#include "text/tokenizer/tokenizer_files.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

using Tokens = std::vector<int32_t>;

constexpr size_t kTokensBetweenChecks = 1024;

void encode_words(const TokenizerTables& tables, std::string_view piece, RecentWords* recent,
                  Tokens& tokens) {
  std::string spaced;
  if (tables.add_prefix_space && !piece.starts_with(' ')) {
    spaced = " " + std::string(piece);
    piece = spaced;
  }
  const auto encode = [&](std::string_view word, bool) {
    if (tokens.size() % kTokensBetweenChecks == 0) check_interruption();
    recent != nullptr ? recent->encode(tables.bpe, word, tokens) : tables.bpe.encode(word, tokens);
  };
  tables.words ? tables.words->split(piece, encode) : encode(piece, true);
}

void encode_normalized(const TokenizerTables& tables, std::string_view text, RecentWords* recent,
                       Tokens& tokens) {
  std::vector<std::string_view> pieces = {text};
  for (const SplitStep& step : tables.splits) {
    for (const std::string_view piece : std::exchange(pieces, {})) {
      step.pattern.split(piece, [&](std::string_view part, bool matched) {
        if (matched ? step.keep_matches : step.keep_rest) pieces.push_back(part);
      });
    }
  }
  for (const std::string_view piece : pieces) encode_words(tables, piece, recent, tokens);
}

std::string without(std::string_view escape, std::string_view text) {
  std::string rest;
  for (size_t at = 0; (at = text.find(escape)) != std::string_view::npos;) {
    rest += text.substr(0, at);
    text.remove_prefix(at + escape.size());
  }
  return rest += text;
}

void encode_text(const TokenizerTables& tables, std::string_view text, std::string_view escape,
                 RecentWords* recent, Tokens& tokens) {
  require_utf8(text);
  const auto normalized = [&](std::string_view raw) {
    return tables.nfc ? to_nfc(raw) : std::string(raw);
  };
  tables.raw_tokens.encode(text, escape, tokens, [&](std::string_view raw) {
    tables.normalized_tokens.encode(normalized(raw), escape, tokens, [&](std::string_view piece) {
      escape.empty()
          ? encode_normalized(tables, piece, recent, tokens)
          : encode_normalized(tables, normalized(without(escape, piece)), recent, tokens);
    });
  });
}

}  // namespace

Tokenizer Tokenizer::load(const TokenizerFiles& files) {
  using namespace tokenizer_files;
  const bool is_older = !files.contains("tokenizer.json");
  TokenizerTables tables =
      is_older ? read_vocab_and_merges(files.at("vocab.json"), files.at("merges.txt"))
               : read_tokenizer_json(files.at("tokenizer.json"));
  read_tokenizer_config(files, tables);
  if (is_older) check_merges_are_whole(files.at("merges.txt"), tables);
  for (const auto& [text, token] : tables.added) {
    (token.normalized ? tables.normalized_tokens : tables.raw_tokens)
        .add(token.normalized && tables.nfc ? to_nfc(text) : text, token);
  }
  return Tokenizer(std::make_shared<const TokenizerTables>(std::move(tables)));
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens,
                                       RecentWords* recent) const {
  if (recent != nullptr) recent->start_text();
  const TokenizerTables& tables = *tables_;
  Tokens tokens = add_special_tokens ? tables.first_tokens : Tokens{};
  encode_text(tables, text, "", recent, tokens);
  if (add_special_tokens)
    tokens.insert(tokens.end(), tables.last_tokens.begin(), tables.last_tokens.end());
  return tokens;
}

std::vector<int32_t> Tokenizer::encode_escaped(std::string_view text,
                                               std::string_view escape) const {
  Tokens tokens;
  encode_text(*tables_, text, escape, nullptr, tokens);
  return tokens;
}

const AddedTokens::ByText& Tokenizer::added_tokens() const { return tables_->added; }

const std::map<std::string, std::string>& Tokenizer::named_tokens() const { return tables_->named; }

std::span<const int32_t> Tokenizer::first_tokens() const { return tables_->first_tokens; }

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  std::string bytes;
  for (const int32_t token : tokens) bytes += bytes_of(token);
  std::string text = take_characters(bytes);
  if (!bytes.empty()) text += replacement_character;
  return text;
}

std::string_view Tokenizer::bytes_of(int32_t token) const {
  if (token < 0 || token >= size()) return {};
  return tables_->bytes[token];
}

std::optional<int32_t> Tokenizer::find_token(std::string_view text) const {
  if (text.empty()) return std::nullopt;
  const int32_t added = tables_->added_id(text);
  const int32_t id = added != no_token ? added : tables_->bpe.id_of(spell_bytes(text));
  return id == no_token || id >= tables_->listed_ids ? std::nullopt : std::optional(id);
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(tables_->bytes.size()); }

std::string StreamDecoder::push(int32_t token) {
  pending_ += tokenizer_.bytes_of(token);
  return take_characters(pending_);
}

std::string StreamDecoder::finish() {
  return std::exchange(pending_, {}).empty() ? "" : std::string(replacement_character);
}

}  // namespace tinyfuse
