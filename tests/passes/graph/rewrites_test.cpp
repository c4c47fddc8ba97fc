// The smaller graph passes, each against the oracle.
#include <algorithm>
#include <cmath>

#include "passes/fusion/invert_view.h"
#include "passes/graph/graph_passes.h"
#include "passes/lm/lm_passes.h"
#include "passes/lower/split_depth.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

Bindings prompt() { return {{"batch", 2}, {"tokens", 7}}; }

const Node& output_of(const Graph& graph) { return graph[graph.outputs.at(0).node]; }

// The output that compile() gives for one input, x.
std::vector<double> compiled_result(const std::string& statements, const std::vector<double>& x) {
  const Graph graph = compile(graph_of(statements), {}).graphs.back();
  const TensorType& type = graph[nodes_of(graph, Op::input).at(0)].type;
  const Tensor input = Tensor::zeros(type.dtype, evaluate(type.shape, {}));
  for (int64_t k = 0; k < input.count(); ++k) input.set(k, x.at(k));
  const Tensor y = run(graph, {}, {{"x", input}}).at("y");
  std::vector<double> result(y.count());
  for (int64_t k = 0; k < y.count(); ++k) result[k] = as_double(y.get(k));
  return result;
}

TEST_CASE("simplify shares, folds and drops nodes") {
  const Graph source = graph_of(R"(
      input x f32 `n`, 6;  a = sin x;  b = sin x;  dead = cos x;  one = sub 3 2;  c = mul a one;
      t = transpose c;  u = transpose t;  y = add u b;)");
  const Graph graph = simplify(source);
  CHECK(graph.size() == 3);
  CHECK(error_against(source, graph, {{"n", 3}}) == 0);
}

TEST_CASE("a gather by positions that provably fit is a view, and no other is") {
  const auto gathers_in = [](const std::string& indices) {
    const Graph source = graph_of(
        "input x f32 24;  i = iota | `size`: 4;  j = iota | `size`: 6;"
        "row = reshape i | `shape`: [4, 1];" +
        indices + "y = gather x at;");
    const Graph graph = simplify(source);
    CHECK(error_against(source, graph, {}) == 0);
    return count_of(graph, Op::gather);
  };
  CHECK(gathers_in("start = mul row 6;  at = add start j;") == 0);
  CHECK(gathers_in("later = add j 4;  at = concat i later;") == 0);
  CHECK(gathers_in("later = add j 5;  at = concat i later;") == 1);
  CHECK(gathers_in("at = sub j 1;") == 1);
  CHECK(gathers_in("low = lt j 1;  at = where low 9 j;") == 1);
  const Graph beyond = simplify(graph_of("input x f32 5;  j = iota | `size`: 6;  y = gather x j;"));
  CHECK(count_of(beyond, Op::gather) == 1);
}

TEST_CASE("rewrites keep the edge cases of arithmetic") {
  using Numbers = std::vector<double>;
  CHECK(std::isnan(compiled_result("input x f32 1;  y = max x 0;", {NAN})[0]));
  CHECK(std::isnan(compiled_result("input x f32 1;  n = max nan 0;  y = add x n;", {1})[0]));
  CHECK(std::isnan(compiled_result("input x f32 1;  y = mul x 0;", {INFINITY})[0]));
  CHECK(compiled_result("input x i32 2;  y = div x 2;", {-7, 7}) == Numbers{-4, 3});
  CHECK(compiled_result(
            "input x f32 1;  h = cast x | `dtype`: `f16`;  y = cast h | `dtype`: `f32`;", {2049}) ==
        Numbers{2048});
  CHECK(compiled_result("input x f32 1;  z = iota | `size`: 0;  f = cast z | `dtype`: `f32`;  e = "
                        "add x f;  y = concat e x;",
                        {5}) == Numbers{5});
  CHECK(compiled_result("input x f32 3;  r = slice x | `step`: -1;  y = argmax r;", {9, 1, 2}) ==
        Numbers{2});
  CHECK(compiled_result("input x f16 2;  y = rms_norm x 1 | `eps`: 0;", {1000, -1000}) ==
        Numbers{1, -1});
  CHECK(compiled_result("input x f32 2;  y = layer_norm x 1 0 | `eps`: 0;", {1e6 + 1, 1e6 - 1}) ==
        Numbers{1, -1});
}

