// sample.cuh as the last stage of the persistent kernel. A warp looks after each row.
//
// Each block tells all the others its likeliest token, so under greedy sampling each knows the
// next token at once. Otherwise one block draws it, and tells the rest. Either way no block begins
// a step until all have ended the last, so its words can be written again.
#pragma once

#include "persistent.cuh"
#include "sample.cuh"

// The likeliest token of the blocks `first`, `first + Stride` and so on.
template <int Stride>
DEVICE Ranked receive_likeliest(Exchanged<int> of_blocks, u32 first) {
  constexpr int kTogether = ceil_div(160, Stride);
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
    for (const Vector<int, 2>& each : halves)
      best = Likelier()(best, u64{bits_of(each[1])} << 32 | bits_of(each[0]));
  }
  return best;
}

// One block would take long to read all the logits, so several each search a share. The last gets
// the tokens that the others found: a word for each thread, which is -1 past the end of a list.
template <int Shares, class Few>
DEVICE bool search_together(Few& few, float bound, int share, Exchanged<int> lists) {
  static_assert(Few::kMostTokens == kWorkers);
  const int thread = few.team.rank;
  few.find_tokens(bound, share, Shares);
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
    // A wait that was given up leaves any number at all.
    if (static_cast<u32>(token[0]) < Few::kVocabulary) few.add(token[0]);
  }
  sync_threads<kWorkers>();
  return true;
}

template <class Step, class... Rest>
DEVICE void sample_stage(Scout<Step>&, Rest...) {}

template <class Step, class Kernel>
DEVICE void sample_stage(Workers<Step>& block, const Kernel& kernel, const float* logits,
                         int* lengths, int* next, int* history, Exchanged<int> likeliest,
                         Exchanged<int> found, Exchanged<int> drawn) {
  using RowSampler = Sampler<kWorkers, Kernel::vocabulary()>;
  StepInputs& inputs = block.inputs();
  const int rows = kernel.rows();
  const u32 thread = own_thread();
  const int lane = thread % 32;
  const int row = thread / 32;
  // A block with no work can be a step ahead of a slow reader, so two sets of words take turns.
  const auto of_blocks = [&](int of_row) {
    return likeliest + 2 * (2 * of_row + likeliest.tag / 2 % 2) * gridDim.x;
  };

  GridBarrier<kWorkers>::wait();  // for the cache rows of this step
  int token = 0;
  if (row < rows) {
    Ranked best = 0;
#pragma unroll
    for (int i = 0; i < kWorkers; i += 32) {
      best = Likelier()(best, block.shared.likeliest[row][i + lane]);
      block.shared.likeliest[row][i + lane] = 0;
    }
    best = merge_lanes<32>(best, Likelier());
    const bool is_greedy = inputs.sampling[row].temperature == 0;
    if (lane == 0) {
      if (!is_greedy) fence_grid();  // for the logits
      store(of_blocks(row) + 2 * blockIdx.x,
            Vector<int, 2>{static_cast<int>(best), static_cast<int>(best >> 32)});
    }
    if (is_greedy)
      token = token_of(merge_lanes<32>(receive_likeliest<32>(of_blocks(row), lane), Likelier()));
  }

#pragma unroll 1
  for (int task = blockIdx.x; task < rows * Kernel::kShares; task += gridDim.x) {
    const int mine = task / Kernel::kShares;
    const int share = task % Kernel::kShares;
    const bool draws = share == Kernel::kShares - 1;
    const Sampling& settings = inputs.sampling[mine];
    if (settings.temperature == 0 || !(draws || RowSampler::Few::serves(settings))) continue;
    const Ranked own = receive_likeliest<kWorkers / 2>(of_blocks(mine), thread / 2);
    sync_threads<kWorkers>();
    if (thread == 0) fence_grid();  // The sampler passes a barrier before it reads a logit.
    RowSampler sampler{logits + mine * kernel.vocabulary(),
                       block.template scratch<typename RowSampler::Shared>()};
    const int chosen =
        sampler.sample(settings, inputs.lengths[mine] + 1, own, [&](auto& few, float bound) {
          return search_together<Kernel::kShares>(few, bound, share,
                                                  found + (task - share) * kWorkers);
        });
    if (draws && thread == 0) store(drawn + mine, chosen);
    sync_threads<kWorkers>();
  }

  if (row < rows && lane == 0) {
    if (inputs.sampling[row].temperature != 0) token = drawn[row];
    const int position = ++inputs.lengths[row];
    inputs.ids[row] = token;
    if (blockIdx.x == 0) {
      lengths[row] = position;
      next[row] = token;
      history[i64{row} * (kernel.capacity() + 1) + position] = token;
    }
  }
  sync_threads<kWorkers>();
}
