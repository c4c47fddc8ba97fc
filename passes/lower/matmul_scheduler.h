// Builds what every matmul template asks of its struct: the sizes and the epilogue.
#pragma once

#include "passes/lower/schedule.h"

namespace tinyfuse {

class MatmulScheduler {
 public:
  MatmulScheduler(KernelBuilder& builder, const Group& group);

  // Once a template's constants are set. Its epilogue takes `width` columns at once.
  ScheduledKernel finish(int width);

 protected:
  bool reduces() const { return !group_.epilogues.empty(); }
  int sides() const { return group_.paired ? 2 : 1; }
  NodeId weight() const { return behind_views(graph_, right_.node); }
  // Of that weight, if the template must decode it.
  std::optional<WeightEncoding> encoding() const {
    return dtype_ == DType::f8 ? std::nullopt : graph_[weight()].encoding;
  }
  Size part_depth() const { return floor_div(depth_, parts_); }

  ProgramDraft& draft_;
  KernelBuilder& builder_;
  const Graph& graph_;
  const Group& group_;
  NodeId matmul_;
  Operand left_;
  Operand right_;
  DType dtype_;
  Size matrices_;
  Size rows_;
  Size columns_;
  Size depth_;
  std::vector<Function> cases_;  // of the epilogue, which has several only if it reduces
  Function& epilogue_ = cases_.front();
  int parts_ = 1;  // into which a stage cuts the depth
};

// The template of a few rows, as a launch or as a stage.
ScheduledKernel schedule_few_rows(KernelBuilder& builder, const Group& group);

}  // namespace tinyfuse
