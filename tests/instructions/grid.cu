// Kernels over ptx_grid.cuh, and the other instructions that the persistent kernel needs.

// Each block waits for the words of all, and adds up what they wrote before publishing those.
extern "C" __global__ void gather_words(u64 words_address, u32* plain, u32* totals) {
  if (own_thread() != 0) return;
  u64* words = static_cast<u64*>(global_pointer(words_address));
  const u32 start = nanoseconds();
  const u32 first_cycle = cycles();
  plain[blockIdx.x] = 100 * blockIdx.x;
  fence_grid();
  publish(words + 4 * blockIdx.x, 1, 2);
  publish(words + 4 * blockIdx.x + 2, u64{3} << 32);
  u32 total = 0;
  for (u32 other = 0; other < gridDim.x; ++other) {
    u64 got[3] = {};
    while (got[0] == 0 || got[1] == 0) peek(got[0], got[1], words + 4 * other, true);
    while (got[2] == 0) peek(got[2], words + 4 * other + 2, true);
    peek(got[2], nullptr, false);
    peek(got[0], got[1], nullptr, false);
    fence_after_reading();
    total += plain[other] + got[0] + got[1] + (got[2] >> 32);
  }
  while (nanoseconds() == start || cycles() == first_cycle) continue;
  totals[blockIdx.x] = total;
}

extern "C" __global__ void add_to_host(int* words) {
  words[1] = read_back(words) + 1;
  words[2] = read_back(words + 1) + 1;
}

struct Copied {
  u32 words[32];
  Barrier full;
};

// Swaps the two halves of 128 bytes on their way through shared memory.
extern "C" __global__ void copy_bytes(const u32* from, u32* out) {
  Copied& copied = shared_memory<Copied>();
  if (elect_one()) {
    barrier_init(copied.full, 1);
    fence_async();
    barrier_arrive_expecting(copied.full, 128);
    load_bytes(copied.words, from + 16, 64, copied.full, true);
    load_bytes(copied.words + 16, from, 64, copied.full, false);
  }
  __syncwarp();
  barrier_wait(copied.full, 0);
  out[threadIdx.x] = copied.words[threadIdx.x];
}

// The same with no bulk copy. Eight lanes copy, and all arrive.
extern "C" __global__ void copy_packets(const u32* from, u32* out) {
  Copied& copied = shared_memory<Copied>();
  const int lane = threadIdx.x;
  if (lane == 0) barrier_init(copied.full, 32);
  __syncwarp();
  prefetch_span(from, 128);
  if (lane < 6) copy_weights_async(copied.words + 4 * lane, from + 4 * (lane ^ 4), lane < 4);
  if (lane == 6 || lane == 7) copy_packet_async(copied.words + 4 * lane, from + 4 * (lane ^ 4));
  barrier_arrive_after_copies(copied.full);
  barrier_wait(copied.full, 0);
  out[lane] = copied.words[lane];
}

extern "C" __global__ void move_bits(const u32* in, u32* out) {
  out[0] = subtract_pairs(pack(5.0f, -1.0f, f16{}), pack(in[0], 2.0f, f16{}), f16{});
  out[1] = subtract_pairs(pack(5.0f, -1.0f, bf16{}), pack(in[0], 2.0f, bf16{}), bf16{});
  out[2] = __byte_perm(in[1], in[2], 0x7140);
  out[3] = mask_and_set(__clz(in[0]), 0x1c, 0x41);
  out[4] = __ffsll(i64{in[0]} << 40);
  // The low halves are subnormal, and must not be taken for zero.
  out[5] = multiply_pairs(0xc0000000 + in[0], 0x42005c00, f16{});
  out[6] = multiply_pairs(0xc0000000 + in[0], 0x40407b80, bf16{});
  u32& staged = shared_memory<u32>();
  copy_word_async(&staged, in + 1);
  copy_commit();
  copy_wait<0>();
  out[7] = staged;
}
