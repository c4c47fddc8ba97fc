// Scatters through their kernels: what repeated indices give, bad indices, and writing in place.
#include <cmath>

#include "runtime/stream_callers.h"
#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

// Into a table of [2, rows, 4], at `n` indices.
Graph scatter_rows(const std::string& rows, const std::string& dtype, bool accumulates,
                   bool any_order = false) {
  return read(graph_text(
      input("table", "2, " + rows + ", 4", dtype) + ", " + input("at", "`n`", "i64") + ", " +
          input("new", "2, `n`, 4", dtype),
      node("y", "scatter", "`table`, `at`, `new`",
           fmt::format("`axis`: 1, `accumulate`: {}, `any_order`: {}", accumulates, any_order))));
}

GpuInstance loaded(const Graph& graph) {
  const Gpu gpu = require_gpu();
  return load_on(gpu, graph, {.target = targets_of(gpu)[0]});
}

void check_run(GpuInstance& model, const Graph& graph, const Tensors& inputs, double bound) {
  const Difference difference = compare(model.run(inputs).at("y"), run(graph, inputs));
  CHECK_MESSAGE(difference.error <= bound, difference.description);
}

TEST_CASE("the last update at an index stays, integers add up, and a bad index is an error") {
  for (const bool accumulates : {false, true}) {
    const Graph graph = scatter_rows("7", "i32", accumulates);
    GpuInstance model = loaded(graph);
    check_run(model, graph, random_inputs(graph, {{"n", 0}}), 0);
    const Tensors inputs = random_inputs(graph, {{"n", 1500}});
    for (const int64_t bad : {7, -8}) {
      inputs.at("at").set(3, bad);
      check_error([&] { model.run(inputs); }, "node \"y\" (scatter): ");
      check_error([&] { run(graph, inputs); }, "node \"y\" (scatter): ");
    }
    inputs.at("at").set(1499, int64_t{-7});
    inputs.at("at").set(3, int64_t{-1});
    check_run(model, graph, inputs, 0);
  }
}

TEST_CASE("in any order, floats are added by atomics in f32") {
  for (const auto& [rows, dtype] : {std::pair("9", "f32"), {"9", "bf16"}, {"200000", "f16"}}) {
    const Graph graph = scatter_rows(rows, dtype, true, true);
    GpuInstance model = loaded(graph);
    const Tensors inputs = random_inputs(graph, {{"n", 900}});
    inputs.at("at").set(7, inputs.at("at").get(8));
    check_run(model, graph, inputs, dtype == std::string("f32") ? 2e-6 : 4e-3);
  }
}

TEST_CASE("floats add up to the same bits in any order, over the whole range of f32") {
  const Graph graph = scatter_rows("9", "f32", true);
  GpuInstance model = loaded(graph);
  const Tensors inputs = random_inputs(graph, {{"n", 900}});
  check_run(model, graph, inputs, 2e-7);
  const auto backwards = [](const std::string& shape, const Tensor& x, int axis) {
    const std::string slice =
        node("y", "slice", "`x`", fmt::format("`axis`: {}, `step`: -1", axis));
    return run(read(graph_text(input("x", shape, std::string(name_of(x.dtype))), slice)),
               {{"x", x}});
  };
  const Tensors reversed{{"table", inputs.at("table")},
                         {"at", backwards("900", inputs.at("at"), 0)},
                         {"new", backwards("2, 900, 4", inputs.at("new"), 1)}};
  CHECK(compare(model.run(reversed).at("y"), model.run(inputs).at("y")).error == 0);

  // Two terms meet in each row but the last, which keeps its -0.
  constexpr double kInf = INFINITY;
  const Numbers terms = {3e38, -1e38, 1e-44, 3e-44, kInf, 1,    -kInf,      -kInf,
                         kInf, -kInf, NAN,   1,     3e38, 3e38, 16'777'215, -16'777'214};
  const Tensors edges = random_inputs(graph, {{"n", 16}});
  for (int64_t i = 0; i < edges.at("table").count(); ++i) edges.at("table").set(i, -0.0);
  for (int64_t i = 0; i < 16; ++i) {
    edges.at("at").set(i, i / 2);
    edges.at("new").set(4 * i, terms[i]);
  }
  const Numbers found = numbers_of(model.run(edges).at("y"));
  const Numbers wanted = numbers_of(run(graph, edges));
  const auto text = [](double x) { return std::isnan(x) ? "NaN" : fmt::format("{}", x); };
  for (size_t row = 0; row < 9; ++row) CHECK(text(found[4 * row]) == text(wanted[4 * row]));
}

