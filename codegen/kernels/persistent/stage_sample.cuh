// Ends a step of the persistent kernel with each row's next token. A warp takes each row.
//
// Each block tells all the others its likeliest token, so under greedy sampling each knows the next
// token at once. Otherwise they draw it together. Either way no block begins a step until all have
// ended the last, so its words can be written again. The first block also gathers the others' sums
// of exp(logit), for the token's log-probability.
#pragma once

#include "persistent/stage_draw.cuh"

// The log of the sum of exp(logit), from that of each block. A whole warp calls it.
DEVICE float receive_log_total(Exchanged<float> of_blocks, u32 lane) {
  float origin = origin_at(-infinity());
  float mass = 0;
  u32 block = lane;
  receive_from_blocks<32, 1>({of_blocks.words, of_blocks.tag}, lane, [&](Vector<int, 1> words) {
    const float part = block < gridDim.x ? __int_as_float(words[0]) : -infinity();
    const float earlier = origin;
    origin = fmaxf(origin, part);
    mass = mass * mass_of(earlier, origin) + mass_of(part, origin);
    block += 32;
  });
  Team<32> warp{};
  return log_of_total(warp, origin, mass);
}

template <class Step, class... Rest>
DEVICE void sample_stage(Producer<Step>&, Rest...) {}

template <class Step, class Kernel>
DEVICE void sample_stage(Workers<Step>& block, const Kernel& kernel, const float* logits,
                         int* lengths, int* next, i64* history, bool* seen, float* penalised,
                         Exchanged<int> likeliest, Exchanged<float> totals, Exchanged<int> surveys,
                         Exchanged<int> found, Exchanged<int> drawn) {
  using Draws = Drawing<Step, Kernel>;
  StepInputs& inputs = block.inputs();
  const int rows = kernel.rows();
  const u32 thread = own_thread();
  const int lane = thread % 32;
  const int row = thread / 32;
  // An idle block can be a step ahead of a slow reader, so these words are double-buffered.
  const u32 side = likeliest.tag / 2 % 2 * gridDim.x;
  const u32 first_block = 2 * row * gridDim.x + side;
  const bool is_greedy = row >= rows || !is_drawn(inputs.sampling[row]);
  const bool draws = __any_sync(~0u, lane < rows && is_drawn(inputs.sampling[lane]));

  GridBarrier<kWorkers>::wait();  // for the cache rows of this step, and logits that are not
                                  // tracked
  Ranked chosen = 0;
  if (row < rows) {
    const auto publish_likeliest = [&](Ranked best) {
      if (lane != 0) return;
      if (!is_greedy) fence_grid();  // for the logits
      store(likeliest + 2 * (first_block + blockIdx.x), halves_of(best));
    };
    float log_total = 0;
    if constexpr (Step::kTracksLogits) {
      const Ranked own = block.shared.likeliest[row][lane];
      const Ranked best = merge_lanes<32>(own, Likelier());
      publish_likeliest(best);
      // Each row's columns begin at another lane, and in this order a rotation changes no sum.
      float mass = block.shared.mass[row][lane] * mass_of(origin_at(own), origin_at(best));
#pragma unroll
      for (int apart = 16; apart > 0; apart /= 2) mass += __shfl_xor_sync(~0u, mass, apart);
      log_total = origin_at(best) + logf(mass);
      block.shared.likeliest[row][lane] = 0;
      block.shared.mass[row][lane] = 0;
    } else {
      Team<32> warp{nullptr, lane};
      const LogitShare<32, Kernel::vocabulary(), 12> share{logits + row * kernel.vocabulary(), warp,
                                                           static_cast<int>(blockIdx.x),
                                                           static_cast<int>(gridDim.x)};
      publish_likeliest(merge_lanes<32>(share.weigh(log_total), Likelier()));
    }
    if (lane == 0) store(totals + (first_block + blockIdx.x), log_total);
    if (is_greedy)
      chosen =
          merge_lanes<32>(receive_likeliest<32>(likeliest + 2 * first_block, lane), Likelier());
  }

  if (draws) {
    auto& shared = block.template scratch<typename Draws::Shared>();
    Draws{inputs,  shared, rows, logits, seen, penalised, likeliest + 2 * side,
          surveys, found,  drawn}
        .run();
    if (!is_greedy) chosen = shared.chosen[row];
  }

  const bool reports = blockIdx.x == 0 && row < rows;
  const float log_total = reports ? receive_log_total(totals + first_block, lane) : 0;
  if (row < rows && lane == 0) {
    const int position = ++inputs.lengths[row];
    const int token = token_of(chosen);
    inputs.ids[row] = token;
    if (reports) {
      lengths[row] = position;
      next[row] = token;
      if (penalises(inputs.sampling[row]) && static_cast<u32>(token) < kernel.vocabulary())
        seen[row * kernel.vocabulary() + token] = true;
      tell_host(history + (row * Kernel::kHistory + position % Kernel::kHistory),
                record_of(token, logit_of(chosen >> 32) - log_total));
    }
  }
  sync_threads<kWorkers>();
}
