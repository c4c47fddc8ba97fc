// Generation, tokenizing and scoring through the public library.
#include "tests/engine/library/loading.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Loading, "a sequence reads only what is new, and gives what a fresh one gives") {
  const std::vector<std::pair<std::string, int>> requests = {
      {"go on t", 0},
      {"go on th", 6},  // the last token is split anew
      {"go on the", 6},
      {"go on the way", 7},
      {"go on the way", 10},
      {"go", 1},
      {"go far, far, far away", 2},
      {"away", 0}};
  for (const char* device : {"cpu", "cuda"}) {
    const Model model = load(device);
    Sequence sequence(model);
    for (const GenerateOptions& options :
         {GenerateOptions{.max_tokens = 2},
          GenerateOptions{
              .max_tokens = 3, .temperature = 1, .top_k = 9, .seed = 4, .repetition_penalty = 2}}) {
      sequence.clear();
      for (const auto& request : requests) {
        INFO(std::string(device), ": ", request.first);
        const auto& [prompt, reused] = request;
        const Completion completion = sequence.generate(prompt, options);
        CHECK(completion.prompt_tokens == model.tokenize(prompt).size());
        CHECK(completion.reused_tokens == reused);
        check_same(completion, Sequence(model).generate(prompt, options));
      }
    }
  }
}

TEST_CASE_FIXTURE(Loading, "a text that is stopped amid its guesses is the one without them") {
  Sequence guessing(load("cpu"));
  Sequence plain(Model::load(at("tiny"), {.device = "cpu", .speculate = "off"}));
  int64_t kept = 0;
  for (size_t wanted = 1; wanted <= 20; ++wanted) {
    const auto stopped = [&](Sequence& sequence) {
      size_t made = 0;
      return sequence.generate("aaaa", {.max_tokens = 20}, [&](const Piece& piece) {
        return (made += piece.tokens.size()) < wanted;
      });
    };
    const Completion guessed = stopped(guessing);
    const Completion expected = stopped(plain);
    check_same(guessed, expected);
    CHECK(expected.guessed_tokens == 0);
    kept += guessed.kept_guesses;
  }
  CHECK(kept > 0);
  CHECK(contains(error_of([&] { Model::load(at("tiny"), {.speculate = "on"}); }), "auto or off"));
}

TEST_CASE_FIXTURE(Loading, "an FP8 cache fits where the model's own does not") {
  const auto generate_with = [&](std::optional<DType> cache_dtype) {
    Sequence sequence(Model::load(
        at("tiny"), {.device = "cpu", .cache_memory = 64 * 64 * 2, .cache_dtype = cache_dtype}));
    return sequence.generate("a", {.max_tokens = 2});
  };
  CHECK(generate_with(DType::f8).tokens.size() == 2);
  CHECK(contains(error_of([&] { generate_with(std::nullopt); }), "cache_memory"));
  CHECK(contains(error_of([&] { generate_with(DType::i8); }), "cache_dtype must be f8"));
}

TEST_CASE_FIXTURE(Loading, "top_k, top_p or min_p alone draws at a temperature of 1") {
  Sequence sequence(load("cpu"));
  const Completion greedy = sequence.generate("a", {.max_tokens = 8});
  for (GenerateOptions options : {GenerateOptions{.max_tokens = 8, .top_k = 200},
                                  GenerateOptions{.max_tokens = 8, .top_p = 0.9F},
                                  GenerateOptions{.max_tokens = 8, .min_p = 0.01F}}) {
    const Completion drawn = sequence.generate("a", options);
    CHECK(drawn.tokens != greedy.tokens);
    options.temperature = 1;
    check_same(sequence.generate("a", options), drawn);
    options.temperature = 0;
    check_same(sequence.generate("a", options), greedy);
  }
}

TEST_CASE_FIXTURE(Loading, "pieces join to the completion, and a cancelled one can be continued") {
  for (const char* device : {"cpu", "cuda"}) {
    const Model model = load(device);
    Sequence sequence(model);
    Completion joined;
    const Completion whole =
        sequence.generate("hello", {.max_tokens = 12}, [&](const Piece& piece) {
          joined.text += piece.text;
          joined.tokens.insert(joined.tokens.end(), piece.tokens.begin(), piece.tokens.end());
          return true;
        });
    REQUIRE(whole.tokens.size() == 12);
    check_same(joined, whole);

    int calls = 0;
    Ints ids = model.tokenize("hello");
    const Completion start =
        sequence.generate(ids, {.max_tokens = 12}, [&](const Piece&) { return ++calls < 3; });
    CHECK(calls == 3);
    CHECK(start.stop_reason == StopReason::cancelled);
    for (const Token& token : start.tokens) ids.push_back(token.id);
    const Completion rest = sequence.generate(ids, {.max_tokens = 9});
    CHECK(rest.reused_tokens == 7);
    for (const Token& token : rest.tokens) ids.push_back(token.id);
    CHECK(model.detokenize(ids) == "hello" + whole.text);
  }
}

