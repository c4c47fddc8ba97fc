// A position out of range is an error wherever its gather runs, and the next call is right.
#include "engine/run/cpu_instance.h"
#include "runtime/launcher.h"
#include "runtime/stream_callers.h"
#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

constexpr const char* kNamed = "node \"g\" (gather): ";

// `nodes` make y from g = table[at], which is f16[16, 16]. The last position is the bad one.
void check_path(const std::string& nodes, const std::string& in_template, int64_t bad = 5,
                const std::string& type = "i32", const std::string& more = "") {
  CAPTURE(nodes);
  const Gpu gpu = require_gpu();
  const Graph graph =
      read(graph_text(input("table", "5, 16", "f16") + ", " + input("at", "16", type) + ", " +
                          input("x", "16, 16", "f16"),
                      node("g", "gather", "`table`, `at`") + ", " + nodes, more));
  Tensors inputs = random_inputs(graph, {});
  for (const NodeId id : nodes_of(graph, Op::weight))
    inputs[graph[id].name] = random_weight(graph, id);
  const LeafSource weights = [&](const Node& leaf) { return inputs.at(leaf.name); };
  std::set<std::string> reached;
  GpuInstance on_gpu = load_on(gpu, graph, {.target = targets_of(gpu)[0]}, weights, &reached);
  CHECK(std::ranges::any_of(reached, [&](auto& name) { return name.starts_with(in_template); }));
  CpuInstance on_cpu(prepare_for_cpu(graph, {}), weights);
  for (Instance* model : std::vector<Instance*>{&on_gpu, &on_cpu}) {
    inputs.at("at").set(15, bad);
    check_error([&] { model->run(inputs); }, kNamed);
    inputs.at("at").set(15, int64_t{-5});
    CHECK(compare(model->run(inputs).at("y"), run(graph, inputs)).error <
          fuzz::tolerance_of(DType::f16));
  }
}

std::string attention_of(const std::string& logits) {
  return node("s", "matmul", "`x`, {`op`: `transpose`, `in`: [`x`]}") + ", " + logits + ", " +
         node("y", "matmul", "{`op`: `softmax`, `in`: [`l`]}, `x`");
}

TEST_CASE("a position out of range is an error in each kind of kernel") {
  const std::string negated = node("y", "neg", "`g`");
  check_path(negated, "map");
  check_path(negated, "map", -6);
  check_path(negated, "map", (int64_t{1} << 32) + 1, "i64");
  check_path(node("y", "reduce_sum", "`g`"), "reduce_rows");
  check_path(node("y", "matmul", "`g`, `w`"), "matmul_few_rows", 5, "i32",
             "`weights`: {`w`: {`dtype`: `f16`, `shape`: [16, 8]}}");
  check_path(node("y", "matmul",
                  "{`op`: `cast`, `in`: [`g`], `dtype`: `f32`}, "
                  "{`op`: `cast`, `in`: [`x`], `dtype`: `f32`}"),
             "matmul_plain");
  check_path(node("y", "add", "{`op`: `matmul`, `in`: [`x`, `x`]}, `g`"), "matmul");
  check_path(attention_of(node("l", "add", "`s`, `g`")), "attention");
}

TEST_CASE("positions that are used late are checked by the first kernel alone") {
  std::string nodes = node("m0", "mul", "`x`, 0.25");
  for (int i = 0; i < 4; ++i)
    nodes += ", " + node(fmt::format("m{}", i + 1), "matmul", fmt::format("`m{}`, `m0`", i));
  const Graph graph = read(graph_text(
      input("x", "16, 16") + ", " + input("at", "9", "i32"),
      nodes + ", " + node("g", "gather", "`m4`, `at`") + ", " + node("y", "neg", "`g`")));
  const Plan plan = compile(graph, {}).plan;
  const Program& program = plan.programs.at(0);
  for (const Launch& launch : program.launches)
    CHECK(checks_positions(plan, program, launch) == (&launch == program.launches.data()));
  const Gpu gpu = require_gpu();
  GpuInstance model = load_on(gpu, graph, {.target = targets_of(gpu)[0]});
  Tensors inputs = random_inputs(graph, {});
  for (const int64_t bad : {16, -17}) {
    inputs.at("at").set(8, bad);
    check_error([&] { model.run(inputs); }, kNamed);
  }
  inputs.at("at").set(8, int64_t{-3});
  CHECK(compare(model.run(inputs).at("y"), run(graph, inputs)).error <
        fuzz::tolerance_of(DType::f32));
}

TEST_CASE("a position out of range is an error even if its element is never used") {
  check_path(node("y", "where", "{`op`: `lt`, `in`: [{`op`: `abs`, `in`: [`x`]}, 0]}, `g`, `x`"),
             "map");
  check_path(node("y", "neg", "{`op`: `slice`, `in`: [`g`], `stop`: 3}"), "map");
  const std::string few = "{`op`: `mod`, `in`: [{`op`: `iota`, `size`: 4}, 3]}";
  const Graph twice = read(
      graph_text(input("table", "5") + ", " + input("at", "16", "i32"),
                 node("g", "gather", "`table`, `at`") + ", " + node("y", "gather", "`g`, " + few)));
  const Tensors inputs{{"table", counting({5})}, {"at", counting({16}, DType::i32)}};
  const Gpu gpu = require_gpu();
  check_error([&] { load_on(gpu, twice, {.target = targets_of(gpu)[0]}).run(inputs); }, "\"g\"");
  check_error([&] { run(twice, inputs); }, kNamed);
}

