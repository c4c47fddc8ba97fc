// Hashes what decides a completion, so that --resume keeps to one model and its settings.
#pragma once

#include "cli/commands/prompts_file.h"
#include "engine/generate/completion.h"
#include "engine/load/source.h"

namespace tinyfuse {

// Of the graph, the weights, the tokenizer, the special tokens and the precision that the model
// runs in. It goes by contents and not by paths, so it reads every weight.
uint64_t hash_model(const Source& source, const Options& options, const Vocabulary& vocabulary);

// Of a prompt's id and of those settings that bear on its result, in a context of `capacity`.
uint32_t hash_settings(const Prompt& prompt, const Tokenizer& tokenizer, int64_t capacity);

}  // namespace tinyfuse
