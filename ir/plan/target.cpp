// Reads and prints the names of architectures and tiers.
#include "ir/plan/target.h"

#include <array>
#include <charconv>

#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr std::array<std::string_view, 3> kTierNames = {"plain", "mma", "wgmma"};

}  // namespace

std::string Target::arch() const {
  return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : "");
}

Target make_target(std::string_view arch, std::optional<Tier> tier) {
  std::string_view digits = arch;
  if (digits.starts_with("sm_")) digits.remove_prefix(3);
  if (digits == "90a") digits.remove_suffix(1);
  int capability = 0;
  const auto read = std::from_chars(digits.data(), digits.data() + digits.size(), capability);
  if (read.ec != std::errc() || read.ptr != digits.data() + digits.size() || capability < 75 ||
      capability > 199) {
    fail("unknown architecture \"{}\". Name sm_75 or a later one, such as sm_86 or sm_90a.", arch);
  }
  const Target best{capability, card_of(capability).tier};
  if (tier > best.tier) {
    fail("{} has no {} tier. Its best is {}.", best.arch(), name_of(tier.value_or(best.tier)),
         name_of(best.tier));
  }
  return {capability, tier.value_or(best.tier)};
}

std::string_view name_of(Tier tier) { return kTierNames[static_cast<int>(tier)]; }

std::optional<Tier> find_tier(std::string_view name) {
  for (size_t i = 0; i < kTierNames.size(); ++i) {
    if (kTierNames[i] == name) return static_cast<Tier>(i);
  }
  return std::nullopt;
}

}  // namespace tinyfuse
