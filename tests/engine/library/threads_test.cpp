// Several threads on one model. `make threads` runs this under ThreadSanitizer.
#include <future>
#include <latch>

#include "tests/engine/library/loading.h"

namespace tinyfuse::testing {
namespace {

constexpr int kThreads = 4;

// Each user types a text of their own, and samples in a way of their own.
std::vector<Token> serve(const Model& model, int user, int rounds) {
  Sequence sequence(model);
  const GenerateOptions options{.max_tokens = 6,
                                .temperature = user % 2 == 0 ? 0.0F : 1.0F,
                                .top_k = 20,
                                .seed = static_cast<uint64_t>(user),
                                .repetition_penalty = user < 2 ? 1.0F : 1.5F,
                                .stop = {"never"}};
  const std::string text = std::to_string(user) + " types the text";
  std::vector<Token> results;
  for (int round = 0; round < rounds; ++round) {
    const std::string typed = text.substr(0, 3 + round * (1 + user) % 12);
    const Completion completion = sequence.generate(typed, options);
    results.insert(results.end(), completion.tokens.begin(), completion.tokens.end());
    results.push_back({0, static_cast<float>(model.score("a", typed).logprob)});
  }
  return results;
}

TEST_CASE_FIXTURE(Loading, "four sequences on four threads give what they give alone") {
  const int rounds = is_simulated(require_gpu()) ? 3 : 200;
  succeeds({"compile", "tiny", "-o", "launches", "--dtype", "f32", "--schedule", "launches",
            "--max-batch", "4"});
  for (const Model& model : {load("cpu"), load("cuda"), load("cuda", "launches")}) {
    std::latch start(kThreads);
    std::array<std::future<std::vector<Token>>, kThreads> together;
    for (int user = 0; user < kThreads; ++user) {
      together[user] = std::async(std::launch::async, [&, user] {
        start.arrive_and_wait();
        return serve(model, user, rounds);
      });
    }
    for (const auto& each : together) each.wait();
    for (int user = 0; user < kThreads; ++user)
      check_same({.tokens = together[user].get()}, {.tokens = serve(model, user, rounds)});
  }
}

TEST_CASE_FIXTURE(Loading, "a callback that waits for another sequence holds nobody up") {
  for (const char* device : {"cpu", "cuda"}) {
    const Model model = load(device);
    const Completion expected = Sequence(model).generate("abc", {.max_tokens = 5});
    const auto inner = [&] { return Sequence(model).generate("abc", {.max_tokens = 5}); };
    int calls = 0;
    const Completion outer = Sequence(model).generate("abc", {.max_tokens = 5}, [&](const Piece&) {
      if (++calls == 2) check_same(inner(), expected);
      if (calls == 3) check_same(std::async(std::launch::async, inner).get(), expected);
      return true;
    });
    check_same(outer, expected);
  }
}

}  // namespace
}  // namespace tinyfuse::testing
