// Kernels that are right when `fault` is 0, and wrong in one way for each other value.

extern "C" __global__ __launch_bounds__(64) void copy_one(const int* from, int* to, int read,
                                                          int write, int staged) {
  if (blockIdx.x != 2 || threadIdx.x != 37) return;
  int* shared = shared_memory<int[4]>();
  shared[staged] = from[read];
  to[write] = shared[staged];
}

extern "C" __global__ void copy_vector(const char* from, Packet* to, int offset, int once) {
  *to = once ? load_once(from + offset) : *reinterpret_cast<const Packet*>(from + offset);
}

struct alignas(16) Wide {
  float lanes[8];
};

// Vectors go straight to and from calls, as they do in the templates.
DEVICE Wide load_wide(const float* from) { return *reinterpret_cast<const Wide*>(from); }
DEVICE float last_of(Wide wide) { return wide.lanes[7]; }

extern "C" __global__ void pass_vector(float* values, int read, int passed, int write) {
  *reinterpret_cast<Wide*>(values + write) = load_wide(values + read);
  values[0] = last_of(*reinterpret_cast<Wide*>(values + passed));
}

extern "C" __global__ void divide(int* out, int divisor) { *out = 6 / divisor; }

extern "C" __global__ void look_up(int* out, int index) {
  static constexpr int kTable[] = {5, 6, 7};
  const int* table = kTable;
  out[0] = table[index];
  out[1] = shared_memory<int>();
}

// Thread `writer` tells thread `reader`.
extern "C" __global__ void tell(int* out, int writer, int reader, int fault) {
  int& message = shared_memory<int>();
  if (threadIdx.x == writer) message = 1;
  if (fault == 0) __syncthreads();
  if (threadIdx.x == reader) out[blockIdx.x] = message;
}

extern "C" __global__ void copy_in_groups(const Packet* from, Packet* to, int fault) {
  Packet& staged = shared_memory<Packet>();
  staged = *from;  // an early read must not pass by finding an old copy
  copy_async(&staged, from, true);
  if (fault != 1) copy_commit();
  copy_wait<1>();
  if (fault != 2) copy_wait<0>();
  *to = staged;
}

struct Stage {
  unsigned short tile[64 * 64];
  Barrier full;
  Barrier empty;
};

// One stage, filled twice by thread 128, and multiplied by itself by the threads before it.
extern "C" __global__ void pipeline(const __grid_constant__ TensorMap map, float* out, int fault) {
  Stage& stage = shared_memory<Stage>();
  if (threadIdx.x == 0) {
    barrier_init(stage.full, 1);
    if (fault != 1) barrier_init(stage.empty, 1);
  }
  __syncthreads();
  if (threadIdx.x == 128) {
    for (int step = 0; step < 2; ++step) {
      barrier_wait(stage.empty, step ^ 1);
      barrier_arrive_expecting(stage.full, sizeof stage.tile + (fault == 2) - (fault == 3));
      load_tile(stage.tile, map, stage.full, 0, 0, 0);
    }
  }
  if (threadIdx.x >= 128) return;
  const u64 tile = shared_address(stage.tile) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
  float sums[32] = {};
  for (int step = 0; step < 2; ++step) {
    if (fault != 4 || step == 0) barrier_wait(stage.full, step);
    wgmma_fence();
    wgmma(sums, tile, tile, true, f16{});
    wgmma(sums, tile + 2, tile + (fault == 5 ? 64 : 2), true, f16{});
    wgmma_commit();
    if (fault == 6 && threadIdx.x == 0) barrier_arrive(stage.empty);
    if (fault == 7) sums[0] = 0;
    if (fault == 8) out[threadIdx.x] = sums[0];
    if (fault != 9 || step == 0) wgmma_wait<0>();
    if (fault != 6 && threadIdx.x == 0) barrier_arrive(stage.empty);
  }
  if (fault != 8) out[threadIdx.x] = sums[0];
}

// Block 0 signals a barrier of block 1's.
extern "C" __global__ __launch_bounds__(32, 1)
    __cluster_dims__(2, 1, 1) void signal_partner(int fault) {
  Barrier& barrier = shared_memory<Barrier>();
  if (threadIdx.x == 0 && (fault != 1 || blockIdx.x == 0)) barrier_init(barrier, 1);
  sync_pair();
  // With no wait on either side, whichever block ends first is signalled too late.
  if (threadIdx.x == 0 && (fault == 2 || blockIdx.x == 0))
    barrier_arrive_in(barrier, 1 - blockIdx.x);
  if (fault != 2 && blockIdx.x == 1) barrier_wait(barrier, 0);
}

extern "C" __global__ void stand_apart(int fault) {
  if (fault == 1 && threadIdx.x < 32) named_barrier_wait(1, 64);
  if (fault == 2 && threadIdx.x == 3) __shfl_sync(~0u, 0, 0);
  __syncwarp();
  __syncthreads();
}

extern "C" __global__ void wait_for_blocks(int* arrived, int blocks) {
  if (threadIdx.x != 0) return;
  atomicAdd(arrived, 1);
  while (atomicAdd(arrived, 0) < blocks) {
  }
}

extern "C" __global__ void write_first(int* values) {
  wait_for_earlier_kernels();
  values[0] = 1;
}

// An earlier kernel writes values[0], and none writes from values[4] on.
extern "C" __global__ void follow(const __grid_constant__ TensorMap map, int* values, int fault) {
  int sum = values[4];
  if (fault == 1) sum += values[0];
  if (fault == 2) sum += load_once(values).words[0];
  if (fault == 3) values[1] = 0;
  if (fault == 4 && blockIdx.x == 1) return;
  if (fault == 5 && threadIdx.x == 0) {
    Stage& stage = shared_memory<Stage>();
    barrier_init(stage.full, 1);
    load_tile(stage.tile, map, stage.full, 0, 0, 0);
  }
  if (fault != 6 || threadIdx.x < 32) wait_for_earlier_kernels();
  values[1] = sum + values[0];
}
