// Kernels over ptx_copy.cuh and ptx_mma.cuh, for one warp.

// Copies two groups, of which the second is zeros in odd lanes.
extern "C" __global__ void copy_groups(const Packet* from, Packet* to) {
  Packet(&staged)[64] = shared_memory<Packet[64]>();
  const int lane = threadIdx.x;
  copy_async(&staged[lane], from + lane, true);
  copy_commit();
  copy_async(&staged[32 + lane], from + 32 + lane, lane % 2 == 0);
  copy_commit();
  copy_wait<1>();
  __syncwarp();
  to[31 - lane] = staged[31 - lane];
  copy_wait<0>();
  to[32 + lane] = staged[32 + lane];
}

// Gives the registers of both loads.
extern "C" __global__ void move_matrices(const Packet* rows, u32* plain, u32* transposed) {
  Packet(&staged)[64] = shared_memory<Packet[64]>();
  const int lane = threadIdx.x;
  staged[lane] = rows[lane];
  __syncwarp();
  u32 registers[4];
  load_matrices(registers, &staged[lane]);
  for (int i = 0; i < 4; ++i) plain[32 * i + lane] = registers[i];
  load_matrices_transposed(registers, &staged[lane]);
  for (int i = 0; i < 4; ++i) transposed[32 * i + lane] = registers[i];
}

// out[16 x 8] = 1 + a[16 x 16] * b[8 x 16] transposed. The inputs are read in pairs.
template <class T>
DEVICE void multiply(const u32* a, const u32* b, float* out) {
  const int row = threadIdx.x / 4;
  const int at = 8 * row + threadIdx.x % 4;
  const u32 left[4] = {a[at], a[at + 64], a[at + 4], a[at + 68]};
  const u32 right[2] = {b[at], b[at + 4]};
  float sums[4] = {1, 1, 1, 1};
  mma(sums, left, right, T{});
  for (int i = 0; i < 4; ++i) out[(row + i / 2 * 8) * 8 + threadIdx.x % 4 * 2 + i % 2] = sums[i];
}

extern "C" __global__ void mma_f16(const u32* a, const u32* b, float* out) {
  multiply<f16>(a, b, out);
}

extern "C" __global__ void mma_f8(const u32* a, const u32* b, float* out) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
  multiply<f8>(a, b, out);
#endif
}

extern "C" __global__ void mma_bf16(const u32* a, const u32* b, float* out) {
  multiply<bf16>(a, b, out);
}