TEST_CASE("a position out of range is an error in a tile that attention skips") {
  const Graph graph = read(graph_text(
      input("x", "136, 8", "f16") + ", " + input("table", "5", "f16") + ", " +
          input("at", "136, 136", "i32"),
      node("g", "gather", "`table`, `at`") + ", " + node("j", "iota", "", "`size`: 136") + ", " +
          node("causal", "le", "`j`, {`op`: `reshape`, `in`: [`j`], `shape`: [136, 1]}") + ", " +
          attention_of(node("l", "where", "`causal`, {`op`: `add`, `in`: [`s`, `g`]}, `-inf`"))));
  const Gpu gpu = require_gpu();
  const Tensors inputs = random_inputs(graph, {});
  GpuInstance model = load_on(gpu, graph, {.target = targets_of(gpu)[0]});
  CHECK(compare(model.run(inputs).at("y"), run(graph, inputs)).error <
        fuzz::tolerance_of(DType::f16));
  inputs.at("at").set(135, int64_t{5});  // the first query, and the last key
  check_error([&] { model.run(inputs); }, kNamed);
  check_error([&] { run(graph, inputs); }, kNamed);
}

TEST_CASE("a position out of range among the weights is an error at load") {
  const Gpu gpu = require_gpu();
  const Graph graph = read(graph_text(
      input("x", "8"), node("g", "gather", "`table`, `at`") + ", " + node("y", "add", "`x`, `g`"),
      "`weights`: {`table`: {`shape`: [5]}, `at`: {`dtype`: `i32`, `shape`: [8]}}"));
  const LeafSource weights = [](const Node& leaf) {
    return counting(evaluate(leaf.shape(), {}), leaf.type.dtype);
  };
  check_error([&] { load_on(gpu, graph, {.target = targets_of(gpu)[0]}, weights); },
              kNamed + std::string("position 5 is out of range"));
}

TEST_CASE(
    "a negative position is out of range in an embedding of ids, or where the graph says so") {
  const Gpu gpu = require_gpu();
  const auto first_row = [&](const std::string& shape, const std::string& attributes) {
    const Graph graph =
        read(graph_text(input("at", shape, "i32"), node("y", "gather", "`table`, `at`", attributes),
                        "`weights`: {`table`: {`shape`: [5, 1]}}"));
    const LeafSource weights = [](const Node&) { return counting({5, 1}); };
    const Tensors inputs{
        {"at", make_ids(std::vector{-2}, evaluate(inputs_of(graph)[0].type.shape, {}))}};
    GpuInstance on_gpu = load_on(gpu, graph, {.target = targets_of(gpu)[0]}, weights);
    CpuInstance on_cpu(prepare_for_cpu(graph, {}), weights);
    Numbers rows;
    for (Instance* model : std::vector<Instance*>{&on_gpu, &on_cpu}) {
      try {
        rows.push_back(numbers_of(model->run(inputs).at("y"))[0]);
      } catch (const Error& error) {
        CHECK(contains(error.what(), "out of range"));
      }
    }
    return rows;
  };
  CHECK(first_row("1, 1", "").empty());
  CHECK(first_row("1, 1", "`from_end`: true") == Numbers{3, 3});
  CHECK(first_row("1", "") == Numbers{3, 3});
  CHECK(first_row("1", "`from_end`: false").empty());
  check_refused(graph_text(input("x", "4"), node("y", "gather", "`x`, -1", "`from_end`: false")),
                "out of range");
}

TEST_CASE("a call that nobody waits for has NaN in its float outputs after a bad position") {
  const Gpu gpu = require_gpu();
  // So many outputs take two launches to fill. They differ in type and size.
  std::string nodes = node("g", "gather", "`table`, `at`") + ", " + node("y", "neg", "`at`");
  std::string outputs = "`y`";
  for (int k = 0; k < 66; ++k) {
    const std::string name = fmt::format("y{}", k);
    nodes += ", " + (k == 1 ? node(name, "cast", "`table`", "`dtype`: `f16`")
                            : node(name, "add", fmt::format("`g`, {}", k)));
    outputs += ", `" + name + "`";
  }
  std::string text = graph_text(input("table", "5") + ", " + input("at", "3", "i32"), nodes);
  std::ranges::replace(outputs, '`', '"');
  text.replace(text.rfind("\"y\""), 3, outputs);
  const Graph graph = read(text);
  const GpuInstance model = load_on(gpu, graph, {.target = targets_of(gpu)[0]});
  Executor memory(model.loaded());
  const Stream& stream = memory.stream();
  Tensors inputs{{"table", counting({5})}, {"at", counting({3}, DType::i32)}};
  const CallAddresses call = memory.stage(model.plan().programs[0], {}, inputs);
  CallNames names{{"table", "at"}};
  std::vector addresses{call.inputs.at("table"), call.inputs.at("at")};
  for (const auto& [name, address] : call.outputs) {
    names.outputs.push_back(name);
    addresses.push_back(address);
  }
  StreamCallers callers(model.loaded(), names);
  const CudaGraph recorded = stream.capture([&] { callers.run(stream.handle(), {}, addresses); });
  for (const int64_t position : {2, 5, 2, -6}) {
    inputs.at("at").set(2, position);
    memory.stage(model.plan().programs[0], {}, inputs);
    stream.replay(recorded);
    for (const auto& [name, type] : outputs_of(graph)) {
      const Numbers values = numbers_of(memory.read(call.outputs.at(name), type, {}));
      const auto nans = std::ranges::count_if(values, [](double x) { return std::isnan(x); });
      CHECK(nans == (position == 2 || name == "y" ? 0 : values.size()));
    }
  }
}

}  // namespace
}  // namespace tinyfuse::testing
