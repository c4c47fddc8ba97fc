// The host twins of codegen/kernels/ptx*.cuh and of CUDA's built-ins, as far as the simulator's
// library implements them. Every kernel is compiled behind this text, so it includes nothing.
#pragma once

#pragma GCC visibility push(default)

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using i8 = signed char;

struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};
struct f8 {
  unsigned char bits;
};
struct alignas(16) Packet {
  u32 words[4];
};
struct alignas(128) TensorMap {
  unsigned char bytes[128];
};
struct Barrier {
  u64 state;
};

namespace simulator {

// What a compiled kernel NAME exports, as NAME_entry.
struct Entry {
  void (*call)(void* const* arguments);
  int max_threads;
  int parameters;
  const int* parameter_bytes;
  u32 cluster;  // blocks that start together
};

struct Index {
  u32 x;
  u32 y;
  u32 z;
};

enum class Element { f16, bf16, f8 };
enum class Atomic { add, add_float, max_signed, max_unsigned };

[[gnu::const]] u32 thread_index();
[[gnu::const]] u32 block_index();
[[gnu::const]] u32 block_threads();
[[gnu::const]] u32 grid_blocks();
[[gnu::const]] void* shared_bytes();

void shuffle(u32 mask, void* value, int bytes, int lane, bool exclusive_or, int width, int line);
u64 atomic(Atomic operation, void* address, int bytes, u64 operand);
void copy_wait(int pending);
void mma(float* sums, const u32* a, const u32* b, Element element);
void wgmma(float* sums, int columns, u64 a, u64 b, bool accumulate, Element element,
           bool transposed_a, bool transposed_b);
void wgmma_from_registers(float* sums, const u32* a, u64 b, Element element);
void wgmma_wait(int pending, int line);

}  // namespace simulator

// A call that can block takes its line, for the report of a deadlock.
void __syncthreads(int line = __builtin_LINE());
int __syncthreads_or(int predicate, int line = __builtin_LINE());
void __syncwarp(u32 mask = ~0u, int line = __builtin_LINE());
int __any_sync(u32 mask, int predicate, int line = __builtin_LINE());
float __uint_as_float(u32 bits);
float __int_as_float(int bits);
u32 __float_as_uint(float x);
int __float_as_int(float x);
int __float2int_rz(float x);
i64 __float2ll_rz(float x);

// ptx.cuh
float widen(f16 x);
i64 widen(int x);
float widen(bf16 x);
f16 to_f16(float x);
bf16 to_bf16(float x);
u32 pack(float low, float high, f16);
u32 pack(float low, float high, bf16);
u32 pack(float low, float high, f8);
float exp2_fast(float x);
float divide_fast(float a, float b);
float tanh_fast(float x);
u32 shared_address(const void* pointer);
void named_barrier_wait(int id, int threads, int line = __builtin_LINE());
void named_barrier_arrive(int id, int threads);
Packet load_once(const void* from, bool with_neighbours = false);
void prefetch_to_l2(const void* line);
void prefetch_span(const void* from, int bytes);
float load_from_other_block(const float* from);
void wait_for_earlier_kernels();

// ptx_copy.cuh
void copy_async(void* to, const void* from, bool in_bounds);
void copy_weights_async(void* to, const void* from, bool once);
void copy_packet_async(void* to, const void* from);
void copy_word_async(void* to, const void* from);
void copy_commit();
void load_matrices(u32 (&to)[4], const void* row);
void load_matrices_transposed(u32 (&to)[4], const void* row);

// ptx_grid.cuh
void peek(u64& word, const u64* from, bool wanted);
void peek(u64& first, u64& second, const u64* from, bool wanted);
void publish(u64* to, u64 word);
void publish(u64* to, u64 first, u64 second);
u32 nanoseconds();

// ptx_barrier.cuh
void barrier_init(Barrier& barrier, int arrivals);
void barrier_arrive(Barrier& barrier);
void barrier_arrive_after_copies(Barrier& barrier);
void barrier_wait(Barrier& barrier, int parity, int line = __builtin_LINE());

// ptx_hopper.cuh
void barrier_arrive_expecting(Barrier& barrier, int bytes);
void load_bytes(void* to, const void* from, int bytes, Barrier& done, bool once);
void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z);
void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w);
void load_tile_for_pair(void* to, const TensorMap& map, Barrier& done, int x, int y, int z);
void load_tile_for_pair(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w);
void barrier_arrive_in(Barrier& barrier, int block);
void sync_pair();
void wgmma_commit();

#pragma GCC visibility pop
