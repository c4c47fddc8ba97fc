// Recognising attention and its masks, and refusing what only looks like it.

#include "ir/eval/compare.h"
#include "passes/graph/graph_passes.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

constexpr const char* kScores = R"(
    input q f32 2, `n`, 8;  input k f32 2, `n`, 8;  input v f32 2, `n`, 8;
    kt = transpose k | `perm`: [0, 2, 1];  s = matmul q kt;
    j = iota | `size`: `n`;  i = reshape j | `shape`: [`n`, 1];  causal = le j i;)";

struct Analysed {
  Graph graph;
  std::vector<std::string> notes;

  std::string band() const {
    const std::vector<NodeId> found = nodes_of(graph, Op::attention);
    if (found.empty()) return "not fused";
    const Band& band = graph[found[0]].band;
    return (band.low ? to_string(*band.low) : "") + ".." + (band.high ? to_string(*band.high) : "");
  }
};

// Also checks the result against the oracle. With 8 tokens, every matrix is square.
Analysed analyse(const std::string& statements) {
  const Graph source = graph_of(statements);
  Analysed result;
  result.graph =
      extract_mild_bands(extract_bands(recognise_attention(simplify(source), result.notes)));
  for (const int64_t n : {1, 5, 8})
    CHECK_MESSAGE(error_against(source, result.graph, {{"n", n}}) < 1e-5, statements);
  return result;
}

// The band of an attention whose logits the statements make.
std::string band_of(const std::string& logits) {
  return analyse(kScores + logits + "p = softmax l;  y = matmul p v;").band();
}

void check_refused(const std::string& statements, const std::string& reason) {
  const Analysed result = analyse(statements);
  CHECK(result.band() == "not fused");
  REQUIRE_MESSAGE(result.notes.size() == 1, statements);
  CHECK_MESSAGE(contains(result.notes[0], "\"y\" looks like attention"), result.notes[0]);
  CHECK_MESSAGE(contains(result.notes[0], reason), result.notes[0]);
  CHECK(compile(graph_of(statements), {}).plan.notes == result.notes);
}

TEST_CASE("attention keeps the graph's own scale, or its lack of one") {
  CHECK(band_of("l = mul s 3.7;") == "..");
  CHECK(band_of("l = mul s 1;") == "..");
  CHECK(band_of("t = tanh s;  l = mul t 30;") == "..");
}

TEST_CASE("a bias from a table is gathered with the keys last") {
  const Analysed result = analyse(std::string(kScores) + R"(
      input table f32 3, 2;  d = sub j i;  bucket = mod d 3;  g = gather table bucket;
      b = transpose g | `perm`: [2, 0, 1];  l = add s b;  p = softmax l;  y = matmul p v;)");
  CHECK(result.band() == "..");
  CHECK(to_string(result.graph[nodes_of(result.graph, Op::gather).at(0)].shape()) == "[n, 2, n]");
}

TEST_CASE("positional masks become bands, however they are spelled") {
  CHECK(band_of("l = where causal s -inf;") == "..0");
  CHECK(band_of("later = gt j i;  l = where later -1e9 s;") == "..0");
  CHECK(band_of("m = where causal 0 -inf;  l = add m s;") == "..0");
  CHECK(band_of("c = cast causal | `dtype`: `f32`;  d = sub 1 c;  m = mul d 1e4;  l = sub s m;") ==
        "..0");
  CHECK(band_of("d = sub i j;  near = lt d 3;  m = and causal near;  l = where m s -1e9;") ==
        "-2..0");
  CHECK(band_of("m = ge j i;  l = where m s -inf;") == "0..");
  CHECK(band_of(
            "d = sub j i;  f = cast d | `dtype`: `f32`;  b = add s f;  l = where causal b -1e9;") ==
        "..0");
}

TEST_CASE("a fill that a score can fall below is computed as it is written") {
  const auto compiled_band = [](const std::string& fill, const std::string& scale) {
    const Graph source = graph_of(fmt::format(
        "{} a = abs s;  t = mul a -{};  l = where causal t {};  p = softmax l;  y = matmul p v;",
        kScores, scale, fill));
    const Analysed result{prepare_for_cpu(source, {}).forward};
    CHECK(error_against(source, result.graph, {{"n", 5}}) < 1e-5);
    return result.band();
  };
  CHECK(compiled_band("-1e4", "2e4") == "..");
  CHECK(compiled_band("-1e9", "2e9") == "..");
  CHECK(compiled_band("-1e30", "2e30") == "..");
  CHECK(compiled_band("-3.38e38", "2") == "..0");
}

