// Hands each group of a program to its template's scheduler.
#include <algorithm>

#include "passes/fusion/boundaries.h"
#include "passes/lower/schedule.h"

namespace tinyfuse {

TemplateSet templates_for(DecodeMode schedule) {
  if (schedule == DecodeMode::persistent)
    return {matmul_stages(), attention_stages(), {}, kMapStage, kRowsStage, kSampleStage};
  return {
      matmul_launches(), attention_launches(), attention_backward_launches(), kMap, kRows, kSample};
}

std::vector<ScheduledKernel> schedule_groups(ProgramDraft& draft, const FusionOptions& fusing) {
  const TemplateSet templates = templates_for(draft.program.schedule);
  std::vector<ScheduledKernel> scheduled;  // the last first
  if (samples(draft.program.role)) {
    KernelBuilder builder(draft, templates.sample);
    scheduled.push_back(schedule_sampling(builder));
  }
  for (auto i = static_cast<int>(draft.fusion.groups.size()) - 1; i >= 0; --i) {
    const Group& group = draft.fusion.groups[i];
    if (group.is_prologue || group.is_epilogue || group.is_second || group.members.empty())
      continue;
    const Op first = draft.choices.graph[group.members[0]].op;
    if (first == Op::log_sum_exp) continue;  // which its attention stores
    const Template& chosen = group.kind == Group::Kind::rows      ? templates.rows
                             : group.kind != Group::Kind::product ? templates.map
                             : first == Op::scan                  ? kScan
                                                 : *draft.choices.templates.at(group.members[0]);
    KernelBuilder builder(draft, chosen);
    ScheduledKernel made = chosen.schedule(builder, group);
    // Such as a view that a template reads in place, or a part of a concat that is sliced off.
    if (made.launch.writes.empty()) continue;
    if (group.kind == Group::Kind::alone && first == Op::view) made.kernel.kind = kCopyKind;
    made.launch.boundary = explain_boundary(draft.choices, draft.fusion, i, fusing);
    scheduled.push_back(std::move(made));
  }
  std::ranges::reverse(scheduled);
  if (draft.program.role == Role::forward) {
    std::ranges::move(schedule_poison(draft), std::back_inserter(scheduled));
    if (!scheduled.empty()) scheduled.front().kernel.opens_call = true;
  }
  if (!scheduled.empty()) scheduled.front().launch.boundary.clear();
  return scheduled;
}

}  // namespace tinyfuse
