// A program keeps its intermediate results in the inputs that its caller has donated.
#include "tests/codegen/kernels/beside_oracle.h"

namespace tinyfuse::testing {
namespace {

// `e` is stored for the first matmul, which is stored for the second.
Graph two_products(const std::string& of_x) {
  return read(graph_text(input("x", "64, 64", "f16") + ", " + input("w", "64, 64", "f16"),
                         node("t", "transpose", "`x`") + ", " + node("e", "sin", of_x) + ", " +
                             node("h", "matmul", "`e`, `w`") + ", " +
                             node("y", "matmul", "`h`, `w`")));
}

TEST_CASE("a donated input is written over once it is read, and by its own reader only in place") {
  const Gpu gpu = require_gpu();
  if (gpu.capability < 80) return;
  for (const auto& [of_x, tenant] : {std::pair{"`x`", "e"}, {"`t`", "h"}}) {
    const Graph graph = two_products(of_x);
    GpuInstance model = load_on(gpu, graph, {.target = targets_of(gpu)[0], .donated = {"x"}});
    const Program& program = model.plan().programs[0];
    for (const Buffer& buffer : program.buffers)
      CHECK((buffer.donor >= 0) == (buffer.name == tenant));
    CHECK(program.arena_bytes == 64 * 64 * 2);
    const Tensors inputs = random_inputs(graph, {});
    CHECK(compare(model.run(inputs).at("y"), run(graph, inputs)).error <
          fuzz::tolerance_of(DType::f16));
  }
}

}  // namespace
}  // namespace tinyfuse::testing
