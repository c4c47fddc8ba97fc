// Chooses a language model's batch and context capacity. A command asks for no more than it
// needs, since tables of positions grow with the context, and programs with the batch.
#include "engine/load/capacity.h"

#include <algorithm>
#include <bit>

#include "engine/load/build.h"
#include "engine/load/special_tokens.h"
#include "passes/lm/language_model.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr int64_t kUsualContext = 4096;
constexpr int64_t kLargestUnaskedContext = 131072;
constexpr int64_t kLargestForwardBatch = 1 << 20;

LanguageModel limits(const Source& source, const CompileOptions& options) {
  return with_error_context(source.name, [&] {
    return describe_language_model(source.graph(), options.max_batch, options.max_context);
  });
}

bool allows(const Source& source, const CompileOptions& options) {
  try {
    limits(source, options);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string how_to_raise(const Source& source, std::string_view option) {
  return fmt::format("{} {}.", source.plan ? "Compile the model with a larger" : "Give a larger",
                     option);
}

}  // namespace

Options with_context_for(Options options, const Source& source, int64_t tokens) {
  if (options.max_context || source.plan || !is_language_model(source.graph())) return options;
  // Kernels depend on the context, so it is rounded up to avoid recompiling.
  const auto wanted = static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::clamp(tokens, kUsualContext, kLargestUnaskedContext)));
  options.max_context =
      allows(source, {.max_context = wanted}) ? wanted : limits(source, {}).capacity;
  return options;
}

Options with_capacity_for(Options options, const Source& source, int64_t batch, int64_t tokens) {
  if (!is_language_model(source.graph())) return options;
  options = with_context_for(std::move(options), source, tokens);
  if (!source.plan) options.max_batch = std::max(options.max_batch.value_or(1), batch);
  const LanguageModel room = limits_of(source, options);
  if (batch > room.max_batch && allows(source, {.max_batch = batch})) {
    fail("{}: the batch has {} rows, but the plan holds {}. {}", source.name, batch, room.max_batch,
         how_to_raise(source, phrase("[[max_batch]]")));
  }
  if (const auto way_out = how_to_fit(source, tokens); way_out && tokens > room.capacity) {
    fail("{}: a row has {} tokens, but the context holds {}. {}", source.name, tokens,
         room.capacity, *way_out);
  }
  return options;
}

Options with_capacity_for(Options options, const Source& source, const Bindings& sizes) {
  const auto size = [&](const char* name) { return sizes.contains(name) ? sizes.at(name) : 1; };
  return with_capacity_for(std::move(options), source, size(step::kBatch), size(step::kTokens));
}

Options with_batch_up_to(Options options, const Source& source, int64_t batch) {
  if (options.max_batch || source.plan) return options;
  // Kernels depend on the batch bound, so it is rounded up to avoid recompiling.
  auto rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(batch));
  while (rows > 1 && !allows(source, {.max_batch = rows})) rows /= 2;
  options.max_batch = rows;
  return options;
}

Options with_open_limits(Options options, const Source& source, int64_t batch) {
  if (!is_language_model(source.graph())) return options;
  if (!options.max_batch) options.forward_batch = kLargestForwardBatch;
  return with_batch_up_to(with_context_for(std::move(options), source, INT64_MAX), source, batch);
}

int64_t usual_batch(const Source& source, const Options& options, int64_t prompts, bool on_gpu) {
  // Up to this batch size a step costs little more than one row's, and each size needs new kernels.
  constexpr int64_t kFewestRows = 8;
  // BLAS repacks a weight for each product of several rows, so a CPU gains only from a dozen or so.
  constexpr int64_t kRowsOnCpu = 16;
  if (source.plan) return source.plan->options.max_batch;
  const int64_t rows = std::clamp(prompts, kFewestRows, on_gpu ? kLargestUsualBatch : kRowsOnCpu);
  return options.max_batch.value_or(std::bit_ceil<uint64_t>(rows));
}

std::string one_row_note() {
  return phrase("the plan takes one row at a time. One with a larger [[max_batch]] is faster.");
}

LanguageModel limits_of(const Source& source, const Options& options) {
  return limits(source, compile_options(source, options, std::nullopt));
}

std::optional<std::string> how_to_fit(const Source& source, int64_t tokens) {
  if (!allows(source, {.max_context = tokens})) return std::nullopt;
  return how_to_raise(source, phrase("[[max_context]]"));
}

void require_fit(std::span<const int32_t> prompt, const LanguageModel& limits,
                 const Source& source) {
  const int64_t length = std::ssize(prompt);
  if (length > limits.capacity) {
    fail("the prompt has {} tokens, but the context holds {}. {} Or give [[truncate=left]].",
         length, limits.capacity, how_to_fit(source, length).value_or("Shorten the prompt."));
  }
  with_error_context("the prompt", [&] { check_vocabulary(prompt, limits); });
}

}  // namespace tinyfuse