TEST_CASE("fold_norms leaves a norm with no weights of its own") {
  const std::string inputs =
      "input x f32 `n`, 8;  weight g f32 8;  weight s f32 8;  weight w f32 8, 8;  weight b f32 8;";
  const auto is_folded = [&](const std::string& statements) {
    const Graph source = graph_of(inputs + statements);
    const Graph graph = fold_norms(simplify(source));
    CHECK(error_against(source, graph, {{"n", 3}}) < 1e-5);
    const std::vector<NodeId> matmuls = nodes_of(graph, Op::matmul);
    return std::any_of(matmuls.begin(), matmuls.end(), [&](NodeId id) {
      return is_pointwise(graph[graph[id].inputs[1]], Pointwise::mul);
    });
  };
  const std::string norm = "h = layer_norm x g s | `eps`: 1e-5;";
  CHECK(is_folded(norm + "m = matmul h w;  y = add m b;"));
  CHECK(is_folded(norm + "m = matmul h w;  y = add m b;  output y;  output m;  output h;"));
  CHECK(is_folded(
      "h = rms_norm x g | `eps`: 1e-5;  t = transpose w;  m = matmul h t;  y = add m b;"));
  CHECK_FALSE(is_folded("h = mul x g;  y = matmul h w;"));
  CHECK_FALSE(is_folded(norm + "m = matmul h w;  y = matmul m w;"));
  CHECK_FALSE(is_folded(norm + "c = slice w | `axis`: 1, `stop`: `n`;  y = matmul h c;"));
}

TEST_CASE("merge_matmuls joins the projections of one input, and pairs columns that meet") {
  const auto merged = [](const std::string& statements) {
    const Graph source = graph_of(
        "input x f32 `n`, 8;  input z f32 8, 6;  weight a f32 8, 6;  weight b f32 8, 6;"
        "g = matmul x a;" +
        statements);
    const Graph graph = merge_matmuls(simplify(source));
    CHECK(error_against(source, graph, {{"n", 3}}) < 1e-6);
    std::string matmuls;
    for (const NodeId id : nodes_of(graph, Op::matmul))
      matmuls += graph[id].paired ? "paired;" : "plain;";
    return matmuls;
  };
  CHECK(merged("u = matmul x b;  output g;  output u;") == "plain;");
  CHECK(merged("u = matmul x b;  s = silu g;  y = mul s u;") == "paired;");
  CHECK(merged("u = matmul x b;  y = mul g u;  output y;  output u;") == "paired;");
  // Another input, and a right operand that is no weight.
  CHECK(merged("e = exp x;  u = matmul e b;  y = mul g u;") == "plain;plain;");
  CHECK(merged("u = matmul x z;  y = mul g u;") == "plain;plain;");
}

TEST_CASE("set_precision rounds the operands of products, and nothing else") {
  const Graph source = small_gpt2();
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Graph graph = set_precision(prepare_for_cpu(source, {}).forward, dtype);
    for (const Node& node : graph.nodes) {
      const bool multiplies =
          node.op == Op::matmul || node.op == Op::scores || node.op == Op::attention;
      if (multiplies) CHECK(graph[node.inputs[1]].type.dtype == dtype);
      if (multiplies || node.op == Op::reduce || node.op == Op::pointwise)
        CHECK(!is_half(node.type.dtype));
    }
    const double error = error_against(source, graph, prompt());
    CHECK(error > 0);
    CHECK(error < (dtype == DType::f16 ? 3e-3 : 3e-2));
  }
}

TEST_CASE("in f16, neither scores nor a mask's fill overflow") {
  const Graph source = graph_of(R"(
      input x f32 5, 8;  q = mul x 300;  k = transpose q;  s = matmul q k;  t = mul s 1e-6;
      j = iota | `size`: 5;  i = reshape j | `shape`: [5, 1];  m = lt j i;  l = where m t -1e9;
      p = softmax l;  y = matmul p x;)");
  CHECK(error_against(source, compile(source, {.dtype = DType::f16}), {}) < 3e-3);
}

