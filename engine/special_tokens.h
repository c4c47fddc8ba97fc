// The tokens that start and end a model's text.
#pragma once

#include <vector>

#include "engine/source.h"

namespace tinyfuse {

struct SpecialTokens {
  std::vector<int32_t> starts;  // what an empty prompt may stand for, best first
  std::vector<int32_t> ends;
};

// From bos_token_id and eos_token_id in config.json and generation_config.json, each a number or a
// list. A model with no end token there takes the tokenizer's <|endoftext|>.
SpecialTokens find_special_tokens(const Source& source, const Tokenizer& tokenizer);

}  // namespace tinyfuse
