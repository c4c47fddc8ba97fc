// Attention as PyTorch 2.10, its two ONNX exporters and transformers spell it. Each spelling must
// become one launch that reads Q, K and V where they are.
#include <cmath>

#include "ir/eval/compare.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

// Below, ELEMENT is the type under test, LOWEST is its most negative number, and KEYS is the number
// of keys. There are n queries, in 4 heads of size 8.
const std::string kInputs = R"(
    input q ELEMENT `b`, 4, `n`, 8;  input k ELEMENT `b`, 4, `KEYS`, 8;
    input v ELEMENT `b`, 4, `KEYS`, 8;)";

// As repeat_kv, repeat_interleave and enable_gqa are all exported.
const std::string kGroupedInputs = R"(
    input q ELEMENT `b`, 4, `n`, 8;  input k2 ELEMENT `b`, 2, `KEYS`, 8;
    input v2 ELEMENT `b`, 2, `KEYS`, 8;
    k3 = reshape k2 | `shape`: [`b`, 2, 1, `KEYS`, 8];
    v3 = reshape v2 | `shape`: [`b`, 2, 1, `KEYS`, 8];
    k4 = broadcast k3 | `shape`: [`b`, 2, 2, `KEYS`, 8];
    v4 = broadcast v3 | `shape`: [`b`, 2, 2, `KEYS`, 8];
    k = reshape k4 | `shape`: [`b`, 4, `KEYS`, 8];
    v = reshape v4 | `shape`: [`b`, 4, `KEYS`, 8];)";

const std::string kPositions = R"(
    keys = iota | `size`: `KEYS`;  queries = iota | `size`: `n`;
    wide_keys = cast keys | `dtype`: `i64`;  wide_queries = cast queries | `dtype`: `i64`;
    from_key = add wide_keys 0;  from_query = add wide_queries 0;
    j = reshape from_key | `shape`: [1, 1, 1, `KEYS`];
    i = reshape from_query | `shape`: [1, 1, `n`, 1];
    ahead = sub j i;  causal = le j i;  zero = cast 0 | `dtype`: `ELEMENT`;)";

const std::string kPlainScores = "kt = transpose k | `perm`: [0, 1, 3, 2];  s = matmul q kt;";
const std::string kMix = "p = softmax l;  y = matmul p v;";

// Core ATen multiplies only batches of matrices, so the batch and the heads share an axis.
std::string bmm(const std::string& out, const std::string& left, const std::string& right,
                const std::string& inner, const std::string& columns) {
  return fmt::format(R"(
      {0}_left = reshape {1} | `shape`: [`4 * b`, `n`, `{3}`];
      {0}_right = reshape {2} | `shape`: [`4 * b`, `{3}`, `{4}`];
      {0}_merged = matmul {0}_left {0}_right;
      {0} = reshape {0}_merged | `shape`: [`b`, 4, `n`, `{4}`];)",
                     out, left, right, inner, columns);
}

// What torch.export makes of scaled_dot_product_attention, given statements that make `mask`. It
// works in f32, and `any` is the maximum of bools.
std::string exported_sdpa(const std::string& mask) {
  return mask + R"(
      qf = cast q | `dtype`: `f32`;  kf = cast k | `dtype`: `f32`;  vf = cast v | `dtype`: `f32`;
      qs = mul qf 0.5946035575;  kt = transpose kf | `perm`: [0, 1, 3, 2];
      ks = mul kt 0.5946035575;)" +
         bmm("s", "qs", "ks", "8", "KEYS") + R"(
      maskf = cast mask | `dtype`: `f32`;  l = add s maskf;  p = softmax l;
      masked = eq l -inf;  open = not masked;  any = reduce_max open | `keepdims`: true;
      none = not any;  w = where none 0 p;)" +
         bmm("mixed", "w", "vf", "KEYS", "8") + "y = cast mixed | `dtype`: `ELEMENT`;";
}

// The same from torch.onnx.export, up to the softmax `p`.
std::string onnx_sdpa(const std::string& mask) {
  return mask + R"(
      size = cast 8 | `dtype`: `ELEMENT`;  root = sqrt size;  scale = div 1 root;
      half = sqrt scale;  k_merged = reshape k | `shape`: [`4 * b`, `KEYS`, 8];
      k_turned = transpose k_merged | `perm`: [0, 2, 1];
      kt = reshape k_turned | `shape`: [`b`, 4, 8, `KEYS`];
      qs = mul q half;  ks = mul kt half;  s = matmul qs ks;  l = add s mask;  p = softmax l;)";
}

