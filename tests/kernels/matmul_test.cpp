// Each matmul template at the edges of its tiles.
#include "tests/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

// y = gelu(x @ w + bias) + residual. Kernels are chosen for `most_rows` rows, which past 1,024 are
// copies of that many, since no one size is taken to be typically larger.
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

std::string schedule_of(const std::string& text, const Target& target) {
  const Plan plan = compile(read(text), {.target = target}).plan;
  return plan.kernels[plan.programs.back().launches.back().kernel].schedule;
}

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
    schedules.insert(schedule_of(text, {}));
    check_graph(text, rows(259), DType::f16, {}, {Target{}});
  }
  CHECK(schedules.size() == 6);
  for (const int columns : {1002, 77})
    check_graph(linear(300, columns, 72, DType::bf16), rows(261), DType::bf16);
}

TEST_CASE("each tile of mma, with more steps than stages and with ragged edges") {
  const std::vector<Target> mma{{require_gpu().capability, Tier::mma}};
  if (mma[0].capability < 80) return;
  std::set<std::string> schedules;
  for (const int columns : {77, 1002, 328}) {
    const std::string text = linear(columns == 328 ? 8192 : 300, columns, 328, DType::f16);
    schedules.insert(schedule_of(text, mma[0]));
    CHECK(check_graph(text, rows(259), DType::f16, {}, mma).contains("matmul_mma"));
  }
  CHECK(schedules == std::set<std::string>{"mma 64x64", "mma 128x128"});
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
