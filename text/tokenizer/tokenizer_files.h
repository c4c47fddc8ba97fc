// Declares what the readers of a tokenizer's files share.
#pragma once

#include <functional>

#include "support/json.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_tables.h"

namespace tinyfuse::tokenizer_files {

inline constexpr size_t kMaxFileBytes = size_t{128} << 20;

inline constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// These give `use` what the file holds, and name the file in whatever goes wrong.
void with_text(const Path& file, const std::function<void(std::string_view)>& use);
void with_json(const Path& file, const std::function<void(const Json&)>& use);

// An absent field and a null one mean the same.
bool flag_or(const Json& object, const char* name, bool fallback);
std::string text_or(const Json& object, const char* name, const std::string& fallback);
const Json::List& items_of(const Json& object, const char* name);
const std::string& text_of(const Json& object, const char* name);  // throws if it is absent

[[noreturn]] void refuse(std::string_view what, std::string_view value);

int32_t read_id(const Json& id, std::string_view token);
void set_spelling(TokenizerTables& tables, int32_t id, std::string spelling);
void add_entry(std::string_view spelling, const Json& id, std::vector<TokenTrie::Entry>& entries,
               TokenizerTables& tables);
TokenTrie read_vocabulary(const Json& vocabulary, TokenizerTables& tables);
Bpe& start_bpe(const Json& vocabulary, bool byte_level, TokenizerTables& tables);  // no merges yet
int32_t unknown_token(const TokenTrie& vocabulary, std::string_view spelling);  // throws if absent
void add_merge_line(std::string_view line, int32_t rank, Bpe& bpe);

// A token that is known already keeps its id, and takes these options. A new one takes `id`, or
// else the next that is free.
void add_token(const Json& options, const std::string& text, TokenizerTables& tables,
               std::optional<int32_t> id = std::nullopt);

TokenDecoder metaspace_decoder(const pre_tokenizers::Metaspace& step);
TokenDecoder word_piece_decoder(const std::string& prefix, bool cleans);

TokenizerTables read_tokenizer_json(const Path& file);

// The older forms. They give only a model, and the class gives the other steps.
TokenizerTables read_vocab_txt(const Path& file);
TokenizerTables read_vocab_and_merges(const Path& vocabulary, const Path& merges);
void check_merges_are_whole(const Path& merges, const TokenizerTables& tables);

enum class ModelKind { byte_level_bpe, character_bpe, word_piece, unigram };

// A class of transformers that has steps and default tokens of its own.
struct TokenizerClass {
  struct Tokens {
    const char* bos = nullptr;
    const char* eos = nullptr;
    const char* unk = nullptr;
    const char* sep = nullptr;
    const char* pad = nullptr;
    const char* cls = nullptr;
    const char* mask = nullptr;
  };

  std::vector<std::string_view> names;
  std::vector<std::string_view> model_types;  // that take it where no file names a class
  ModelKind model;
  Tokens tokens;
  // From tokenizer_config.json, once the special tokens have their ids.
  void (*set_steps)(const Json& config, TokenizerTables& tables);
  bool drops_options = false;  // of its special tokens, such as lstrip
  bool gives_type_ids = false;
};

// Null for a class that adds nothing to tokenizer.json. `has_steps` says whether there is one.
const TokenizerClass* find_class(std::string_view name, std::string_view model_type, bool has_steps,
                                 const TokenizerTables& tables);

// Applies what the files beside any form say, and the defaults of the class that they name.
void read_tokenizer_config(const TokenizerFiles& files, TokenizerTables& tables);

}  // namespace tinyfuse::tokenizer_files
