// Describes each GPU architecture: what it can do, and the constants of its cost models.
#pragma once

#include <cstdint>

namespace tinyfuse {

// Families of kernel templates, oldest first. A target may use its own and those before it.
enum class Tier { plain, mma, wgmma };

// What the cost models know of a card. The H100's were fitted to the times of many kernels. Another
// card has those, scaled by its memory's speed, its clock and its L2.
struct CardCosts {
  // For tiles, in cycles.
  int launch_cycles;  // all that a kernel takes besides its tiles
  int memory_latency;
  int memory_bytes;  // read in a cycle
  int l2_bytes;      // likewise, where neighbouring blocks ask for the same lines

  // For decode steps, in microseconds.
  double wait;          // from one dependent launch or stage to the next
  double wait_per_row;  // more, for each further row
  double l2_round_trip;
  double barrier;       // that waits for the whole grid
  double launch_bytes;  // read in a microsecond by kernels that keep starting and ending
  double stream_bytes;  // and by the persistent kernel

  // For pacing the persistent kernel's stream of weights.
  int stream_bytes_a_cycle;
  int stage_cycles;          // of one row, if the stage's weights are there
  int stage_cycles_per_row;  // more, for each further row

  // How much of L2 keeps data that all blocks read. On an H100 each half holds its own copy.
  int64_t l2_for_keys;
  int64_t l2_for_weights;
};

struct Card {
  int capability;  // sm_90 is 90
  Tier tier;       // the best that it runs

  // Of one multiprocessor.
  int warps;
  int blocks;
  int shared_kibibytes;
  int plain_flops;  // in a cycle
  int tensor_flops;

  bool dependent_launch;  // a kernel may start before the one ahead of it ends
  bool bulk_copies;       // TMA
  bool clusters;
  bool fp8;        // on tensor cores, by the instructions of its tier. A B200 only emulates those.
  bool is_jetson;  // which shares cubins with no other card
  const char* example;  // the card of this architecture that its costs are for
  CardCosts costs;
};

// An architecture that the table lacks is taken to be as the last desktop card before it.
const Card& card_of(int capability);

// What a block may use on every card of a tier.
int shared_bytes_of(Tier tier);

}  // namespace tinyfuse
