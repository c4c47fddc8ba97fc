// Runs whole decode steps in one persistent kernel, with one block on each multiprocessor (SM).
//
// What would be a launch is a stage here. Each block walks a table that has a row for each: which
// body to run, and its arguments. Equal layers share their bodies, so a deeper model only has a
// longer table. A block goes on as soon as its own part is done, and waits where it reads a value
// that has not arrived (exchange.cuh). Beside these workers, a producer warp walks the same table
// ahead of them to fetch their weights (weight_ring.cuh), and a barrier warp runs the few remaining
// grid barriers (grid_barrier.cuh).
#pragma once

#include "persistent/grid_barrier.cuh"
#include "persistent/logits.cuh"
#include "persistent/stage_table.cuh"
#include "persistent/weight_ring.cuh"

constexpr int kWorkers = 256;  // threads that run the stages

// The step's inputs. Each block keeps a copy, and advances it by itself.
struct alignas(16) StepInputs {
  static constexpr int kMostRows = 8;
  int ids[kMostRows];
  int lengths[kMostRows];
  Sampling sampling[kMostRows];
};

template <class Step>
struct StepMemory {
  using Ring = WeightRing<Step::kSlots, Step::kChunkBytes, Step::kBulkCopies>;
  Watchdog watchdog;
  u32 stages_timed;
  StepInputs inputs;
  Ranked likeliest[Step::kMaxRows][32];
  float mass[Step::kMaxRows][32];
  u64 table[Step::kTableWords + 2];
  alignas(16) char scratch[Step::kScratchBytes];
  Ring ring;
};

// What a stage gets of its block when the worker warps run it.
template <class Step>
struct Workers {
  using Ring = typename StepMemory<Step>::Ring;
  static constexpr bool kIsProducer = false;
  StepMemory<Step>& shared;
  u32* clocks;
  typename Ring::Place next_chunk;

  DEVICE StepInputs& inputs() const { return shared.inputs; }
  DEVICE Logits logits(float* start) const {
    const u32 lane = own_thread() % 32;
    return {start, &shared.likeliest[0][lane], &shared.mass[0][lane], Step::kVocabulary};
  }

  DEVICE void end_stage(StageRow& row) {
    if (clocks != nullptr && threadIdx.x == 0)
      clocks[shared.stages_timed++ * gridDim.x + blockIdx.x] = nanoseconds();
    row.advance();
  }

  // Stages share this scratch memory, so each must pass a block barrier before it writes there.
  template <class T>
  DEVICE T& scratch() const {
    static_assert(sizeof(T) <= Step::kScratchBytes);
    return *reinterpret_cast<T*>(shared.scratch);
  }

  // Matmuls start from the first block, so other work starts from the last.
  template <class Index, class Run>
  DEVICE void for_tasks(Index count, Run run) const {
#pragma unroll 1
    for (u32 index = gridDim.x - 1 - blockIdx.x; index < count; index += gridDim.x) {
      sync_threads<kWorkers>();
      run(Task{index, shared.scratch});
    }
  }
};

// The producer warp. It calls each stage in place of Workers, only to learn which weights to copy.
template <class Step>
struct Producer {
  static constexpr bool kIsProducer = true;
  StepMemory<Step>& shared;
  Weights wanted;

  DEVICE StepInputs& inputs() const { return shared.inputs; }
  DEVICE Logits logits(float*) const { return {}; }
  DEVICE void end_stage(StageRow&) const {}
  template <class Index, class Run>
  DEVICE void for_tasks(Index, Run) const {}

  DEVICE void run(const Step& step, int steps) {
    WeightStream<Step, typename StepMemory<Step>::Ring> stream{shared.ring};
#pragma unroll 1
    for (int done = 0; done < steps; ++done) {
#pragma unroll 1
      for (StageRow row(shared.table, 0); row.exists(); row.advance()) {
        wanted = {};
        step.run(*this, row);
        stream.copy(wanted);
      }
      stream.end_step();
    }
    stream.limit_to(0);
  }
};

// A grid barrier, before a stage that reads what this step wrote to ordinary memory. The last
// one only arrives, and the sampling stage does its wait.
template <class Block, class Kernel>
DEVICE void barrier_stage(Block&, const Kernel&) {
  if constexpr (!Block::kIsProducer) {
    GridBarrier<kWorkers>::arrive();
    if constexpr (Kernel::kWaits) GridBarrier<kWorkers>::wait();
  }
}

// `control` is two words that outlast the launch: the steps so far, and whether a block gave up.
// Unless `clocks` is null, it gets the time at which each block ends each stage of each step.
template <class Step>
DEVICE void persistent_steps(const Step& step, const int* ids, const int* lengths,
                             const int* sampling, int* fault, int* arrivals, u64* control,
                             const u64* table, int steps, u32* clocks) {
  static_assert(sizeof(StepMemory<Step>) <= Step::kSharedBytes);
  auto& shared = shared_memory<StepMemory<Step>>();
  const int thread = threadIdx.x;
  const u32 first_step = control[0];
  const auto tag_of = [&](int done) { return 2 * (first_step + done) + 1; };  // never 0
  for (int i = thread; i < Step::kTableWords; i += Step::kThreads) shared.table[i] = table[i];
  if (thread < step.rows()) {
    shared.inputs.ids[thread] = ids[thread];
    shared.inputs.lengths[thread] = lengths[thread];
    shared.inputs.sampling[thread] = reinterpret_cast<const Sampling*>(sampling)[thread];
  }
  if (thread < 32) {
    for (auto& of_row : shared.likeliest) of_row[thread] = 0;
    for (auto& of_row : shared.mass) of_row[thread] = 0;
  } else if (thread == kWorkers) {
    shared.watchdog = {control + 1, fault + 1, static_cast<u32>(step.patience())};
    shared.stages_timed = 0;
    shared.table[Step::kTableWords] = shared.table[Step::kTableWords + 1] = StageRow::kEnd;
    shared.ring.init(kWorkers / 32);
  }
  __syncthreads();

  const int spare_warp = own_warp() - kWorkers / 32;
  if (spare_warp >= 0) {
    if constexpr (Step::kMovesRegisters) lower_registers<56>();
    // The first warps run epilogues, so the producer and barrier warps avoid their schedulers.
    if (spare_warp == 3) Producer<Step>{shared}.run(step, steps);
    if (spare_warp != 2) return;
    for (int i = 0; i < steps * Step::kBarriers; ++i) {
      u64* words = reinterpret_cast<u64*>(arrivals) + i % Step::kBarriers * gridDim.x;
      GridBarrier<kWorkers>::run_fences({words, tag_of(i / Step::kBarriers)});
    }
    return;
  }

  if constexpr (Step::kMovesRegisters) raise_registers<224>();
  Workers<Step> workers{shared, clocks};
#pragma unroll 1
  for (int done = 0; done < steps; ++done) {
#pragma unroll 1
    for (StageRow row(shared.table, tag_of(done)); row.exists();) step.run(workers, row);
  }
  // Every block has read control[0] by now, since sampling waits for them all.
  if (blockIdx.x == 0 && thread == 0) control[0] = first_step + steps;
}
