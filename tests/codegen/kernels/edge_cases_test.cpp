// Edge cases of arithmetic and of the cache, through generated kernels.
#include <fmt/ranges.h>

#include <cmath>

#include "engine/weights/random.h"
#include "ir/eval/compare.h"
#include "tests/codegen/kernels/running.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

Tensor tensor_of(DType dtype, const std::vector<int64_t>& shape, const Numbers& numbers) {
  Tensor tensor = Tensor::zeros(dtype, shape);
  for (int64_t k = 0; k < tensor.count(); ++k) tensor.set(k, numbers.at(k));
  return tensor;
}

Tensor run_kernels(const std::string& text, const Tensors& inputs) {
  const Gpu gpu = require_gpu();
  return load_on(gpu, read(text), {.target = targets_of(gpu)[0]}).run(inputs).at("y");
}

// The result of some nodes on the one input x.
Numbers result_of(const std::string& nodes, DType dtype, const std::vector<int64_t>& shape,
                  const Numbers& numbers) {
  const std::string x =
      input("x", fmt::format("{}", fmt::join(shape, ", ")), std::string(name_of(dtype)));
  return numbers_of(run_kernels(graph_text(x, nodes), {{"x", tensor_of(dtype, shape, numbers)}}));
}

TEST_CASE("argmax through a view gives the view's position") {
  const std::string nodes = node("t", "transpose", "`x`") + ", " +
                            node("back", "slice", "`t`", "`axis`: 1, `step`: -1") + ", " +
                            node("y", "argmax", "`back`");
  CHECK(result_of(nodes, DType::f32, {3, 2}, {9, 7, 1, 7, 2, 3}) == Numbers{2, 1});
}

TEST_CASE("max keeps NaN, division rounds down, and a chain of casts rounds at each") {
  const std::string largest = node("m", "max", "`x`, 0") + ", " + node("y", "reduce_max", "`m`");
  const Numbers rows = result_of(largest, DType::f32, {2, 3}, {1, NAN, 2, -1, -2, -3});
  CHECK(std::isnan(rows[0]));
  CHECK(rows[1] == 0);
  CHECK(result_of(node("y", "div", "`x`, 2"), DType::i32, {2}, {-7, 7}) == Numbers{-4, 3});
  const std::string casts = node("half", "cast", "`x`", "`dtype`: `f16`") + ", " +
                            node("y", "cast", "`half`", "`dtype`: `f32`");
  CHECK(result_of(casts, DType::f32, {2}, {2049, 1e5}) == Numbers{2048, INFINITY});
}

TEST_CASE("a chain of integer comparisons keeps the sign of a negated operand") {
  const auto after_negation = [](const std::string& nodes, const Numbers& numbers) {
    return result_of(node("n", "neg", "`x`") + ", " + nodes, DType::i32, {3}, numbers);
  };
  CHECK(after_negation(node("y", "reduce_min", "`n`"), {4, 6, 4}) == Numbers{-6});
  CHECK(after_negation(node("y", "reduce_max", "`n`"), {4, 6, 5}) == Numbers{-4});
  const auto larger = [](const std::string& out, const std::string& pair) {
    return node(out + "_first", "gt", pair) + ", " +
           node(out, "where", "`" + out + "_first`, " + pair);
  };
  const std::string spelled_out = node("a", "mod", "`x`, 3") + ", " + node("b", "div", "`x`, 2") +
                                  ", " + larger("m", "`a`, `n`") + ", " + larger("y", "`m`, `b`");
  CHECK(after_negation(spelled_out, {-5, 2, 9}) == Numbers{5, 2, 4});
}

TEST_CASE("a row whose length varies within one step of its threads") {
  const std::string text =
      R"({"format": 1, "symbols": {"n": {"min": 20, "max": 30}},
          "inputs": {"x": {"dtype": "f32", "shape": [1, "n"]}},
          "nodes": [{"out": "y", "op": "reduce_sum", "in": ["x"]}], "outputs": ["y"]})";
  const Tensor x = tensor_of(DType::f32, {1, 23}, Numbers(23, 2));
  CHECK(numbers_of(run_kernels(text, {{"x", x}})) == Numbers{46});
}

