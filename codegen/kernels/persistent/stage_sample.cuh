// Runs sample.cuh as the last stage of the persistent kernel, with one warp for each row.
//
// Each block tells all the others its likeliest token, so under greedy sampling each knows the next
// token at once. Otherwise one block draws it, and tells the rest. Either way no block begins a
// step until all have ended the last, so its words can be written again. The first block also
// gathers the others' sums of exp(logit), for the token's log-probability.
#pragma once

#include "persistent/persistent.cuh"
#include "sample/sample.cuh"

// One polling pass covers this many blocks, which is more than an H100 has multiprocessors.
constexpr int kBlocksInAPoll = 160;

// A ranked token travels as two words.
DEVICE Vector<int, 2> halves_of(Ranked token) {
  return {static_cast<int>(token), static_cast<int>(token >> 32)};
}
DEVICE Ranked joined(const Vector<int, 2>& halves) {
  return u64{bits_of(halves[1])} << 32 | bits_of(halves[0]);
}

// The likeliest token of the blocks `first`, `first + Stride` and so on.
template <int Stride>
DEVICE Ranked receive_likeliest(Exchanged<int> of_blocks, u32 first) {
  constexpr int kTogether = ceil_div(kBlocksInAPoll, Stride);
  Ranked best = 0;
  for (; first < gridDim.x; first += kTogether * Stride) {
    Vector<int, 2> halves[kTogether];
    receive([&](Poll& poll) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const u32 other = first + i * Stride;
        poll.read(halves[i], of_blocks + 2 * other, other < gridDim.x);
      }
    });
#pragma unroll
    for (const Vector<int, 2>& each : halves) best = Likelier()(best, joined(each));
  }
  return best;
}

// The log of the sum of exp(logit), from that of each block. A whole warp calls it.
DEVICE float receive_log_total(Exchanged<float> of_blocks, u32 lane) {
  constexpr int kTogether = kBlocksInAPoll / 32;
  float origin = origin_at(-infinity());
  float mass = 0;
  for (u32 first = lane; first < gridDim.x; first += kTogether * 32) {
    Vector<float, 1> parts[kTogether];
    receive([&](Poll& poll) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        poll.read(parts[i], of_blocks + (first + i * 32), first + i * 32 < gridDim.x);
    });
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const float part = first + i * 32 < gridDim.x ? parts[i][0] : -infinity();
      const float earlier = origin;
      origin = fmaxf(origin, part);
      mass = mass * mass_of(earlier, origin) + mass_of(part, origin);
    }
  }
  const float top = merge_lanes<32>(origin, Likelier());
  return top + logf(merge_lanes<32>(mass * mass_of(origin, top), Add()));
}

// Whether a row's token may be other than the likeliest.
DEVICE bool is_drawn(const Sampling& settings) {
  return settings.temperature != 0 || settings.repetition_penalty != 1;
}

// One block would take long to read all the logits, so several each search a share. The last gets
// the tokens that the others found: a word for each thread, which is -1 past the end of a list.
// Penalised logits are the last block's own, so it searches those alone.
template <int Shares, class Few>
DEVICE bool search_together(Few& few, float bound, int share, bool alone, Exchanged<int> lists) {
  static_assert(Few::kMostTokens == kWorkers);
  const int thread = few.team.rank;
  few.find_tokens(bound, alone ? 0 : share, alone ? 1 : Shares);
  if (alone) return true;
  if (share < Shares - 1) {
    store(lists + (share * kWorkers + thread),
          thread < few.shared.count ? few.shared.tokens[thread] : -1);
    return false;
  }
  Vector<int, 1> theirs[Shares - 1];
  receive([&](Poll& poll) {
#pragma unroll
    for (int i = 0; i < Shares - 1; ++i) poll.read(theirs[i], lists + (i * kWorkers + thread));
  });
#pragma unroll
  for (const Vector<int, 1>& token : theirs) {
    // After a poll has timed out, the word may hold any number.
    if (static_cast<u32>(token[0]) < Few::kVocabulary) few.add(token[0]);
  }
  sync_threads<kWorkers>();
  return true;
}

template <class Step, class... Rest>
DEVICE void sample_stage(Producer<Step>&, Rest...) {}