TEST_CASE("a table far larger than its updates is summed in their space") {
  const Graph graph = scatter_rows("140000", "f16", true);
  GpuInstance model = loaded(graph);
  const Program& program = model.plan().programs[0];
  CHECK(evaluate(program.arena_bytes, {{"n", 40}}) < 2 * 140'000 * 4 * 2);  // the table's own
  const Tensors inputs = random_inputs(graph, {{"n", 40}});
  for (int64_t i = 0; i < 40; i += 3) inputs.at("at").set(i, int64_t{-5});
  check_run(model, graph, inputs, 1e-6);
}

TEST_CASE("an output that a scatter makes of an input may have that input's memory") {
  const std::string declared =
      input("cache", "6, 8") + ", " + input("length", "", "i32") + ", " + input("x", "2, 8");
  const std::string write = node("at", "add", "{`op`: `iota`, `size`: 2}, `length`") + ", " +
                            node("y", "scatter", "`cache`, `at`, `new`");
  for (const std::string source : {"`x`", "{`op`: `slice`, `in`: [`cache`], `stop`: 2}"}) {
    const Graph graph = read(graph_text(declared, node("new", "neg", source) + ", " + write));
    const GpuInstance model = loaded(graph);
    const Tensors inputs = random_inputs(graph, {});
    inputs.at("length").set(0, int64_t{3});
    Executor memory(model.loaded());
    CallAddresses call = memory.stage(model.plan().programs[0], {}, inputs);
    const cuda::Address cache = call.inputs.at("cache");
    const std::array addresses{cache, call.inputs.at("length"), call.inputs["x"], cache};
    StreamCallers callers(model.loaded(), {{"cache", "length", "x"}, {"y"}});
    const auto run_in_place = [&] { callers.run(memory.stream().handle(), {}, addresses); };
    if (source != "`x`") {  // a second reader needs the old values
      check_error(run_in_place, "overlaps");
      continue;
    }
    run_in_place();
    const Tensor found = memory.read(cache, {DType::f32, {6, 8}}, {});
    CHECK(compare(found, run(graph, inputs)).error == 0);
  }
}

TEST_CASE("updates whose own sum overflows are still added to the table") {
  const Graph graph =
      read(graph_text(input("x", "3") + ", " + input("at", "6", "i32") + ", " + input("new", "6"),
                      node("y", "scatter", "`x`, `at`, `new`", "`accumulate`: true")));
  const Tensors inputs = random_inputs(graph, {});
  for (int64_t i = 0; i < 6; ++i) {
    inputs.at("at").set(i, i / 2);
    inputs.at("new").set(i, i < 2 ? -0x1p127 : 0x1p127);
  }
  for (int64_t i = 0; const double value : {0x1p127, double{-INFINITY}, 1.0})
    inputs.at("x").set(i++, value);
  const Tensor y =
      load_on(require_gpu(), graph, {.target = targets_of(require_gpu())[0]}).run(inputs).at("y");
  CHECK(as_double(y.get(0)) == -0x1p127);
  CHECK(as_double(y.get(1)) == -INFINITY);
  CHECK(as_double(y.get(2)) == INFINITY);
}

}  // namespace
}  // namespace tinyfuse::testing
