// The structure of compiled plans: launches, buffers, the arena and the width of offsets.
#include <algorithm>

#include "ir/plan/select_program.h"
#include "ir/read/read_graph.h"
#include "tests/fuzz/random_graph.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

// The kind of each launch.
std::string launches_of(const std::string& statements, const CompileOptions& options = {}) {
  const Plan plan = compile(graph_of(statements), options).plan;
  std::string kinds;
  for (const Launch& launch : plan.programs.back().launches)
    kinds += (kinds.empty() ? "" : " ") + plan.kernels[launch.kernel].kind;
  return kinds;
}

Graph gpt2(int layers) {
  return small_gpt2({{"n_layer", std::to_string(layers)},
                     {"n_embd", "768"},
                     {"n_head", "12"},
                     {"vocab_size", "50257"},
                     {"n_positions", "1024"}});
}

// For each arena buffer, the first and the last launch that uses it.
std::map<int, Range> lifetimes_of(const Program& program) {
  std::map<int, Range> lifetimes;
  for (int64_t at = 0; at < program.launches.size(); ++at) {
    for (const int buffer : buffers_of(program.launches[at])) {
      if (program.buffers[buffer].storage == Storage::arena)
        lifetimes.try_emplace(buffer, Range{at, at}).first->second.max = at;
    }
  }
  return lifetimes;
}

// What is wrong with the arena at these sizes, or nothing. A launch's input and output are both
// live, so this also forbids working in place.
std::string arena_fault(const Program& program, Bindings sizes) {
  sizes.insert(program.typical.begin(), program.typical.end());
  const auto bytes_of = [&](const Buffer& buffer) {
    const int64_t first = evaluate(buffer.offset, sizes);
    return Range{first, first + evaluate(byte_count(buffer.type), sizes) - 1};
  };
  const auto overlap = [](const Range& a, const Range& b) {
    return std::max(a.min, b.min) <= std::min(a.max, b.max);
  };
  const std::map<int, Range> lifetimes = lifetimes_of(program);
  for (const auto& [id, life] : lifetimes) {
    const Buffer& buffer = program.buffers[id];
    const Range bytes = bytes_of(buffer);
    if (bytes.min % kBufferAlignment != 0 || bytes.max >= evaluate(program.arena_bytes, sizes))
      return buffer.name + " is misplaced";
    const std::vector<int>& writes = program.launches[life.min].writes;
    if (std::count(writes.begin(), writes.end(), id) == 0)
      return buffer.name + " is read before it is written";
    for (const auto& [other, other_life] : lifetimes) {
      if (other < id && overlap(life, other_life) &&
          overlap(bytes, bytes_of(program.buffers[other])))
        return buffer.name + " overlaps " + program.buffers[other].name;
    }
  }
  return "";
}

bool is_wide(const std::string& statements) {
  return compile(graph_of(statements), {}).kernels.at(0).wide_index;
}

TEST_CASE("a cache that is an input is written by the matmul that makes its new rows") {
  const std::string step =
      "input cache f16 2, 256, 64;  input length i64 1;  input x f16 2, 16, 64;  "
      "weight w f16 64, 64;  new = matmul x w;  counts = iota | `size`: 16;  "
      "wide = cast counts | `dtype`: `i64`;  at = OP wide length;  "
      "y = scatter cache at new | `axis`: 1;";
  CHECK(launches_of(replaced(step, "OP", "add")) == "copy matmul poison");
  // Indices that may repeat first find the last update at each.
  CHECK(launches_of(replaced(step, "OP", "mul")) == "copy matmul map map map poison");
}

TEST_CASE("a 16-bit result is not stored a second time in f32") {
  const auto bytes_of_matmul = [](const std::string& after) {
    const Plan plan = compile(graph_of(R"(input x f16 512, 256;  input w f16 256, 256;
        input row f32 256;  t = transpose w;  m = matmul x t;  wide = cast m | `dtype`: `f32`;)" +
                                       after),
                              {})
                          .plan;
    return evaluate(plan.programs.back().launches[0].bytes, {});
  };
  constexpr int64_t kNarrow = 2 * (2 * 512 * 256 + 256 * 256);
  CHECK(bytes_of_matmul(
            "s = mul wide wide;  r = reduce_sum s | `keepdims`: true;  y = div wide r;") ==
        kNarrow);
  CHECK(bytes_of_matmul(
            "a = mul wide row;  b = slice wide | `axis`: 0, `step`: -1;  y = add a b;") == kNarrow);
}

// Of all launches.
int64_t bytes_moved_by(const std::string& statements) {
  const Plan plan = compile(graph_of(statements), {}).plan;
  int64_t bytes = 0;
  for (const Launch& launch : plan.programs.back().launches) bytes += evaluate(launch.bytes, {});
  return bytes;
}

