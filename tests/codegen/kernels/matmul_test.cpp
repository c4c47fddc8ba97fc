// Each matmul template at the edges of its tiles.
#include <cmath>

#include "ir/plan/select_program.h"
#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

// y = gelu(x @ w + bias) + residual. Kernels are chosen for `most_rows` rows, which past 1,024 are
// copies of that many.
std::string linear(int most_rows, int columns, int depth, DType dtype) {
  const std::string type(name_of(dtype));
  return graph_text(
      input("x", fmt::format("`copies`, `rows`, {}", depth), type) + ", " +
          input("residual", fmt::format("`copies`, `rows`, {}", columns), type),
      node("product", "matmul", "`x`, `w`") + ", " + node("biased", "add", "`product`, `bias`") +
          ", " + node("hidden", "gelu", "`biased`", "`approximate`: true") + ", " +
          node("y", "add", "`hidden`, `residual`"),
      fmt::format(
          "`symbols`: {{`rows`: {{`min`: 1, `max`: {}}}, `copies`: {{`min`: 1, `max`: {}}}}}, "
          "`weights`: {{{}, {}}}",
          std::min(most_rows, 1024), (most_rows + 1023) / 1024,
          input("w", fmt::format("{}, {}", depth, columns), type),
          input("bias", std::to_string(columns), type)));
}

Bindings rows(int count) { return {{"copies", 1}, {"rows", count}}; }

TEST_CASE("a few rows by a weight") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    const auto reached = check_graph(linear(8, 45, 296, dtype), rows(5), dtype);
    CHECK(reached.contains("matmul_few_rows"));
    CHECK(reached.contains("mma") == (is_half(dtype) && require_gpu().capability >= 80));
  }
  check_graph(linear(1, 9, 6400, DType::f32), rows(1),
              DType::f32);  // several rounds of depth
  check_graph(linear(8, 8741, 32, DType::f16), rows(8),
              DType::f16);  // blocks walk the columns
}

TEST_CASE("every width and kind of wgmma tile, with more steps than stages and ragged edges") {
  if (!is_hopper()) return;
  for (const char* tile : {"128x192,ping-pong", "128x128,ping-pong", "64x64,ping-pong", "128x192",
                           "128x128", "128x64", "64x32,ping-pong,stages=2", "256x96", "128x144",
                           "128x160", "128x224,stages=3", "64x256,ping-pong"})
    check_tile(linear(8192, 352, 840, DType::f16), rows(259), Tier::wgmma, tile);
  check_tile(graph_text(input("x", "`rows`, 584", "f16") + ", " + input("w", "584, 400", "f16"),
                        node("y", "matmul", "`x`, `w`")),
             rows(259), Tier::wgmma, "128x192,ping-pong");
  for (const int columns : {1002, 77})
    check_graph(linear(300, columns, 72, DType::bf16), rows(261), DType::bf16);
}

TEST_CASE("thin tiles of each height, with more steps than stages and more tiles than blocks") {
  if (!is_hopper()) return;
  for (const auto& [count, tile] : {std::pair(13, "16x64"), {29, "32x32"}, {50, "64x96"}}) {
    const std::string operands =
        input("x", fmt::format("{}, 840", count), "f16") + ", " + input("w", "328, 840", "f16");
    // A right operand that is computed rules the few-row template out.
    check_tile(graph_text(operands, node("n", "neg", "`w`") + ", " + node("t", "transpose", "`n`") +
                                        ", " + node("product", "matmul", "`x`, `t`") + ", " +
                                        node("y", "gelu", "`product`")),
               {}, Tier::wgmma, tile);
  }
}

TEST_CASE("pairs of blocks share a right operand, also where one of them has no rows") {
  if (!is_hopper()) return;
  for (const char* tile : {"128x192,ping-pong,pairs", "128x144,pairs,stages=2", "256x32,pairs"})
    check_tile(linear(8192, 360, 456, DType::f16), rows(259), Tier::wgmma, tile);
  check_tile(linear(8192, 202, 256, DType::f16), rows(300), Tier::wgmma, "64x64,ping-pong,pairs");
  check_tile(linear(300, 88, 256, DType::f16), rows(261), Tier::wgmma, "128x64,pairs,split=2");
}

TEST_CASE("rows of odd length are stored whole from each kind of tile") {
  if (!is_hopper()) return;
  for (const char* tile : {"128x192,ping-pong", "256x64", "128x144", "128x96,pairs"})
    check_tile(linear(8192, 211, 72, DType::f16), rows(259), Tier::wgmma, tile);
}

TEST_CASE("each tile of mma, with more steps than stages and with ragged edges") {
  if (require_gpu().capability < 80) return;
  for (const auto& [columns, tile] : {std::pair{77, "64x64"},
                                      {1002, "64x128,stages=2"},
                                      {328, "128x64,stages=3"},
                                      {328, "128x128"}})
    check_tile(linear(300, columns, 328, DType::f16), rows(259), Tier::mma, tile);
}

