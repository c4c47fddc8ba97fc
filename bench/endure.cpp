// tinyfuse_endure MODEL TOKENS [OPTIONS]: generates that many tokens, a context at a time, and
// exits 1 unless every repeat of a text gives the same tokens, with the same bits in their
// log-probabilities.
// Texts are greedy and sampled in turn. Run two at once to see that sharing the GPU changes
// nothing.
#include <fmt/ranges.h>

#include <chrono>
#include <iostream>

#include "bench/arguments.h"
#include "engine/model/loaded_model.h"
#include "support/error.h"
#include "support/hash.h"

namespace tinyfuse {
namespace {

// The last log-probability depends on every row of the cache, and so on every step before it.
std::string hash_of_text(LoadedModel& model, GenerateOptions options, int64_t& made) {
  SequenceCache sequence = model.new_sequence();
  options.max_tokens = model.language_model().capacity;
  std::string bytes;
  for (const Token& token : model.generate(sequence, std::vector{0, 1}, options, {}).tokens) {
    bytes += fmt::format("{} {} ", token.id, token.logprob);
    ++made;
  }
  model.forget(sequence, true);
  return hash_hex(bytes);
}

void run(std::vector<std::string> arguments) {
  const Options options = take_options(arguments);
  if (arguments.size() != 2) fail("usage: tinyfuse_endure MODEL TOKENS [OPTIONS]");
  const int64_t wanted = whole_number(arguments[1], 1);
  require_gpu(options, "tinyfuse_endure");
  // With no vocabulary, no token ends a text.
  LoadedModel model(resolve_source(arguments[0], options), options, {.run = false}, Vocabulary());
  const std::vector<GenerateOptions> ways = {{}, {.top_k = 50, .top_p = 0.95F, .seed = 1}};
  std::vector<std::string> hashes;
  int64_t made = 0;
  const auto start = std::chrono::steady_clock::now();
  for (size_t text = 0; made < wanted; ++text) {
    const int64_t before = made;
    const std::string hash = hash_of_text(model, ways[text % ways.size()], made);
    if (made == before) fail("the context has no room for new tokens");
    if (text < ways.size()) hashes.push_back(hash);
    if (hash != hashes[text % ways.size()])
      fail("text {} differs from the first of its kind", text);
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::cout << fmt::format("{} tokens in {:.1f} s. Every repeat had the same hash: {}\n", made,
                           seconds.count(), fmt::join(hashes, ", "));
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) { return tinyfuse::run_program(argc, argv, tinyfuse::run); }
