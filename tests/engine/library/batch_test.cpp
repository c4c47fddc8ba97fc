// Lists, their replicas and their queue. It is here so that `make threads` runs it under
// ThreadSanitizer.
#include <future>

#include "engine/model/loaded_model.h"
#include "tests/engine/library/loading.h"

namespace tinyfuse::testing {
namespace {

using Results = std::map<int64_t, std::vector<Token>>;

// It repeats a text's last token.
struct Echo final : Instance {
  Echo() : Instance({}, {}, LanguageModel{"ids", 100, 600, 64, "it needs none"}) {}

  std::unique_ptr<Instance> another() const override { return std::make_unique<Echo>(); }
  int64_t tokens_in_a_step() const override { return 1; }
  int64_t spare_bytes() const override { return 1 << 20; }
  void grow_cache(const PoolPages&) override {}
  void clear_page(int32_t, bool) override {}
  Tensors forward(Role, const Tensors&, const Bindings&) override { return {}; }

  Tensors compute(const Step& step) override {
    const Tensor logits = Tensor::zeros(DType::f32, {std::ssize(step.rows), 100});
    for (int64_t i = 0; const StepRow& row : step.rows) {
      if (row.text.back() == 99) fail("the card fell out");
      logits.set(100 * i++ + row.text.back(), 1.0);
    }
    return {{step::kLogits, logits}};
  }
};

JobSource source_of(std::vector<Job>& jobs) {
  return [&](size_t) { return std::exchange(jobs, {}); };
}

std::unique_ptr<LoadedModel> small_gpt2(Options options) {
  options.weights = "random";
  options.device = DeviceKind::cuda;
  options.max_batch = 12;
  options.settings = {{"n_layer", "2"},
                      {"n_embd", "64"},
                      {"n_head", "1"},
                      {"vocab_size", "100"},
                      {"n_positions", "160"}};
  return std::make_unique<LoadedModel>(
      resolve_source(TINYFUSE_SOURCE_DIR "/models/gpt2.json", options), options,
      Workload{.run = false, .compiles_ahead = false}, Vocabulary());
}

Results results_of(LoadedModel& model, int64_t batch, std::vector<Job> jobs) {
  Results results;
  model.run_jobs(batch, source_of(jobs), [&](std::span<FinishedJob> finished) {
    for (const FinishedJob& job : finished) results[job.label.index] = job.completion.tokens;
    return true;
  });
  return results;
}

TEST_CASE("a replica's failure comes after all that was finished") {
  SharedScheduler scheduler(std::make_unique<Echo>(), std::nullopt);
  const std::array replicas = {&scheduler};
  std::vector<Job> jobs = {{{0}, {1}}, {{1}, {2}}, {{2}, {99}}, {{3}, {4}}};
  size_t finished = 0;
  const auto run = [&](const JobSource& source) {
    run_jobs(replicas, 1, {}, source, [&](std::span<FinishedJob> some) {
      finished += some.size();
      return true;
    });
  };
  CHECK(error_of([&] { run(source_of(jobs)); }) == "the card fell out");
  CHECK(finished == 2);
  CHECK(error_of([&] { run([](size_t) -> std::vector<Job> { fail("unread"); }); }) == "unread");
  jobs = {{{0}, {1}}};
  run(source_of(jobs));
  CHECK(finished == 3);
}

TEST_CASE("a list streams on its caller's thread, and a callback can end one text or throw") {
  SharedScheduler one(std::make_unique<Echo>(), std::nullopt);
  SharedScheduler two(std::make_unique<Echo>(), std::nullopt);
  const std::array replicas = {&one, &two};
  const std::thread::id callers = std::this_thread::get_id();
  std::map<int64_t, int> heard;
  std::vector<Job> jobs;
  for (int i = 0; i < 9; ++i) {
    jobs.push_back({{i}, {i}, GenerateOptions{.max_tokens = 6}, [&, i](const Piece& piece) {
                      CHECK(std::this_thread::get_id() == callers);
                      CHECK(piece.tokens[0].id == i);
                      return ++heard[i] < i;
                    }});
  }
  run_jobs(replicas, 2, {}, source_of(jobs), [&](std::span<FinishedJob> finished) {
    for (const FinishedJob& job : finished) {
      CHECK(job.completion.tokens.size() == std::clamp<int64_t>(job.label.index, 1, 6));
      CHECK(job.completion.tokens.size() == heard.extract(job.label.index).mapped());
    }
    return true;
  });
  CHECK(heard.empty());
  jobs.assign(5, {{0}, {1}, {}, [](const Piece&) -> bool { fail("refused"); }});
  const auto goes_on = [](std::span<FinishedJob>) { return true; };
  CHECK(error_of([&] { run_jobs(replicas, 2, {}, source_of(jobs), goes_on); }) == "refused");
}

TEST_CASE("in 16 bits a text gets the same bits whatever its neighbours, replica and thread") {
  require_gpu();
  std::vector<Job> jobs;
  for (const int length : {1, 2, 9, 17, 30, 63, 65, 66, 130, 157, 5, 12}) {
    Job& job = jobs.emplace_back(
        Job{{length}, Ints(length), GenerateOptions{.max_tokens = 2 + length % 3}});
    for (int i = 0; i < length; ++i) job.prompt[i] = (length + i * i) % 100;
    job.options.temperature = length % 2 == 0 ? 0.0F : 1.0F;
    job.options.repetition_penalty = length % 3 == 0 ? 1.5F : 1.0F;
  }
  const std::unique_ptr<LoadedModel> one = small_gpt2({});
  const std::unique_ptr<LoadedModel> two = small_gpt2({.replicas = {{0, 0}}});
  for (const int64_t batch : {4, 12}) {
    const Results together = results_of(*one, batch, jobs);
    REQUIRE(together.size() == jobs.size());
    std::map<int64_t, std::future<Results>> apart;
    for (const size_t i : {0, 3, 6})
      apart[jobs[i].label.index] =
          std::async([&, i] { return results_of(*one, batch, {jobs[i]}); });
    for (auto& [index, results] : apart) CHECK(results.get().at(index) == together.at(index));
    CHECK(results_of(*two, batch, jobs) == together);
  }
}

}  // namespace
}  // namespace tinyfuse::testing