TEST_CASE("a depth that is split, and one that is padded") {
  if (require_gpu().capability < 80) return;
  for (const Target& target : targets_of(require_gpu())) {
    if (target.tier != Tier::plain)
      check_tile(linear(300, 88, 384, DType::f16), rows(261), target.tier, "split=3");
  }
  CHECK(check_graph(linear(300, 77, 77, DType::f16), rows(261), DType::f16).contains("matmul_mma"));
  const Plan shallow =
      compile(read(graph_text(input("a", "1024, 27", "f16") + ", " + input("b", "27, 1024", "f16"),
                              node("y", "matmul", "`a`, `b`"))),
              {make_target("sm_90a")})
          .plan;
  CHECK(shallow.kernels.back().tier == Tier::wgmma);
}

// y = a @ b, with each operand stored as "n" or, transposed, as "t" says.
std::string product(const std::string& rows, const std::string& columns, const std::string& depth,
                    std::string_view layouts, const char* type = "f16") {
  const auto operand = [&](const char* name, const std::string& down, const std::string& across,
                           char layout) {
    return input(name, layout == 't' ? across + ", " + down : down + ", " + across, type);
  };
  return graph_text(
      operand("an", rows, depth, layouts[0]) + ", " + operand("bn", depth, columns, layouts[1]),
      node("at", "transpose", "`an`") + ", " + node("bt", "transpose", "`bn`") + ", " +
          node("y", "matmul", fmt::format("`a{}`, `b{}`", layouts[0], layouts[1])));
}

TEST_CASE("transposed operands are read in place, and then any K will do") {
  if (require_gpu().capability < 80) return;
  for (const auto& [layouts, depth] : {std::pair{"nn", "136"}, {"tt", "136"}, {"tn", "133"}}) {
    const auto reached = check_graph(product("264", "200", depth, layouts), {}, DType::f16);
    CHECK(reached.contains("matmul_mma"));
    CHECK_FALSE((reached.contains("map_elements") || reached.contains("transpose_tiles")));
  }
  if (!is_hopper()) return;
  for (const char* tile : {"256x128,pairs,stages=2", "128x192,ping-pong"})
    check_tile(product("264", "200", "197", "tn"), {}, Tier::wgmma, tile);
  check_tile(product("24", "200", "136", "tn"), {}, Tier::wgmma, "64x128");
}

TEST_CASE("matmuls of one input by other inputs become one, which reads them where they are") {
  if (!is_hopper()) return;
  for (const char* type : {"f16", "f32"}) {
    std::string inputs = input("x", "300, 264", type);
    std::string nodes;
    for (const auto& [name, columns] : {std::pair("q", 384), {"k", 256}, {"v", 256}}) {
      const std::string n = name;
      inputs += ", " + input("w" + n, fmt::format("{}, 264", columns), type) + ", " +
                input("b" + n, std::to_string(columns), type);
      nodes += node("t" + n, "transpose", "`w" + n + "`") + ", " +
               node("p" + n, "matmul", "`x`, `t" + n + "`") + ", " +
               node(n, "add", fmt::format("`p{0}`, `b{0}`", n)) + ", ";
    }
    for (const char* parts : {"`q`, `k`, `v`", "`v`, `pk`, `q`", "`pq`, `pv`"}) {
      const std::string text = graph_text(inputs, nodes + node("y", "concat", parts, "`axis`: 1"));
      const Plan plan = compile(read(text), {}).plan;
      const auto is_matmul = [&](const Launch& each) {
        return plan.kernels[each.kernel].kind == "matmul";
      };
      CHECK(std::ranges::count_if(plan.programs[0].launches, is_matmul) == 1);
      // In 16 bits, nothing is copied first.
      CHECK(is_matmul(plan.programs[0].launches[0]) == (type == std::string("f16")));
      check_graph(text, {}, find_dtype(type).value(), {}, {Target()});
      if (type == std::string("f16")) check_tile(text, {}, Tier::wgmma, "128x64,pairs");
    }
  }
}

TEST_CASE("a symbolic K runs on tensor cores, in place if it is aligned") {
  if (require_gpu().capability < 80) return;
  const std::string text = product("136", "200", "`k`", "nn");
  const Plan plan = compile(read(text), {}).plan;
  const auto launches = [&](int64_t depth) {
    return plan.programs[select_call(plan, Role::forward, {{"k", depth}}).program].launches.size();
  };
  CHECK(launches(72) == 1);
  CHECK(launches(75) == 3);
  for (const int depth : {0, 72, 75})
    CHECK_FALSE(check_graph(text, {{"k", depth}}, DType::f16, {}, {targets_of(require_gpu())[0]})
                    .contains("matmul_plain"));
}