TEST_CASE_FIXTURE(Loading, "a bad request or a throwing callback leaves the sequence usable") {
  for (const char* device : {"cpu", "cuda"}) {
    Sequence sequence(load(device));  // which outlives its model
    const Completion expected = sequence.generate("abc", {.max_tokens = 3});
    const auto refusal = [&](auto prompt, const GenerateOptions& options = {},
                             const PieceCallback& callback = {}) {
      return error_of([&] { sequence.generate(prompt, options, callback); });
    };
    CHECK(contains(refusal(Ints{1, 257}), "token 257 is outside the vocabulary of 257"));
    CHECK(contains(refusal(Ints{-1}), "-1"));
    CHECK(contains(refusal("\xFF"), "UTF-8"));
    CHECK(contains(refusal(std::string(25, 'a')), "truncate_left"));
    CHECK(contains(refusal("a", {.max_tokens = -1}), "max_tokens"));
    CHECK(contains(refusal("a", {.temperature = NAN}), "temperature"));
    CHECK(contains(refusal("a", {.top_p = 0}), "top_p"));
    CHECK(contains(refusal("a", {.repetition_penalty = 0}), "repetition_penalty"));
    CHECK(contains(refusal("a", {.stop = {""}}), "empty"));
    CHECK(contains(
        refusal("ab", {}, [&](const Piece&) { return sequence.generate("x").text.empty(); }),
        "is generating"));
    check_same(sequence.generate("abc", {.max_tokens = 3}), expected);
    CHECK(sequence.generate(std::string(25, 'a'), {.max_tokens = 2, .truncate_left = true})
              .prompt_tokens == 22);
  }
  std::filesystem::create_symlink("loop", at("loop"));
  CHECK(contains(error_of([&] { load("cpu", "loop"); }), "loop"));
  CHECK(contains(error_of([&] { load("gpu"); }), "cuda:N"));
  CHECK(
      contains(error_of([&] { Sequence(load("cpu", "identity.json")); }), "not a language model"));
}

TEST_CASE_FIXTURE(Loading, "a model with no tokenizer generates from ids") {
  const Completion expected = Sequence(load("cpu")).generate({0, 6}, {.max_tokens = 3});
  std::filesystem::remove(at("tiny/vocab.json"));
  std::string notes;
  const Model model = Model::load(
      at("tiny"), {.device = "cpu", .note = [&](const std::string& note) { notes += note; }});
  CHECK(contains(notes, "only token ids"));
  CHECK(Sequence(model).generate(Ints{0, 6}, {.max_tokens = 3}).tokens == expected.tokens);
  CHECK(contains(error_of([&] { Sequence(model).generate("a"); }), "no tokenizer"));
}

TEST_CASE_FIXTURE(Loading, "scores are the command line's") {
  const std::string line =
      R"({"context": "at th", "continuation": "e end of a long text, in windows"})";
  const json expected =
      json::parse(succeeds({"score", "tiny", "-", "--json", "--device", "cpu"}, line).out);
  for (const char* device : {"cpu", "cuda"}) {
    const Score score = load(device).score("at th", "e end of a long text, in windows");
    CHECK(score.count == expected["count"]);
    CHECK(score.logprob == doctest::Approx(expected["logprob"].get<double>()).epsilon(1e-5));
  }
}

TEST_CASE_FIXTURE(Loading, "a loaded bundle has every program ready, and reads no file again") {
  succeeds({"compile", "tiny", "-o", "bundle", "--dtype", "f32", "--bundle"});
  const Model cpu = load("cpu");
  const Model model = load("auto", "bundle");
  std::filesystem::remove_all(at("bundle"));
  CHECK(model.device() == "cuda:0");
  CHECK(model.max_context() == 24);
  check_same(Sequence(model).generate("hello"), Sequence(cpu).generate("hello"));
  CHECK(model.score("a", "b").logprob == doctest::Approx(cpu.score("a", "b").logprob));
}

}  // namespace
}  // namespace tinyfuse::testing
