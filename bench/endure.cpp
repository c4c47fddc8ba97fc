// tinyfuse_endure MODEL TOKENS [OPTIONS]: generates that many tokens, a context at a time, and
// exits 1 unless every repeat of a text gives the same tokens and the same bits in its last logits.
// Texts are greedy and sampled in turn. Run two at once to see that sharing the GPU changes
// nothing.
#include <fmt/ranges.h>

#include <chrono>
#include <iostream>

#include "bench/arguments.h"
#include "engine/run/open.h"
#include "support/error.h"
#include "support/hash.h"

namespace tinyfuse {
namespace {

// The last logits depend on every row of the cache, and so on every step before them.
std::string hash_of_text(GpuInstance& model, const Sampling& sampling, int64_t& made) {
  std::string bytes;
  model.reset();
  model.generate(std::vector{0, 1}, model.language_model().capacity, sampling,
                 [&](const Token& token) {
                   bytes += fmt::format("{} {} ", token.id, token.logprob);
                   ++made;
                   return true;
                 });
  const Tensor logits = model.last_logits(1);
  return hash_hex(bytes.append(logits.as<char>(), logits.bytes()));
}

void run(std::vector<std::string> arguments) {
  const Options options = take_options(arguments);
  if (arguments.size() != 2) fail("usage: tinyfuse_endure MODEL TOKENS [OPTIONS]");
  const int64_t wanted = whole_number(arguments[1], 1);
  const auto model = open_gpu_model(resolve_source(arguments[0], options), options, {.run = false});
  const std::vector<Sampling> ways = {{},
                                      {.temperature = 1, .top_p = 0.95F, .top_k = 50, .seed = 1}};
  std::vector<std::string> hashes;
  int64_t made = 0;
  const auto start = std::chrono::steady_clock::now();
  for (size_t text = 0; made < wanted; ++text) {
    const int64_t before = made;
    const std::string hash = hash_of_text(*model, ways[text % ways.size()], made);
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
