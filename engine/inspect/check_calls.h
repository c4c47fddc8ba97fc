// Chooses the calls on which `check` tries each program.
#pragma once

#include <optional>

#include "ir/plan/select_program.h"
#include "ir/tensor.h"
#include "runtime/cuda/driver.h"

namespace tinyfuse {

// Sizes that lead to the program, if there are any. Those that `dims` leaves open are small, to
// spare the CPU, and odd, to leave tiles partly filled.
std::optional<Selection> sizes_for(const Plan& plan, int index, const Bindings& dims,
                                   const Gpu& gpu);

// Rows hold different lengths, add different numbers of tokens if they are packed, and sample in
// different ways. Sets the sizes that depend on that.
Tensors varied_step_inputs(const Plan& plan, Selection& selection, const Tensor& ids);

}  // namespace tinyfuse
