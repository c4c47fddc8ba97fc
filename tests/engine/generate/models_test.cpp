// Heavy traffic through real models: the CPU's graphs, and the generated kernels.
#include "engine/run/open.h"
#include "tests/device_testing.h"
#include "tests/engine/generate/traffic.h"

namespace tinyfuse::testing {
namespace {

// Its unscaled scores are large enough for a later tile of keys to move a softmax's origin.
std::unique_ptr<Instance> small_gpt2(Options options, int width) {
  options.weights = "random";
  options.max_batch = options.max_batch.value_or(3);
  options.settings = {{"n_layer", "2"},       {"n_embd", std::to_string(width)},
                      {"n_head", "1"},        {"vocab_size", "100"},
                      {"n_positions", "256"}, {"scale_attn_weights", "false"}};
  return open_model(resolve_source(TINYFUSE_SOURCE_DIR "/models/gpt2.json", options), options,
                    {.run = false, .score = true, .compiles_ahead = false});
}

TEST_CASE("in heavy traffic on the CPU, each text is what it is alone") {
  Traffic(*small_gpt2({.device = DeviceKind::cpu}, 8), 2, 150, 6, 1e-4).run(2000);
}

TEST_CASE("in heavy traffic on kernels, a list's texts have the bits that they have alone") {
  const int arrivals = is_simulated(require_gpu()) ? 60 : 4000;
  Traffic(*small_gpt2({.device = DeviceKind::cuda}, 64), 3, arrivals / 4, 6, 0).run(arrivals);
}

TEST_CASE("in light traffic, where requests guess, each text is what it is alone") {
  const std::unique_ptr<Instance> model =
      small_gpt2({.device = DeviceKind::cpu, .max_batch = 8}, 8);
  Traffic traffic(*model, 6, 60, 20, 1e-4);
  traffic.run(200, 3);
  CHECK(traffic.guessed() > 100);
}

TEST_CASE("guesses change no token, however it is sampled, up to the context's end") {
  const std::unique_ptr<Instance> model =
      small_gpt2({.device = DeviceKind::cpu, .max_batch = 8}, 8);
  std::vector<int32_t> prompt(156);
  for (int i = 0; i < 156; ++i) prompt[i] = i * i % 97;
  for (const Sampling& sampling :
       {Sampling{.temperature = 1, .top_k = 2, .seed = 1},
        Sampling{.temperature = 1, .top_p = 0.05F, .seed = 2, .min_p = 0.5F},
        Sampling{.repetition_penalty = 1.02F}})
    check_guessing(*model, {prompt, 50, sampling}, 1e-4);
}

TEST_CASE("a NaN after a wrong guess fails nothing, and its page is written anew") {
  const std::unique_ptr<Instance> model =
      small_gpt2({.device = DeviceKind::cpu, .max_batch = 8}, 8);
  std::vector<int32_t> prompt(100);
  std::iota(prompt.begin(), prompt.end(), 0);
  const Sampling sampling{.temperature = 100};
  const std::vector<int32_t> expected = ids_of(generate(*model, prompt, 12, sampling));
  Watched watched(*model);
  watched.nan_row = 7;
  Scheduler scheduler(watched, std::nullopt);
  Request request{prompt, 12, sampling};
  request.may_guess = true;
  CHECK(ids_of(run_alone(scheduler, request)) == expected);
  CHECK(watched.went_back > 0);
}

TEST_CASE("guesses change no token on kernels") {
  if (require_gpu().capability < 80) return;
  const std::unique_ptr<Instance> model = small_gpt2({.device = DeviceKind::cuda}, 64);
  // At this temperature tokens depend little on the prompt, which can so be made to hold some.
  const Sampling sampling{.temperature = 100, .repetition_penalty = 100, .seed = 1};
  std::vector<int32_t> prompt = ids_of(generate(*model, std::vector(8, 1), 5, sampling));
  prompt.resize(8, 1);
  check_guessing(*model, {prompt, 7, sampling}, 2e-2);
}

TEST_CASE("a steered request decodes by itself, and the others' steps still repeat") {
  require_gpu();
  const std::unique_ptr<Instance> model = small_gpt2({.device = DeviceKind::cuda}, 64);
  Watched watched(*model);
  Scheduler scheduler(watched, std::nullopt);
  const auto next_in_turn = [](std::span<const int32_t> generated) {
    if (generated.size() == 3) fail("no token may follow");
    return std::vector<uint8_t>{0, static_cast<uint8_t>(1 << generated.size())};
  };
  scheduler.add(1, {.text = {1, 2}, .new_tokens = 12});
  scheduler.add(2, {.text = {3, 4}, .new_tokens = 12, .steering = {.allowed = next_in_turn}});
  std::map<int64_t, std::vector<int32_t>> made;
  std::map<int64_t, std::string> errors;
  while (errors.size() < 2) {
    scheduler.advance();
    for (const Update& update : scheduler.take_updates()) {
      for (const Token& token : update.tokens) made[update.request].push_back(token.id);
      if (update.has_ended) errors[update.request] = update.error;
    }
  }
  scheduler.settle();
  CHECK(made[1].size() == 12);
  CHECK(made[2] == std::vector{8, 9, 10});
  CHECK(errors == std::map<int64_t, std::string>{{1, ""}, {2, "no token may follow"}});
  std::vector<int64_t> repeats;
  for (const Watched::Seen& step : watched.steps) repeats.push_back(step.repeats);
  CHECK(repeats == std::vector<int64_t>{1, 8, 1, 3, 1, 1});
}

TEST_CASE("the queries that follow a text in a packed step change no bit of it") {
  require_gpu();
  const std::unique_ptr<Instance> model = small_gpt2({.device = DeviceKind::cuda}, 64);
  const auto first_of = [&](const std::vector<std::vector<int32_t>>& texts) {
    Scheduler scheduler(*model, std::nullopt);
    for (int64_t id = 0; const std::vector<int32_t>& text : texts)
      scheduler.add(++id, {.text = text, .scored = 8});
    scheduler.advance();
    scheduler.settle();
    return scheduler.take_updates().at(0).tokens;
  };
  for (int variant = 0; variant < 6; ++variant) {
    std::vector<int32_t> text(245);
    std::vector<int32_t> next(20);
    for (int i = 0; i < 245; ++i) text[i] = (variant + i * i + i / 3) % 100;
    for (int i = 0; i < 20; ++i) next[i] = (50 + variant * i * 7) % 100;
    CHECK(first_of({text, next}) == first_of({text}));
  }
}

}  // namespace
}  // namespace tinyfuse::testing