TEST_CASE("a long K is split, with what is left over as a matmul of its own") {
  for (const auto& [layouts, depth] : {std::pair{"tn", "9001"}, {"nt", "9016"}}) {
    const std::string text = product("24", "40", depth, layouts);
    const Plan plan = compile(read(text), {}).plan;
    const Launch& first = plan.programs[0].launches[0];
    CHECK(plan.kernels[first.kernel].kind == "matmul");
    CHECK(evaluate(first.blocks, {{kMultiprocessors, 132}}) >= 8);
    check_graph(
        text, {}, DType::f16, {},
        layouts[0] == 't' ? targets_of(require_gpu()) : std::vector{targets_of(require_gpu())[0]});
  }
}

TEST_CASE("a weight's gradient over a symbolic batch stays on tensor cores, at any size") {
  if (require_gpu().capability < 80) return;
  const std::string text = graph_text(
      input("g", "`batch`, `tokens`, 72", "f16") + ", " +
          input("x", "`batch`, `tokens`, 40", "f16"),
      node("gs", "reshape", "`g`", "`shape`: [-1, 72]") + ", " + node("gt", "transpose", "`gs`") +
          ", " + node("xs", "reshape", "`x`", "`shape`: [-1, 40]") + ", " +
          node("y", "matmul", "`gt`, `xs`"),
      "`symbols`: {`batch`: {`min`: 1, `max`: 99}, `tokens`: {`min`: 1, `max`: 300}}");
  const Plan plan = compile(read(text), {}).plan;
  CHECK(plan.programs.back().launches.size() == 3);  // the parts, their sum, and the rest
  for (const int tokens : {1, 256, 299}) {
    CHECK_FALSE(check_graph(text, {{"batch", 6}, {"tokens", tokens}}, DType::f16, {},
                            {targets_of(require_gpu())[0]})
                    .contains("matmul_plain"));
  }
}

TEST_CASE("a product with a vector, or of tiny matrices, is a reduction") {
  for (const std::string& text :
       {product("1", "300", "77", "nn"), product("300", "1", "77", "nn", "i32"),
        graph_text(input("a", "500, 3, 4", "f16") + ", " + input("b", "500, 4, 5", "f16"),
                   node("y", "matmul", "`a`, `b`"))}) {
    const Plan plan = compile(read(text), {}).plan;
    CHECK((plan.kernels.size() == 1 && plan.kernels[0].kind == "rows"));
    check_graph(text, {}, DType::f16, {}, {Target()});
  }
}

