// Running sums through their kernel: each way that threads share a line, and lines of many tiles.
#include <cmath>

#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

std::string running_sum(const std::string& shape, const std::string& dtype, int axis) {
  return graph_text(input("x", shape, dtype),
                    node("y", "cumsum", "`x`", fmt::format("`axis`: {}", axis)));
}

// One plan takes each of the sizes in turn, twice, and must give the same bits both times.
void check_sizes(const std::string& text, const std::vector<Bindings>& calls, DType coarsest,
                 const std::function<void(const Tensor&)>& amend = {}) {
  CAPTURE(text);
  const Gpu gpu = require_gpu();
  const Graph graph = read(text);
  GpuInstance model = load_on(gpu, graph, {.target = targets_of(gpu)[0]});
  CHECK(model.plan().programs[0].launches.size() == 1);
  for (const Bindings& sizes : calls) {
    const Tensors inputs = random_inputs(graph, sizes);
    if (amend) amend(inputs.at("x"));
    const Tensor found = model.run(inputs).at("y");
    const Difference difference = compare(found, run(graph, inputs));
    CHECK_MESSAGE(difference.error <= fuzz::tolerance_of(coarsest), difference.description);
    CHECK(compare(model.run(inputs).at("y"), found).error == 0);
  }
}

TEST_CASE("a scan of short lines is one kernel, with the work before and after it") {
  const std::vector<Bindings> counts = {{{"n", 1}}, {{"n", 37}}, {{"n", 0}}};
  check_sizes(running_sum("`n`, 6", "i32", 1), counts, DType::f32);
  check_sizes(running_sum("`n`, 5, 72", "bf16", 1), counts, DType::bf16);
  check_sizes(graph_text(input("x", "`n`, 2056"), node("e", "exp", "`x`") + ", " +
                                                      node("s", "cumsum", "`e`") + ", " +
                                                      node("y", "div", "`s`, `e`")),
              counts, DType::f32);
}

TEST_CASE("a scan of long lines looks back over their tiles") {
  check_sizes(running_sum("2, `4 * n`", "f32", 1), {{{"n", 7000}}, {{"n", 3}}, {{"n", 4096}}},
              DType::f32);
  // These reach the third level of the tree, and carry between the halves of a word.
  check_sizes(running_sum("`n`, 9", "i64", 0), {{{"n", 300}}, {{"n", 66'000}}}, DType::f32,
              [](const Tensor& x) { x.set(4, int64_t{0xffffffff}); });
  check_sizes(running_sum("2, `n`, 72", "f16", 1), {{{"n", 700}}}, DType::f16);
}

TEST_CASE("a value that is not finite reaches only the sums after it") {
  check_sizes(running_sum("2, `4 * n`", "f32", 1), {{{"n", 5000}}}, DType::f32,
              [](const Tensor& x) {
                x.set(9001, double{INFINITY});
                x.set(17'000, -double{INFINITY});
              });
}

}  // namespace
}  // namespace tinyfuse::testing
