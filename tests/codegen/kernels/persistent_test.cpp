// The persistent kernel: beside the oracle, beside the launches, and when things go wrong.
#include <algorithm>
#include <cstring>

#include "engine/generate/scheduler.h"
#include "engine/load/build.h"
#include "engine/weights/weights.h"
#include "ir/eval/compare.h"
#include "tests/codegen/kernels/checking.h"
#include "tests/codegen/kernels/running.h"

namespace tinyfuse::testing {
namespace {

using Ints = std::vector<int32_t>;
using Settings = std::map<std::string, std::string>;

bool has_persistent() { return require_gpu().capability >= 80; }

Options persistent_gpt2(DType dtype, Settings settings = {}, int64_t max_batch = 1) {
  settings.insert({{"n_layer", "2"},
                   {"n_embd", "32"},
                   {"n_head", "2"},
                   {"vocab_size", "301"},
                   {"n_positions", "200"}});
  return {.weights = "random", .dtype = dtype, .max_batch = max_batch, .settings = settings};
}

// A plan that a test may change before it is loaded.
struct Compiled {
  explicit Compiled(const Options& options, const std::string& graph = "gpt2.json")
      : source(resolve_source(TINYFUSE_SOURCE_DIR "/models/" + graph, options)),
        plan(build(source, compile_options(source, options, require_gpu())).plan) {}

  Launch& persistent_launch(const std::string& name = "persistent decode") {
    return std::ranges::find(plan.programs, name, &Program::name)->launches[0];
  }

  GpuInstance load(DecodeMode schedule) {
    const Preload steps{{Role::prefill, Role::decode}};
    return GpuInstance(
        std::make_shared<LoadedPlan>(plan, require_gpu(), steps,
                                     prepare_weights(plan, open_weights(source)), build_cubins),
        [this](const std::string& note) { notes.push_back(note); }, schedule);
  }

