// Loads a tokenizer, and answers questions about its tokens.
#include "text/tokenizer/tokenizer.h"

#include "text/tokenizer/tokenizer_files.h"

namespace tinyfuse {
namespace {

// A token that is matched after normalisation is itself normalised, for decoding too.
void index_added_tokens(TokenizerTables& tables) {
  AddedTokens::ByText raw;
  AddedTokens::ByText normalized;
  for (const auto& [text, token] : tables.added) {
    std::optional<TextRewriter> storage;
    const std::string_view matched =
        token.normalized ? normalize(tables.normalizers, {text}, storage).text : text;
    if (matched != text) tokenizer_files::set_spelling(tables, token.id, tables.spell(matched));
    if (!matched.empty()) (token.normalized ? normalized : raw).emplace(matched, token);
  }
  tables.raw_tokens = AddedTokens(raw, tables.splits_special);
  tables.normalized_tokens = AddedTokens(normalized, tables.splits_special);
}

}  // namespace

Tokenizer Tokenizer::load(const TokenizerFiles& files) {
  using namespace tokenizer_files;
  TokenizerTables tables =
      files.contains("tokenizer.json") ? read_tokenizer_json(files.at("tokenizer.json"))
      : files.contains("vocab.txt")
          ? read_vocab_txt(files.at("vocab.txt"))
          : read_vocab_and_merges(files.at("vocab.json"), files.at("merges.txt"));
  read_tokenizer_config(files, tables);
  if (files.contains("merges.txt")) check_merges_are_whole(files.at("merges.txt"), tables);
  index_added_tokens(tables);
  for (const PostProcessor::Item& item : tables.post_processor.single) {
    if (item.id == PostProcessor::kFirstText) break;
    tables.first_tokens.push_back(item.id);
  }
  return Tokenizer(std::make_shared<const TokenizerTables>(std::move(tables)));
}

Tokenizer Tokenizer::lower_casing() const {
  const auto lowers = [](const Normalizer& step) {
    const auto* map = std::get_if<normalizers::CharacterMap>(&step);
    return map != nullptr && map->lowercases;
  };
  if (std::ranges::any_of(tables_->normalizers, lowers)) return *this;
  TokenizerTables tables = *tables_;
  tables.normalizers.emplace(tables.normalizers.begin(),
                             normalizers::CharacterMap{.lowercases = true});
  index_added_tokens(tables);
  return Tokenizer(std::make_shared<const TokenizerTables>(std::move(tables)));
}

std::optional<int64_t> Tokenizer::max_length() const { return tables_->max_length; }

bool Tokenizer::gives_type_ids() const { return tables_->gives_type_ids; }

const AddedTokens::ByText& Tokenizer::added_tokens() const { return tables_->added; }

const std::map<std::string, std::string>& Tokenizer::named_tokens() const { return tables_->named; }

std::span<const int32_t> Tokenizer::first_tokens() const { return tables_->first_tokens; }

std::optional<int32_t> Tokenizer::find_token(std::string_view text) const {
  if (text.empty()) return std::nullopt;
  const int32_t added = tables_->added_id(text);
  const int32_t id = added != no_token ? added : tables_->vocabulary().id_of(tables_->spell(text));
  return id == no_token || id >= tables_->listed_ids ? std::nullopt : std::optional(id);
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(tables_->spellings.size()); }

}  // namespace tinyfuse
