// The scheduler and its cache: what each step holds, what is shared, and what gives way.
#include "tests/engine/generate/summing_model.h"
#include "tests/engine/generate/traffic.h"

namespace tinyfuse::testing {
namespace {

using Ints = std::vector<int32_t>;

Ints text_of(int length, int family = 0) {
  Ints text(length);
  for (int i = 0; i < length; ++i) text[i] = (family + i * i) % 100;
  return text;
}

Ints joined(Ints text, const Ints& more) {
  text.insert(text.end(), more.begin(), more.end());
  return text;
}

Request of_batch(int64_t batch, Request request) {
  request.fixed_batch = batch;
  return request;
}

Request of_sequence(int64_t sequence, Request request) {
  request.sequence = sequence;
  return request;
}

struct Scheduling {
  GpuInstance model = summing_model(20000, 64);
  Watched watched{model};
  std::optional<Scheduler> scheduler{std::in_place, watched, std::nullopt};
  std::map<int64_t, Update> results;  // each request's last update, with all its tokens
  int64_t last_id = 0;
  int64_t ended = 0;

  void limit_to(int64_t pages) { scheduler.emplace(watched, 256 * pages); }
  const PagePool& pool() { return scheduler.value().cache().pool(); }

  int64_t add(Request request) {
    scheduler.value().add(++last_id, std::move(request));
    return last_id;
  }

  void advance() {
    scheduler.value().advance();
    for (Update& update : scheduler.value().take_updates()) {
      const std::vector<Token>& earlier = results[update.request].tokens;
      update.tokens.insert(update.tokens.begin(), earlier.begin(), earlier.end());
      ended += update.has_ended ? 1 : 0;
      results[update.request] = update;
    }
  }

  void drain() {
    while (ended < last_id) advance();
    scheduler.value().settle();
  }

  // Gives the tokens that it reused, having checked its result against a fresh cache's.
  int64_t reuse_of(Request request) {
    const int64_t id = add(request);
    drain();
    check_alone(id, std::move(request));
    return results[id].reused_tokens;
  }

  void check_alone(int64_t id, Request request) {
    const std::unique_ptr<Instance> other = model.another();
    Scheduler fresh(*other, std::nullopt);
    CHECK(results[id].tokens == run_alone(fresh, std::move(request)));
  }

