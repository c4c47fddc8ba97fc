// From a prompt's tokens to a completion: how its text starts, is decoded and stops.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/instance.h"
#include "engine/special_tokens.h"
#include "tinyfuse/types.h"

namespace tinyfuse {

// What a language model's tokens mean.
struct Vocabulary {
  std::optional<Tokenizer> tokenizer;
  SpecialTokens special;
};

// Throws an Error that names an option which is out of range.
void check_options(const GenerateOptions& options);

// An empty prompt becomes the model's start token, and a long one loses its start if the options
// allow. Otherwise it may still be longer than the context.
std::vector<int32_t> fit_prompt(std::vector<int32_t> ids, const GenerateOptions& options,
                                const Vocabulary& vocabulary, const LanguageModel& language);

Completion complete(Instance& instance, const Vocabulary& vocabulary,
                    std::span<const int32_t> prompt, const GenerateOptions& options,
                    const PieceCallback& on_piece);

std::string_view name_of(StopReason reason);  // as `generate --json` spells it

}  // namespace tinyfuse
