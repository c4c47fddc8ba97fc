// Kernels over ptx_hopper.cuh.

struct Staged {
  Packet tile[128];
  Barrier full;
  Barrier ready;
};

// Gives the 2 KB that a box leaves in shared memory.
extern "C" __global__ void fetch(const __grid_constant__ TensorMap map, Packet* out, int rank,
                                 int x, int y, int z, int w) {
  Staged& staged = shared_memory<Staged>();
  if (threadIdx.x == 0) {
    barrier_init(staged.full, 1);
    fence_async();
    barrier_arrive_expecting(staged.full, sizeof staged.tile);
    if (rank == 3) load_tile(staged.tile, map, staged.full, x, y, z);
    if (rank == 4) load_tile(staged.tile, map, staged.full, x, y, z, w);
  }
  __syncthreads();
  barrier_wait(staged.full, 0);
  out[threadIdx.x] = staged.tile[threadIdx.x];
}

// The same for each block of a pair, whose second block loads for both once both have said so.
extern "C" __global__ __launch_bounds__(128, 1)
    __cluster_dims__(2, 1, 1) void fetch_for_pair(const __grid_constant__ TensorMap map,
                                                  Packet* out, int rank, int x, int y, int z,
                                                  int w) {
  Staged& staged = shared_memory<Staged>();
  if (threadIdx.x == 0) {
    prefetch_map(map);
    barrier_init(staged.full, 1);
    barrier_init(staged.ready, 2);
    fence_async();
  }
  sync_pair();
  if (threadIdx.x == 0) {
    barrier_arrive_expecting(staged.full, sizeof staged.tile);
    barrier_arrive_in(staged.ready, 1);
  }
  if (threadIdx.x == 0 && blockIdx.x == 1) {
    barrier_wait(staged.ready, 0);
    if (rank == 3) load_tile_for_pair(staged.tile, map, staged.full, x, y, z);
    if (rank == 4) load_tile_for_pair(staged.tile, map, staged.full, x, y, z, w);
  }
  barrier_wait(staged.full, 0);
  out[blockIdx.x * 128 + threadIdx.x] = staged.tile[threadIdx.x];
  sync_pair();
}

// A tile of 128-byte rows under the 128-byte swizzle.
DEVICE u64 descriptor(const void* tile) {
  return (shared_address(tile) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

template <int Count>
DEVICE void store_sums(const float (&sums)[Count], float* out) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    out[(row + i / 2 % 2 * 8) * 2 * Count + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2] = sums[i];
  }
}

template <int Columns>
struct Pipeline {
  unsigned short stages[2][(64 + Columns) * 64];
  Barrier full[2];
  Barrier empty[2];
};

// out[64 tiles x Columns] = a[64 tiles x 64 steps] * b[Columns x 64 steps] transposed. Two
// warpgroups take turns at the tiles, and one thread of a third feeds them.
template <class T, int Columns>
DEVICE void multiply(const TensorMap& a, const TensorMap& b, float* out, int tiles, int steps) {
  auto& pipeline = shared_memory<Pipeline<Columns>>();
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x < 2) {
    barrier_init(pipeline.full[threadIdx.x], 1);
    barrier_init(pipeline.empty[threadIdx.x], 1);
    fence_async();
  }
  __syncthreads();
  if (group == 2) {
    lower_registers<40>();
    if (threadIdx.x != 256) return;
    for (int step = 0; step < tiles * steps; ++step) {
      Barrier& full = pipeline.full[step % 2];
      barrier_wait(pipeline.empty[step % 2], step / 2 % 2 ^ 1);
      barrier_arrive_expecting(full, sizeof pipeline.stages[0]);
      load_tile(pipeline.stages[step % 2], a, full, step % steps * 64, step / steps * 64, 0);
      load_tile(pipeline.stages[step % 2] + 64 * 64, b, full, step % steps * 64, 0, 0);
    }
    return;
  }
  raise_registers<232>();
  if (group == 1) named_barrier_arrive(1, 256);
  for (int tile = group; tile < tiles; tile += 2) {
    float sums[Columns / 2];
    named_barrier_wait(1 + group, 256);
    int step = tile * steps;
    for (int k = 0; k < steps; ++k, ++step) {
      const u64 left = descriptor(pipeline.stages[step % 2]);
      const u64 right = descriptor(pipeline.stages[step % 2] + 64 * 64);
      barrier_wait(pipeline.full[step % 2], step / 2 % 2);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma(sums, left + 2 * i, right + 2 * i, k > 0 || i > 0, T{});
      wgmma_commit();
      wgmma_wait<1>();
      if (k > 0 && threadIdx.x % 128 == 0) barrier_arrive(pipeline.empty[(step - 1) % 2]);
    }
    if (tile + 1 < tiles) named_barrier_arrive(2 - group, 256);
    wgmma_wait<0>();
    pin(sums);
    if (threadIdx.x % 128 == 0) barrier_arrive(pipeline.empty[(step - 1) % 2]);
    store_sums(sums, out + tile * 64 * Columns);
  }
}

