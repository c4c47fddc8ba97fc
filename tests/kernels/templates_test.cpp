// Each template at the edges of its tiles, and the faults that only a kernel can have.
#include <cmath>

#include "engine/random.h"
#include "ir/compare.h"
#include "tests/fuzz/random_graph.h"
#include "tests/kernels/running.h"
#include "tests/reader/reading.h"

namespace tinyfuse::testing {
namespace {

// Runs a graph on each tier beside the oracle, and gives the templates that it used.
std::set<std::string> check_graph(const std::string& text, const Bindings& sizes, DType coarsest,
                                  const std::function<void(Tensors&)>& amend = {},
                                  const std::vector<Target>& targets = targets_of(require_gpu())) {
  const Gpu gpu = require_gpu();
  const Graph graph = read(text);
  Tensors inputs = random_inputs(graph, sizes);
  if (amend) amend(inputs);
  for (const NodeId id : nodes_of(graph, Op::weight))
    inputs[graph[id].name] = random_weight(graph, id);
  const LeafSource leaves = [&](const Node& leaf) { return inputs.at(leaf.name); };
  const Tensor expected = evaluate(graph, sizes, leaves).at("y");
  std::set<std::string> reached;
  for (const Target& target : targets) {
    const Difference difference = compare(
        load_on(gpu, graph, {.target = target}, leaves, &reached).run(inputs).at("y"), expected);
    CHECK_MESSAGE(difference.error <= fuzz::tolerance_of(coarsest), name_of(target.tier),
                  " tier: ", difference.description, " in ", text);
  }
  return reached;
}

bool is_hopper() { return require_gpu().capability == 90; }

// y = gelu(x @ w + bias) + residual, with x of at most `most_rows` rows.
std::string linear(int most_rows, int columns, int depth, DType dtype) {
  const std::string type(name_of(dtype));
  return graph_text(
      input("x", fmt::format("`rows`, {}", depth), type) + ", " +
          input("residual", fmt::format("`rows`, {}", columns), type),
      node("product", "matmul", "`x`, `w`") + ", " + node("biased", "add", "`product`, `bias`") +
          ", " + node("hidden", "gelu", "`biased`", "`approximate`: true") + ", " +
          node("y", "add", "`hidden`, `residual`"),
      fmt::format("`symbols`: {{`rows`: {{`min`: 1, `max`: {}}}}}, `weights`: {{{}, {}}}",
                  most_rows, input("w", fmt::format("{}, {}", depth, columns), type),
                  input("bias", std::to_string(columns), type)));
}

TEST_CASE("a few rows by a weight") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    const auto reached = check_graph(linear(8, 45, 296, dtype), {{"rows", 5}}, dtype);
    CHECK(reached.contains("matmul_few_rows"));
    CHECK(reached.contains("mma") == (is_half(dtype) && require_gpu().capability >= 80));
  }
  check_graph(linear(1, 9, 6400, DType::f32), {{"rows", 1}},
              DType::f32);  // several rounds of depth
  check_graph(linear(8, 8741, 32, DType::f16), {{"rows", 8}},
              DType::f16);  // blocks walk the columns
}

TEST_CASE("every tile of wgmma, with more steps than stages and with ragged edges") {
  if (!is_hopper()) return;
  // A tile is chosen for the bound on the rows, and the rows that run are fewer.
  std::set<std::string> schedules;
  const std::string bare =
      graph_text(input("x", "`rows`, 584", "f16") + ", " + input("w", "584, 2032", "f16"),
                 node("y", "matmul", "`x`, `w`"));
  for (const std::string& text :
       {linear(260, 80, 584, DType::f16), linear(8192, 224, 584, DType::f16),
        linear(8192, 368, 584, DType::f16), linear(8192, 1040, 584, DType::f16),
        linear(8192, 80, 3080, DType::f16), bare}) {
    schedules.insert(compile(read(text), {}).plan.kernels.back().schedule);
    check_graph(text, {{"rows", 259}}, DType::f16, {}, {Target{}});
  }
  CHECK(schedules.size() == 6);
  for (const int columns : {1002, 77})
    check_graph(linear(300, columns, 72, DType::bf16), {{"rows", 131}}, DType::bf16);
}

