// Combines a decode step's stages into one kernel: see codegen/kernels/persistent/persistent.cuh.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "passes/lower/kernel_builder.h"

namespace tinyfuse {

inline constexpr Template kBarrierStage{"barrier", "persistent.cuh", "barrier_stage",
                                        Template::Form::stage};

// Why no model has a persistent kernel for this target and batch, if none does.
std::optional<std::string> persistent_obstacle(const Target& target, int64_t batch);

// `stages` are in order, and sampling is the last. If they do not fit one kernel, this says why.
std::variant<ScheduledKernel, std::string> make_persistent(ProgramDraft& draft,
                                                           std::vector<ScheduledKernel> stages);

}  // namespace tinyfuse