TEST_CASE("kernels that differ only in the sign of a zero are not shared") {
  const auto inverse = [](const std::string& out, const std::string& x, const std::string& zero) {
    return node(out + "1", "mul", "`" + x + "`, " + zero) + ", " +
           node(out + "2", "div", "1, `" + out + "1`") + ", " +
           node(out, "reduce_max", "`" + out + "2`", "`keepdims`: true");
  };
  const Gpu gpu = require_gpu();
  const Graph graph = read(graph_text(input("x", "4") + ", " + input("z", "4"),
                                      inverse("a", "x", "0.0") + ", " + inverse("b", "z", "-0.0") +
                                          ", " + node("y", "concat", "`a`, `b`")));
  const Tensor ones = tensor_of(DType::f32, {4}, {1, 1, 1, 1});
  GpuInstance model = load_on(gpu, graph, {.target = targets_of(gpu)[0], .disabled = {"fuse"}});
  CHECK(numbers_of(model.run({{"x", ones}, {"z", ones}}).at("y")) == Numbers{INFINITY, -INFINITY});
}

TEST_CASE("size 1 against size 0 gives 0") {
  const std::string text = graph_text(input("one", "2, 1") + ", " + input("none", "`n`"),
                                      node("y", "add", "`one`, `none`"));
  const Tensor y = run_kernels(text, {{"one", counting({2, 1})}, {"none", counting({0})}});
  CHECK(y.shape == std::vector<int64_t>{2, 0});
}

// The model runs in f16, which cannot hold its mask's fill. Its embedding of token 0 is NaN.
TEST_CASE("a cache that an earlier prompt left full of NaN serves a prompt in pieces") {
  const Gpu gpu = require_gpu();
  const Graph graph = read_graph({"mixer.json", R"({"format": 1,
    "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
    "symbols": {"tokens": {"max": 40}},
    "weights": {"table": {"shape": [8, 16]}},
    "nodes": [
      {"out": "x", "op": "gather", "in": ["table", "ids"]},
      {"out": "j", "op": "iota", "size": "tokens"},
      {"out": "i", "op": "reshape", "in": ["j"], "shape": ["tokens", 1]},
      {"out": "causal", "op": "le", "in": ["j", "i"]},
      {"out": "keys", "op": "transpose", "in": ["x"], "perm": [0, 2, 1]},
      {"out": "s", "op": "matmul", "in": ["x", "keys"]},
      {"out": "p", "op": "softmax", "in": [{"op": "where", "in": ["causal", "s", -1e9]}]},
      {"out": "logits", "op": "matmul", "in": ["p", "x"]}],
    "outputs": ["logits"]})"})
                          .graph;
  Tensor table = random_floats("table", DType::f32, {8, 16}, 0, 0.3);
  for (int column = 0; column < 16; ++column) table.set(column, NAN);
  const std::vector<int32_t> text{3, 1, 4, 1, 5, 7, 2, 6};
  const Tensor ids = make_ids(text, {1, 8});
  const Tensor expected = evaluate(graph, {{"batch", 1}, {"tokens", 8}}, [&](const Node& leaf) {
                            return leaf.op == Op::input ? ids : table;
                          }).at("logits");

  for (const Target& target : targets_of(gpu)) {
    GpuInstance loaded =
        load_on(gpu, graph, {.target = target}, [&](const Node&) { return table; });
    REQUIRE(loaded.language_model().cache_obstacle == "");
    Appender model(loaded);
    CHECK(std::isnan(numbers_of(model.append(Tensor::zeros(DType::i32, {1, 40})))[0]));
    model.reset();
    for (const int64_t count : {3, 4, 1}) {
      const Tensor piece = make_ids(std::span(text).subspan(model.length(), count), {1, count});
      const Tensor actual = model.append(piece);
      const Numbers all = numbers_of(expected);
      const Numbers last(all.begin() + 16 * (model.length() - 1), all.end());
      CHECK(compare(actual, tensor_of(DType::f32, {1, 16}, last)).error < 3e-3);
    }
  }
}

}  // namespace
}  // namespace tinyfuse::testing