TEST_CASE("f32 on tensor cores has f32's precision, range, infinities and NaN") {
  if (!is_hopper()) return;
  constexpr int64_t kRows = 264;
  constexpr int64_t kDepth = 260;
  for (const char* layouts : {"nt", "nn"}) {
    const Graph graph = read(product("264", "256", "260", layouts, "f32"));
    Tensors inputs = random_inputs(graph, {});
    const Tensor& a = inputs.at("an");
    const Tensor& b = inputs.at("bn");
    for (int64_t i = 0; i < b.count(); ++i) b.set(i, as_double(b.get(i)) / 1024);
    // Rows 0 to 3 are huge, and rows 4 to 7 so tiny that only their huge column is not lost.
    for (int64_t i = 0; i < 8 * kDepth; ++i)
      a.set(i, std::tanh(as_double(a.get(i))) * (i < 4 * kDepth ? 3.4e38 : 1e-37));
    const auto in_b = [&](int64_t k, int64_t column) {
      return layouts[1] == 't' ? column * kDepth + k : k * 256 + column;
    };
    for (int64_t k = 0; k < kDepth; ++k) b.set(in_b(k, 0), as_double(b.get(in_b(k, 0))) * 1e30);
    a.set(0, double{std::numeric_limits<float>::max()});
    a.set(8 * kDepth + 70, double{INFINITY});
    a.set(9 * kDepth + 3, double{NAN});
    b.set(in_b(70, 1), 0.0);
    b.set(in_b(70, 2), -1e-44);

    std::set<std::string> reached;
    const Tensor y = load_on(require_gpu(), graph, {}, {}, &reached).run(inputs).at("y");
    CHECK(reached.contains("matmul_f32"));
    int wrong = 0;
    for (int64_t at = 0; at < kRows * 256; ++at) {
      const int64_t row = at / 256;
      if (row < 8 && (row < 4) == (at % 256 == 0)) continue;  // beyond f32's range
      double exact = 0;
      double squares = 0;
      for (int64_t k = 0; k < kDepth; ++k) {
        const double term =
            as_double(a.get(row * kDepth + k)) * as_double(b.get(in_b(k, at % 256)));
        exact += term;
        squares += term * term;
      }
      const double made = as_double(y.get(at));
      const bool agrees = std::isfinite(exact)
                              ? std::fabs(made - exact) <= 2e-6 * std::sqrt(squares)
                              : made == exact || (std::isnan(made) && std::isnan(exact));
      wrong += agrees ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("a norm that feeds a few-row matmul is still there for its other readers") {
  const std::string weights = "`weights`: {" + input("w", "16, 16") + "}";
  const std::string product = node("normed", "rms_norm", "`x`, 1", "`eps`: 1e-6") + ", " +
                              node("product", "matmul", "`normed`, `w`") + ", ";
  for (const char* reader : {"add", "concat"}) {
    const auto reached =
        check_graph(graph_text(input("x", "2, 16"),
                               product + node("y", reader, "`product`, `normed`"), weights),
                    {}, DType::f32);
    CHECK(reached.contains("matmul_few_rows"));
  }
}

TEST_CASE("operands that are read in place keep their own strides") {
  const std::string nodes = node("left", "slice", "`a`", "`axis`: 1, `start`: 8, `stop`: 32") +
                            ", " + node("rows", "slice", "`b`", "`axis`: 1, `stop`: 24") + ", " +
                            node("right", "transpose", "`rows`") + ", " +
                            node("y", "matmul", "`left`, `right`");
  const auto reached = check_graph(
      graph_text(input("a", "20, 40", "f16") + ", " + input("b", "18, 56", "f16"), nodes), {},
      DType::f16);
  CHECK_FALSE(reached.contains("map_elements"));
}

TEST_CASE("TMA reads a batch in place if its strides nest, and else a copy") {
  if (!is_hopper()) return;
  // The product of each matrix with itself. `a` is [2, rows, 72], with three heads in a row.
  const auto copies = [](const std::string& nodes) {
    const std::string text =
        graph_text(input("a", "2, `rows`, 72", "f16"),
                   nodes + ", " + node("t", "transpose", "`m`", "`perm`: [0, 1, 3, 2]") + ", " +
                       node("y", "matmul", "`m`, `t`"),
                   "`symbols`: {`rows`: {`min`: 1}}");
    return check_graph(text, {{"rows", 70}}, DType::f16, {}, {Target()}).contains("map_elements");
  };
  const auto heads_of = [](const std::string& from, int heads, int size) {
    return node("h", "reshape", from, fmt::format("`shape`: [2, `rows`, {}, {}]", heads, size)) +
           ", ";
  };
  const auto in_order = [](const char* axes) {
    return node("m", "transpose", "`h`", fmt::format("`perm`: [{}]", axes));
  };
  const std::string last = node("last", "slice", "`a`", "`axis`: 2, `start`: 8") + ", ";
  CHECK_FALSE(copies(heads_of("`a`", 3, 24) + in_order("0, 2, 1, 3")));
  CHECK_FALSE(copies(heads_of("`a`", 3, 24) + in_order("1, 2, 0, 3")));
  CHECK_FALSE(copies(last + heads_of("`last`", 8, 8) + in_order("0, 2, 1, 3")));
  CHECK(copies(last + heads_of("`last`", 2, 32) + in_order("0, 2, 1, 3")));  // 72 is no multiple
}

TEST_CASE("a view may be read in place by one matmul, and copied for the next") {
  const std::string nodes = node("t", "transpose", "`x`") + ", " + node("a", "matmul", "`x`, `t`") +
                            ", " + node("b", "matmul", "`t`, `x`") + ", " +
                            node("y", "add", "`a`, `b`");
  check_graph(graph_text(input("x", "24, 24", "f16"), nodes), {}, DType::f16);
}

TEST_CASE("a short input to a small model is shared between blocks of few rows") {
  for (const int columns : {45, 600}) {
    const auto reached = check_graph(linear(100, columns, 296, DType::f16), rows(37), DType::f16);
    CHECK(reached.contains("matmul_few_rows") == (require_gpu().capability >= 80));
  }
}

TEST_CASE("a gate and what it gates meet in the epilogue of every template") {
  for (const auto& [most_rows, count] : {std::pair{1, 1}, {8, 3}, {100, 19}, {9000, 270}}) {
    const std::string text = graph_text(
        input("x", "`rows`, 72", "f16"),
        node("gate", "matmul", "`x`, `a`") + ", " + node("up", "matmul", "`x`, `b`") + ", " +
            node("open", "silu", "`gate`") + ", " + node("y", "mul", "`open`, `up`"),
        fmt::format("`symbols`: {{`rows`: {{`min`: 1, `max`: {}}}}}, `weights`: {{{}, {}}}",
                    most_rows, input("a", "72, 104", "f16"), input("b", "72, 104", "f16")));
    CHECK(compile(read(text), {}).plan.programs.back().launches.size() == 1);
    check_graph(text, rows(count), DType::f16);
  }
}

}  // namespace
}  // namespace tinyfuse::testing