TEST_CASE("work on weights alone is hoisted, and programs share its results") {
  const Graph source = simplify(graph_of(R"(
      input x f32 `n`, 8;  weight w f32 8, 4;  e = exp w;  y = matmul x e;)"));
  WeightGraph weights;
  const Graph graph = weights.hoist_from(source);
  CHECK(count_of(graph, Op::pointwise) == 0);
  CHECK(to_string(weights.hoist_from(source)) == to_string(graph));
  const Graph work = weights.finish();
  CHECK(work.outputs.size() == 1);
  CHECK(to_string(output_of(work).type) == "f32[4, 8]");
  CHECK(error_against(source, Compilation{{.weights = work}, {}, {graph}}, {{"n", 3}}) < 1e-6);
}

TEST_CASE("a product of weights is hoisted, though it is larger than they are") {
  const Graph source = simplify(graph_of(R"(
      input x f32 1, 2048;  weight u f32 2048, 2;  weight v f32 2, 2048;
      w = matmul u v;  y = matmul x w;)"));
  CHECK(count_of(WeightGraph().hoist_from(source), Op::matmul) == 1);
}

TEST_CASE("a fixed shape whose values depend on a size is not hoisted") {
  const Graph source = graph_of(R"(
      input x f32 `n + 1`, 2;  weight w f32 2;  j = iota | `size`: `2 * n + 2`;
      r = reshape j | `shape`: [2, `n + 1`];  c = slice r | `axis`: 1, `stop`: 1;
      d = reshape c | `shape`: [2];  f = cast d | `dtype`: `f32`;  p = mul f w;  y = add x p;)");
  CHECK(error_against(source, compile(source, {}), {{"n", 3}}) < 1e-6);
}

TEST_CASE("all the passes together keep GPT-2's logits") {
  const Graph source = small_gpt2();
  CHECK(error_against(source, compile(source, {.dtype = DType::f32, .max_batch = 2}), prompt()) <
        1e-5);
  CHECK(error_against(source, compile(source, {.max_batch = 2}), prompt()) < 3e-3);
}

TEST_CASE("keep_last_tokens sinks its slice until tokens meet") {
  const std::string whole = R"(
      input x f32 2, `n + 1`, 8;  weight w f32 8, 8;  a = matmul x w;  m = reduce_max a | `axis`: 1, `keepdims`: true;
      b = sub a m;  c = softmax b;  z = matmul c w;)";
  const Graph graph = keep_last_tokens(simplify(graph_of(whole + "y = relu z;")), 1);
  const std::vector<NodeId> matmuls = nodes_of(graph, Op::matmul);
  CHECK(to_string(graph[matmuls.at(0)].shape()) == "[2, n + 1, 8]");
  CHECK(to_string(graph[matmuls.at(1)].shape()) == "[2, 1, 8]");
  const Graph sliced = graph_of(whole + "r = relu z;  y = slice r | `axis`: 1, `start`: -1;");
  CHECK(error_against(sliced, graph, {{"n", 4}}) < 1e-6);
}

TEST_CASE("an inverted view meets each of its elements once, where the view reads it") {
  const auto inverts = [](const std::string& statements) {
    const Graph graph = simplify(graph_of("input x f32 4, 6;" + statements));
    const Node& view = output_of(graph);
    const Shape& shape = graph[0].shape();
    const auto placement =
        invert_view(view, shape, {{Size::index("row", 4), Size::index("column", 6)}});
    if (!placement) return false;
    int64_t met = 0;
    for (int64_t k = 0; k < 24; ++k) {
      const Bindings point{{"row", k / 6}, {"column", k % 6}};
      const std::vector<int64_t> guard = evaluate(placement->guard, point);
      if (std::any_of(guard.begin(), guard.end(), [](int64_t value) { return value < 0; }))
        continue;
      const std::vector<int64_t> at = evaluate(placement->index, point);
      CHECK(flatten(apply_map(view.map, Index(at.begin(), at.end())), shape) == k);
      ++met;
    }
    CHECK(element_count(view.shape()) == met);
    return true;
  };
  CHECK(inverts("y = transpose x;"));
  CHECK(inverts("y = reshape x | `shape`: [3, 8];"));
  CHECK(inverts("y = slice x | `axis`: 1, `step`: -1;"));
  CHECK(
      inverts("s = slice x | `axis`: 1, `start`: 2;  r = reshape s | `shape`: [4, 2, 2];  y = "
              "transpose r;"));
  CHECK(inverts("y = slice x | `step`: 2;"));
  CHECK_FALSE(inverts("y = broadcast x | `shape`: [2, 4, 6];"));
}

}  // namespace
}  // namespace tinyfuse::testing
