// Layers with a sliding window: their memory is bounded by it, and no result shows that.
#include "engine/run/open.h"
#include "tests/device_testing.h"
#include "tests/engine/generate/traffic.h"

namespace tinyfuse::testing {
namespace {

using step::kPageTokens;

// Two layers, of which those from `first_sliding` on have the window.
std::unique_ptr<Instance> windowed(Options options, int window, int first_sliding, int context) {
  options.weights = "random";
  options.max_batch = 3;
  options.max_context = context;
  options.settings = {{"model_type", "qwen2"},
                      {"num_hidden_layers", "2"},
                      {"hidden_size", options.device == DeviceKind::cpu ? "8" : "64"},
                      {"intermediate_size", "16"},
                      {"num_attention_heads", "1"},
                      {"num_key_value_heads", "1"},
                      {"vocab_size", "100"},
                      {"use_sliding_window", "true"},
                      {"sliding_window", std::to_string(window)},
                      {"max_window_layers", std::to_string(first_sliding)}};
  return open_model(resolve_source(TINYFUSE_SOURCE_DIR "/models/llama.json", options), options,
                    {.score = true, .compiles_ahead = false});
}

std::vector<int32_t> long_text(int length) {
  std::vector<int32_t> text(length);
  for (int i = 0; i < length; ++i) text[i] = (i * i + i / 7) % 100;
  return text;
}

// Runs a request, checks it against the graph with no cache, and gives the tokens that it reused.
int64_t check_against_graph(Scheduler& scheduler, Instance& model, Request request, double bound) {
  std::vector<int32_t> text = request.text;
  const int64_t prompt = std::ssize(text);
  static int64_t id = 0;
  scheduler.add(++id, std::move(request));
  std::vector<Token> tokens;
  Update last;
  while (!last.has_ended) {
    scheduler.advance();
    for (const Update& update : scheduler.take_updates()) {
      tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
      last = update;
    }
  }
  scheduler.settle();
  if (last.failure) std::rethrow_exception(last.failure);
  REQUIRE(last.error == "");
  for (const Token& token : tokens) text.push_back(token.id);
  text.pop_back();
  const Tensor logits = model.run({{"ids", make_ids(text, {1, std::ssize(text)})}}).at("logits");
  for (int64_t at = prompt - 1; const Token& token : tokens) {
    const std::span<const float> row(logits.as<float>() + 100 * at++, 100);
    REQUIRE(std::abs(token.logprob - log_probability(row, token.id)) <= bound);
  }
  return last.reused_tokens;
}

TEST_CASE("a text holds only the pages in its window, whatever its length") {
  for (const int window : {1, 64, 65, 66, 100}) {
    CAPTURE(window);
    const std::unique_ptr<Instance> model = windowed({.device = DeviceKind::cpu}, window, 0, 1024);
    const LanguageModel& language = model->language_model();
    REQUIRE(language.window == window);
    const int64_t span = pages_for(window - 1) + 1;
    Scheduler scheduler(*model, span * language.page_bytes);
    check_against_graph(scheduler, *model, {long_text(690), 80}, 1e-4);
    CHECK(scheduler.cache().window_pool().size() == span);
    Scheduler too_small(*model, span * language.page_bytes - 1);
    CHECK(contains(error_of([&] {
                     run_alone(too_small, {long_text(690), 1});
                   }),
                   "of the KV cache for its sliding window"));
  }
}

TEST_CASE("only the layers that see the whole context grow with it") {
  const std::unique_ptr<Instance> model = windowed({.device = DeviceKind::cpu}, 65, 1, 1024);
  const LanguageModel& language = model->language_model();
  REQUIRE(2 * language.window_page_bytes == language.page_bytes);
  Watched watched(*model);
  watched.most_tokens = 128;
  Scheduler scheduler(watched, std::nullopt);
  scheduler.add(1, {long_text(900), 100});
  const KvCache& cache = scheduler.cache();
  const auto held = [](const PagePool& pool) { return pool.size() - pool.available(); };
  for (int made = 0; made < 99; made += static_cast<int>(scheduler.take_updates().size())) {
    scheduler.advance();
    REQUIRE(held(cache.window_pool()) <= 3);
  }
  CHECK(held(cache.pool()) == 16);
  // A window that spares no page gets no pool.
  CHECK(windowed({.device = DeviceKind::cpu}, 150, 1, 256)->language_model().window == 0);
}

TEST_CASE("a prefix is shared, and a sequence cut back, as far as its window is still there") {
  const std::unique_ptr<Instance> model = windowed({.device = DeviceKind::cpu}, 100, 1, 1024);
  Scheduler scheduler(*model, std::nullopt);
  const auto reuse = [&](int length, int64_t sequence) {
    return check_against_graph(scheduler, *model,
                               {.text = long_text(length), .new_tokens = 2, .sequence = sequence},
                               1e-4);
  };
  CHECK(reuse(600, 1) == 0);
  CHECK(reuse(620, 1) == 600);
  CHECK(reuse(570, 1) == 569);
  CHECK(reuse(300, 0) == 4 * kPageTokens);
  CHECK(reuse(200, 1) == 3 * kPageTokens);
}

TEST_CASE("a text whose window has been evicted is read again, and can then be shared again") {
  const std::unique_ptr<Instance> model = windowed({.device = DeviceKind::cpu}, 100, 0, 1024);
  Scheduler scheduler(*model, 4 * model->language_model().page_bytes);
  const auto reuse = [&](int length, int64_t sequence) {
    return check_against_graph(scheduler, *model,
                               {.text = long_text(length), .new_tokens = 2, .sequence = sequence},
                               1e-4);
  };
  CHECK(reuse(600, 1) == 0);
  CHECK(reuse(700, 1) == 600);
  CHECK(reuse(300, 1) == 0);
  CHECK(reuse(310, 0) == 4 * kPageTokens);
}

TEST_CASE("in heavy traffic with windows on the CPU, each text is what it is alone") {
  Traffic(*windowed({.device = DeviceKind::cpu}, 40, 1, 256), 4, 100, 6, 1e-4).run(1000);
  Traffic(*windowed({.device = DeviceKind::cpu}, 70, 0, 256), 5, 100, 6, 1e-4).run(500);
}

TEST_CASE("a window slides only past the guesses that are kept") {
  const Sampling sampling{.temperature = 1, .top_k = 2, .seed = 1};
  check_guessing(*windowed({.device = DeviceKind::cpu}, 40, 1, 256), {long_text(56), 100, sampling},
                 1e-4);
}

TEST_CASE("kernels read no page that a window has left, in any company") {
  const int arrivals = is_simulated(require_gpu()) ? 30 : 4000;
  const std::unique_ptr<Instance> model = windowed({.device = DeviceKind::cuda}, 40, 1, 256);
  Traffic(*model, 3, arrivals / 4, 6, 0).run(arrivals);
  // A lone request takes the persistent kernel, where there is one.
  Scheduler scheduler(*model, 4 * model->language_model().page_bytes);
  check_against_graph(scheduler, *model, {long_text(190), 5}, 2e-2);
}

}  // namespace
}  // namespace tinyfuse::testing
