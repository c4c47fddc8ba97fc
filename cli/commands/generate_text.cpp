// Continues one prompt. It is checked before any weight is downloaded, and only its kernels
// compile.
#include "cli/commands/generate_text.h"

#include <algorithm>

#include "engine/load/capacity.h"
#include "engine/model/loaded_model.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// Checking guesses takes the programs for a batch, whose loading a shorter text would not repay.
constexpr int64_t kTokensWorthGuessing = 256;

bool has_chat_template(const Origins& origins) {
  return std::ranges::any_of(read_chat_files(origins), [](const auto& file) {
    return file.first == kChatFiles[0] ||
           file.second.find("\"chat_template\"") != std::string::npos;
  });
}

}  // namespace

Completion generate_text(const Source& source, const Options& options, const std::string& prompt,
                         const GenerateOptions& generating, const PieceCallback& on_piece) {
  require_language_model(source, "generate");
  check_options(generating);
  const Tokenizer tokenizer = load_tokenizer(source.origins);
  const Vocabulary vocabulary{tokenizer, find_special_tokens(source, tokenizer)};
  const std::vector<int32_t> whole = tokenizer.encode(prompt);
  Options larger = with_context_for(
      options, source, std::max<int64_t>(std::ssize(whole), 1) + generating.max_tokens);
  if (options.speculates && generating.max_tokens >= kTokensWorthGuessing)
    larger = with_batch_up_to(std::move(larger), source, kGuessingBatch);
  const LanguageModel language = limits_of(source, larger);
  const std::vector<int32_t> ids = fit_prompt(whole, generating, vocabulary, language);
  const int64_t length = std::ssize(ids);
  require_fit(ids, language, source);
  if (ids.size() < whole.size()) {
    options.note(fmt::format("the model sees {} of the prompt's {} tokens", length, whole.size()));
  }

  LoadedModel model(source, larger,
                    {.run = false,
                     .prompt_tokens = length,
                     .only_one_token = generating.max_tokens <= 1,
                     .guesses = options.speculates},
                    vocabulary);
  if (!on_piece({})) return {.stop_reason = StopReason::cancelled, .prompt_tokens = length};
  Completion result = model.generate(ids, generating, on_piece);
  if (result.stop_reason == StopReason::context) {
    const std::optional<std::string> way_out = how_to_fit(source, language.capacity + 1);
    options.note(fmt::format("stopped at the context limit of {} tokens, after {} new ones{}",
                             language.capacity, result.tokens.size(),
                             way_out ? ". " + *way_out : ""));
  }
  if (result.stop_reason == StopReason::end_token && result.tokens.empty() &&
      has_chat_template(source.origins)) {
    options.note(fmt::format(
        "the model ended at once. It is made for conversations, so try `tinyfuse chat {}`.",
        source.name));
  }
  return result;
}

}  // namespace tinyfuse