TEST_CASE("what does not exclude a key is no band") {
  CHECK(band_of("l = where causal s -5;") == "..");
  CHECK(band_of("m = where causal s -inf;  l = tanh m;") == "..");
  CHECK(band_of("m = where causal s -1e4;  l = mul m 0.0001;") == "..");
  CHECK(band_of("m = where causal -1e4 -10001;  l = add s m;") == "..");
  CHECK(band_of("m = where causal s -inf;  l = max m -5;") == "..");
  CHECK(band_of("m = add s -inf;  l = where causal 0 m;") == "..");
}

TEST_CASE("a fully masked row is NaN under -inf, and the mean of V under a finite fill") {
  CHECK(band_of("m = lt j i;  l = where m s -inf;") == "..-1");
  CHECK(band_of("m = lt j i;  l = where m s -1e9;") == "..");
  // A second mask takes the one key that the first leaves to row 0.
  CHECK(band_of("m = cast j | `dtype`: `bool`;  a = where m s -1e9;  l = where causal a -1e9;") ==
        "..");
  CHECK(band_of(R"(m = min j 1;  f = cast m | `dtype`: `f32`;  g = sub f 1;  b = mul g 1e12;
                   a = add s b;  l = where causal a -1e9;)") == "..");
}

TEST_CASE("a guard gives zeros for a fully masked row") {
  const Analysed result = analyse(std::string(kScores) + R"(
      m = lt j i;  l = where m s -inf;  p = softmax l;  top = reduce_max l | `keepdims`: true;
      empty = eq top -inf;  w = where empty 0 p;  y = matmul w v;)");
  CHECK(result.band() == "..-1");
}

TEST_CASE("a padding mask with holes is read key by key") {
  const std::string padded = "input pad bool `n`;  m = and causal pad;";
  CHECK(band_of(padded + "l = where m s -1e9;") == "..");
  const Graph source =
      graph_of(kScores + padded + "l = where m s -inf;  p = softmax l;  y = matmul p v;");
  const Bindings sizes{{"n", 6}};
  const Tensors leaves = random_leaves(source, sizes);
  for (int64_t key = 0; key < 6; ++key) leaves.at("pad").set(key, int64_t{key % 3 != 1});
  const Graph fused = prepare_for_cpu(source, {}).forward;
  CHECK(count_of(fused, Op::attention) == 1);
  CHECK(compare(run(fused, sizes, leaves).at("y"), run(source, sizes, leaves).at("y")).error <
        1e-5);
}

TEST_CASE("K is read as the graph permutes it") {
  const std::string inputs = "input q f32 8, 8, 8;  input k f32 8, 8, 8;  input v f32 8, 8, 8;";
  for (const char* perm : {"0, 1, 2", "0, 2, 1", "1, 0, 2", "1, 2, 0", "2, 0, 1", "2, 1, 0"}) {
    CHECK(analyse(inputs + "kt = transpose k | `perm`: [" + perm +
                  "];  s = matmul q kt;  p = softmax s;  y = matmul p v;")
              .band() == "..");
  }
}

TEST_CASE("a near match is left alone, with a note") {
  const std::string scores = kScores;
  check_refused(scores + "p = softmax s | `axis`: 1;  y = matmul p v;",
                "does not sum over the keys");
  check_refused(scores + "p = softmax s;  y = matmul p v;  output y;  output p;",
                "\"p\" is needed elsewhere");
  check_refused(scores + "p = softmax s;  y = matmul p v;  z = reduce_sum s;  output y;  output z;",
                "\"s\" is needed elsewhere");
  check_refused(scores + "p = softmax s;  w = where causal p 0;  y = matmul w v;",
                "after the softmax");
  check_refused(
      scores + "e = exp s;  t = reduce_sum e | `keepdims`: true;  p = div e t;  y = matmul p v;",
      "largest score");
  check_refused(scores + R"(p = softmax s;  pt = transpose p | `perm`: [0, 2, 1];
                            vt = transpose v | `perm`: [0, 2, 1];  y = matmul vt pt;)",
                "its right operand");
  check_refused(scores + R"(top = reduce_max s | `keepdims`: true;  d = sub s top;  e = exp d;
                            t = reduce_sum e | `keepdims`: true;  y = matmul e v;  z = div y t;
                            output y;  output z;)",
                "\"y\" is needed elsewhere");
  check_refused(scores + R"(top = reduce_max s | `keepdims`: true;  d = sub s top;  e = exp d;
                            t = reduce_sum e | `axis`: 1;  c = reshape t | `shape`: [2, `n`, 1];
                            y = matmul e v;  z = div y c;  output z;)",
                "does not sum over the keys");
  check_refused(
      scores + R"(input sink f32 2, `n`, 1;  c = concat s sink | `axis`: 2;  p = softmax c;
                            w = slice p | `axis`: 2, `stop`: `n`;  y = matmul w v;)",
      "does not sum over the keys");
  const std::string mix = "kt = transpose x;  s = matmul x kt;  p = softmax s;  y = matmul p x;";
  check_refused("input x f32 `n`, 264;" + mix, "head size");
  check_refused("input x f32 4, `n`;" + mix, "head size");
  check_refused(scores + R"(h = cast v | `dtype`: `f16`;  p = softmax s;
                            w = cast p | `dtype`: `f16`;  y = matmul w h;)",
                "differ in type");
  check_refused(R"(input q i32 4, 4;  s = matmul q q;  f = cast s | `dtype`: `f32`;  p = softmax f;
                   w = cast p | `dtype`: `i32`;  y = matmul w q;)",
                "after the softmax");
}

