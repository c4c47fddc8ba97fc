// Turns text into token ids and back, with the byte-level BPE tokenizers of Hugging Face.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/io/files.h"
#include "text/hub/hub.h"
#include "text/tokenizer/added_tokens.h"

namespace tinyfuse {

class RecentWords;
struct TokenizerTables;

// Where each of a tokenizer's files is, by its usual name.
using TokenizerFiles = std::map<std::string, Path>;

// Immutable, so it is cheap to copy and safe to share between threads.
class Tokenizer {
 public:
  static Tokenizer load(const TokenizerFiles& files);
  static Tokenizer load(const Path& path) { return load(files_at(path)); }
  static Tokenizer load(HubRepo& repo) { return load(fetch_files(repo)); }

  // `path` is a tokenizer.json, or a folder that holds one, or else vocab.json and merges.txt. With
  // them come the files beside them: options, added tokens, a chat template and config.json.
  static TokenizerFiles files_at(const Path& path);
  static TokenizerFiles fetch_files(HubRepo& repo);

  // The files of an older folder. The first two stand for a tokenizer.json.
  static constexpr std::array kOlderFiles = {"vocab.json", "merges.txt", "tokenizer_config.json",
                                             "added_tokens.json", "special_tokens_map.json"};
  // Stands for the tokenizer's config.json in a folder where that name is another model's.
  static constexpr const char* kOwnConfig = "tokenizer_model_config.json";

  // Whether `folder` holds files that `load` would read.
  static bool is_in(const Path& folder);

  // Fails on invalid UTF-8. `add_special_tokens` adds what the tokenizer puts around every text,
  // such as Llama 3's first token. `recent` changes only the time that it takes.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true,
                              RecentWords* recent = nullptr) const;

  // For text that is partly a stranger's. A character that `escape` follows is never part of an
  // added token. Nothing is put around the text, and `escape` itself is left out.
  std::vector<int32_t> encode_escaped(std::string_view text, std::string_view escape) const;

  const AddedTokens::ByText& added_tokens() const;
  const std::map<std::string, std::string>& named_tokens() const;  // such as eos_token
  std::span<const int32_t> first_tokens() const;  // those that it puts before a text

  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(std::span<const int32_t> tokens) const;

  // A token's raw bytes, which may be part of a character. Empty for an id that has no token, as
  // in a model whose embedding table is padded.
  std::string_view bytes_of(int32_t token) const;

  // The id of the token that stands for exactly `text`, such as "<|endoftext|>". Nothing for a
  // special token to which no file gives an id, since the model was not trained with that.
  std::optional<int32_t> find_token(std::string_view text) const;

  // One more than the largest id.
  int32_t size() const;

 private:
  explicit Tokenizer(std::shared_ptr<const TokenizerTables> tables) : tables_(std::move(tables)) {}

  std::shared_ptr<const TokenizerTables> tables_;
};

// Decodes a token at a time. The pieces join to exactly what Tokenizer::decode gives.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // The whole characters that `token` completes, which may be none.
  std::string push(int32_t token);

  // Ends the stream. Gives U+FFFD if it stopped inside a character.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::string pending_;  // The start of a character.
};

}  // namespace tinyfuse
