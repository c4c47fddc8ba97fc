// The text around Model::generate: how it starts, and why it stops.
#include "engine/generate.h"

#include <algorithm>

#include "engine/open.h"
#include "support/error.h"

namespace tinyfuse {

Generation generate_text(const Source& source, const Options& options, const std::string& prompt,
                         int64_t count, const Sampling& sampling, const TextCallback& on_text) {
  if (!is_language_model(source.graph())) {
    fail(
        "{}: generate needs a language model: a graph with one integer [batch, tokens] input and "
        "an output named \"logits\". Use `run` for any other graph.",
        source.name);
  }
  const Tokenizer tokenizer = load_tokenizer(source.origins);
  const std::vector<int32_t> ends = end_tokens(source, tokenizer);
  std::vector<int32_t> ids = in_place("the prompt", [&] { return tokenizer.encode(prompt); });
  if (ids.empty()) {
    if (ends.empty())
      fail("the prompt is empty, and the model has no end-of-text token to start from");
    ids = {ends.front()};
  }
  const auto length = static_cast<int64_t>(ids.size());
  const std::unique_ptr<Model> model =
      open_model(source, options, {.run = false, .prompt_tokens = length});
  const LanguageModel& language = model->language_model();
  check_prompt_fits(length, language.capacity);
  if (const int32_t largest = *std::max_element(ids.begin(), ids.end());
      largest >= language.vocabulary) {
    fail(
        "the prompt has the token {}, but the model's vocabulary has {}. Give the model's own "
        "tokenizer with --tokenizer.",
        largest, language.vocabulary);
  }
  if (!language.cache_obstacle.empty()) {
    options.note("there is no KV cache, so each token recomputes all before it: " +
                 language.cache_obstacle);
  }

  Generation result;
  if (!on_text("")) return result;
  StreamDecoder decoder(tokenizer);
  const auto emit = [&](const std::string& text) {
    result.text += text;
    return text.empty() || on_text(text);
  };
  const Stop stop = model->generate(ids, count, sampling, [&](int32_t token) {
    if (std::find(ends.begin(), ends.end(), token) != ends.end()) return false;
    result.tokens.push_back(token);
    return emit(decoder.push(token));
  });
  emit(decoder.finish());
  if (stop == Stop::context) {
    options.note(fmt::format("stopped at the context limit of {} tokens, after {} new ones",
                             language.capacity, result.tokens.size()));
  }
  return result;
}

}  // namespace tinyfuse