  Source source;
  Plan plan;
  std::vector<std::string> notes;
};

Ints text_of(Instance& model, int64_t count, const Sampling& sampling = {}, size_t wanted = 999) {
  return ids_of(generate(model, {5, 6, 7}, count, sampling, wanted));
}

bool same_bits(const Tensor& a, const Tensor& b) {
  return std::memcmp(a.data.get(), b.data.get(), a.bytes()) == 0;
}

TEST_CASE("both schedules make the same text over several launches, and the same bits again") {
  if (!has_persistent()) return;
  Compiled compiled(persistent_gpt2(DType::f32, {{"n_layer", "1"}}));
  GpuInstance persistent = compiled.load(DecodeMode::persistent);
  GpuInstance launches = compiled.load(DecodeMode::launches);
  for (const Sampling& sampling : {Sampling{}, Sampling{1.0F, 0.9F, 20, 1, 7}, Sampling{2.0F},
                                   Sampling{.repetition_penalty = 2}}) {
    const Ints tokens = text_of(persistent, 40, sampling);
    const Tensor logits = persistent.last_logits();
    CHECK(tokens.size() == 40);
    CHECK(tokens == text_of(launches, 40, sampling));
    CHECK(compare(logits, launches.last_logits()).error < 1e-5);
    // A text that is stopped early leaves nothing behind.
    CHECK(text_of(persistent, 40, sampling, 3) == Ints(tokens.begin(), tokens.begin() + 3));
    CHECK(text_of(persistent, 40, sampling) == tokens);
    CHECK(same_bits(persistent.last_logits(), logits));
  }
}

TEST_CASE("an id out of range is an error in each kind of call, and the text goes on after it") {
  if (!has_persistent()) return;
  Compiled compiled(persistent_gpt2(DType::f32, {{"n_layer", "1"}}));
  const auto row = [](const Ints& ids) { return make_ids(ids, {1, std::ssize(ids)}); };
  const auto refuses = [](const std::function<void()>& call) {
    CHECK(contains(error_of(call), "node \"words\" (gather): "));
  };
  for (const DecodeMode schedule : {DecodeMode::persistent, DecodeMode::launches}) {
    GpuInstance model = compiled.load(schedule);
    const Ints text = text_of(model, 2);
    refuses([&] { generate(model, {5, 301}, 2); });
    CHECK(text_of(model, 2) == text);

    Appender texts(model);
    texts.append(row({5, 6}));
    const Tensor expected = texts.append(row({7}));
    texts.reset();
    texts.append(row({5, 6}));
    refuses([&] { texts.append(row({301})); });
    refuses([&] { texts.append(row({7, -302})); });
    CHECK(same_bits(texts.append(row({7})), expected));
  }
}

// The last tokens of a text go through one step of several, or through decode steps, and must give
// the logits of its prefill.
void check_long_context(Compiled& compiled, int context) {
  Ints ids(context);
  for (int i = 0; i < context; ++i) ids[i] = i * 7 % 101;
  GpuInstance whole = compiled.load(DecodeMode::launches);
  const Tensor expected = Appender(whole).append(make_ids(ids, {1, context}));
  Appender typed(whole);
  typed.append(make_ids(std::span(ids).first(context - 5), {1, context - 5}));
  CHECK(compare(typed.append(make_ids(std::span(ids).last(5), {1, 5})), expected).error < 2e-3);
  for (const DecodeMode schedule : {DecodeMode::persistent, DecodeMode::launches}) {
    GpuInstance instance = compiled.load(schedule);
    Appender model(instance);
    model.append(make_ids(std::span(ids).first(context - 2), {1, context - 2}));
    model.append(make_ids({&ids[context - 2], 1}, {1, 1}));
    CHECK(compare(model.append(make_ids({&ids.back(), 1}, {1, 1})), expected).error < 2e-3);
  }
}

TEST_CASE("a long context is split between blocks, at each size of head") {
  if (!has_persistent()) return;
  for (const auto& [width, context] : {std::pair(64, 530), std::pair(128, 270)}) {
    const Settings one_head = {{"n_layer", "1"},
                               {"n_head", "1"},
                               {"n_embd", std::to_string(width)},
                               {"n_positions", std::to_string(context)}};
    Compiled compiled(persistent_gpt2(DType::f16, one_head));
    check_long_context(compiled, context);
  }
  // Seven heads share their keys, and several threads merge the ten splits of each column.
  Compiled grouped({.weights = "random",
                    .dtype = DType::f16,
                    .settings = {{"model_type", "qwen3"},
                                 {"num_hidden_layers", "1"},
                                 {"hidden_size", "32"},
                                 {"intermediate_size", "32"},
                                 {"num_attention_heads", "7"},
                                 {"num_key_value_heads", "1"},
                                 {"head_dim", "160"},
                                 {"vocab_size", "101"},
                                 {"max_position_embeddings", "600"}}},
                   "llama.json");
  check_long_context(grouped, 600);
}

TEST_CASE("weights that are deeper than a round and wider than the ring stream through it") {
  const Settings large = {{"n_layer", "1"}, {"n_inner", "4408"}, {"vocab_size", "1003"}};
  const auto programs = check("models/gpt2.json", persistent_gpt2(DType::f16, large, 8),
                              {{"tokens", 1}, {"batch", 8}});
  CHECK(programs.contains("persistent decode to batch 8") == has_persistent());
}

TEST_CASE("a deep matmul of several rows is cut into parts, on each tier that has the kernel") {
  for (const Target& target : targets_of(require_gpu())) {
    if (target.tier == Tier::plain) continue;
    // Four parts for three multiprocessors, and then two.
    for (const auto& [rows, depth] : {std::pair(8, "6400"), std::pair(3, "7168")}) {
      Options deep = persistent_gpt2(DType::f16, {{"n_layer", "1"}, {"n_inner", depth}}, rows);
      deep.tier = target.tier;
      CHECK(check("models/gpt2.json", deep, {{"tokens", 1}, {"batch", rows}})
                .contains(fmt::format("persistent decode to batch {}", rows)));
    }
  }
}

TEST_CASE("a row's log-probabilities do not depend on its place in the batch") {
  if (!has_persistent()) return;
  // The first head takes 24 columns a block. The second is followed by a stage of its own.
  for (const bool fuses : {true, false}) {
    Options options = persistent_gpt2(DType::f16, {{"n_layer", "1"}, {"vocab_size", "2800"}}, 4);
    if (!fuses) options.disabled = {"fuse"};
    Compiled compiled(options);
    GpuInstance model = compiled.load(DecodeMode::persistent);
    Scheduler scheduler(model, std::nullopt);
    for (int id = 0; id < 4; ++id)
      scheduler.add(id, {.text = {5, 6}, .new_tokens = 60, .sampling = {1.0F}, .fixed_batch = 4});
    std::vector<Token> texts[4];
    while (texts[3].size() < 60) {
      scheduler.advance();
      for (const Update& update : scheduler.take_updates())
        std::ranges::copy(update.tokens, std::back_inserter(texts[update.request]));
    }
    for (const std::vector<Token>& text : texts) CHECK(text == texts[0]);
  }
}

TEST_CASE("any step can be persistent: odd sizes, unfused ops, and other spellings") {
  const Bindings step = {{"tokens", 1}, {"batch", 2}};
  const auto passes = [&](const std::string& path, const Options& options) {
    return check(path, options, step).contains("persistent decode to batch 2") == has_persistent();
  };
  CHECK(passes("models/gpt2.json", persistent_gpt2(DType::f16, {{"n_embd", "18"}}, 2)));
  Options unfused = persistent_gpt2(DType::f32, {{"n_layer", "1"}}, 2);
  unfused.disabled = {"fuse"};
  CHECK(passes("models/gpt2.json", unfused));
  for (Settings spelled : {Settings{{"positions", "alibi"}, {"merge_rows", "true"}},
                           Settings{{"merge_heads", "true"}, {"kv_heads", "2"}}}) {
    spelled["layers"] = "1";
    CHECK(passes("tests/passes/language_model.json", {.max_batch = 2, .settings = spelled}));
  }
}

// Tokens in one chain of rows must give the bits that they give one at a time in the same program.
void check_chains(Compiled& compiled, int rows) {
  constexpr int kFirst = 62;  // the chain crosses the edge of a page
  const Ints pages = {1, 0};
  Ints text(kFirst + rows);
  for (int i = 0; i < text.size(); ++i) text[i] = i * 7 % 101;
  for (const DecodeMode schedule : {DecodeMode::persistent, DecodeMode::launches}) {
    const auto tokens_in_chains_of = [&](int length) {
      GpuInstance model = compiled.load(schedule);
      CHECK(model.step_costs().chained_rows.back() == rows);
      model.grow_cache({2});
      std::vector<Token> tokens;
      for (int at = kFirst; at < text.size(); at += length) {
        std::vector<StepRow> chain(length);
        for (int i = 0; i < length; ++i)
          chain[i] = {.text = std::span(text).first(at + i + 1),
                      .cached = at + i,
                      .pages = pages,
                      .chained = i};
        model.begin_step({.role = Role::decode, .rows = chain, .fixed_batch = rows});
        std::ranges::copy(model.next_tokens(true), std::back_inserter(tokens));
        model.next_tokens(false);
      }
      return tokens;
    };
    CHECK(tokens_in_chains_of(rows) == tokens_in_chains_of(1));
  }
}

TEST_CASE("chained rows see the keys of the rows before them") {
  if (!has_persistent()) return;
  Compiled compiled(persistent_gpt2(DType::f16, {{"n_layer", "1"}, {"n_inner", "6400"}}, 8));
  check_chains(compiled, 8);
}

TEST_CASE("attention makes its own query and key, and a matmul stores the residual") {
  const Options gemma{.dtype = DType::f16,
                      .max_batch = 3,
                      .settings = {{"num_hidden_layers", "1"},
                                   {"hidden_size", "64"},
                                   {"intermediate_size", "96"},
                                   {"num_attention_heads", "4"},
                                   {"num_key_value_heads", "2"},
                                   {"head_dim", "96"},
                                   {"vocab_size", "101"},
                                   {"max_position_embeddings", "300"}}};
  const auto programs = check("models/gemma3.json", gemma, {{"tokens", 1}, {"batch", 3}});
  CHECK(programs.contains("decode to batch 3"));
  CHECK(programs.contains("persistent decode to batch 3") == has_persistent());
  if (!has_persistent()) return;
  Options seeded = gemma;
  seeded.weights = "random";
  Compiled compiled(seeded, "gemma3.json");
  check_chains(compiled, 3);
}

TEST_CASE("an FP8 cache gets its new keys from a matmul or a prologue, in chains too") {
  if (!has_persistent()) return;
  for (const char* type : {"llama", "qwen3"}) {
    const Options options{.weights = "random",
                          .dtype = DType::bf16,
                          .max_batch = 3,
                          .settings = {{"model_type", type},
                                       {"num_hidden_layers", "1"},
                                       {"hidden_size", "64"},
                                       {"intermediate_size", "32"},
                                       {"num_attention_heads", "2"},
                                       {"num_key_value_heads", "1"},
                                       {"head_dim", type[0] == 'q' ? "128" : "64"},
                                       {"vocab_size", "101"},
                                       {"max_position_embeddings", "100"}},
                          .has_fp8_cache = true};
    CHECK(check("models/llama.json", options, {{"tokens", 1}, {"batch", 3}})
              .contains("persistent decode to batch 3"));
    Compiled compiled(options, "llama.json");
    check_chains(compiled, 3);
  }
}

TEST_CASE("a stuck stage ends in an error, and the model still works") {
  if (!has_persistent()) return;
  Compiled compiled(persistent_gpt2(DType::f32, {}, 2));
  const Tensor ids = make_ids(Ints{1, 2}, {2, 1});
  GpuInstance sound = compiled.load(DecodeMode::persistent);
  const Tensor expected = Appender(sound).append(ids);

  // One stage sends its result astray, to where the same stage of the next layer sends its own.
  Launch& launch = compiled.persistent_launch();
  const auto named = [&](const char* name) {
    return std::ranges::find(launch.stages, name, &Launch::name);
  };
  for (Argument& argument : named("h.0.mlp.up")->arguments) {
    int& buffer = std::get<BufferArgument>(argument).buffer;
    if (buffer == named("h.0.mlp.up")->writes[0]) buffer = named("h.1.mlp.up")->writes[0];
  }
  // The simulator would report a deadlock before the kernel's usual patience ran out.
  std::string& source = compiled.plan.kernels[launch.kernel].source;
  source.replace(source.find("100000"), 6, "320");

  GpuInstance model = compiled.load(DecodeMode::persistent);
  CHECK(generate(model, {5, 6}, 1).size() == 1);  // the prefill's
  CHECK(contains(error_of([&] { generate(model, {5, 6}, 9, {}, 2); }), "gave up waiting"));
  CHECK(same_bits(Appender(model).append(ids), expected));
}

TEST_CASE("a grid that cannot be co-resident falls back to launches, unless it was asked for") {
  if (!has_persistent()) return;
  Compiled compiled(persistent_gpt2(DType::f32));
  GpuInstance launches = compiled.load(DecodeMode::launches);
  compiled.persistent_launch().blocks = 2 * Size::symbol(kMultiprocessors, 1);
  GpuInstance automatic = compiled.load(DecodeMode::automatic);
  CHECK(text_of(automatic, 6) == text_of(launches, 6));
  REQUIRE(compiled.notes.size() == 1);
  CHECK(contains(compiled.notes[0], "cannot hold"));
  GpuInstance forced = compiled.load(DecodeMode::persistent);
  CHECK(contains(error_of([&] { text_of(forced, 6); }), "--schedule launches"));
}

}  // namespace
}  // namespace tinyfuse::testing
