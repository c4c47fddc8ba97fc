// Packed texts get the results that the graph as it is written gives each of them alone.
#include "engine/weights/random.h"
#include "ir/eval/compare.h"
#include "ir/plan/texts.h"
#include "ir/read/read_graph.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

using IdLists = std::vector<std::vector<int32_t>>;

// 1 is RoBERTa's padding token, and the decoders' here.
const IdLists kTexts = {
    {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5}, {7}, {2, 7, 8, 1}, {1, 1}, {9, 8, 7, 6, 5}};

LoadedGraph small_model(const std::string& file, const std::string& keys) {
  return read_graph(
      {file, source_file("models/" + file),
       R"({"vocab_size": 10, "max_position_embeddings": 16, "pad_token_id": 1, "hidden_size": 8,
      "dim": 8, "intermediate_size": 12, "hidden_dim": 12, "num_hidden_layers": 2, "n_layers": 2,
      "num_attention_heads": 2, "n_heads": 2, "local_attention": 4, )" +
           keys + "}"});
}

// Gives whether they were packed.
bool check_against_alone(const Graph& graph, NodeId result,
                         const std::set<std::string>& disabled = {}) {
  const CpuGraphs graphs = prepare_for_cpu(graph, {.disabled = disabled, .task_result = result});
  Tensors leaves = random_leaves(graph, {{"batch", 1}, {"tokens", 1}});
  std::vector<float> expected;
  std::vector<float> actual;
  const auto append = [](std::vector<float>& all, const Tensor& more) {
    all.insert(all.end(), more.as<float>(), more.as<float>() + more.count());
  };
  Graph alone = graph;
  alone.outputs = {{"y", result}};
  for (const std::vector<int32_t>& text : kTexts) {
    for (const auto& [name, type] : inputs_of(graph)) {
      const Tensor& input = leaves[name] = Tensor::zeros(type.dtype, {1, std::ssize(text)});
      for (int64_t i = 0; i < input.count() && name != kTypesInput; ++i)
        input.set(i, int64_t{name == kMaskInput ? 1 : text[i]});
    }
    append(expected, run(alone, {{"batch", 1}, {"tokens", std::ssize(text)}}, leaves).at("y"));
  }
  for (size_t first = 0; first < (graphs.packs_texts ? 1 : kTexts.size()); ++first) {
    const TextCall call = pack_texts(graphs.packs_texts ? kTexts : IdLists{kTexts[first]});
    for (const auto& [name, input] : call.inputs) leaves[name] = input;
    append(actual, run(graphs.encode.value(), call.sizes, leaves).at(texts::kResult));
  }
  REQUIRE(actual.size() == expected.size());
  for (size_t i = 0; i < actual.size(); ++i)
    CHECK(actual[i] == doctest::Approx(expected[i]).epsilon(1e-5));
  return graphs.packs_texts;
}

bool check_model(const std::string& file, const std::string& keys,
                 const std::set<std::string>& disabled = {}) {
  INFO(file, " with ", keys);
  const LoadedGraph loaded = small_model(file, keys);
  return check_against_alone(loaded.graph, loaded.task.value().result, disabled);
}

bool check_statements(const std::string& statements) {
  INFO(statements);
  const Graph graph =
      graph_of("input ids i32 `batch`, `tokens`; weight table f32 10, 4; x = gather table ids; " +
               statements);
  return check_against_alone(graph, graph.outputs[0].node);
}

TEST_CASE(
    "a post-norm encoder's layers store nothing in f32, and a pre-norm one keeps its residual") {
  const auto f32_residuals = [](const std::string& file, const std::set<std::string>& disabled,
                                const char* head = "Model") {
    const LoadedGraph loaded = small_model(file, fmt::format(R"("architectures": ["{}"])", head));
    const Plan plan = compile(loaded.graph, {.dtype = DType::f16,
                                             .disabled = disabled,
                                             .task_result = loaded.task.value().result})
                          .plan;
    return std::ranges::count_if(plan.programs.back().buffers, [](const Buffer& buffer) {
      return buffer.storage == Storage::arena && buffer.type.dtype == DType::f32 &&
             buffer.type.rank() == 3 && buffer.type.shape[2] == 8 && buffer.type.shape[0] == 1;
    });
  };
  CHECK(f32_residuals("bert.json", {}) <= 2);  // the last norm's input and result
  CHECK(f32_residuals("bert.json", {"narrow_residuals"}) >= 8);
  CHECK(f32_residuals("bert.json", {}, "ForTokenClassification") >= 8);
  CHECK(f32_residuals("modernbert.json", {}) >= 4);
}