  int64_t tokens_read() const {
    int64_t tokens = 0;
    for (const Watched::Seen& step : watched.steps)
      tokens += step.role == Role::decode ? 0 : step.tokens;
    return tokens;
  }
};

TEST_CASE("generation stops at its count, at the context limit or when asked") {
  GpuInstance model = summing_model(600, 2);
  CHECK(ids_of(generate(model, {1}, 4)) == Ints{1, 2, 4, 8});
  // This prompt moves the arena, under the decode step that was bound above.
  CHECK(ids_of(generate(model, Ints(9, 1), 3)) == Ints{9, 18, 36});
  CHECK(ids_of(generate(model, {2, 3}, 9, {}, 2)) == Ints{5, 10});
  const Ints all = ids_of(generate(model, {3}, 599));
  REQUIRE(all.size() == 599);
  for (size_t i = 1; i < all.size(); ++i) REQUIRE(all[i] == 2 * all[i - 1] % kSummingVocabulary);
}

TEST_CASE_FIXTURE(Scheduling,
                  "a sequence reads only what its pages lack, and always its last token") {
  const auto reuse = [&](const Ints& prompt) { return reuse_of(of_sequence(1, {prompt, 3})); };
  CHECK(reuse({1, 2, 3}) == 0);
  CHECK(reuse({1, 2, 3, 6, 12, 24, 1}) == 5);  // its last new token was never read
  CHECK(reuse({1, 2, 4, 5}) == 2);
  CHECK(reuse({1, 2, 4, 5}) == 3);
  CHECK(reuse({1}) == 0);
  CHECK(reuse(text_of(130)) == 0);
  CHECK(reuse(text_of(128)) == 127);
  CHECK(reuse(joined(text_of(100), {7})) == 100);
  // It does not write over a page that holds much more than it would gain.
  CHECK(reuse(text_of(200)) == 100);
  CHECK(reuse(joined(text_of(5), {7})) == 0);
  CHECK(reuse(text_of(200)) == 192);
  scheduler.value().cache().forget(1, true);
  CHECK(reuse(text_of(200)) == 0);
}

TEST_CASE_FIXTURE(Scheduling, "requests share full pages, with earlier ones and within a batch") {
  for (int i = 0; i < 40; ++i) add(of_batch(64, {joined(text_of(640), {i, i}), 2}));
  drain();
  CHECK(tokens_read() == 640 + 40 * 2);
  CHECK(watched.steps.size() == 3);  // the prefix, the others' own tokens, and decode
  CHECK(pool().size() < 100);
  check_alone(17, {joined(text_of(640), {16, 16}), 2});

  CHECK(reuse_of({joined(text_of(300), {1}), 2}) == 256);
  CHECK(reuse_of({text_of(128), 2}) == 64);
  CHECK(reuse_of({joined({1}, text_of(300)), 2}) == 0);
  // One that promises its bits takes only what the same programs wrote in prefill.
  CHECK(reuse_of(of_batch(64, {text_of(300), 2})) == 256);
  CHECK(reuse_of(of_batch(8, {text_of(300), 2})) == 0);
  CHECK(reuse_of({.text = text_of(300), .scored = 100}) == 0);
  CHECK(reuse_of({.text = text_of(300), .scored = 100}) == 192);
  for (const int64_t batch : {0, 4}) {
    const Ints prompt = text_of(60, 5 + static_cast<int>(batch));
    reuse_of(of_batch(batch, {prompt, 80}));
    const Ints whole = joined(prompt, ids_of(results[last_id].tokens));
    CHECK(reuse_of(of_batch(batch, {whole, 1})) == (batch == 0 ? 128 : 0));
  }
}

TEST_CASE_FIXTURE(Scheduling, "a long prompt is read in chunks, between another's decode steps") {
  const int64_t stream = add({{1, 2}, 400});
  while (results[stream].tokens.size() < 5) advance();
  const size_t before = watched.steps.size();
  const int64_t late = add({text_of(10000), 1});
  add({text_of(100, 1), 1});  // which waits behind it
  drain();
  for (size_t i = before; i < before + 9; ++i) {
    const Watched::Seen& step = watched.steps.at(i);
    CHECK(step.role == ((i - before) % 2 == 0 ? Role::prefill : Role::decode));
    CHECK(step.tokens * step.repeats <= (step.role == Role::decode ? 8 : 2048));
  }
  CHECK(watched.steps[before - 1].repeats <= 9);
  check_alone(stream, {{1, 2}, 400});
  check_alone(late, {text_of(10000), 1});
}

TEST_CASE_FIXTURE(Scheduling,
                  "the batch stays full, and few of its steps go to texts that have ended") {
  int64_t wanted = 0;
  for (int i = 0; i < 400; ++i) {
    add(of_batch(32, {Ints(8 + i * 37 % 100, i % 99), 16 + i * 101 % 141}));
    wanted += 15 + i * 101 % 141;
  }
  drain();
  std::vector<int64_t> rows;
  int64_t made = 0;
  for (const Watched::Seen& step : watched.steps) {
    if (step.role != Role::decode) continue;
    rows.push_back(step.rows);
    made += step.rows * step.repeats;
  }
  CHECK(rows.front() == 32);
  CHECK(std::ranges::is_sorted(rows, std::greater()));
  CHECK(made <= wanted * 103 / 100);
}

TEST_CASE_FIXTURE(Scheduling,
                  "when pages run out the newest request waits, and only a giant fails") {
  limit_to(4);
  const Request older{text_of(60), 150};
  const Request newer = of_batch(2, {text_of(60, 1), 150});
  add(older);
  add(newer);
  add({text_of(257), 1});
  add({text_of(250), 20});
  while (!results[1].has_ended) advance();
  CHECK(results[2].tokens.size() < 100);
  drain();
  CHECK(watched.went_back > 0);
  check_alone(1, older);
  check_alone(2, newer);
  CHECK(contains(results[3].error,
                 "257 tokens needs 0.00128 MB of the KV cache, in pages of 0.000256 MB, and 4 of"));
  CHECK(contains(results[4].error, "257 tokens"));
  CHECK(results[4].tokens.size() == 7);
  CHECK(pool().available() == 4);
}

TEST_CASE_FIXTURE(Scheduling, "more streams than a step has rows take turns") {
  for (int i = 0; i < 100; ++i) add({{i % 99, 1}, 40});
  while (ended == 0) advance();
  CHECK(results[100].tokens.size() > 10);
  drain();
  check_alone(100, {{0, 1}, 40});
}

TEST_CASE_FIXTURE(Scheduling, "a full device stops the pool, but for a request that is alone") {
  watched.spare = 0;
  for (int i = 0; i < 5; ++i) add({text_of(100, i), 50});
  drain();
  CHECK(pool().size() == 3);
  check_alone(5, {text_of(100, 4), 50});
}

TEST_CASE_FIXTURE(Scheduling, "cancelling frees a request's pages at once") {
  const int64_t id = add({text_of(500), 400});
  while (results[id].tokens.size() < 3) advance();
  CHECK(pool().available() <= pool().size() - 8);
  scheduler.value().cancel(id);
  CHECK(pool().available() == pool().size());
  scheduler.value().settle();
  CHECK(watched.steps.back().repeats < 10);
}

TEST_CASE_FIXTURE(Scheduling,
                  "one stream does not grow the pool for ever, and idle ones give way") {
  for (int i = 0; i < 15; ++i) {
    add({text_of(9000, i), 1});
    drain();
  }
  CHECK(pool().size() == 1024);
  limit_to(5);
  for (const int sequence : {1, 2, 3})
    CHECK(reuse_of(of_sequence(sequence, {text_of(100, sequence), 1})) == 0);
  CHECK(reuse_of(of_sequence(3, {text_of(100, 3), 1})) == 99);
  CHECK(reuse_of(of_sequence(1, {text_of(100, 1), 1})) < 99);
}

TEST_CASE_FIXTURE(Scheduling,
                  "NaN fails one request, a fault its step, and neither spoils the model") {
  add({{100, 1}, 8});
  add({{7, 1}, 2});
  drain();
  CHECK(results[1].gave_nan);
  CHECK(ids_of(results[2].tokens) == Ints{8, 16});
  add({{1, 500}, 8});
  drain();
  CHECK(results[3].tokens.empty());
  CHECK(contains(error_of([&] { std::rethrow_exception(results[3].failure); }), "out of range"));
  CHECK(reuse_of({{7, 1}, 20}) == 0);
  CHECK(pool().available() == pool().size());
}

TEST_CASE("in heavy traffic each text is what it is alone, and every page comes back") {
  GpuInstance model = summing_model(256, 4);
  Traffic(model, 1, 500, 40, 1e-9).run(4000);
}

}  // namespace
}  // namespace tinyfuse::testing
