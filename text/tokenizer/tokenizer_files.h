// Declares what the readers of tokenizer.json and of vocab.json with merges.txt share.
#pragma once

#include <functional>

#include "support/json.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_tables.h"

namespace tinyfuse::tokenizer_files {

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
void read_vocabulary(const Json& vocabulary, TokenizerTables& tables);
void add_merge_line(std::string_view line, int32_t rank, Bpe& bpe);

// A token that is known already keeps its id, and takes these options. A new one takes `id`, or
// else the next that is free.
void add_token(const Json& options, const std::string& text, TokenizerTables& tables,
               std::optional<int32_t> id = std::nullopt);

TokenizerTables read_tokenizer_json(const Path& file);

// The older form. It says nothing of how text is cut into words.
TokenizerTables read_vocab_and_merges(const Path& vocabulary, const Path& merges);
void check_merges_are_whole(const Path& merges, const TokenizerTables& tables);

// Applies what the files beside either form say, and the defaults of the class that they name.
void read_tokenizer_config(const TokenizerFiles& files, TokenizerTables& tables);

}  // namespace tinyfuse::tokenizer_files