TEST_CASE("each encoder packs its texts for each task") {
  for (const char* file : {"bert.json", "roberta.json", "distilbert.json", "modernbert.json"}) {
    for (const char* head : {"Model", "ForSequenceClassification", "ForTokenClassification"})
      CHECK(check_model(file, fmt::format(R"("architectures": ["{}"])", head)));
  }
}

TEST_CASE("so does each pooling, and a decoder") {
  for (const char* mode :
       {"cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"}) {
    const std::string keys =
        fmt::format(R"("sentence_transformers": {{"pooling": "{}", "normalize": true}})", mode);
    CHECK(check_model("bert.json", keys));
    CHECK(check_model("mistral.json", keys + R"(, "num_key_value_heads": 1, "sliding_window": 3)"));
  }
  CHECK(check_model("llama.json", R"("architectures": ["LlamaForSequenceClassification"])"));
}

TEST_CASE("work that brings a text's tokens together never sees another's, or padding") {
  CHECK(check_statements("y = reduce_min x | `axis`: 1;"));
  CHECK(check_statements("at = argmax x | `axis`: 1; y = cast at | `dtype`: `f32`;"));
  CHECK(check_statements(
      "weights = softmax x | `axis`: 1; mix = mul weights x; y = reduce_sum mix | `axis`: 1;"));
  CHECK(check_statements("top = reduce_max x | `axis`: 1, `keepdims`: true; y = sub x top;"));
  CHECK(check_statements("y = cumsum x | `axis`: 1;"));
  CHECK(check_statements("y = cumsum x | `axis`: 2;"));
}

TEST_CASE("a graph that cannot be packed takes a text at a time") {
  CHECK(!check_statements("y = reduce_mean x | `axis`: 1;"));
  CHECK(!check_statements("back = slice x | `axis`: 1, `step`: -1; y = mul back x;"));
  CHECK(!check_statements("all = reduce_sum x | `axis`: 0, `keepdims`: true; y = add x all;"));
  CHECK(!check_statements("y = cumsum x | `axis`: 0;"));
  CHECK(!check_statements("at = iota | `size`: 1; y = scatter x at 7 | `axis`: 1;"));
  CHECK(!check_model("bert.json", R"("architectures": null)", {"pack"}));
  CHECK(!check_model("bert.json", R"("architectures": null)", {"attention"}));
}

TEST_CASE("packing needs no mask, and stores nothing in the padded shape but the result") {
  const LoadedGraph loaded = small_model("modernbert.json", R"("architectures": null)");
  const Plan plan = compile(loaded.graph, {.target = make_target("sm_90a"),
                                           .task_result = loaded.task.value().result})
                        .plan;
  const Program& program = plan.programs[program_for_lists(plan)];
  for (const Buffer& buffer : program.buffers) {
    INFO(buffer.name);
    CHECK(buffer.name != kMaskInput);
    CHECK(!depends_on(element_count(buffer.type.shape), step::kContext));
  }
}

TEST_CASE("a task's name and shape are checked") {
  const auto read = [](const std::string& task, const char* dtype = "i32") {
    return read_graph({"g", fmt::format(R"({{"format": 1, "outputs": ["x"], "task": {},
        "inputs": {{"ids": {{"dtype": "{}", "shape": ["batch", "tokens"]}}}},
        "nodes": [{{"out": "x", "op": "cast", "in": ["ids"], "dtype": "f32"}}]}})",
                                        task, dtype)});
  };
  CHECK(!read(R"({"name": "null", "return": "x"})").task);
  CHECK_THROWS_WITH(read(R"({"name": "'tag'", "return": "x"})"),
                    doctest::Contains("\"classify_tokens\""));
  CHECK_THROWS_WITH(read(R"({"name": "'embed'", "return": "x"})"),
                    doctest::Contains("for each row"));
  const LoadedGraph floats = read(R"({"name": "embed", "return": "x"})", "f32");
  CHECK(!floats.task);
  CHECK(contains(floats.why_no_task, "takes token ids"));
}

}  // namespace
}  // namespace tinyfuse::testing
