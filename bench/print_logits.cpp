// tinyfuse_logits MODEL [OPTIONS]: tinyfuse's side of bench/accuracy.py.
// Each line of stdin is a verb and token ids, and is answered on stdout with raw f32 logits:
//   forward  those of every token, from the graph as it is written
//   append   those of the last token, after adding the tokens to the KV cache
//   start    the same, from an empty cache
#include <cstdio>
#include <iostream>
#include <sstream>

#include "bench/arguments.h"
#include "engine/run/appender.h"
#include "engine/run/open.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

Tensor answer(Instance& model, Appender& text, const std::string& request) {
  std::istringstream words(request);
  std::string verb;
  words >> verb;
  std::vector<int32_t> tokens;
  for (int32_t token = 0; words >> token;) tokens.push_back(token);
  const bool known = verb == "forward" || verb == "append" || verb == "start";
  if (!known || !words.eof()) fail("\"{}\" is not forward, append or start, and then ids", request);

  const Tensor ids = make_ids(tokens, {1, static_cast<int64_t>(tokens.size())});
  if (verb == "forward") return model.run({{model.language_model().input, ids}}).at(step::kLogits);
  if (verb == "start") text.reset();
  return text.append(ids);
}

void run(std::vector<std::string> arguments) {
  const Options options = take_options(arguments);
  if (arguments.size() != 1) fail("usage: tinyfuse_logits MODEL [OPTIONS] < REQUESTS");
  const Source source = resolve_source(arguments[0], options);
  const std::unique_ptr<Instance> model = open_model(source, options);
  Appender text(*model);
  for (std::string request; std::getline(std::cin, request);) {
    const Tensor logits = convert(answer(*model, text, request), DType::f32);
    const size_t written = std::fwrite(logits.data.get(), 1, logits.bytes(), stdout);
    if (written != logits.bytes() || std::fflush(stdout) != 0) fail("cannot write the logits");
  }
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) { return tinyfuse::run_program(argc, argv, tinyfuse::run); }
