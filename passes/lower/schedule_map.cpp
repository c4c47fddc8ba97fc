// Schedules the map kernel, which holds only pointwise work.
#include "passes/lower/function_builder.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

void add_map(KernelBuilder& builder, Function vector, const Size& elements) {
  Function tail = vector;
  int width = builder.draft.vectorises ? packet_lanes(vector, variable::kElement) : 1;
  while (width > 1 && range_of(elements).max < width) width /= 2;
  // While the card has threads to spare, they do more for a kernel's latency than lanes do.
  const int64_t wanted = builder.draft.typical(elements) / (kTypicalMultiprocessors * 256);
  while (!builder.is_stage() && width > 2 && width > wanted) width /= 2;
  vectorise(vector, variable::kElement, elements, width);
  builder.kernel.functions.push_back(std::move(vector));
  const bool has_tail = !provably_multiple(elements, width);
  if (has_tail) {
    tail.name = "apply_one";
    vectorise(tail, variable::kElement, elements, 1);
    builder.kernel.functions.push_back(std::move(tail));
  }
  builder.kernel.threads = builder.block_size(ceil_div(elements, width), builder.kernel.threads);
  builder.kernel.schedule = fmt::format("{} a thread", width);
  builder.set("kWidth", width);
  builder.set("kHasTail", has_tail);
  builder.set_size("elements", elements);
  builder.launch.blocks = ceil_div(elements, int64_t{builder.kernel.threads} * width);
}

ScheduledKernel schedule_map(KernelBuilder& builder, const Group& group) {
  const ProgramDraft& draft = builder.draft;
  const Size elements = element_count(group.domain);
  FunctionBuilder apply(builder, "apply", Function::Form::effect, {variable::kElement}, elements);
  apply.compute_group(group, unflatten(Size::index(variable::kElement, elements), group.domain));
  Function function = apply.finish();
  if (!builder.is_stage()) allow_approximations(function);
  builder.kernel.threads = 256;
  if (!schedule_transpose(builder, group, function))
    add_map(builder, std::move(function), elements);
  const Node& last = builder.graph[group.members.back()];
  if (draft.choices.is_copy[group.members.back()] && last.op == Op::view) {
    builder.launch.notes.emplace_back(
        "It copies an operand whose rows are not contiguous and aligned, as its reader needs.");
  }
  return builder.finish(last.name, to_string(last.type));
}

}  // namespace

const Template kMap{"map",       "map.cuh",   "map_elements", Template::Form::launch,
                    Tier::plain, schedule_map};
const Template kMapStage{"map",       "map.cuh",   "map_elements", Template::Form::tasks,
                         Tier::plain, schedule_map};

}  // namespace tinyfuse
