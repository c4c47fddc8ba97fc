// The map and rows templates, and the names in them.
#include <cmath>

#include "engine/tune/check_launches.h"
#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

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

TEST_CASE("a warp serves several rows that run across memory, or are many and short") {
  const auto interleaves = [](const char* shape, const char* type, const std::string& nodes) {
    return check_graph(graph_text(input("x", shape, type), nodes), {}, DType::f16, {}, {Target()})
        .contains("reduce_rows_interleaved");
  };
  CHECK(interleaves("700, 45", "f32", node("y", "softmax", "`x`", "`axis`: 0")));
  CHECK(interleaves("2, 1500, 3", "f16", node("y", "argmax", "`x`", "`axis`: 1")));
  CHECK(interleaves("17001, 24", "f32", node("y", "softmax", "`x`")));
  check_graph(graph_text(input("x", "`n`, `m`"), node("y", "cumsum", "`x`")),
              {{"n", 16400}, {"m", 5}}, DType::f32, {}, {Target()});
  CHECK(interleaves("40, 130", "i64",
                    node("t", "transpose", "`x`") + ", " + node("y", "reduce_max", "`t`")));
}

TEST_CASE("a thread takes several rows at once, if they are many and lie side by side") {
  for (const auto& [shape, op, axis] : {std::tuple{"6, 200000", "reduce_sum", "`axis`: 0"},
                                        {"40, 28000", "softmax", "`axis`: 0"}}) {
    const std::string text = graph_text(input("x", shape, "f16"), node("y", op, "`x`", axis));
    CHECK(compile(read(text), {}).plan.kernels[0].schedule.ends_with("rows at once"));
    check_graph(text, {}, DType::f16, {}, {Target()});
  }
}

TEST_CASE("many short rows that are no whole packets go through shared memory") {
  const auto stages = [](const std::string& inputs, const std::string& nodes, int64_t rows) {
    return check_graph(graph_text(inputs, nodes), {{"n", rows}}, DType::f16, {}, {Target()})
        .contains("reduce_rows_staged");
  };
  CHECK(stages(input("x", "16411, 7", "f16"), node("y", "softmax", "`x`"), 0));
  CHECK(stages(input("x", "270401, 3", "i32"), node("y", "argmax", "`x`"), 0));
  // The gain is read where it is.
  CHECK(stages(input("x", "16400, 13") + ", " + input("gain", "13"),
               node("z", "mul", "`x`, `gain`") + ", " + node("y", "softmax", "`z`"), 0));
  CHECK_FALSE(stages(input("x", "16400, 8"), node("y", "softmax", "`x`"), 0));
}

TEST_CASE("few long rows are reduced in parts") {
  // Each length is prime, so the last part is padded. The values tie, and some are NaN.
  const auto with_ties = [](Tensors& inputs) {
    const Tensor& x = inputs.at("x");
    for (int64_t i = 0; i < x.count(); ++i)
      x.set(i, -std::round(std::fabs(as_double(x.get(i)))) - 1);
    x.set(x.count() - 1, double{NAN});
  };
  for (const auto& [shape, axis] :
       {std::pair{"2, 70001", "`axis`: 1"}, {"20011, 5", "`axis`: 0"}}) {
    const std::string text = graph_text(input("x", shape), node("y", "argmax", "`x`", axis));
    CHECK(compile(read(text), {}).plan.programs[0].launches.size() == 2);
    check_graph(text, {}, DType::f32, with_ties, {Target()});
  }
  check_graph(graph_text(input("x", "`n`", "f16"), node("y", "reduce_mean", "`x`")), {{"n", 40003}},
              DType::f16, with_ties, {Target()});
}

TEST_CASE("the parts of a symbolic column follow its length") {
  const std::string text = graph_text(input("x", "`n`, 8, 6"),
                                      node("rows", "reshape", "`x`", "`shape`: [-1, 6]") + ", " +
                                          node("y", "softmax", "`rows`", "`axis`: 0"),
                                      "`symbols`: {`n`: {`max`: 4000}}");
  const Plan plan = compile(read(text), {}).plan;
  const Size& blocks = plan.programs.back().launches[0].blocks;
  CHECK(evaluate(blocks, {{"n", 1}}) < evaluate(blocks, {{"n", 4000}}));
  for (const int n : {0, 1, 701}) check_graph(text, {{"n", n}}, DType::f32, {}, {Target()});
}

TEST_CASE("a padded sum down columns keeps its own kernel beside a sum along rows") {
  const Plan plan =
      compile(
          read(graph_text(input("x", "`n`, 8, 64"),
                          node("rows", "reshape", "`x`", "`shape`: [-1, 64]") + ", " +
                              node("along", "reduce_sum", "`rows`", "`axis`: 1, `keepdims`: true") +
                              ", " + node("down", "reduce_sum", "`rows`", "`axis`: 0") + ", " +
                              node("y", "add", "`along`, `down`"))),
          {})
          .plan;
  const Launch& first = plan.programs.back().launches[0];
  CHECK(!contains(first.operands, ", and "));
}

TEST_CASE("an output of many megabytes arrives whole") {
  check_graph(graph_text(input("x", "1100003"), node("y", "neg", "`x`")), {}, DType::f32, {},
              {Target()});
}