// Attention of [2, queries, size] over [2, keys, size]. `mask` gives "keep" from "i" and "j".
std::string attention(int queries, int keys, int size, DType dtype, const std::string& mask,
                      const std::string& fill = "`-inf`") {
  const std::string type(name_of(dtype));
  const auto rows = [&](const char* name, int count) {
    return input(name, fmt::format("2, {}, {}", count, size), type);
  };
  return graph_text(
      rows("q", queries) + ", " + rows("k", keys) + ", " + rows("v", keys) + ", " +
          input("holes", fmt::format("{}, {}", queries, keys), "bool"),
      fmt::format(
          "{{`out`: `j`, `op`: `iota`, `size`: {}}}, {{`out`: `row`, `op`: `iota`, `size`: {}}}, ",
          keys, queries) +
          node("i", "reshape", "`row`", "`shape`: [-1, 1]") + ", " + mask + ", " +
          node("kt", "transpose", "`k`", "`perm`: [0, 2, 1]") + ", " +
          node("s", "matmul", "`q`, `kt`") + ", " + node("scaled", "mul", "`s`, 0.11") + ", " +
          node("masked", "where", "`keep`, `scaled`, " + fill) + ", " +
          node("p", "softmax", "`masked`") + ", " + node("y", "matmul", "`p`, `v`"));
}

const std::string kCausal = node("keep", "le", "`j`, `i`");
const std::string kHoles = node("keep", "not", "`holes`");
const std::string kWindow =
    node("gap", "sub", "`i`, `j`") + ", " + node("near", "lt", "`gap`, 70") + ", " +
    node("past", "ge", "`gap`, 0") + ", " + node("keep", "and", "`near`, `past`");

TEST_CASE("attention over several tiles, for each width of head") {
  const auto reached = check_graph(attention(300, 300, 24, DType::f16, kCausal), {}, DType::f16);
  CHECK(reached.contains("attention_plain"));
  CHECK(reached.contains("attention_wgmma") == is_hopper());
  check_graph(attention(400, 400, 16, DType::bf16, kWindow), {}, DType::bf16);
  check_graph(attention(65, 130, 128, DType::f16, kHoles), {}, DType::f16);
  check_graph(attention(70, 70, 256, DType::f16, kCausal), {}, DType::f16);
  check_graph(attention(33, 33, 7, DType::f32, kCausal), {}, DType::f32);
}

TEST_CASE("one query over keys that are split between blocks") {
  CHECK(check_graph(attention(1, 700, 64, DType::f16, kHoles), {}, DType::f16)
            .contains("attention_one_query"));
  check_graph(attention(1, 2300, 80, DType::f32, kHoles), {}, DType::f32);
}

TEST_CASE("a fully masked row is NaN under -inf, and the mean of the values under a finite fill") {
  const auto mask_first_row = [](Tensors& inputs) {
    for (int key = 0; key < 140; ++key) inputs["holes"].set(key, int64_t{1});
  };
  for (const int queries : {1, 20}) {
    for (const char* fill : {"`-inf`", "-60000"})
      check_graph(attention(queries, 140, 16, DType::f16, kHoles, fill), {}, DType::f16,
                  mask_first_row);
  }
  check_graph(attention(20, 140, 16, DType::bf16, kHoles, "-3.3e38"), {}, DType::bf16,
              mask_first_row);
}

