// Turning text into token ids and back, with the byte-level BPE tokenizers of Hugging Face.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.h"
#include "text/hub.h"

namespace tinyfuse {

class RecentWords;
struct TokenizerTables;

// Immutable, so it is cheap to copy and safe to share between threads.
class Tokenizer {
 public:
  // `path` is a tokenizer.json, or a folder that holds one, or else vocab.json and merges.txt.
  static Tokenizer load(const Path& path);

  // Fetches whichever of those files the repository has.
  static Tokenizer load(HubRepo& repo);

  // The files that stand for a tokenizer.json in older folders. Only the first two must be there.
  static constexpr std::array kOlderFiles = {"vocab.json", "merges.txt", "tokenizer_config.json",
                                             "added_tokens.json", "special_tokens_map.json"};

  // Whether `folder` holds files that `load` would read.
  static bool is_in(const Path& folder);

  // Fails on invalid UTF-8. `add_special_tokens` adds what the tokenizer puts around every text,
  // such as Llama 3's first token. `recent` changes only the time that it takes.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true,
                              RecentWords* recent = nullptr) const;

  std::span<const int32_t> first_tokens() const;  // those that it puts before a text

  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(std::span<const int32_t> tokens) const;

  // A token's raw bytes, which may be part of a character. Empty for an id that has no token, as
  // in a model whose embedding table is padded.
  std::string_view bytes_of(int32_t token) const;

  // The id of the token that stands for exactly `text`, such as "<|endoftext|>".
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