TEST_CASE("a loss stores no log-probabilities") {
  constexpr int64_t kLogitBytes = int64_t{2} * 512 * 4096;
  CHECK(bytes_moved_by(R"(input x f16 512, 4096;  input at i32 512;  wide = cast x | `dtype`: `f32`;
      logs = log_softmax wide;  flat = reshape logs | `shape`: [-1];  y = gather flat at;)") <
        kLogitBytes * 11 / 10);
}

TEST_CASE("a value that an output holds in another shape is stored once") {
  constexpr int64_t kOperand = int64_t{2} * 256 * 256;
  CHECK(bytes_moved_by(R"(input x f16 256, 256;  input w f16 256, 256;  m = matmul x w;
      r = reshape m | `shape`: [-1];  y = matmul m w;  output r; output y;)") == 6 * kOperand);
}

TEST_CASE("two matmuls share the copy of an operand, which one of them transposes") {
  CHECK(launches_of(R"(input x f16 4, 256, 64;  input w f16 256, 256;  n = neg x;
      t = transpose n | `perm`: [1, 0, 2];  r = reshape t | `shape`: [256, 256];  y = matmul r w;
      u = transpose r;  z = matmul u w;  output y; output z;)") == "map matmul matmul");
}

TEST_CASE("the sines of stored angles are stored too, if they are broadcast twice") {
  const std::string start = R"(input q f32 8, 64;  input k f32 4, 64;  input rates f32 32, 3;
      half = reduce_sum rates;  angles = concat half half;  s = sin angles;)";
  CHECK(launches_of(start + "y = mul q s;") == "rows map");
  CHECK(launches_of(start + "a = mul q s;  b = mul k s;  y = concat a b;") == "rows map map");
}

TEST_CASE("a bias is stored if its positions are in memory, and not if they are computed") {
  const auto launches = [](const std::string& positions) {
    return launches_of(positions + R"(input q f16 2, 64, 64;  input k f16 2, 64, 64;
        input table f16 3, 2;  g = gather table at;  b = transpose g | `perm`: [2, 0, 1];
        kt = transpose k | `perm`: [0, 2, 1];  s = matmul q kt;  l = add s b;  p = softmax l;
        y = matmul p k;)");
  };
  CHECK(launches("input at i32 64, 64;").starts_with("map attention"));
  CHECK(launches(R"(input n i32 64;  i = reshape n | `shape`: [64, 1];  at = sub n i;)")
            .starts_with("attention"));
}

TEST_CASE("a call with symbolic sizes gets the program for its shape") {
  const auto program_of = [](const std::string& statements, const Bindings& sizes) {
    const Plan plan = compile(graph_of(statements), {}).plan;
    return plan.programs[select_call(plan, Role::forward, sizes).program].name;
  };
  const std::string sum = "input x f32 `n`, `m`;  y = reduce_sum x;";
  CHECK(program_of(sum, {{"n", 3}, {"m", 100001}}) == "forward of long rows");
  CHECK(program_of(sum, {{"n", 8192}, {"m", 100000}}) == "forward, aligned");
  CHECK(program_of(sum, {{"n", 100000}, {"m", 7}}) == "forward of short rows");
  const std::string product =
      "input a f16 `k`, `m`;  input b f16 `k`, `m`;  t = transpose a;  y = matmul t b;";
  CHECK(program_of(product, {{"m", 64}, {"k", 100000}}) == "forward of long rows, aligned");
  CHECK(program_of(product, {{"m", 4096}, {"k", 100000}}) == "forward, aligned");
  const std::string attention = R"(input q f16 `b`, `t`, 64;  k = transpose q | `perm`: [0, 2, 1];
      s = matmul q k;  p = softmax s;  y = matmul p q;)";
  CHECK(program_of(attention, {{"b", 512}, {"t", 48}}) == "forward of few keys");
}

TEST_CASE("common patterns are one launch") {
  const std::string x = "input x f32 `rows`, 1024;  weight g f32 1024;  weight b f32 1024;";
  const std::string identity =
      x + "s = sin x;  c = cos x;  s2 = mul s s;  c2 = pow c 2;  y = add s2 c2;";
  CHECK(launches_of(identity) == "map");
  CHECK(launches_of(identity, {.disabled = {"fuse"}}) == "map map map map map");
  CHECK(launches_of(x + "y = layer_norm x g b | `eps`: 1e-5;") == "rows");
  CHECK(launches_of(x + "y = softmax x;") == "rows");
  for (const std::string dtype : {"f32", "f16"}) {
    const std::string mlp = R"(input x T `rows`, 256;  weight w T 256, 256;  weight b T 256;
                               m = matmul x w;  u = add m b;  h = gelu u;  y = add h x;)";
    CHECK(launches_of(replaced(mlp, "T", dtype), {.target = make_target("sm_80")}) == "matmul");
  }
}