TEST_CASE("keys that a causal mask excludes contribute nothing, even when they are not finite") {
  const Gpu gpu = require_gpu();
  const Graph graph = read(attention(40, 40, 16, DType::f16, kCausal));
  const Tensors inputs = random_inputs(graph, {});
  const Tensor expected = run(graph, inputs);
  for (int column = 0; column < 16; ++column) {
    inputs.at("k").set(38 * 16 + column, NAN);
    inputs.at("v").set(39 * 16 + column, INFINITY);
    for (const int query : {38, 39}) expected.set(query * 16 + column, NAN);
  }
  for (const Target& target : targets_of(gpu)) {
    const Difference difference =
        compare(load_on(gpu, graph, {.target = target}).run(inputs).at("y"), expected);
    CHECK_MESSAGE(difference.error <= fuzz::tolerance_of(DType::f16), difference.description);
  }
}

TEST_CASE("scores beyond the range of f16 do not overflow") {
  const Gpu gpu = require_gpu();
  const Graph graph = read(attention(20, 20, 16, DType::f16, kCausal));
  Tensors inputs = random_inputs(graph, {});
  for (const char* name : {"q", "k"})
    inputs[name] = random_floats(name, DType::f16, {2, 20, 16}, 300, 30);
  Tensors wide = inputs;
  for (const char* name : {"q", "k", "v"}) wide[name] = convert(inputs[name], DType::f32);
  const Tensor expected = run(read(attention(20, 20, 16, DType::f32, kCausal)), wide);
  for (const Target& target : targets_of(gpu)) {
    CHECK(compare(load_on(gpu, graph, {.target = target}).run(inputs).at("y"), expected).error <=
          fuzz::tolerance_of(DType::f16));
  }
}

TEST_CASE("a norm neither overflows in f16 nor cancels when the mean is large") {
  const auto norm = [](const char* type) {
    return graph_text(input("x", "3, 520", type),
                      node("y", "layer_norm", "`x`, 1, 0", "`eps`: 1e-5"));
  };
  check_graph(norm("f16"), {}, DType::f16, [](Tensors& inputs) {
    inputs["x"] = random_floats("x", DType::f16, {3, 520}, 0, 3000);
  });
  check_graph(norm("f32"), {}, DType::f16, [](Tensors& inputs) {
    inputs["x"] = random_floats("x", DType::f32, {3, 520}, 3000, 1);
  });
}

TEST_CASE("each size of team, on long rows and down columns") {
  for (const char* shape : {"2, 3001", "1, 40000"}) {
    check_graph(graph_text(input("x", shape), node("y", "log_softmax", "`x`")), {}, DType::f32);
    check_graph(graph_text(input("x", shape), node("y", "argmax", "`x`")), {}, DType::f32);
  }
  check_graph(graph_text(input("x", "17, 8500"), node("y", "softmax", "`x`", "`axis`: 0")), {},
              DType::f32);
}

TEST_CASE("a position out of range is an error, and the model still works") {
  const Gpu gpu = require_gpu();
  const Graph graph = read(graph_text(input("table", "5, 8") + ", " + input("at", "2", "i32"),
                                      node("y", "gather", "`table`, `at`")));
  GpuModel model = load_on(gpu, graph, {.target = targets_of(gpu)[0]});
  const Tensors inputs{{"table", counting({5, 8})}, {"at", counting({2}, DType::i32)}};
  inputs.at("at").set(1, int64_t{5});
  check_error([&] { model.run(inputs); }, "range");
  inputs.at("at").set(1, int64_t{-5});
  CHECK(numbers_of(model.run(inputs).at("y")) == numbers_of(run(graph, inputs)));
}

TEST_CASE("names from a graph stay text") {
  const std::string name = R"(*/ }\n#error \\)";
  check_graph(
      graph_text(
          input(name, "`int`, `row`") + ", " + input("lane", "`row`") + ", " + input("1", "`row`"),
          node("float", "add", "`" + name + "`, `lane`") + ", " +
              node("größe", "mul", "`float`, `1`") + ", " + node("load", "softmax", "`größe`") +
              ", " + node("y", "mul", "`load`, `float`")),
      {{"int", 3}, {"row", 40}}, DType::f32);
}

}  // namespace
}  // namespace tinyfuse::testing
