// Replicas and their queue. It is here so that `make threads` runs it under ThreadSanitizer.
#include "engine/generate/replica_pool.h"
#include "engine/generate/scheduler.h"
#include "tests/engine/library/loading.h"

namespace tinyfuse::testing {
namespace {

using Results = std::map<int64_t, std::vector<Token>>;

// It repeats a text's last token, and keeps count of its rows.
struct Echo final : Instance {
  Echo() : Instance({}, {}, LanguageModel{"ids", 100, 600, 64}) {}

  std::unique_ptr<Instance> another() const override { return std::make_unique<Echo>(); }
  int64_t tokens_in_a_batch() const override { return 1; }
  Tensors forward(Role, const Tensors&, const Bindings&) override { return {}; }
  Tensor step(const Tensor&, int64_t) override { return {}; }

  std::vector<Token> advance_rows(std::span<const BatchRow> rows, int64_t steps) override {
    rounds.emplace_back(rows.size(), steps);
    std::vector<Token> tokens;
    for (const BatchRow& row : rows) {
      if (row.text.back() == 99) fail("the card fell out");
      tokens.insert(tokens.end(), steps, {row.text.back()});
    }
    return tokens;
  }

  std::vector<std::pair<int64_t, int64_t>> rounds;
};

Source gpt2(const Options& options) {
  return resolve_source(TINYFUSE_SOURCE_DIR "/models/gpt2.json", options);
}

Options small(DeviceKind device) {
  return {.weights = "random",
          .device = device,
          .settings = {{"n_layer", "2"},
                       {"n_embd", "64"},
                       {"n_head", "1"},
                       {"vocab_size", "100"},
                       {"n_positions", "160"}}};
}

Results results_of(
    ReplicaPool& replica_pool, std::vector<Job> jobs, const std::function<void()>& watch = [] {}) {
  Results results;
  replica_pool.run(
      {}, [&](size_t) { return std::exchange(jobs, {}); },
      [&](std::span<FinishedJob> finished) {
        for (const FinishedJob& job : finished)
          CHECK(results.emplace(job.label.index, job.completion.tokens).second);
        if (!results.empty()) watch();
        return true;
      });
  return results;
}

TEST_CASE("the batch stays full, and few of its steps go to texts that have ended") {
  std::vector<Job> jobs;
  int64_t wanted = 0;
  for (int i = 0; i < 2000; ++i) {
    jobs.push_back({{i}, Ints(8 + i * 37 % 300, i % 99), {.max_tokens = 16 + i * 101 % 241}});
    wanted += jobs.back().options.max_tokens;
  }
  JobQueue queue(1);
  queue.add(jobs);
  queue.add({});
  Echo model;
  run_batch(model, 64, {}, queue);
  const std::vector<FinishedJob> finished = queue.await_news(0).finished;
  CHECK(finished.size() == jobs.size());
  for (const FinishedJob& each : finished) {
    const Job& job = jobs[each.label.index];
    REQUIRE(each.completion.tokens == std::vector<Token>(job.options.max_tokens, {job.prompt[0]}));
  }
  // Rows only become fewer once the queue is empty.
  CHECK(model.rounds.front().first == 64);
  CHECK(std::ranges::is_sorted(model.rounds, std::greater(), &std::pair<int64_t, int64_t>::first));
  int64_t made = 0;
  for (const auto& [rows, steps] : model.rounds) made += rows * steps;
  CHECK(made <= wanted * 103 / 100);
}

TEST_CASE("a replica's failure comes after all that was finished") {
  const Options options = small(DeviceKind::cpu);
  const Source source = gpt2(options);
  BatchSetup setup = set_up_batch(source, options, {.batch = 1});
  setup.limits.capacity = 600;
  const Echo model;
  ReplicaPool replica_pool(source, setup, &model);
  std::vector<Job> jobs = {{{0}, {1}}, {{1}, {2}}, {{2}, {99}}, {{3}, {4}}};
  size_t finished = 0;
  const auto count = [&](std::span<FinishedJob> some) {
    finished += some.size();
    return true;
  };
  CHECK(error_of([&] {
          replica_pool.run(
              {}, [&](size_t) { return std::exchange(jobs, {}); }, count);
        }) == "the card fell out");
  CHECK(finished == 2);
  CHECK(error_of([&] {
          replica_pool.run(
              {}, [](size_t) -> std::vector<Job> { fail("unread"); }, count);
        }) == "unread");
  CHECK(results_of(replica_pool, {{{0}, {1}}}).size() == 1);
}

TEST_CASE("in 16 bits a text gets the same bits whatever its slot, neighbours and replica") {
  const Gpu gpu = require_gpu();
  std::vector<Job> jobs;
  for (const int length : {1, 2, 9, 17, 30, 63, 65, 66, 127, 130, 157, 5, 12}) {
    Job& job = jobs.emplace_back(Job{{length}, Ints(length), {.max_tokens = 2 + length % 3}});
    for (int i = 0; i < length; ++i) job.prompt[i] = (length + i * i) % 100;
    job.options.temperature = length % 2 == 0 ? 0.0F : 1.0F;
    job.options.repetition_penalty = length % 3 == 0 ? 1.5F : 1.0F;
  }
  for (const int64_t batch : {4, 12}) {
    Options options = small(DeviceKind::cuda);
    const Source source = gpt2(options);
    ReplicaPool one(source, set_up_batch(source, options, {.batch = batch}));
    const Device device(gpu);
    const size_t free = device.free_bytes();
    // Only a persistent kernel's small table of stages is allocated later.
    const Results together = results_of(one, jobs, [&] {
      if (is_simulated(gpu)) CHECK(free - device.free_bytes() < 4096);
    });
    for (const size_t i : {0, 3, 6})
      CHECK(results_of(one, {jobs[i]}).at(jobs[i].label.index) == together.at(jobs[i].label.index));
    options.replicas = {0, 0};
    ReplicaPool two(source, set_up_batch(source, options, {.batch = batch}));
    CHECK(results_of(two, jobs) == together);
  }
}

// Unscaled scores are large enough for a second tile of keys to move a softmax's origin.
TEST_CASE("the padding that a longer neighbour brings changes no bit") {
  require_gpu();
  Options options = small(DeviceKind::cuda);
  options.settings["scale_attn_weights"] = "false";
  options.settings["scale_attn_by_inverse_layer_idx"] = "true";
  options.settings["n_layer"] = "4";
  options.settings["n_positions"] = "256";
  const Source source = gpt2(options);
  ReplicaPool replica_pool(source, set_up_batch(source, options, {.batch = 32}));
  for (int variant = 0; variant < 10; ++variant) {
    Job job{{0}, Ints(246), {.max_tokens = 1}};
    for (int i = 0; i < 246; ++i) job.prompt[i] = (variant + i * i + i / 3) % 100;
    const Job longer{{1}, Ints(255), {.max_tokens = 1}};
    CHECK(results_of(replica_pool, {job, longer}).at(0) == results_of(replica_pool, {job}).at(0));
  }
}

}  // namespace
}  // namespace tinyfuse::testing
