// Fits a prompt to the context, and turns generated tokens into a completion's text.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/load/manifest.h"
#include "engine/load/special_tokens.h"
#include "engine/run/instance.h"
#include "text/stop_finder.h"
#include "tinyfuse/types.h"

namespace tinyfuse {

// A language model's tokenizer and special tokens.
struct Vocabulary {
  std::optional<Tokenizer> tokenizer;
  SpecialTokens special;
  std::string why_no_tokenizer;
  Files chat_files;  // those of kChatFiles that the tokenizer has
};

// Throws an Error that names an option which is out of range.
void check_options(const GenerateOptions& options);

// An empty prompt becomes the model's start token, and a long one loses its start if the options
// allow. Otherwise it may still be longer than the context.
std::vector<int32_t> fit_prompt(std::vector<int32_t> ids, const GenerateOptions& options,
                                const Vocabulary& vocabulary, const LanguageModel& language);

Sampling sampling_of(const GenerateOptions& options);

// Builds a completion from tokens as they are generated.
class CompletionBuilder {
 public:
  CompletionBuilder(const Vocabulary& vocabulary, const GenerateOptions& options,
                    int64_t prompt_tokens, PieceCallback on_piece = {});

  bool add(const Token& token);  // says whether to go on
  // `reason` is the stop reason, unless an end token or a stop string ended the sequence.
  Completion finish(StopReason reason);

 private:
  void emit(const std::string& text, std::span<const Token> tokens);

  std::span<const int32_t> end_tokens_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<StreamDecoder> decoder_;  // only if the text is needed before its end
  StopFinder stops_;
  PieceCallback on_piece_;
  Completion result_;
  bool has_ended_ = false;
  bool is_wanted_ = true;
};

Completion complete(Instance& instance, const Vocabulary& vocabulary,
                    std::span<const int32_t> prompt, const GenerateOptions& options,
                    const PieceCallback& on_piece);

std::string_view name_of(StopReason reason);  // as `generate --json` spells it

// Tokens as the two lists that JSON and Python give.
struct TokenLists {
  std::vector<int32_t> ids;
  std::vector<float> logprobs;
};
TokenLists as_lists(std::span<const Token> tokens);

}  // namespace tinyfuse
