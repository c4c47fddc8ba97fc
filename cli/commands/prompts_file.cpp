// Parses a file of prompts. A bad line becomes a failed prompt, so later lines keep their indices.
#include "cli/commands/prompts_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/commands/json_lines.h"
#include "engine/generate/completion.h"
#include "support/error.h"
#include "support/hash.h"

namespace tinyfuse {
namespace {

constexpr size_t kMostIgnoredKeys = 10;
constexpr std::array<std::string_view, 11> kKeys = {
    "prompt", "id",   "max_tokens",         "temperature", "top_k",   "top_p",
    "min_p",  "seed", "repetition_penalty", "stop",        "truncate"};

// A table with gaps in a column of whole numbers saves them as 16.0.
template <class Whole>
void read_whole(const Json& object, const char* key, uint64_t most, Whole& to) {
  const Json* value = value_at(object, key);
  if (value == nullptr) return;
  const double real = value->number().value_or(-1);
  std::optional<uint64_t> whole;
  if (real >= 0 && real < kLeastInexact && real == std::floor(real)) whole = real;
  if (const auto* integer = value->get_if<int64_t>(); integer && *integer >= 0) whole = *integer;
  if (const auto* integer = value->get_if<uint64_t>()) whole = *integer;
  if (!whole || *whole > most)
    fail("\"{}\" is {}, but must be a whole number from 0 to {}.", key, describe_value(*value),
         most);
  to = static_cast<Whole>(*whole);
}

void read_real(const Json& object, const char* key, float& to) {
  const Json* value = value_at(object, key);
  if (value == nullptr) return;
  const std::optional<double> real = value->number();
  if (!real) fail("\"{}\" is {}, but must be a number.", key, describe_value(*value));
  to = static_cast<float>(*real);
}

std::vector<std::string> stops_in(const Json& value) {
  try {
    return value.names("it");
  } catch (const Error&) {
    fail("\"stop\" must be a string, or an array of strings.");
  }
}

void read_settings(const Json& object, bool has_temperature, GenerateOptions& options) {
  read_whole(object, "max_tokens", INT32_MAX, options.max_tokens);
  read_whole(object, "top_k", INT32_MAX, options.top_k);
  read_whole(object, "seed", UINT64_MAX, options.seed);
  read_real(object, "top_p", options.top_p);
  read_real(object, "min_p", options.min_p);
  if (!has_temperature && (options.top_k > 0 || options.top_p < 1 || options.min_p > 0))
    options.temperature = 1;
  read_real(object, "temperature", options.temperature);
  read_real(object, "repetition_penalty", options.repetition_penalty);
  if (const Json* stop = value_at(object, "stop")) options.stop = stops_in(*stop);
  if (const Json* side = value_at(object, "truncate")) {
    if (to_line(*side) != R"("left")")
      fail("\"truncate\" is {}, but must be \"left\".", describe_value(*side));
    options.truncate_left = true;
  }
  check_options(options);
}

}  // namespace

bool Prompt::surely_fits(int64_t capacity) const {
  constexpr int64_t kMostAddedTokens = 16;
  return std::ssize(text) + kMostAddedTokens + options.max_tokens <= capacity;
}

PromptsFile::PromptsFile(const Path& path, PromptDefaults defaults)
    : lines_(path), defaults_(std::move(defaults)) {}

void PromptsFile::rewind() {
  lines_.rewind();
  count_ = 0;
}

void PromptsFile::check_unchanged() const {
  if (!lines_.has_changed()) return;
  fail(
      "{}: the file was changed during the run, so some of its prompts may have no result. Run "
      "again, with --resume to keep the results that still hold.",
      name());
}

std::optional<Prompt> PromptsFile::next() {
  std::optional<Line> line = lines_.next();
  if (!line) return std::nullopt;
  Prompt prompt{{count_++}, line->number, "", defaults_.options};
  prompt.options.seed = seed_at(defaults_.options.seed, prompt.label.index);
  prompt.has_seed = defaults_.has_seed;
  try {
    Json object;
    prompt.text = lines_.read(std::move(*line), "prompt", object);
    if (lines_.is_json()) read_json(object, prompt);
    prompt.label.prompt_hash = static_cast<uint32_t>(hash_of(prompt.text));
  } catch (const Error& error) {
    prompt.fault = error.what();
  }
  return prompt;
}

std::vector<std::string> PromptsFile::notes() const {
  std::vector<std::string> notes;
  if (!ignored_keys_.empty()) {
    notes.push_back(fmt::format("{}: ignoring {}. `tinyfuse generate --help` lists the keys.",
                                name(), fmt::join(ignored_keys_, ", ")));
  }
  if (const std::optional<std::string> note = lines_.note()) notes.push_back(*note);
  return notes;
}

void PromptsFile::read_json(const Json& object, Prompt& prompt) {
  prompt.label.id = id_of(object);
  read_settings(object, defaults_.has_temperature, prompt.options);
  if (value_at(object, "seed")) prompt.has_seed = true;
  for (const auto& member : object.object("a line")) {
    if (std::ranges::count(kKeys, member.key) == 0 && ignored_keys_.size() < kMostIgnoredKeys)
      ignored_keys_.insert(describe_value({member.key}));
  }
}

}  // namespace tinyfuse
