// Sets a language model's capacity, in rows and tokens. Other graphs are left alone.
#pragma once

#include <span>
#include <string>

#include "engine/load/source.h"

namespace tinyfuse {

// More rows amortise the weight reads, but each adds KV cache traffic.
inline constexpr int64_t kLargestUsualBatch = 512;

// Unless --max-context is given, picks a modest context that holds `tokens` if the model can.
Options with_context_for(Options options, const Source& source, int64_t tokens);

// Also raises --max-batch, for a call of these sizes. Throws an Error if it is a plan or
// --max-context, and not the model, that limits the capacity.
Options with_capacity_for(Options options, const Source& source, int64_t batch, int64_t tokens = 1);
// The same, for the step::kBatch and step::kTokens of `sizes`.
Options with_capacity_for(Options options, const Source& source, const Bindings& sizes);

// Unless --max-batch is given, raises it towards `batch` as far as the model allows.
Options with_batch_up_to(Options options, const Source& source, int64_t batch);

// For a model that must take whatever comes: the longest context, steps of up to `batch` rows, and
// any batch in a forward call. The user's limits stay.
Options with_open_limits(Options options, const Source& source, int64_t batch);

// How many of so many prompts to run at once, unless the user says. `options` are the user's.
int64_t usual_batch(const Source& source, const Options& options, int64_t prompts, bool on_gpu);

std::string one_row_note();  // for a plan whose batch is 1

// The limits that a language model has under these options.
LanguageModel limits_of(const Source& source, const Options& options);

// A sentence on how to get a context of `tokens`, or nothing if the model cannot have one.
std::optional<std::string> how_to_fit(const Source& source, int64_t tokens);

// Throws an Error, with the way out, for a prompt that is too long or has a token the model lacks.
void require_fit(std::span<const int32_t> prompt, const LanguageModel& limits,
                 const Source& source);

}  // namespace tinyfuse