// The eager attention of transformers, given statements that make the logits `l` from `s`.
std::string eager(const std::string& logits) {
  return "kt = transpose k | `perm`: [0, 1, 3, 2];" + bmm("s", "q", "kt", "8", "KEYS") + logits +
         "lf = cast l | `dtype`: `f32`;  pf = softmax lf;  p = cast pf | `dtype`: `ELEMENT`;" +
         bmm("y", "p", "v", "KEYS", "8");
}

const std::string kGivenBools =
    "input keep bool `b`, 1, `n`, `KEYS`;  mask = where keep zero -inf;";
const std::string kPadding =
    "input real bool `b`, `KEYS`;  pad = reshape real | `shape`: [`b`, 1, 1, `KEYS`];";

struct Spelling {
  std::string inputs = kInputs;
  std::string statements;
  std::string keys = "n";
  std::string band = "..";
  std::string launches = "attention";
};

Graph graph_in(DType dtype, const Spelling& spelling) {
  std::string text = spelling.inputs + kPositions + spelling.statements;
  text = replaced(text, "LOWEST", dtype == DType::f16 ? "-65504" : "-3.38e38");
  text = replaced(text, "KEYS", spelling.keys);
  return graph_of(replaced(text, "ELEMENT", std::string(name_of(dtype))));
}

std::string launches_of(const Plan& plan) {
  std::string kinds;
  for (const Launch& launch : plan.programs.back().launches)
    kinds += (kinds.empty() ? "" : " ") + plan.kernels[launch.kernel].kind;
  return kinds;
}

void check_fuses(const Spelling& spelling) {
  for (const auto& [dtype, tier, bound] :
       {std::tuple(DType::f32, Tier::plain, 1e-5), std::tuple(DType::f16, Tier::wgmma, 3e-3),
        std::tuple(DType::bf16, Tier::mma, 3e-2)}) {
    const std::string_view type = name_of(dtype);
    INFO(type, ": ", spelling.statements);
    const Graph source = graph_in(dtype, spelling);
    const Compilation compiled = compile(source, {.target = make_target("sm_90a", tier)});
    for (const std::string& note : compiled.plan.notes) FAIL_CHECK(note);
    CHECK(launches_of(compiled.plan) == spelling.launches);
    // Any copy of Q, K or V, and any scores, would grow with a length.
    for (const Buffer& buffer : compiled.plan.programs.back().buffers) {
      const Size count = element_count(buffer.type.shape);
      const bool grows = depends_on(count, "n") || depends_on(count, "m");
      CHECK_MESSAGE(!(buffer.storage == Storage::arena && grows), buffer.name);
    }
    const Graph& graph = compiled.graphs.back();
    REQUIRE(count_of(graph, Op::attention) == 1);
    const Node& attention = graph[nodes_of(graph, Op::attention)[0]];
    const auto text = [](const std::optional<Size>& size) { return size ? to_string(*size) : ""; };
    // A score can fall below f16's lowest number, so as a fill that excludes no key.
    const bool is_mild = dtype == DType::f16 && contains(spelling.statements, "LOWEST");
    const std::string band = text(attention.band.low) + ".." + text(attention.band.high);
    CHECK(band == (is_mild ? ".." : spelling.band));
    CHECK(graph[attention.inputs[1]].type.dtype == dtype);
    // With few keys, random masks leave some rows none.
    for (const auto& [n, m] : {std::pair(1, 1), std::pair(3, 8), std::pair(8, 2)})
      CHECK(error_against(source, compiled, {{"b", 3}, {"n", n}, {"m", m}}) < bound);
  }
}

TEST_CASE("spelling: scaled_dot_product_attention from torch.export") {
  const std::string is_causal = R"(
      ones = broadcast true | `shape`: [`n`, `KEYS`];  below = le ahead 0;  tril = and below ones;
      mask = where tril zero -inf;)";
  for (const std::string& inputs : {kInputs, kGroupedInputs}) {
    check_fuses({inputs, exported_sdpa(is_causal), "m", "..0"});
    check_fuses({inputs, exported_sdpa(kGivenBools), "m"});
    check_fuses({inputs, exported_sdpa("input mask ELEMENT `n`, `KEYS`;"), "m"});
  }
  check_fuses({.statements = exported_sdpa(kPadding + "keep = and causal pad;"
                                                      "mask = where keep zero -inf;"),
               .band = "..0"});
}

