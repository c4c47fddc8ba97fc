// Works out a kernel's occupancy and a card's roofline from the table of cards.
#include "report/card.h"

#include <algorithm>

namespace tinyfuse {
namespace {

int round_up(int value, int step) { return (value + step - 1) / step * step; }

}  // namespace

Occupancy occupancy_of(const KernelCode& kernel, int registers, int capability) {
  constexpr int kQuarterRegisters = 16384;  // a warp's registers all come from one quarter
  const Card& limits = card_of(capability);
  const int warps = round_up(kernel.threads, 32) / 32;
  const int warps_by_registers = 4 * (kQuarterRegisters / round_up(32 * registers, 256));
  // From sm_80 on, the system keeps 1 KB of shared memory for each block.
  const int shared = capability >= 80 ? round_up(kernel.shared_bytes + 1024, 128)
                                      : round_up(kernel.shared_bytes, 256);
  const int blocks = std::min({limits.blocks, std::min(limits.warps, warps_by_registers) / warps,
                               limits.shared_kibibytes * 1024 / std::max(shared, 1)});
  return {blocks, static_cast<double>(blocks * warps) / limits.warps};
}

Roofline roofline_of(const std::string& card, int capability, int64_t multiprocessors,
                     double megahertz, double bytes_per_microsecond) {
  const Card& limits = card_of(capability);
  const double cycles = static_cast<double>(multiprocessors) * megahertz;
  const bool sums_at_half_rate = card.find("GeForce") != std::string::npos;
  return {card, bytes_per_microsecond, cycles * limits.plain_flops,
          cycles * limits.tensor_flops / (sums_at_half_rate ? 2 : 1)};
}

Roofline typical_roofline() {
  return roofline_of("H100 SXM", 90, kTypicalMultiprocessors, 1980, 3.352e6);
}

}  // namespace tinyfuse
