// Tensors of more than 2^31 elements, made and checked on the GPU.
#include "tests/codegen/kernels/running.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE("a tensor of more than 2^31 elements is written and read at the right offsets") {
  const Gpu gpu = require_gpu();
  if (gpu.memory_bytes < (size_t{12} << 30)) skip_program("this needs 12 GB of GPU memory");
  constexpr int64_t kRows = 2051;
  constexpr int64_t kColumns = 1 << 20;
  static_assert(kRows * kColumns > int64_t{1} << 31);
  // big[r, c] = 7 r + c. Its rows are reduced, and a strided view reads it across.
  const Graph graph = read_graph({"large.json", R"({"format": 1,
    "inputs": {"rows": {"dtype": "i32", "shape": ["n", 1]}},
    "nodes": [
      {"out": "columns", "op": "iota", "size": 1048576},
      {"out": "big", "op": "add", "in": [{"op": "mul", "in": ["rows", 7]}, "columns"]},
      {"out": "largest", "op": "reduce_max", "in": ["big"]},
      {"out": "last", "op": "slice", "in": ["big"], "axis": 1, "start": -1},
      {"out": "y", "op": "add", "in": ["largest", {"op": "reshape", "in": ["last"], "shape": [-1]}]}],
    "outputs": ["y"]})"})
                          .graph;
  // Without fusion `big` is stored, rather than computed where it is read.
  const CompileOptions options{.target = targets_of(gpu)[0], .disabled = {"fuse"}};
  const int64_t arena =
      evaluate(compile(graph, options).plan.programs.at(0).arena_bytes, {{"n", kRows}});
  CHECK(arena >= 4 * kRows * kColumns);
  Numbers expected;
  for (int64_t row = 0; row < kRows; ++row)
    expected.push_back(2.0 * (7.0 * static_cast<double>(row) + kColumns - 1));
  CHECK(
      numbers_of(
          load_on(gpu, graph, options).run({{"rows", counting({kRows, 1}, DType::i32)}}).at("y")) ==
      expected);
}

}  // namespace
}  // namespace tinyfuse::testing