TEST_CASE("spelling: scaled_dot_product_attention from the ONNX exporters") {
  const std::string trilu = R"(
      ones = broadcast 1 | `shape`: [`n`, `KEYS`];  below = le ahead 0;  tril = where below ones 0;
      above = eq tril 0;  fills = where above -inf 0;  mask = cast fills | `dtype`: `ELEMENT`;)";
  const std::string mix = "y = matmul p v;";
  for (const std::string& inputs : {kInputs, kGroupedInputs}) {
    check_fuses({inputs, onnx_sdpa(trilu) + mix, "m", "..0"});
    check_fuses({inputs, onnx_sdpa("input mask ELEMENT `n`, `KEYS`;") + mix, "m"});
    check_fuses({.inputs = inputs,
                 .statements = onnx_sdpa(kGivenBools) +
                               "is_nan = ne p p;  w = where is_nan 0 p;  y = matmul w v;",
                 .keys = "m",
                 .launches = "rows attention"});
  }
}

TEST_CASE("spelling: the eager attention of GPT-2, Llama and Gemma 2") {
  const std::string scaled = "t = mul s 0.35355339;";
  const std::string masked = "mask = where keep zero LOWEST;  l = add t mask;";
  const std::string causal = "keep = and true causal;";
  check_fuses({.statements = eager(scaled + causal + masked), .band = "..0"});
  check_fuses({kGroupedInputs, eager(scaled + causal + masked), "n", "..0"});
  // Padding can mask a whole row, whose result is then the mean of all values, later ones too.
  check_fuses({kGroupedInputs, eager(scaled + kPadding + "keep = and causal pad;" + masked)});
  const std::string capped = "u = mul s 0.35;  d = div u 5;  h = tanh d;  t = mul h 5;";
  const std::string window = "edge = sub i 3;  near = gt j edge;  keep = and near causal;";
  check_fuses({kGroupedInputs, eager(capped + window + masked), "n", "-2..0"});
}

TEST_CASE("spelling: masks that are multiplied out, or clamped after they are added") {
  const std::string scaled = "t = div s 2.828427;";
  check_fuses({.statements = eager(scaled + kPadding + R"(
      ones = cast pad | `dtype`: `ELEMENT`;  holes = sub 1 ones;  mask = mul holes LOWEST;
      l = add t mask;)")});
  const std::string by_product = R"(
      later = gt j i;  ones = cast later | `dtype`: `ELEMENT`;  mask = mul ones LOWEST;)";
  check_fuses({.statements = eager(scaled + by_product + "l = add t mask;"), .band = "..0"});
  check_fuses({.statements = eager(scaled + by_product + "a = add t mask;  l = max a LOWEST;"),
               .band = "..0"});
}

TEST_CASE("spelling: BLOOM's ALiBi through baddbmm, from one packed projection") {
  const std::string packed = R"(
      input qkv ELEMENT `b`, `n`, 4, 3, 8;  by_part = transpose qkv | `perm`: [3, 0, 2, 1, 4];
      q1 = slice by_part | `stop`: 1;  k1 = slice by_part | `start`: 1, `stop`: 2;
      v1 = slice by_part | `start`: 2;  q = reshape q1 | `shape`: [`4 * b`, `n`, 8];
      k = reshape k1 | `shape`: [`4 * b`, `n`, 8];  v = reshape v1 | `shape`: [`4 * b`, `n`, 8];)";
  const std::string statements = R"(
      head = iota | `size`: 4;  next = add head 1;  power = cast next | `dtype`: `f32`;
      slopes = pow 0.25 power;  slope = reshape slopes | `shape`: [4, 1, 1];
      place = cast j | `dtype`: `f32`;  bias = mul slope place;
      biases = broadcast bias | `shape`: [`b`, 4, 1, `n`];
      merged = reshape biases | `shape`: [`4 * b`, 1, `n`];
      alibi = cast merged | `dtype`: `ELEMENT`;
      kt = transpose k | `perm`: [0, 2, 1];  s = matmul q kt;  t = mul s 0.35355339;
      biased = add alibi t;  split = reshape biased | `shape`: [`b`, 4, `n`, `n`];
      mask = where causal zero LOWEST;  l = add split mask;  p = softmax l;
      w = reshape p | `shape`: [`4 * b`, `n`, `n`];  y = matmul w v;)";
  check_fuses({packed, statements, "n", "..0"});
}

TEST_CASE("spelling: Q and K in f32, and the weights cast back to meet V") {
  check_fuses({.statements = R"(
      qf = cast q | `dtype`: `f32`;  kt = transpose k | `perm`: [0, 1, 3, 2];
      kf = cast kt | `dtype`: `f32`;  s = matmul qf kf;  t = mul s 0.35;  l = where causal t -3e38;
      pf = softmax l;  p = cast pf | `dtype`: `ELEMENT`;  y = matmul p v;)",
               .band = "..0"});
}

