// Lists the cards, by NVIDIA's figures. tests/report holds them to NVIDIA's occupancy calculator.
#include "ir/plan/card.h"

#include <algorithm>
#include <array>
#include <climits>

namespace tinyfuse {
namespace {

// Only this card has been timed, so the others borrow its costs. Thor borrows the B200's rates.
constexpr CardCosts kH100 = {.launch_cycles = 3600,
                             .memory_latency = 740,
                             .memory_bytes = 1700,
                             .l2_bytes = 9600,
                             .wait = 1.3,
                             .wait_per_row = 0.12,
                             .l2_round_trip = 0.4,
                             .barrier = 3,
                             .launch_bytes = 2.0e6,
                             .stream_bytes = 2.7e6,
                             .stream_bytes_a_cycle = 1500,
                             .stage_cycles = 2100,
                             .batched_stage_cycles = 3400,
                             .l2_for_keys = 16 << 20,
                             .l2_for_weights = 17 << 20};

// clang-format off
constexpr std::array<Card, 10> kCards = {{
    // sm tier       warps blocks KiB  f32  tensor  PDL    TMA    cluster Jetson
    {75,  Tier::plain, 32, 16,    64,  128, 1024,   false, false, false,  false, kH100},  // T4
    {80,  Tier::mma,   64, 32,    164, 128, 2048,   false, false, false,  false, kH100},  // A100
    {86,  Tier::mma,   48, 16,    100, 256, 1024,   false, false, false,  false, kH100},  // RTX 30
    {87,  Tier::mma,   48, 16,    164, 256, 2048,   false, false, false,  true,  kH100},  // Orin
    {89,  Tier::mma,   48, 24,    100, 256, 1024,   false, false, false,  false, kH100},  // RTX 40
    {90,  Tier::wgmma, 64, 32,    228, 256, 4096,   true,  true,  true,   false, kH100},  // H100
    {100, Tier::mma,   64, 32,    228, 256, 8192,   true,  true,  true,   false, kH100},  // B200
    {101, Tier::mma,   48, 24,    228, 256, 8192,   true,  true,  true,   true,  kH100},  // Thor
    {110, Tier::mma,   48, 24,    228, 256, 8192,   true,  true,  true,   true,  kH100},  // Thor
    {120, Tier::mma,   48, 24,    100, 256, 1024,   true,  true,  true,   false, kH100},  // RTX 50
}};
// clang-format on

}  // namespace

const Card& card_of(int capability) {
  const Card& card = *std::find_if(kCards.rbegin(), kCards.rend() - 1, [&](const Card& each) {
    return each.capability == capability || (each.capability < capability && !each.is_jetson);
  });
  // wgmma is one card's own instruction, so no later card is taken for that one.
  return card.tier == Tier::wgmma && card.capability != capability ? card_of(89) : card;
}

int shared_bytes_of(Tier tier) {
  int least = INT_MAX;
  for (const Card& card : kCards) {
    // From sm_80 on, the system keeps 1 KiB for each block.
    if (card.tier == tier) least = std::min(least, card.shared_kibibytes - (card.capability >= 80));
  }
  return least * 1024;
}

}  // namespace tinyfuse
