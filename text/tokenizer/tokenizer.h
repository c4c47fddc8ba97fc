// Turns text into token ids and back, as the tokenizers of Hugging Face do.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/io/files.h"
#include "text/hub/hub.h"
#include "text/tokenizer/added_tokens.h"

namespace tinyfuse {

class RecentWords;
struct TokenizerTables;

// Where each of a tokenizer's files is, by its usual name.
using TokenizerFiles = std::map<std::string, Path>;

struct TextInput {
  std::string_view text;
  std::optional<std::string_view> pair;  // A second text, such as the passage after a query.
};

struct Encoding {
  std::vector<int32_t> ids;
  std::vector<int32_t> type_ids;  // One for each id, whether or not the model takes them.
  bool truncated = false;
};

// Immutable, so it is cheap to copy and safe to share between threads.
class Tokenizer {
 public:
  static Tokenizer load(const TokenizerFiles& files);
  static Tokenizer load(const Path& path) { return load(files_at(path)); }
  static Tokenizer load(HubRepo& repo) { return load(fetch_files(repo)); }

  // `path` is a tokenizer.json, or a folder that holds one, or else the older files. With
  // them come the files beside them: options, added tokens, a chat template and config.json.
  static TokenizerFiles files_at(const Path& path);
  static TokenizerFiles fetch_files(HubRepo& repo);

  // A folder that has a tokenizer has one of these.
  static inline const std::vector<std::string> kVocabularyFiles = {"tokenizer.json", "vocab.json",
                                                                   "vocab.txt"};
  // The files of an older folder. The first two, or the last, stand for a tokenizer.json.
  static constexpr std::array kOlderFiles = {"vocab.json",
                                             "merges.txt",
                                             "tokenizer_config.json",
                                             "added_tokens.json",
                                             "special_tokens_map.json",
                                             "vocab.txt"};
  // Stands for the tokenizer's config.json in a folder where that name is another model's.
  static constexpr const char* kOwnConfig = "tokenizer_model_config.json";

  Tokenizer lower_casing() const;  // the same, which first puts each text in lower case

  // Whether `folder` holds files that `load` would read.
  static bool is_in(const Path& folder);

  // Fails on invalid UTF-8. `add_special_tokens` adds what the tokenizer puts around every text,
  // such as Llama 3's first token. `recent` changes only the time that it takes.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true,
                              RecentWords* recent = nullptr) const;

  // With the special tokens, and cut to `max_length` in all, as Hugging Face's `longest_first`
  // does. Fails on invalid UTF-8, and if the special tokens alone are too many.
  Encoding encode(const TextInput& input, int64_t max_length) const;
  // The same for many, on all cores.
  std::vector<Encoding> encode_all(std::span<const TextInput> inputs, int64_t max_length) const;

  // For each token of that encoding, the bytes of the text that it stands for, in whole characters.
  // One that the tokenizer puts around the text has {0, 0}.
  std::vector<std::pair<int32_t, int32_t>> offsets(std::string_view text, int64_t max_length) const;

  std::optional<int64_t> max_length() const;  // model_max_length, if it is a real limit
  bool gives_type_ids() const;  // whether AutoTokenizer passes token_type_ids to the model

  // For text that is partly a stranger's. A character that `escape` follows is never part of an
  // added token. Nothing is put around the text, and `escape` itself is left out.
  std::vector<int32_t> encode_escaped(std::string_view text, std::string_view escape) const;

  const AddedTokens::ByText& added_tokens() const;
  const std::map<std::string, std::string>& named_tokens() const;  // such as eos_token
  std::span<const int32_t> first_tokens() const;  // those that it puts before a text

  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(std::span<const int32_t> tokens) const;

  // A token's bytes in the middle of a text, which may be part of a character. Empty for an id that
  // has no token, as in a model whose embedding table is padded.
  std::string bytes_of(int32_t token) const;

  // The id of the token that stands for exactly `text`, such as "<|endoftext|>". Nothing for a
  // special token to which no file gives an id, since the model was not trained with that.
  std::optional<int32_t> find_token(std::string_view text) const;

  // One more than the largest id.
  int32_t size() const;

 private:
  friend class StreamDecoder;
  explicit Tokenizer(std::shared_ptr<const TokenizerTables> tables) : tables_(std::move(tables)) {}

  std::shared_ptr<const TokenizerTables> tables_;
};

// Decodes a token at a time. The pieces join to exactly what Tokenizer::decode gives.
class StreamDecoder {
 public:
  // After a `prompt` that has text, the first token keeps the space that a text's first one loses.
  explicit StreamDecoder(const Tokenizer& tokenizer, std::span<const int32_t> prompt = {});

  // The whole characters that `token` completes, which may be none.
  std::string push(int32_t token);

  // Ends the stream. Gives U+FFFD if it stopped inside a character.
  std::string finish();

 private:
  std::string drop_pending();
  std::string tidy(std::string text, bool is_last);

  std::shared_ptr<const TokenizerTables> tables_;
  bool is_first_;
  int64_t to_strip_;               // How many more characters the start of the text may lose.
  std::string pending_;            // The start of a character.
  std::vector<std::string> held_;  // For each rule of cleaning, the start of a match.
};

}  // namespace tinyfuse
