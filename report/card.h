// Gives a card's occupancy and roofline, by NVIDIA's figures for its architecture.
#pragma once

#include <string>

#include "ir/plan/plan.h"

namespace tinyfuse {

struct Occupancy {
  int blocks = 0;       // that one multiprocessor has room for
  double fraction = 0;  // of the warps that it can hold
};

Occupancy occupancy_of(const KernelCode& kernel, int registers, int capability);

// Rates are for a microsecond.
struct Roofline {
  std::string card;
  double bytes = 0;
  double plain_flops = 0;   // in f32, on plain threads
  double tensor_flops = 0;  // of 16-bit operands summed in f32

  double flops_for(const KernelCode& kernel) const {
    return kernel.tier == Tier::plain ? plain_flops : tensor_flops;
  }
};

Roofline roofline_of(const std::string& card, int capability, int64_t multiprocessors,
                     double megahertz, double bytes_per_microsecond);
Roofline typical_roofline();  // for when no card is measured

}  // namespace tinyfuse