TEST_CASE("the parts of a softmax or a variance sum around their own centres") {
  // The first 9,000 values are masked, which are whole parts.
  const auto masked = [](Tensors& inputs) {
    for (int64_t i = 0; i < 9000; ++i) inputs.at("x").set(i, double{-INFINITY});
  };
  const auto far_from_zero = [](Tensors& inputs) {
    inputs["x"] = random_floats("x", DType::f32, inputs.at("x").shape, 3000, 1);
  };
  for (const auto& [shape, axis] :
       {std::pair{"2, 70001", "`axis`: 1"}, {"20011, 5", "`axis`: 0"}}) {
    const std::string softmax = graph_text(input("x", shape), node("y", "softmax", "`x`", axis));
    const std::string variance = graph_text(
        input("x", shape),
        node("mean", "reduce_mean", "`x`", std::string(axis) + ", `keepdims`: true") + ", " +
            node("d", "sub", "`x`, `mean`") + ", " + node("square", "mul", "`d`, `d`") + ", " +
            node("y", "reduce_mean", "`square`", axis));
    CHECK(compile(read(softmax), {}).plan.programs[0].launches.size() == 3);
    CHECK(compile(read(variance), {}).plan.programs[0].launches.size() == 2);
    check_graph(softmax, {}, DType::f32, masked, {Target()});
    check_graph(variance, {}, DType::f32, far_from_zero, {Target()});
    // `check` does not take the residue of rounding for a wrong result.
    const Compilation compiled = compile(read(variance), {.target = Target()});
    CHECK(check_launches(load_on(require_gpu(), read(variance), {.target = Target()}).loaded(),
                         {0, {{kMultiprocessors, require_gpu().multiprocessors}}},
                         compiled.graphs[0], random_inputs(read(variance), {}), {}) < 5e-5);
  }
}

TEST_CASE("a variance in parts is as exact as a whole one, far from zero too") {
  const Graph graph = read(graph_text(
      input("x", "1100, 64"), node("mean", "reduce_mean", "`x`", "`axis`: 0, `keepdims`: true") +
                                  ", " + node("d", "sub", "`x`, `mean`") + ", " +
                                  node("square", "mul", "`d`, `d`") + ", " +
                                  node("y", "reduce_mean", "`square`", "`axis`: 0")));
  const Tensors inputs{{"x", random_floats("x", DType::f32, {1100, 64}, 1e4, 1)}};
  GpuInstance model = load_on(require_gpu(), graph, {});
  REQUIRE(model.plan().programs[0].launches.size() == 2);
  CHECK(compare(model.run(inputs).at("y"), run(graph, inputs)).error < 1.5e-5);
}

TEST_CASE("work that transposes goes through shared memory") {
  for (const auto& [shape, turned, type] : {std::tuple{"136, 200", "200, 136", "f16"},
                                            {"9001, 3", "3, 9001", "i64"},
                                            {"3, 9001", "9001, 3", "f32"}}) {
    const std::string text =
        graph_text(input("x", shape, type) + ", " + input("z", turned, type),
                   node("square", "mul", "`x`, `x`") + ", " + node("t", "transpose", "`square`") +
                       ", " + node("y", "add", "`t`, `z`"));
    CHECK(check_graph(text, {}, DType::f16, {}, {Target()}).contains("transpose_tiles"));
  }
}

TEST_CASE("a row is read at other columns after its reductions, in parts of any length") {
  for (const auto& [shape, cut] : {std::pair{"5, 128", "64"}, {"2, 3001", "7"}}) {
    check_graph(
        graph_text(input("x", shape),
                   node("n", "softmax", "`x`") + ", " +
                       node("low", "slice", "`n`", std::string("`axis`: 1, `stop`: ") + cut) +
                       ", " +
                       node("high", "slice", "`n`", std::string("`axis`: 1, `start`: ") + cut) +
                       ", " + node("turned", "concat", "`high`, `low`", "`axis`: 1") + ", " +
                       node("y", "sub", "`n`, `turned`")),
        {}, DType::f32);
  }
}

TEST_CASE("two reductions share a kernel, with teams of any two sizes") {
  for (const auto& [one, other] : {std::pair{"3, 100", "3, 7"}, {"3, 20000", "3, 3001"}}) {
    const auto reached =
        check_graph(graph_text(input("x", one) + ", " + input("z", other),
                               node("a", "softmax", "`x`") + ", " + node("b", "softmax", "`z`") +
                                   ", " + node("y", "concat", "`a`, `b`", "`axis`: 1")),
                    {}, DType::f32);
    CHECK(reached.contains("reduce_rows_of_two"));
  }
}

TEST_CASE("a reduction that is sliced off its concat is not computed, alone or beside another") {
  for (const char* parts : {"`z`, `top`", "`sum`, `top`"}) {
    check_graph(
        graph_text(input("x", "4, 64") + ", " + input("w", "3, 96") + ", " + input("z", "4"),
                   node("sum", "reduce_sum", "`x`", "`axis`: 1") + ", " +
                       node("top", "reduce_max", "`w`", "`axis`: 1") + ", " +
                       node("both", "concat", parts) + ", " +
                       node("y", "slice", "`both`", "`stop`: 4")),
        {}, DType::f32, {}, {Target()});
  }
}

TEST_CASE("a NaN compares as false, also where any number would compare as true") {
  const auto with_nan = [](Tensors& inputs) { inputs.at("x").set(3, double{NAN}); };
  std::string far = "{`op`: `abs`, `in`: [`x`]}";
  for (int i = 0; i < 8; ++i) far = fmt::format("{{`op`: `add`, `in`: [{}, 1]}}", far);
  for (const std::string& signs :
       {node("s", "mul", "`x`, `x`"), node("s", "abs", "`x`"), node("s", "mul", far + ", 3")}) {
    const std::string text = graph_text(input("x", "64"), signs + ", " + node("y", "ge", "`s`, 0"));
    check_graph(text, {}, DType::f32, with_nan, {Target()});
    // Only ptxas gets it wrong, which the simulator does not run.
    Compilation compiled = compile(read(text), {});
    print_kernels(compiled.plan, compiled.kernels);
    CHECK(contains(compiled.plan.kernels[0].source, "is_number(s) && s >= 0"));
  }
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
