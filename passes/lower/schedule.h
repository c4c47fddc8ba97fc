// Declares the passes that schedule fused groups into a Program: tiles, functions and memory.
#pragma once

#include <algorithm>
#include <vector>

#include "ir/plan/step.h"
#include "passes/lower/kernel_builder.h"

namespace tinyfuse {

// The threads of a block that run the stages of a persistent kernel.
inline constexpr int kStageThreads = 256;
inline constexpr int kMostResidentBlocks = 256;  // in its grid, which has one a multiprocessor

// The descriptors: for launches of their own, and as stages of the persistent kernel.
std::span<const Template> matmul_launches();
std::span<const Template> matmul_stages();
std::span<const Template> attention_launches();
std::span<const Template> attention_stages();
std::span<const Template> attention_backward_launches();
extern const Template kMap, kMapStage, kRows, kRowsStage, kScan, kSample, kSampleStage;
TemplateSet templates_for(DecodeMode schedule);

// A kernel for each group, in launch order. A prefill or a decode step ends with sampling.
std::vector<ScheduledKernel> schedule_groups(ProgramDraft& draft, const FusionOptions& fusing);
ScheduledKernel schedule_sampling(KernelBuilder& builder);

// The last launches of a forward program that may meet a position out of range. After one, they
// make its float outputs NaN, for a caller who does not wait to be told.
std::vector<ScheduledKernel> schedule_poison(ProgramDraft& draft);

// Sets the offset of each buffer in the arena, so that buffers that are never needed together
// share, and of each in the exchange, where none do.
void plan_memory(Program& program, std::span<const Kernel> kernels,
                 const std::set<std::string>& donated);

// Helpers that the schedule_*.cpp files share.

inline constexpr int kTeamSlotBytes = 512;  // through which a team of threads reduces

// For counts of tiles and blocks. It saturates, since a bound on a size may be far past any count.
inline int divide_up(int64_t a, int64_t b) {
  return static_cast<int>(std::min<int64_t>((a + b - 1) / b, 1 << 30));
}

// Tensor-core templates take two values of f8 for one of 16 bits, since both lie alike.
inline Size in_halves(const Size& elements, DType dtype) {
  return dtype == DType::f8 ? floor_div(elements, 2) : elements;
}

// Takes a map kernel's function through shared memory, if it transposes, and says whether it did.
bool schedule_transpose(KernelBuilder& builder, const Group& group, const Function& apply);
// Vectorises a row function for a team of threads, and decides whether its loops are unrolled.
Function finish_row_function(const KernelBuilder& kernel, Function function, const Size& columns,
                             int team, bool vectorises = true);
// Lets a function use faster and coarser arithmetic, if all its results are rounded to 16 bits.
void allow_approximations(Function& function);
// The work after a product, still one column wide. `result` is the product's node.
Function build_epilogue(KernelBuilder& kernel, const Group& group, const Operand& result);
// Vectorises the epilogue to `width` columns, and adds it to the kernel.
void add_epilogue(KernelBuilder& kernel, Function epilogue, const Group& group, const Size& columns,
                  int width);
// Adds the function in which a tiled matmul computes its prologue, for a row of its result.
void add_row_values(KernelBuilder& kernel, const Group& group);
// build_epilogue and add_epilogue for an epilogue that reduces parts of a row in teams of threads.
// It has several cases where parts differ in their work.
std::vector<Function> build_part_epilogue(KernelBuilder& kernel, const Group& group);
void add_part_epilogue(KernelBuilder& kernel, std::vector<Function> cases, int team, int width);
// Hands an operand's buffer to the template, and gives its layout. Adds `<name>_stride()`, and
// `<name>_start(matrix)`, the offset of each of its matrices.
Strided pass_rows(KernelBuilder& kernel, const Operand& operand, const std::string& name);
// The bytes of a tile of codegen/kernels/base/padded_tile.cuh.
inline int padded_tile_bytes(DType dtype, int rows, int64_t columns) {
  return size_of(dtype) * rows * (divide_up(columns, 16) * 16 + 8);
}
// The four-axis map of codegen/kernels/base/tile.cuh. Adds `<name>_inner(matrix)` and
// `<name>_outer(matrix)`, a matrix's place in it. A cache is one tall matrix, read a page at a
// time.
TensorMapArgument matrix_map(KernelBuilder& kernel, const Operand& operand, const std::string& name,
                             int tile_rows);

}  // namespace tinyfuse
