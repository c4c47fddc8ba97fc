// Describes the GPU architecture that a plan is compiled for, and what its kernels may use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ir/plan/card.h"

namespace tinyfuse {

// What schedules are chosen for where the card is not known. A plan is correct for any count.
inline constexpr int64_t kTypicalMultiprocessors = 132;

struct Target {
  int capability = 90;  // sm_90 is 90
  Tier tier = Tier::wgmma;

  std::string arch() const;  // as NVRTC spells it: sm_90a, sm_86
  const Card& card() const { return card_of(capability); }
  int max_shared_bytes() const { return shared_bytes_of(tier); }
  // A tier that is forced on a better card keeps to the instructions of its oldest one.
  bool is_forced() const { return tier < card().tier; }
  bool may_use(bool Card::*feature) const { return !is_forced() && card().*feature; }
  bool dependent_launch() const { return may_use(&Card::dependent_launch); }
  bool operator==(const Target&) const = default;
};

// `arch` is such as "sm_90a", "sm_90" or "86". The tier defaults to the best that it has. Throws an
// Error for an unknown architecture, or a tier that it lacks.
Target make_target(std::string_view arch, std::optional<Tier> tier = std::nullopt);

std::string_view name_of(Tier tier);
std::optional<Tier> find_tier(std::string_view name);

}  // namespace tinyfuse