TEST_CASE("a guard that zeroes any other rows is refused") {
  const std::string weights = std::string(kScores) + R"(
      m = lt j i;  l = where m s -inf;  p = softmax l;  masked = eq l -inf;  open = not masked;)";
  for (const char* guard :
       {"r = reduce_max masked | `keepdims`: true;  w = where r 0 p;",
        "r = reduce_min open | `keepdims`: true;  w = where r p 0;",
        "r = reduce_min masked | `keepdims`: true;  w = where r p 0;",
        "r = reduce_min masked | `axis`: 1, `keepdims`: true;  w = where r 0 p;",
        "e = eq s -inf;  r = reduce_min e | `keepdims`: true;  w = where r 0 p;",
        "r = eq p p;  w = where r 0 p;", "r = ne p l;  w = where r 0 p;"}) {
    check_refused(weights + guard + "y = matmul w v;", "masked after the softmax");
  }
}

TEST_CASE("a bias that is a matmul too is not taken for the scores") {
  const Graph graph = analyse(std::string(kScores) + R"(
      input slopes f32 2, 1, 1;  input places f32 2, 1, `n`;  bias = matmul slopes places;
      l = add bias s;  p = softmax l;  y = matmul p v;)")
                          .graph;
  REQUIRE(count_of(graph, Op::scores) == 1);
  CHECK(graph[graph[nodes_of(graph, Op::scores)[0]].inputs[0]].name == "q");
}

TEST_CASE("scores that only a scale on Q keeps within f16 do not overflow when it moves") {
  const Graph source = graph_of(R"(
      input x f16 5, 8;  input v f16 5, 8;  input bias f16 5, 5;  q = mul x 0.002;
      kt = transpose x;  s = matmul q kt;  l = add s bias;  p = softmax l;  y = matmul p v;)");
  const Tensors leaves = random_leaves(source, {});
  for (int64_t k = 0; k < 40; ++k) leaves.at("x").set(k, k % 8 == k / 8 ? 400.0 : 1.0);
  const Graph fused = prepare_for_cpu(source, {}).forward;
  CHECK(fused[fused[nodes_of(fused, Op::scores).at(0)].inputs[0]].name == "x");
  CHECK(compare(run(fused, {}, leaves).at("y"), run(source, {}, leaves).at("y")).error < 1e-3);
}

TEST_CASE("operands that are cast to f32 stay so, unless the result is cast back") {
  const auto operand_type = [](const std::string& outputs) {
    const Graph graph = prepare_for_cpu(graph_of(R"(
        input x f16 5, 8;  f = cast x | `dtype`: `f32`;  kt = transpose f;  s = matmul f kt;
        p = softmax s;  y = matmul p f;  t = transpose y;  half = cast t | `dtype`: `f16`;
        other = cast y | `dtype`: `bf16`;)" + outputs),
                                        {})
                            .forward;
    return graph[graph[nodes_of(graph, Op::attention).at(0)].inputs[1]].type.dtype;
  };
  CHECK(operand_type("output half;") == DType::f16);
  CHECK(operand_type("output y;") == DType::f32);
  CHECK(operand_type("output half;  output t;") == DType::f32);
  CHECK(operand_type("output half;  output other;") == DType::f32);
}

TEST_CASE("very long work before a softmax does not exhaust the stack") {
  const auto chain = [](const std::string& other) {
    std::string statements;
    for (int k = 0; k < 10000; ++k) statements += fmt::format("a{} = max a{} {};", k + 1, k, other);
    return statements;
  };
  CHECK(band_of("a0 = cast j | `dtype`: `f32`;" + chain("a0") + "l = add s a10000;") == "..");
  CHECK(band_of("a0 = neg s;" + chain("s") + "l = add s a10000;") == "not fused");
}

}  // namespace
}  // namespace tinyfuse::testing
