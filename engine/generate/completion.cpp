// Builds a completion from tokens, holding back partial characters and possible stop strings.
#include "engine/generate/completion.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/error.h"

namespace tinyfuse {
namespace {

float temperature_of(const GenerateOptions& options) {
  if (options.temperature != kDefaultTemperature) return options.temperature;
  return options.top_k > 0 || options.top_p < 1 || options.min_p > 0 ? 1 : 0;
}

}  // namespace

Files read_chat_files(const Origins& origins) {
  const std::optional<Location> location = find_tokenizer(origins);
  const TokenizerFiles paths = location ? find_tokenizer_files(*location) : TokenizerFiles();
  Files files;
  for (const char* name : kChatFiles) {
    if (paths.contains(name)) files[name] = read_file(paths.at(name));
  }
  return files;
}

void check_options(const FullOptions& options) {
  const auto require = [](bool holds, const char* name, auto value, const char* range) {
    if (!holds) fail("{} is {}, but must be {}", name, value, range);
  };
  const float temperature = temperature_of(options);
  const float penalty = options.repetition_penalty;
  require(options.max_tokens >= 0, "max_tokens", options.max_tokens, "0 or more");
  require(temperature >= 0 && std::isfinite(temperature), "temperature", temperature,
          "finite, and 0 or more");
  require(options.top_k >= 0, "top_k", options.top_k, "0 or more");
  require(options.top_p > 0 && options.top_p <= 1, "top_p", options.top_p, "above 0 and at most 1");
  require(options.min_p >= 0 && options.min_p <= 1, "min_p", options.min_p, "from 0 to 1");
  require(penalty > 0 && std::isfinite(penalty), "repetition_penalty", penalty,
          "finite, and above 0");
  const Steering& steering = options.steering;
  require(std::abs(steering.frequency_penalty) <= 2, "frequency_penalty",
          steering.frequency_penalty, "from -2 to 2");
  require(std::abs(steering.presence_penalty) <= 2, "presence_penalty", steering.presence_penalty,
          "from -2 to 2");
  require(steering.top_logprobs <= 20, "top_logprobs", steering.top_logprobs, "at most 20");
  for (const auto& [token, bias] : steering.logit_bias)
    require(std::abs(bias) <= 100, "a value of logit_bias", bias, "from -100 to 100");
  const StopFinder checked(options.stop);
}

void check_biased_tokens(const Steering& steering, const LanguageModel& language) {
  for (const auto& bias : steering.logit_bias)
    with_error_context("logit_bias", [&] { check_ids({&bias.first, 1}, language); });
}

std::vector<int32_t> fit_prompt(std::vector<int32_t> ids, const GenerateOptions& options,
                                const Vocabulary& vocabulary, const LanguageModel& language) {
  if (ids.empty())
    return {with_error_context("the prompt is empty",
                               [&] { return start_token(vocabulary.special, language); })};
  const int64_t room = language.capacity - std::min(options.max_tokens, language.capacity / 2);
  if (!options.truncate_left || std::ssize(ids) <= room) return ids;
  // A model that was trained with a BOS token, as Llama was, gives nonsense without it.
  const auto first =
      vocabulary.tokenizer ? vocabulary.tokenizer->first_tokens() : std::span<const int32_t>();
  const bool keeps_first =
      std::ssize(first) < room && std::equal(first.begin(), first.end(), ids.begin());
  const auto start = ids.begin() + (keeps_first ? std::ssize(first) : 0);
  ids.erase(start, start + (std::ssize(ids) - room));
  return ids;
}

Sampling sampling_of(const GenerateOptions& options) {
  return {temperature_of(options),    options.top_p, options.top_k,
          options.repetition_penalty, options.seed,  options.min_p};
}

Generation::Generation(const Vocabulary& vocabulary, const LanguageModel& language,
                       std::vector<int32_t> prompt, const FullOptions& options,
                       PieceCallback on_piece)
    : end_tokens_(vocabulary.special.ends),
      stops_(options.stop),
      on_piece_(std::move(on_piece)),
      ignores_end_(options.ignores_end) {
  result_.prompt_tokens = std::ssize(prompt);
  if (vocabulary.tokenizer) decoder_.emplace(*vocabulary.tokenizer, prompt);
  const int64_t count = std::min(options.max_tokens, language.capacity - result_.prompt_tokens);
  if (count < options.max_tokens) result_.stop_reason = StopReason::context;
  has_ended_ = count == 0;
  request_ = {std::move(prompt), count, sampling_of(options)};
  request_.steering = options.steering;
}

void Generation::emit(const std::string& text, std::span<const Token> tokens) {
  result_.text += text;
  result_.tokens.insert(result_.tokens.end(), tokens.begin(), tokens.end());
  if (on_piece_) is_wanted_ = on_piece_({text, tokens});
}

void Generation::add(const Update& update) {
  if (has_ended_) return;
  has_ended_ = update.has_ended;
  if (update.failure) std::rethrow_exception(update.failure);
  if (!update.error.empty()) throw Error(update.error);
  result_.reused_tokens = update.reused_tokens;
  result_.guessed_tokens += update.guessed;
  result_.kept_guesses += update.was_guessed ? 1 : 0;
  const Token& token = update.tokens.at(0);
  const bool has_text = std::ranges::count(end_tokens_, token.id) == 0;
  const bool is_end = !has_text && !ignores_end_;
  if (!is_end && !update.likeliest.empty()) result_.likeliest.push_back(update.likeliest);
  if (!is_end) emit(decoder_ && has_text ? stops_.push(decoder_->push(token.id)) : "", {&token, 1});
  if (is_end || !is_wanted_)
    result_.stop_reason = is_end ? StopReason::end_token : StopReason::cancelled;
  has_ended_ = has_ended_ || is_end || !is_wanted_ || stops_.has_stopped();
}

FullCompletion Generation::finish() {
  if (decoder_ && is_wanted_) {
    std::string rest = stops_.push(decoder_->finish());
    rest += stops_.finish();
    if (!rest.empty()) emit(rest, {});
  }
  if (stops_.has_stopped()) result_.stop_reason = StopReason::stop_text;
  return std::move(result_);
}

TokenLists as_lists(std::span<const Token> tokens) {
  TokenLists lists;
  for (const Token& token : tokens) {
    lists.ids.push_back(token.id);
    lists.logprobs.push_back(token.logprob);
  }
  return lists;
}

std::string_view name_of(StopReason reason) {
  constexpr std::array<std::string_view, 5> kNames = {"length", "context", "end_token", "stop_text",
                                                      "cancelled"};
  return kNames[static_cast<int>(reason)];
}

}  // namespace tinyfuse
