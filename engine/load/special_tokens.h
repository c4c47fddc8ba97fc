// Finds the tokens that start and end a sequence, and checks tokens against the vocabulary.
#pragma once

#include <span>
#include <vector>

#include "engine/load/source.h"

namespace tinyfuse {

struct SpecialTokens {
  std::vector<int32_t> starts;  // what an empty prompt may stand for, best first
  std::vector<int32_t> ends;
};

// From bos_token_id and eos_token_id, each a number or a list, in generation_config.json or else in
// config.json. A model with no end token there takes the tokenizer's <|endoftext|>.
SpecialTokens find_special_tokens(const Source& source, const std::optional<Tokenizer>& tokenizer);

std::optional<Path> find_generation_config(const Source& source);

// The token that stands for an empty prompt. Throws an Error if the model has none.
int32_t start_token(const SpecialTokens& special, const LanguageModel& language);

// Throws an Error if the tokenizer gave a token that the model lacks.
void check_vocabulary(std::span<const int32_t> tokens, const LanguageModel& language);

}  // namespace tinyfuse
