// Kernels over ptx.cuh and CUDA's built-ins.

extern "C" __global__ void narrow(const float* x, u32* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  out[4 * i] = to_f16(x[i]).bits;
  out[4 * i + 1] = to_bf16(x[i]).bits;
  out[4 * i + 2] = pack(x[i], 1.0f, f16{});
  out[4 * i + 3] = pack(1.0f, x[i], bf16{});
}

extern "C" __global__ void widen_all(float* from_f16, float* from_bf16) {
  const unsigned short bits = blockIdx.x * blockDim.x + threadIdx.x;
  from_f16[bits] = widen(f16{bits});
  from_bf16[bits] = widen(bf16{bits});
}

extern "C" __global__ void to_integers(const float* x, int* narrow, i64* wide) {
  narrow[threadIdx.x] = __float2int_rz(x[threadIdx.x]);
  wide[threadIdx.x] = __float2ll_rz(x[threadIdx.x]);
}

extern "C" __global__ void fast_functions(const float* x, float* out) {
  const int i = threadIdx.x;
  out[4 * i] = exp2_fast(x[i]);
  out[4 * i + 1] = tanh_fast(x[i]);
  out[4 * i + 2] = __fdividef(x[i], 3.0f);
  out[4 * i + 3] = rsqrtf(fabsf(x[i]) + 1.0f);
}

extern "C" __global__ void maxima(const float* x, float* out) {
  out[threadIdx.x] = max_keeping_nan(x[threadIdx.x], x[threadIdx.x + 1]);
}

// The third warp leaves before the barriers.
extern "C" __global__ __launch_bounds__(96) void exchange(i64* out) {
  const int thread = threadIdx.x;
  if (thread >= 64) return;
  int(&slots)[64] = shared_memory<int[64]>();
  slots[thread] = 3 * thread;
  __syncthreads();
  out += 8 * thread;
  out[0] = slots[63 - thread];
  out[1] = __shfl_sync(~0u, thread, thread + 5);
  out[2] = __shfl_xor_sync(~0u, i64{thread} << 40, 9);
  out[3] = __shfl_xor_sync(~0u, 2.0f * thread, 16);
  out[4] = __any_sync(~0u, thread == 40) != 0;
  out[5] = __syncthreads_or(thread == 40) != 0;
  out[6] = __syncthreads_or(false) != 0;
  slots[thread] = -thread;
  __syncwarp();
  out[7] = slots[thread ^ 1];
}

extern "C" __global__ void count_atomically(u64* total, int* highest) {
  u32& in_block = shared_memory<u32>();
  if (threadIdx.x == 0) in_block = 0;
  __syncthreads();
  atomicAdd(&in_block, threadIdx.x);
  atomicMax(highest, static_cast<int>(blockIdx.x) - 100);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(total, u64{in_block} << 32);
}

// The last block to take a ticket adds up the parts of all.
extern "C" __global__ void merge_last(float* parts, int* ticket, float* total) {
  if (threadIdx.x != 0) return;
  parts[blockIdx.x] = blockIdx.x;
  if (take_ticket(ticket) != gridDim.x - 1) return;
  float sum = 0;
  for (int i = 0; i < gridDim.x; ++i) sum += load_from_other_block(parts + i);
  *total = sum;
}

// Each block waits for all the others, so they must be resident together.
extern "C" __global__ void wait_for_all(float* flags, float* totals) {
  if (threadIdx.x != 0) return;
  atomicAdd(reinterpret_cast<u32*>(flags + blockIdx.x), __float_as_uint(blockIdx.x + 1.0f));
  float sum = 0;
  for (int i = 0; i < gridDim.x; ++i) {
    while (load_from_other_block(flags + i) == 0) {
    }
    sum += load_from_other_block(flags + i);
  }
  totals[blockIdx.x] = sum;
}

// Reads its weights before the wait, and the earlier kernel's results after it.
extern "C" __global__ void add_weights(const u32* weights, const u32* in, u32* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  prefetch_to_l2(weights + 4 * i);
  const Packet packet = load_once(weights + 4 * i, i % 2 == 1);
  start_next_kernel();
  wait_for_earlier_kernels();
  for (int j = 0; j < 4; ++j) out[4 * i + j] = in[4 * i + j] + packet.words[j];
}
