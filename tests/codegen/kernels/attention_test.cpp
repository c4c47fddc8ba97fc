// Each attention template at the edges of its tiles and of its numbers.
#include <array>
#include <cmath>

#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

// Attention of [heads, queries, size] over [heads, keys, size].
// `mask` gives "keep" from "i" and "j".
std::string attention(int queries, int keys, int size, DType dtype, const std::string& mask,
                      const std::string& fill = "`-inf`", const std::string& heads = "2") {
  const std::string type(name_of(dtype));
  const auto rows = [&](const char* name, int count) {
    return input(name, fmt::format("{}, {}, {}", heads, count, size), type);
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

std::string window(int keys) {
  return node("gap", "sub", "`i`, `j`") + ", " +
         node("near", "lt", fmt::format("`gap`, {}", keys)) + ", " +
         node("past", "ge", "`gap`, 0") + ", " + node("keep", "and", "`near`, `past`");
}

TEST_CASE("attention over several tiles, for each width of head") {
  const auto reached = check_graph(attention(300, 300, 24, DType::f16, kCausal), {}, DType::f16);
  CHECK(reached.contains("attention_plain"));
  CHECK(reached.contains("attention_wgmma") == is_hopper());
  check_graph(attention(400, 400, 16, DType::bf16, window(70)), {}, DType::bf16);
  check_graph(attention(65, 130, 128, DType::f16, kHoles), {}, DType::f16);
  check_graph(attention(70, 70, 256, DType::f16, kCausal), {}, DType::f16);
  check_graph(attention(33, 33, 7, DType::f32, kCausal), {}, DType::f32);
}

// Attention of [4, 2, 150, size] over 272 keys, to whose scores `term` is added.
std::string attention_with(const std::string& inputs, const std::string& term, int size,
                           const char* type) {
  const auto rows = [&](const char* name, int count) {
    return input(name, fmt::format("4, 2, {}, {}", count, size), type) + ", ";
  };
  return graph_text(rows("q", 150) + rows("k", 272) + rows("v", 272) + inputs,
                    term + ", " + node("kt", "transpose", "`k`", "`perm`: [0, 1, 3, 2]") + ", " +
                        node("s", "matmul", "`q`, `kt`") + ", " +
                        node("scaled", "mul", "`s`, 0.2") + ", " +
                        node("sum", "add", "`scaled`, `term`") + ", " +
                        node("p", "softmax", "`sum`") + ", " + node("y", "matmul", "`p`, `v`"));
}

TEST_CASE("tiles of padding are not read, wherever they lie") {
  if (require_gpu().capability < 80) return;
  const std::string text = attention_with(input("pads", "4, 1, 1, 272", "bool"),
                                          node("term", "where", "`pads`, `-inf`, 0.0"), 16, "f32");
  const Graph graph = read(text);
  Tensors inputs = random_inputs(graph, {});
  // On the right, on the left, in the middle and everywhere.
  constexpr std::array<std::pair<int, int>, 4> kPadding = {
      {{70, 272}, {0, 141}, {100, 260}, {0, 272}}};
  for (int64_t i = 0; i < int64_t{4} * 272; ++i)
    inputs.at("pads").set(
        i, int64_t{i % 272 >= kPadding[i / 272].first && i % 272 < kPadding[i / 272].second});
  const Tensor expected =
      evaluate(graph, {}, [&](const Node& leaf) { return inputs.at(leaf.name); }).at("y");
  for (int64_t i = 0; i < inputs.at("v").count(); ++i) {
    if (as_double(inputs.at("pads").get(i / (2 * 272 * 16) * 272 + i / 16 % 272)) != 0)
      inputs.at("v").set(i, double{NAN});
  }
  for (const DType dtype : {DType::f16, DType::f32}) {
    const Tensor y =
        load_on(require_gpu(), graph, {.target = targets_of(require_gpu())[0], .dtype = dtype})
            .run(inputs)
            .at("y");
    CHECK(compare(y, expected).error <= fuzz::tolerance_of(dtype));
  }
}

TEST_CASE("a bias goes through shared memory, for each query or for all") {
  for (const char* shape : {"2, 150, 272", "4, 1, 1, 272"}) {
    const std::string text =
        attention_with(input("bias", shape, "f16"), node("term", "neg", "`bias`"), 16, "f16");
    CHECK(to_string(compile(read(text), {}).kernels[0]).find("biased_score") != std::string::npos);
    check_graph(text, {}, DType::f16);
  }
}

TEST_CASE("heads go in sets of 128, and those that are left over join the last") {
  check_graph(attention(9, 9, 8, DType::f16, kCausal, "`-inf`", "261"), {}, DType::f16);
}

// The queries are the last of the keys. Values are wider than keys, so their strides differ.
std::string attention_from_the_end(int queries, const std::string& mask) {
  return graph_text(
      input("q", fmt::format("2, {}, 8", queries), "f16") + ", " +
          input("k", "2, `keys`, 8", "f16") + ", " + input("v", "2, `keys`, 16", "f16"),
      fmt::format("{{`out`: `j`, `op`: `iota`, `size`: `keys`}}, {{`out`: `row`, `op`: `iota`, "
                  "`size`: {}}}, ",
                  queries) +
          node("column", "reshape", "`row`", "`shape`: [-1, 1]") + ", " +
          node("i", "add", fmt::format("`column`, `keys - {}`", queries)) + ", " + mask + ", " +
          node("kt", "transpose", "`k`", "`perm`: [0, 2, 1]") + ", " +
          node("s", "matmul", "`q`, `kt`") + ", " + node("masked", "where", "`keep`, `s`, `-inf`") +
          ", " + node("p", "softmax", "`masked`") + ", " + node("y", "matmul", "`p`, `v`"));
}

// Scores rise with the key in one head and fall in the other, so the keys at a mask's two edges
// decide the result.
void check_edges(int queries, const std::string& mask, int64_t fewest_keys, int64_t most_keys) {
  const Gpu gpu = require_gpu();
  const Graph graph = read(attention_from_the_end(queries, mask));
  for (const Target& target : targets_of(gpu)) {
    GpuInstance model = load_on(gpu, graph, {.target = target});
    for (int64_t keys = fewest_keys; keys <= most_keys; ++keys) {
      Tensors inputs = random_inputs(graph, {{"keys", keys}});
      const Tensor& q = inputs["q"];
      for (int64_t i = 0; i < q.count(); ++i) q.set(i, i < q.count() / 2 ? 0.25 : -0.25);
      for (int64_t i = 0; i < inputs["k"].count(); ++i) inputs["k"].set(i, i / 8 % keys);
      const Difference difference = compare(model.run(inputs).at("y"), run(graph, inputs));
      CHECK_MESSAGE(difference.error <= fuzz::tolerance_of(DType::f16), name_of(target.tier),
                    " tier, ", keys, " keys: ", difference.description);
    }
  }
}

TEST_CASE("a mask's edge may fall on either side of a tile's") {
  // The first query sees 126 to 129 keys.
  check_edges(64, kCausal, 189, 192);
  // The last query's window begins at keys 63 to 66.
  check_edges(64, window(200), 263, 266);
  // The first query's window begins at keys 62 to 64.
  check_edges(64, window(200), 325, 327);
  check_edges(1, kCausal, 127, 129);
  // A few queries share a block, and their keys are split between two.
  check_edges(5, kCausal, 256, 258);
  check_edges(8, window(252), 270, 270);
}

TEST_CASE("f32 attention keeps its accuracy on tensor cores") {
  const bool has_mma = require_gpu().capability >= 80;
  for (const auto& [tokens, size] : {std::pair{150, 8}, {100, 72}, {50, 136}, {40, 256}}) {
    const auto reached =
        check_graph(attention(tokens, tokens, size, DType::f32, kCausal), {}, DType::f32);
    CHECK(reached.contains("attention_mma") == has_mma);
  }
  // A large bias of the keys cancels in the softmax, but an error in their products would not.
  check_graph(attention(40, 40, 64, DType::f32, kCausal), {}, DType::f32, [](Tensors& inputs) {
    inputs["k"] = random_floats("k", DType::f32, {2, 40, 64}, 30, 1);
  });
  // Far outside the range of f16.
  check_graph(attention(20, 90, 16, DType::f32, kHoles), {}, DType::f32, [](Tensors& inputs) {
    inputs["q"] = random_floats("q", DType::f32, {2, 20, 16}, 0, 1e-12);
    inputs["k"] = random_floats("k", DType::f32, {2, 90, 16}, 0, 1e12);
    inputs["v"] = random_floats("v", DType::f32, {2, 90, 16}, 0, 1e-15);
  });
}

TEST_CASE("the large tiles that many heads get") {
  for (const DType dtype : {DType::f16, DType::f32}) {
    const std::string text = attention(200, 200, 40, dtype, kCausal, "`-inf`", "`heads`");
    for (const Target& target : targets_of(require_gpu())) {
      const std::string schedule =
          compile(read(text), {.target = target}).plan.kernels.back().schedule;
      CHECK((target.tier == Tier::plain || schedule.find(" 128x") != std::string::npos));
    }
    check_graph(text, {{"heads", 2}}, dtype);
  }
}

TEST_CASE("the tiles that only a tuner or a user picks") {
  const auto text = [](int size) { return attention(400, 400, size, DType::f16, kCausal); };
  if (is_hopper()) {
    check_tile(text(24), {}, Tier::wgmma, "128x64,stages=3");
    check_tile(text(72), {}, Tier::wgmma, "64x128,stages=3");
  }
  if (require_gpu().capability < 80) return;
  for (const char* tile : {"128x32", "64x16", "32x16"}) check_tile(text(24), {}, Tier::mma, tile);
}

TEST_CASE("two warpgroups that take turns on the keys add up to one softmax") {
  if (!is_hopper()) return;
  // Scores rise in one head and fall in the other: by less in a tile than makes a new top, and by
  // more in a few.
  const auto slope = [](Tensors& inputs) {
    const Tensor& q = inputs["q"];
    for (int64_t i = 0; i < q.count(); ++i) q.set(i, i < q.count() / 2 ? 0.25 : -0.25);
    for (int64_t i = 0; i < inputs["k"].count(); ++i) inputs["k"].set(i, 0.06 * (i / 16 % 600));
  };
  // The first row keeps no key, and the second none of one warpgroup's.
  const auto mask_rows = [](Tensors& inputs) {
    for (int key = 0; key < 2 * 200; ++key) inputs["holes"].set(key, int64_t{key < 200 + 128});
  };
  for (const char* tile : {"64x64,ping-pong", "64x128,ping-pong"}) {
    CAPTURE(tile);
    const auto check = [&](const std::string& text, const std::function<void(Tensors&)>& amend) {
      check_graph(text, {}, DType::f16, amend, {Target{}}, {{{"", parse_tile(tile)}}});
    };
    check(attention(600, 600, 16, DType::f16, kCausal), slope);
    check(attention(330, 330, 40, DType::f16, window(70)), {});
    check(attention(20, 200, 16, DType::f16, kHoles), mask_rows);
    check(attention(20, 200, 16, DType::f16, kHoles, "-60000"), mask_rows);
  }
  check_tile(attention(200, 200, 128, DType::f16, kCausal), {}, Tier::wgmma, "64x64,ping-pong");
}

TEST_CASE("a few queries over keys that are split between blocks") {
  CHECK(check_graph(attention(1, 700, 64, DType::f16, kHoles), {}, DType::f16)
            .contains("attention_few_queries"));
  check_graph(attention(3, 300, 136, DType::bf16, kHoles), {}, DType::bf16);
  check_graph(attention(1, 2300, 80, DType::f32, kHoles), {}, DType::f32);
}

TEST_CASE("every split of a long row has a block, also where the length is a symbol") {
  // So many heads fill the card, and so only their length splits them.
  const auto rows = [](const char* name, const char* count) {
    return input(name, fmt::format("`heads`, {}, 8", count), "f16");
  };
  const std::string text =
      graph_text(rows("q", "1") + ", " + rows("k", "`keys`") + ", " + rows("v", "`keys`"),
                 node("kt", "transpose", "`k`", "`perm`: [0, 2, 1]") + ", " +
                     node("s", "matmul", "`q`, `kt`") + ", " + node("p", "softmax", "`s`") + ", " +
                     node("y", "matmul", "`p`, `v`"),
                 "`symbols`: {`keys`: {`min`: 1}}");
  for (const int64_t keys : {3000, 9000}) {
    CHECK(check_graph(text, {{"heads", 2}, {"keys", keys}}, DType::f16, {},
                      {targets_of(require_gpu())[0]})
              .contains("attention_few_queries"));
  }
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
  const Graph graph = read(attention_from_the_end(40, kCausal));
  const Tensors inputs = random_inputs(graph, {{"keys", 40}});
  const Tensor expected = run(graph, inputs);
  for (int column = 0; column < 16; ++column) {
    inputs.at("k").set(38 * 8 + column % 8, NAN);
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
  // The second gives scores whose own rounding is larger than any exponent.
  for (const double mean : {300, 30000}) {
    for (const char* name : {"q", "k"})
      inputs[name] = random_floats(name, DType::f16, {2, 20, 16}, mean, mean / 10);
    Tensors wide = inputs;
    for (const char* name : {"q", "k", "v"}) wide[name] = convert(inputs[name], DType::f32);
    const Tensor expected = run(read(attention(20, 20, 16, DType::f32, kCausal)), wide);
    for (const Target& target : targets_of(gpu)) {
      CHECK(compare(load_on(gpu, graph, {.target = target}).run(inputs).at("y"), expected).error <=
            fuzz::tolerance_of(DType::f16));
    }
  }
}

}  // namespace
}  // namespace tinyfuse::testing