TEST_CASE("a norm's kernel takes work that reads other columns of its row, but not other rows") {
  const std::string turn = R"(input x f32 64, 64;  n = softmax x;
      low = slice n | `axis`: A, `stop`: 32;  high = slice n | `axis`: A, `start`: 32;
      turned = concat high low | `axis`: A;  y = add n turned;)";
  CHECK(launches_of(replaced(turn, "A", "1")) == "rows");
  CHECK(launches_of(replaced(turn, "A", "0")) == "rows map");
  CHECK(launches_of(replaced(turn, "A", "1"), {.disabled = {"recompute"}}) != "rows");
}

TEST_CASE("reductions of different shapes share a launch, unless one needs the other") {
  const std::string start = "input x f32 8, 64;  input z f32 3, 8;  a = reduce_sum x;";
  CHECK(launches_of(start + "y = softmax z;  output a;  output y;") == "rows");
  CHECK(launches_of(start + "b = add z a;  y = softmax b;") == "rows rows");
}

TEST_CASE("a few-row matmul stores its prologue's values for later kernels, but not for itself") {
  const std::string start = R"(input x f16 1, 64;  weight v f16 64, 64;  weight w f16 64, 64;
                               a = matmul x v;  n = softmax a;  b = matmul n w;)";
  CHECK(launches_of(start + "c = matmul b v;  y = add c n;") == "matmul matmul matmul");
  CHECK(launches_of(start + "y = add b n;") == "matmul rows matmul");
}

TEST_CASE("attention is one launch, and leaves no buffer of tokens by tokens") {
  for (const std::string dtype : {"f32", "f16"}) {
    const std::string attention = replaced(R"(
        input q T 4, `n`, 64;  input k T 4, `n`, 64;  input v T 4, `n`, 64;
        kt = transpose k | `perm`: [0, 2, 1];  s = matmul q kt;  p = softmax s;  y = matmul p v;)",
                                           "T", dtype);
    CHECK(launches_of(attention) == "attention");
  }
  const auto squares = [](const CompileOptions& options) {
    int found = 0;
    for (const Program& program : compile(gpt2(1), options).plan.programs) {
      for (const Buffer& buffer : program.buffers) {
        const Size count = element_count(buffer.type.shape);
        const Size stride = stride_of(count, step::kTokens).value_or(count);
        found += depends_on(stride, step::kTokens) || depends_on(stride, step::kContext) ? 1 : 0;
      }
    }
    return found;
  };
  CHECK(squares({}) == 0);
  CHECK(squares({.disabled = {"attention"}}) > 0);
}

TEST_CASE("a GPT-2 layer is at most 7 launches in prefill and 5 in decode, and adds no kernel") {
  constexpr int kWithSplits = 12;  // in f32: of its four weights into parts, and of a K
  for (const DType dtype : {DType::f16, DType::f32}) {
    for (const int64_t batch : {1, 8}) {
      const CompileOptions options{.dtype = dtype, .max_batch = batch};
      const Plan fewer = compile(gpt2(4), options).plan;
      const Plan more = compile(gpt2(5), options).plan;
      CHECK(more.kernels.size() == fewer.kernels.size());
      for (size_t i = 0; i < more.programs.size(); ++i) {
        const Program& program = more.programs[i];
        INFO(name_of(dtype), ", batch ", batch, ", ", program.name);
        CHECK(program.launches.size() - fewer.programs[i].launches.size() <=
              (program.role == Role::decode ? 5
               : dtype == DType::f16        ? 7
                                            : kWithSplits));
        CHECK(program.arena_bytes == fewer.programs[i].arena_bytes);
        CHECK(arena_fault(program, {}) == "");
        CHECK(arena_fault(program, {{step::kBatch, 1}, {step::kTokens, 1}}) == "");
        const int64_t tokens = program.name == "prefill to 8 rows" ? 7 : 129;
        CHECK(arena_fault(program, {{step::kBatch, batch}, {step::kTokens, tokens}}) == "");
      }
    }
  }
}

