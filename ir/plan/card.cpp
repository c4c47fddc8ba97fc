// Lists the cards, by NVIDIA's figures. tests/report holds them to NVIDIA's occupancy calculator.
#include "ir/plan/card.h"

#include <algorithm>
#include <array>
#include <climits>

namespace tinyfuse {
namespace {

// Only this card has been timed.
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
                             .stage_cycles_per_row = 185,
                             .l2_for_keys = 16 << 20,
                             .l2_for_weights = 17 << 20};

// From a card's bandwidth in GB/s, its boost clock in MHz and its L2 in MiB.
constexpr CardCosts scaled(int bandwidth, int megahertz, int l2) {
  const double speed = bandwidth / 3350.0;
  CardCosts costs = kH100;
  costs.launch_bytes *= speed;
  costs.stream_bytes *= speed;
  costs.stream_bytes_a_cycle =
      static_cast<int>(kH100.stream_bytes_a_cycle * speed * 1980 / megahertz);
  costs.l2_for_keys = kH100.l2_for_keys * l2 / 50;
  costs.l2_for_weights = kH100.l2_for_weights * l2 / 50;
  return costs;
}

// Thor borrows the B200's rates of arithmetic.
// clang-format off
constexpr std::array<Card, 10> kCards = {{
    // sm tier       warps blocks KiB f32 tensor PDL  TMA    cluster FP8   Jetson
    {75,  Tier::plain, 32, 16, 64,  128, 1024, false, false, false, false, false, "a T4",       scaled(320, 1590, 4)},
    {80,  Tier::mma,   64, 32, 164, 128, 2048, false, false, false, false, false, "an A100",    scaled(2039, 1410, 40)},
    {86,  Tier::mma,   48, 16, 100, 256, 1024, false, false, false, false, false, "an RTX 3090", scaled(936, 1695, 6)},
    {87,  Tier::mma,   48, 16, 164, 256, 2048, false, false, false, false, true,  "an AGX Orin", scaled(205, 1300, 4)},
    {89,  Tier::mma,   48, 24, 100, 256, 1024, false, false, false, true,  false, "an RTX 4090", scaled(1008, 2520, 72)},
    {90,  Tier::wgmma, 64, 32, 228, 256, 4096, true,  true,  true,  true,  false, "an H100",    kH100},
    {100, Tier::mma,   64, 32, 228, 256, 8192, true,  true,  true,  false, false, "a B200",     scaled(8000, 1965, 126)},
    {101, Tier::mma,   48, 24, 228, 256, 8192, true,  true,  true,  false, true,  "a Thor",     scaled(273, 1575, 32)},
    {110, Tier::mma,   48, 24, 228, 256, 8192, true,  true,  true,  false, true,  "a Thor",     scaled(273, 1575, 32)},
    {120, Tier::mma,   48, 24, 100, 256, 1024, true,  true,  true,  true,  false, "an RTX 5090", scaled(1792, 2407, 96)},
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