TEST_CASE("spelling: masks of positions, with unequal lengths") {
  const auto check = [](const std::string& keep, const std::string& keys, const std::string& band) {
    check_fuses({kInputs, kPlainScores + keep + "t = mul s 0.35;  l = where keep t -inf;" + kMix,
                 keys, band});
  };
  check("keep = ge i 0;", "m", "..");
  check("keep = le j i;", "m", "..0");
  check("keep = le ahead m-n;", "m", ".." + to_string(Size::symbol("m") - Size::symbol("n")));
  check("far = abs ahead;  keep = le far 2;", "n", "-2..2");
  check("far = abs ahead;  drop = ge far 2;  keep = not drop;", "m", "-1..1");
  check("far = abs ahead;  keep = gt far 2;", "n", "..");
}

TEST_CASE("spelling: a finite fill is a band only if each query provably has a key") {
  const std::string statements =
      kPlainScores + "keep = le ahead KEYS-n;  t = mul s 0.35;  l = where keep t LOWEST;" + kMix;
  check_fuses({kInputs, statements, "n+5", "..5"});
  check_fuses({kInputs, statements, "m", ".."});
}

TEST_CASE("spelling: a constant scale anywhere costs no launch") {
  const std::string rest = "l = where causal s -inf;" + kMix;
  const std::string turn = "kt = transpose ks | `perm`: [0, 1, 3, 2];  s = matmul qs kt;";
  for (const char* scales : {"qs = mul q 0.35;  ks = mul k 1;", "qs = mul q 1;  ks = div k 2.83;",
                             "qs = mul -0.6 q;  h = mul k 3;  ks = div h 5;"}) {
    check_fuses({kGroupedInputs, scales + turn + rest, "m", "..0"});
  }
}

TEST_CASE("spelling: the softmax written out") {
  const std::string powers = kPlainScores + R"(
      t = mul s 0.35;  l = where causal t -inf;  top = reduce_max l | `keepdims`: true;
      d = sub l top;  e = exp d;  sum = reduce_sum e | `keepdims`: true;)";
  for (const char* rest :
       {"p = div e sum;  y = matmul p v;", "r = div 1 sum;  p = mul r e;  y = matmul p v;",
        "o = matmul e v;  y = div o sum;", "o = matmul e v;  r = div 1 sum;  y = mul o r;"}) {
    check_fuses({kInputs, powers + rest, "m", "..0"});
  }
}

TEST_CASE("spelling: guards against a fully masked row") {
  const std::string weights = kPlainScores + kGivenBools + "l = add s mask;  p = softmax l;";
  for (const char* guard :
       {"e = eq -inf l;  all = reduce_min e | `keepdims`: true;  w = where all 0 p;",
        "e = ne l -inf;  any = reduce_max e | `keepdims`: true;  w = where any p 0;",
        "top = reduce_max l | `keepdims`: true;  some = ne top -inf;  w = where some p 0;",
        R"(e = ne l -inf;  c = cast e | `dtype`: `i64`;  top = reduce_max c | `keepdims`: true;
              any = cast top | `dtype`: `bool`;  none = not any;  w = where none 0 p;)"}) {
    check_fuses({kInputs, weights + guard + "y = matmul w v;", "m"});
  }
}

TEST_CASE("each guard treats NaN and infinity in Q, K and V as the unfused graph does") {
  const Bindings sizes{{"b", 1}, {"n", 3}, {"m", 4}};
  for (const std::string& statements :
       {exported_sdpa(kGivenBools),
        onnx_sdpa(kGivenBools) + "fine = eq p p;  w = where fine p 0;  y = matmul w v;"}) {
    const Graph source = graph_in(DType::f32, {kInputs, statements, "m"});
    const Graph fused = prepare_for_cpu(source, {}).forward;
    REQUIRE(count_of(fused, Op::attention) == 1);
    for (int spoilt = 1; spoilt < 8; ++spoilt) {
      for (const double value : {NAN, INFINITY}) {
        const Tensors leaves = random_leaves(source, sizes);
        for (int key = 0; key < 4; ++key) leaves.at("keep").set(key, int64_t{0});
        for (int bit = 0; bit < 3; ++bit) {
          if ((spoilt >> bit & 1) != 0) leaves.at(std::string(1, "qkv"[bit])).set(8 + bit, value);
        }
        const Difference difference =
            compare(run(fused, sizes, leaves).at("y"), run(source, sizes, leaves).at("y"));
        CHECK_MESSAGE(difference.error < 1e-5, spoilt, " ", value, ": ", difference.description);
      }
    }
  }
}

}  // namespace
}  // namespace tinyfuse::testing