TEST_CASE("a Llama layer is at most 8 launches in prefill and 5 in decode, on every tier") {
  const auto llama = [](int layers, const std::string& biased) {
    const Settings settings = {{"num_hidden_layers", std::to_string(layers)},
                               {"hidden_size", "576"},
                               {"intermediate_size", "1536"},
                               {"num_attention_heads", "9"},
                               {"num_key_value_heads", "3"},
                               {"attention_bias", biased},
                               {"mlp_bias", biased}};
    return read_graph({"llama.json", source_file("models/llama.json"), "", settings}).graph;
  };
  for (const auto& [arch, biased] :
       Settings{{"sm_75", "true"}, {"sm_86", "false"}, {"sm_90a", "true"}}) {
    const CompileOptions options{.target = make_target(arch)};
    INFO(options.target.arch());
    const Plan fewer = compile(llama(2, biased), options).plan;
    const Plan more = compile(llama(3, biased), options).plan;
    for (size_t i = 0; i < more.programs.size(); ++i) {
      const Program& program = more.programs[i];
      INFO(program.name);
      CHECK(program.launches.size() - fewer.programs[i].launches.size() <=
            (program.role == Role::decode ? 5 : 8));
    }
  }
}

TEST_CASE("grouped values that share a matmul with paired columns need no launch to be copied") {
  CHECK(launches_of(R"(
      input x f16 256, 128;  input q f16 4, 256, 64;  input k f16 4, 256, 64;
      weight a f16 128, 64;  weight b f16 128, 64;  weight w f16 128, 128;
      gate = matmul x a;  up = matmul x b;  gated = mul gate up;  flat = matmul x w;
      split = reshape flat | `shape`: [256, 2, 1, 64];  heads = transpose split | `perm`: [1, 2, 0, 3];
      wide = broadcast heads | `shape`: [2, 2, 256, 64];  v = reshape wide | `shape`: [4, 256, 64];
      t = transpose k | `perm`: [0, 2, 1];  s = matmul q t;  p = softmax s;  y = matmul p v;
      output y;  output gated;)",
                    {.target = make_target("sm_90a")}) == "matmul attention");
}

TEST_CASE("attention in f32 keeps all its bits unless it stands alone") {
  const auto schedule_of = [](const char* card, const std::string& ending) {
    const Graph graph = graph_of(
        "input q f32 2, 256, 64;  input k f32 2, 256, 64;  input v f32 2, 256, 64;"
        "t = transpose k | `perm`: [0, 2, 1];  s = matmul q t;  p = softmax s;  a = matmul p v;" +
        ending);
    return compile(graph, {.target = make_target(card)}).kernels.front().schedule;
  };
  const std::string in_model = "weight w f32 64, 64;  y = matmul a w;";
  CHECK(schedule_of("sm_90a", "y = neg a;").ends_with("split in two"));
  CHECK(schedule_of("sm_90a", in_model).ends_with("split in three"));
  CHECK(schedule_of("sm_89", in_model).starts_with("plain"));
}

TEST_CASE("live buffers of random graphs never overlap") {
  size_t buffers = 0;
  const auto check = [&](const fuzz::RandomCase& /*test*/, const fuzz::Oracle& oracle) {
    std::string fault;
    for (const std::set<std::string>& disabled : {std::set<std::string>{}, {"fuse"}}) {
      const Program program = compile(oracle.graph, {.disabled = disabled}).plan.programs.back();
      buffers += lifetimes_of(program).size();
      fault += arena_fault(program, oracle.sizes);
    }
    return fault;
  };
  for (uint64_t seed = 0; seed < 150; ++seed) CHECK(fuzz::check_seed(seed, check) == "");
  CHECK(buffers > 500);
}

TEST_CASE("offsets are 64 bits wide exactly where 32 may not do") {
  CHECK_FALSE(is_wide("input x f16 32768, 32768;  y = neg x;"));
  CHECK(is_wide("input x f16 65536, 32769;  y = neg x;"));
  CHECK(is_wide("input x f16 `rows`, 8;  y = neg x;"));
  // A small result of a large tensor.
  CHECK(is_wide("input x f16 65536, 32769;  s = slice x | `start`: -1;  y = neg s;"));
  // Each tensor is small, but an index on the way is not.
  const std::string spread = R"(input x f32 65537;  b = broadcast x | `shape`: [N, 65537];
                                r = reshape b | `shape`: [-1];  s = slice r | `step`: 65535;  y = neg s;)";
  CHECK_FALSE(is_wide(replaced(spread, "N", "1024")));
  CHECK(is_wide(replaced(spread, "N", "65536")));
  for (const Kernel& kernel : compile(gpt2(1), {.max_batch = 8}).kernels)
    CHECK_MESSAGE(!kernel.wide_index, kernel.name.text);
  const std::vector<Kernel> large = compile(gpt2(1), {.max_batch = 64}).kernels;
  CHECK(std::any_of(large.begin(), large.end(),
                    [](const Kernel& kernel) { return kernel.wide_index; }));
}

}  // namespace
}  // namespace tinyfuse::testing
