// Continuing a text: tokenizing, loading the model, and decoding its tokens as they come.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/source.h"
#include "ir/sampling.h"

namespace tinyfuse {

struct Generation {
  std::string text;             // the continuation
  std::vector<int32_t> tokens;  // its tokens, without the end-of-text that may have ended it
};

// Receives whole UTF-8 characters, and says whether to go on. Its first call, with no text, means
// that the model has loaded and accepts the prompt.
using TextCallback = std::function<bool(const std::string& text)>;

Generation generate_text(const Source& source, const Options& options, const std::string& prompt,
                         int64_t count, const Sampling& sampling, const TextCallback& on_text);

}  // namespace tinyfuse
