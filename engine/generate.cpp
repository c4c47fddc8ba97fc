// The text around Model::generate: how it starts, and why it stops.
#include "engine/generate.h"

#include <algorithm>

#include "engine/open.h"
#include "engine/room.h"
#include "engine/special_tokens.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

void check_prompt(const std::vector<int32_t>& ids, const Source& source,
                  const LanguageModel& language) {
  const auto length = static_cast<int64_t>(ids.size());
  if (length > language.capacity) {
    fail("the prompt has {} tokens, but the context holds {}. {}", length, language.capacity,
         how_to_fit(source, length).value_or("Shorten the prompt."));
  }
  in_place("the prompt", [&] { check_vocabulary(ids, language); });
}

}  // namespace

Generation generate_text(const Source& source, const Options& options, const std::string& prompt,
                         int64_t count, const Sampling& sampling, const TextCallback& on_text) {
  require_language_model(source, "generate");
  const Tokenizer tokenizer = load_tokenizer(source.origins);
  const SpecialTokens special = find_special_tokens(source, tokenizer);
  std::vector<int32_t> ids = tokenizer.encode(prompt);
  const int64_t length = std::max<int64_t>(std::ssize(ids), 1);
  const Options roomy = with_context_for(options, source, length + count);
  // The prompt is judged before any weight is downloaded.
  const LanguageModel language = limits_of(source, roomy);
  if (ids.empty())
    ids = {in_place("the prompt is empty", [&] { return start_token(special, language); })};
  check_prompt(ids, source, language);

  const auto model = open_model(
      source, roomy, {.run = false, .prompt_tokens = length, .only_one_token = count <= 1});
  if (const std::string& obstacle = model->language_model().cache_obstacle; !obstacle.empty()) {
    options.note("there is no KV cache, so each token recomputes all before it: " + obstacle);
  }

  Generation result;
  if (!on_text("")) return result;
  StreamDecoder decoder(tokenizer);
  const auto emit = [&](const std::string& text) {
    result.text += text;
    return text.empty() || on_text(text);
  };
  const Stop stop = model->generate(ids, count, sampling, [&](int32_t token) {
    if (std::ranges::count(special.ends, token) > 0) return false;
    result.tokens.push_back(token);
    return emit(decoder.push(token));
  });
  emit(decoder.finish());
  if (stop == Stop::context) {
    const std::optional<std::string> way_out = how_to_fit(source, language.capacity + 1);
    options.note(fmt::format("stopped at the context limit of {} tokens, after {} new ones{}",
                             language.capacity, result.tokens.size(),
                             way_out ? ". " + *way_out : ""));
  }
  return result;
}

}  // namespace tinyfuse
