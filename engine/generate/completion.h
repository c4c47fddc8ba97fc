// Fits a prompt to the context, and turns generated tokens into a completion's text.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/generate/shared_scheduler.h"
#include "engine/load/manifest.h"
#include "engine/load/special_tokens.h"
#include "text/stop_finder.h"
#include "tinyfuse/types.h"

namespace tinyfuse {

// A language model's tokenizer and special tokens.
struct Vocabulary {
  std::optional<Tokenizer> tokenizer;
  SpecialTokens special;
  std::string why_no_tokenizer;
  Files chat_files;
};

// Those of kChatFiles that a model's tokenizer has.
Files read_chat_files(const Origins& origins);

// The public options and results, with what only Python offers.
struct FullOptions : GenerateOptions {
  FullOptions(GenerateOptions options = {}) : GenerateOptions(std::move(options)) {}

  Steering steering;
  bool ignores_end = false;  // so that an end token counts as any other, but has no text
};
struct FullCompletion : Completion {
  std::vector<std::vector<Token>> likeliest;  // for each token, if the steering asks for any
};

// Throws an Error that names an option which is out of range.
void check_options(const FullOptions& options);
void check_biased_tokens(const Steering& steering, const LanguageModel& language);

// An empty prompt becomes the model's start token, and a long one loses its start if the options
// allow. Otherwise it may still be longer than the context.
std::vector<int32_t> fit_prompt(std::vector<int32_t> ids, const GenerateOptions& options,
                                const Vocabulary& vocabulary, const LanguageModel& language);

Sampling sampling_of(const GenerateOptions& options);

// Asks a scheduler for a prompt's tokens, and builds its completion from them.
class Generation {
 public:
  // The prompt must fit the context.
  Generation(const Vocabulary& vocabulary, const LanguageModel& language,
             std::vector<int32_t> prompt, const FullOptions& options, PieceCallback on_piece);

  bool has_ended() const { return has_ended_; }  // at once, if there is no token to make
  Request take_request() { return std::move(request_); }
  void allow_guesses() { request_.may_guess = true; }
  // Throws the update's error. If this ends the generation before its request, cancel that.
  void add(const Update& update);
  const FullCompletion& so_far() const { return result_; }
  FullCompletion finish();

 private:
  void emit(const std::string& text, std::span<const Token> tokens);

  std::span<const int32_t> end_tokens_;
  std::optional<StreamDecoder> decoder_;  // if there is a tokenizer
  StopFinder stops_;
  PieceCallback on_piece_;
  Request request_;
  FullCompletion result_;
  bool ignores_end_;
  bool has_ended_ = false;
  bool is_wanted_ = true;
};

std::string_view name_of(StopReason reason);  // as `generate --json` spells it

// Tokens as the two lists that JSON and Python give.
struct TokenLists {
  std::vector<int32_t> ids;
  std::vector<float> logprobs;
};
TokenLists as_lists(std::span<const Token> tokens);

}  // namespace tinyfuse