extern "C" __global__ __launch_bounds__(384,
                                        1) void wgmma_f16_64(const __grid_constant__ TensorMap a,
                                                             const __grid_constant__ TensorMap b,
                                                             float* out, int tiles, int steps) {
  multiply<f16, 64>(a, b, out, tiles, steps);
}

extern "C" __global__ __launch_bounds__(384,
                                        1) void wgmma_bf16_128(const __grid_constant__ TensorMap a,
                                                               const __grid_constant__ TensorMap b,
                                                               float* out, int tiles, int steps) {
  multiply<bf16, 128>(a, b, out, tiles, steps);
}

extern "C" __global__ __launch_bounds__(384,
                                        1) void wgmma_f8_96(const __grid_constant__ TensorMap a,
                                                            const __grid_constant__ TensorMap b,
                                                            float* out, int tiles, int steps) {
  multiply<f8, 96>(a, b, out, tiles, steps);
}

extern "C" __global__ __launch_bounds__(384,
                                        1) void wgmma_f16_192(const __grid_constant__ TensorMap a,
                                                              const __grid_constant__ TensorMap b,
                                                              float* out, int tiles, int steps) {
  multiply<f16, 192>(a, b, out, tiles, steps);
}

struct Values {
  unsigned short tile[64 * 64];
  Barrier full;
};

// out[64 x 64] = 1 + a[64 x 64] * b[64 x 64]. `a` is read in pairs.
template <class T>
DEVICE void multiply_registers(const u32* a, const TensorMap& b, float* out) {
  Values& values = shared_memory<Values>();
  if (threadIdx.x == 0) {
    barrier_init(values.full, 1);
    fence_async();
    barrier_arrive_expecting(values.full, sizeof values.tile);
    load_tile(values.tile, b, values.full, 0, 0, 0);
  }
  __syncthreads();
  a += (threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * 32 + threadIdx.x % 4;
  u32 left[4][4];
  float sums[32];
#pragma unroll
  for (int i = 0; i < 16; ++i) left[i / 4][i % 4] = a[i % 2 * 8 * 32 + i / 2 * 4];
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i] = 1;
  barrier_wait(values.full, 0);
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    wgmma_from_registers(sums, left[i], descriptor(values.tile) + 128 * i, T{});
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
  store_sums(sums, out);
}

extern "C" __global__ void registers_f16(const u32* a, const __grid_constant__ TensorMap b,
                                         float* out) {
  multiply_registers<f16>(a, b, out);
}

extern "C" __global__ void narrow_to_f8(const float* x, u32* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = pack(x[i], 1.0f, f8{});
}

extern "C" __global__ void registers_bf16(const u32* a, const __grid_constant__ TensorMap b,
                                          float* out) {
  multiply_registers<bf16>(a, b, out);
}

struct Squares {
  unsigned short tiles[3][64 * 64];
  Barrier full;
};

// out[64 x 128] = a[64 x 64] transposed * b[64 x 128], which lies in two squares.
extern "C" __global__ void transposed_f16(const __grid_constant__ TensorMap a,
                                          const __grid_constant__ TensorMap b, float* out) {
  Squares& squares = shared_memory<Squares>();
  if (threadIdx.x == 0) {
    barrier_init(squares.full, 1);
    fence_async();
    barrier_arrive_expecting(squares.full, sizeof squares.tiles);
    load_tile(squares.tiles[0], a, squares.full, 0, 0, 0);
    for (int i = 0; i < 2; ++i) load_tile(squares.tiles[1 + i], b, squares.full, 64 * i, 0, 0);
  }
  __syncthreads();
  constexpr u64 kToSquaresApart = (sizeof squares.tiles[0] / 16 - 1) << 16;
  float sums[64];
  barrier_wait(squares.full, 0);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    wgmma<true, true>(sums, descriptor(squares.tiles[0]) + 128 * i,
                      descriptor(squares.tiles[1]) + kToSquaresApart + 128 * i, i > 0, f16{});
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
  store_sums(sums, out);
}
