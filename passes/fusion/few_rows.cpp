// Says which matmuls the few-row template suits.
#include <algorithm>

#include "passes/fusion/choose_templates.h"
#include "passes/graph/queries.h"

namespace tinyfuse {
namespace {

// Whether the operand is all of a weight or an input, with each column's K elements side by side.
bool is_whole_matrix(const Graph& graph, const Operand& right) {
  const Size depth = right.columns(graph);
  if (right.batch_axes != 0 || !is_static({depth, right.rows(graph)})) return false;
  const auto matrix = as_strided(graph, right);
  if (!matrix) return false;
  const Node& stored = graph[matrix->source];
  return is_leaf(stored) && stored.op != Op::state &&
         provably_multiple(depth, 16 / size_of(stored.type.dtype)) && matrix->row_stride == depth &&
         matrix->start == 0;
}

}  // namespace

Problem problem_of(const Graph& graph, const Node& matmul, const Target& target,
                   const Bindings& typical) {
  const int batch_axes = graph[matmul.inputs[1]].type.rank() - 2;
  const Operand left{matmul.inputs[0], batch_axes};
  const NodeId right = behind_views(graph, matmul.inputs[1]);
  const bool is_fp8 = graph[right].type.dtype == DType::f8;  // which needs no decoding
  return {.target = target,
          .typical = typical,
          .dtype = graph[left.node].type.dtype,
          .rows = left.rows(graph),
          .depth = left.columns(graph),
          .columns = matmul.shape().back(),
          .multiplies_by_weight =
              !is_fp8 && is_whole_matrix(graph, {matmul.inputs[1], batch_axes, true}),
          .encoding = is_fp8 ? std::nullopt : graph[right].encoding,
          .matrices = element_count(left.batch_shape(graph))};
}

int parts_of_stage(const Problem& matmul) {
  // What a block may read of its rows, and hold. Cutting them costs about as much as 50 KB more.
  // The parts of an encoded column would be too short to copy at the speed of memory.
  const int64_t room = matmul.target.max_shared_bytes() / 3;
  const int64_t most_bytes = matmul.encoding ? room : std::min<int64_t>(50 << 10, room);
  const int64_t most_in_part = matmul.encoding ? most_bytes : most_bytes * 2 / 3;
  const int64_t depth = range_of(matmul.depth).max;
  const int64_t bytes = rows_in_a_block(matmul.rows) * depth * size_of(matmul.dtype);
  // A large weight of few columns would leave many blocks idle, whose rings then fill too soon.
  const int64_t groups = (range_of(matmul.columns).max + 7) / 8;
  const int64_t each = (groups + kTypicalMultiprocessors - 1) / kTypicalMultiprocessors;
  const bool is_uneven = 8 * groups * depth * size_of(matmul.dtype) > 12 << 20 &&
                         groups < each * 100 && depth % 128 == 0;
  int parts = is_uneven ? 4 : 1;
  if (bytes <= most_bytes || rows_in_a_block(matmul.rows) == 1) return parts;
  while (bytes / parts > most_in_part && parts < 8 && depth % (int64_t{64} * parts) == 0)
    parts *= 2;
  return parts;
}

bool has_few_rows(const Problem& matmul, bool for_stages) {
  constexpr int64_t kMostBytesRead = 5 << 20;  // each block of rows reads the whole weight
  constexpr int64_t kLargeWeight = 8 << 20;
  if (!matmul.multiplies_by_weight || !is_float(matmul.dtype) ||
      !matmul.has_packets_of(matmul.per_packet()))
    return false;
  const int in_block = rows_in_a_block(matmul.rows);
  const int64_t count = evaluate(matmul.rows, matmul.typical);
  const int64_t row_bytes = range_of(matmul.depth).max * size_of(matmul.dtype);
  const int64_t weight_bytes =
      range_of(matmul.depth).max / matmul.per_packet() * 16 * range_of(matmul.columns).max;
  const bool has_tiles = has_tensor_cores(matmul.target, matmul.dtype) && !for_stages;
  // With several rows its blocks take so much shared memory that few weights are on their way.
  if (has_tiles && matmul.target.tier == Tier::wgmma && in_block > 1 && weight_bytes > kLargeWeight)
    return false;
  const bool is_short = has_tiles && count <= kShortRows &&
                        (count + in_block - 1) / in_block * weight_bytes <= kMostBytesRead;
  const int most_groups = in_block <= kFewRows && !for_stages ? 2 : 4;
  const int parts = for_stages ? parts_of_stage(matmul) : 1;
  return (in_block <= kFewRows || is_short) &&
         few_rows_shared_bytes(in_block, row_bytes / parts, most_groups) <=
             matmul.target.max_shared_bytes();
}

}  // namespace tinyfuse