template <class Step, class Kernel>
DEVICE void sample_stage(Workers<Step>& block, const Kernel& kernel, const float* logits,
                         int* lengths, int* next, i64* history, bool* seen, float* penalised,
                         Exchanged<int> likeliest, Exchanged<float> totals, Exchanged<int> found,
                         Exchanged<int> drawn) {
  using RowSampler = Sampler<kWorkers, Kernel::vocabulary()>;
  StepInputs& inputs = block.inputs();
  const int rows = kernel.rows();
  const u32 thread = own_thread();
  const int lane = thread % 32;
  const int row = thread / 32;
  // An idle block can be a step ahead of a slow reader, so these words are double-buffered.
  const auto first_block = [&](int of_row) {
    return (2 * of_row + likeliest.tag / 2 % 2) * gridDim.x;
  };
  const auto of_blocks = [&](int of_row) { return likeliest + 2 * first_block(of_row); };

  GridBarrier<kWorkers>::wait();  // for the cache rows of this step
  Ranked chosen = 0;
  if (row < rows) {
    Ranked* const of_threads = block.shared.likeliest[row] + lane;
    float* const masses = block.shared.mass[row] + lane;
    Ranked best = 0;
#pragma unroll
    for (int i = 0; i < kWorkers; i += 32) best = Likelier()(best, of_threads[i]);
    best = merge_lanes<32>(best, Likelier());
    const bool is_greedy = !is_drawn(inputs.sampling[row]);
    if (lane == 0) {
      if (!is_greedy) fence_grid();  // for the logits
      store(of_blocks(row) + 2 * blockIdx.x, halves_of(best));
    }
    float mass = 0;
#pragma unroll
    for (int i = 0; i < kWorkers; i += 32) {
      mass += masses[i] * mass_of(origin_at(of_threads[i]), origin_at(best));
      of_threads[i] = 0;
      masses[i] = 0;
    }
    mass = merge_lanes<32>(mass, Add());
    if (lane == 0) store(totals + (first_block(row) + blockIdx.x), origin_at(best) + logf(mass));
    if (is_greedy)
      chosen = merge_lanes<32>(receive_likeliest<32>(of_blocks(row), lane), Likelier());
  }

#pragma unroll 1
  for (int task = blockIdx.x; task < rows * Kernel::kShares; task += gridDim.x) {
    const int mine = task / Kernel::kShares;
    const int share = task % Kernel::kShares;
    const bool draws = share == Kernel::kShares - 1;
    const Sampling& settings = inputs.sampling[mine];
    const bool penalises = settings.repetition_penalty != 1;
    const bool helps = RowSampler::Few::handles(settings) && !penalises;
    if (!is_drawn(settings) || !(draws || helps)) continue;
    Ranked own = receive_likeliest<kWorkers / 2>(of_blocks(mine), thread / 2);
    fence_after_reading();  // for the logits. It counts only in the thread that polled.
    sync_threads<kWorkers>();
    const int start = mine * kernel.vocabulary();
    RowSampler sampler{logits + start, block.template scratch<typename RowSampler::Shared>()};
    if (penalises)
      own = sampler.penalise(seen + start, settings.repetition_penalty, penalised + start);
    const int token =
        sampler.sample(settings, inputs.lengths[mine] + 1, own, [&](auto& few, float bound) {
          return search_together<Kernel::kShares>(few, bound, share, penalises,
                                                  found + (task - share) * kWorkers);
        });
    // After a poll has timed out, the token may be any number.
    if (draws && thread == 0) {
      const int at = start + min(static_cast<u32>(token), kernel.vocabulary() - 1u);
      store(drawn + 2 * mine, halves_of(ranked(token, logits[at])));
      if (penalises) seen[at] = true;
    }
    sync_threads<kWorkers>();
  }

  const bool reports = blockIdx.x == 0 && row < rows;
  const float log_total = reports ? receive_log_total(totals + first_block(row), lane) : 0;
  if (row < rows && lane == 0) {
    if (is_drawn(inputs.sampling[row])) chosen = joined(load<2>(drawn + 2 * row));
    const int position = ++inputs.lengths[row];
    inputs.ids[row] = token_of(chosen);
    if (reports) {
      lengths[row] = position;
      next[row] = token_of(chosen);
      tell_host(history + (row * Kernel::kHistory + position % Kernel::kHistory),
                record_of(token_of(chosen), logit_of(chosen >> 32) - log_total));
    }
  }
  sync_threads<kWorkers>();
}
