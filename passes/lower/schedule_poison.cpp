// Schedules the kernel that makes a call's float outputs NaN after a position was out of range.
#include <cmath>

#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

constexpr Template kPoison{kPoisonKind, "poison.cuh", "poison_outputs"};
constexpr size_t kMostOutputs = 64;  // of one kernel, whose parameters are limited

ScheduledKernel schedule_part(ProgramDraft& draft, std::span<const NodeId> outputs, bool is_last) {
  KernelBuilder builder(draft, kPoison);
  builder.pass_buffer(draft.fault_flag(), true, 0, "fault");
  Size elements = 0;
  for (const NodeId id : outputs)
    elements = max(elements, element_count(builder.graph[id].shape()));
  const Size element = Size::index(variable::kElement, elements);
  Function fill{"fill", Function::Form::effect, {variable::kElement}, {{.value = {double{NAN}}}}};
  for (const NodeId id : outputs) {
    const Node& output = builder.graph[id];
    const Size count = element_count(output.shape());
    fill.body.push_back({.code = Opcode::store,
                         .dtype = output.type.dtype,
                         .operands = {0},
                         .name = {output.name},
                         .parameter = builder.access(draft.buffer_of(id), true, 0),
                         .index = element});
    if (count != elements) fill.body.back().guard = {count - 1 - element};
  }
  vectorise(fill, variable::kElement, elements, 1);
  builder.kernel.functions.push_back(std::move(fill));
  builder.kernel.threads = 256;
  builder.kernel.schedule = "one block";
  builder.set("kIsLast", is_last);
  builder.set_size("elements", elements);
  builder.launch.blocks = 1;
  builder.launch.ops = {kPoisonKind};
  builder.launch.boundary = "It follows every check of an index, and every store of an output.";
  builder.launch.notes = {
      "It makes the outputs NaN if an index was out of range, and else does nothing."};
  return builder.finish("bad_index", counted(std::ssize(outputs), "output"));
}

}  // namespace

std::vector<ScheduledKernel> schedule_poison(ProgramDraft& draft) {
  if (std::ranges::count(draft.program.buffers, Storage::fault, &Buffer::storage) == 0) return {};
  const Graph& graph = draft.choices.graph;
  std::vector<NodeId> outputs;
  for (const Output& output : graph.outputs) {
    if (is_float(graph[output.node].type.dtype)) outputs.push_back(output.node);
  }
  std::vector<ScheduledKernel> kernels;
  for (std::span<const NodeId> rest = outputs; !rest.empty();) {
    const size_t count = std::min(rest.size(), kMostOutputs);
    kernels.push_back(schedule_part(draft, rest.first(count), count == rest.size()));
    rest = rest.subspan(count);
  }
  return kernels;
}

}  // namespace tinyfuse
