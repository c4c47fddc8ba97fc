// Multiplies matrices of any type and shape without tensor cores. Start here to learn tiling.
//
// A block computes a 64 x 64 tile of the result, and each of its 256 threads a 4 x 4 patch. They
// walk K, the inner dimension, 16 at a time: all copy a slab of each operand to shared memory, then
// all multiply from there. So an element comes from global memory once a block, not once a product.
// The next slabs are on their way to registers meanwhile.
#pragma once

#include "base/epilogue.cuh"
#include "base/team.cuh"
#include "matmul/encoded.cuh"

constexpr int kPlainTile = 64;
constexpr int kPlainDepth = 16;
constexpr int kPlainPatch = 4;

// [depth][row or column]. The padding spreads a thread's writes over the banks.
template <class T>
using Slab = T[kPlainDepth][kPlainTile + 4];

// A thread's share of a slab. Neighbouring threads take neighbouring addresses, whichever of the
// two axes those lie along.
template <bool AlongDepth, int Width, class T>
struct SlabShare {
  static constexpr int kVectors = kPlainTile * kPlainDepth / 256 / Width;
  static constexpr int kRun = AlongDepth ? kPlainDepth : kPlainTile;
  Vector<T, Width> values[kVectors];

  DEVICE static int element(int i) { return (i * 256 + threadIdx.x) * Width; }
  DEVICE static int line(int i) { return AlongDepth ? element(i) / kRun : element(i) % kRun; }
  DEVICE static int k(int i) { return AlongDepth ? element(i) % kRun : element(i) / kRun; }

  // Takes it from read(line, k), with zeros past the operand's edges.
  template <class Index, class Read>
  DEVICE void fetch(Index first_line, Index lines, Index first_k, Index depth, Read read) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      values[i] = {};
      if (first_line + line(i) < lines && first_k + k(i) < depth)
        values[i] = read(first_line + line(i), first_k + k(i));
    }
  }

  DEVICE void put(Slab<T>& slab) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane)
        (AlongDepth ? slab[k(i) + lane][line(i)] : slab[k(i)][line(i) + lane]) = values[i][lane];
    }
  }
};

DEVICE float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
template <class T>
DEVICE T multiply_add(T a, T b, T sum) {
  return wrap_add(wrap_mul(a, b), sum);
}

// `left(matrix, row, k)` and `right(matrix, column, k)` load or compute a vector of an operand.
template <class Kernel>
concept PlainMatmulKernel = MatmulKernel<Kernel> && requires(const Kernel kernel) {
  typename Kernel::Accumulator;
  kernel.left(0, 0, 0);
  kernel.right(0, 0, 0);
};

template <PlainMatmulKernel Kernel>
DEVICE void matmul_plain(const Kernel& kernel, Task task = own_task()) {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Accumulator;
  struct Shared {
    Slab<T> left;
    Slab<T> right;
  };
  static_assert(sizeof(Shared) <= Kernel::kSharedBytes && Kernel::kThreads == 256);
  Shared& shared = task.shared<Shared>();

  const Index block = task.index;
  const Index across = ceil_div(kernel.columns(), kPlainTile);
  const Index down = ceil_div(kernel.rows(), kPlainTile);
  const Index matrix = block / across / down;
  const Index first_row = block / across % down * kPlainTile;
  const Index first_column = block % across * kPlainTile;
  const int patch_row = threadIdx.x / 16 * kPlainPatch;
  const int patch_column = threadIdx.x % 16 * kPlainPatch;

  SlabShare<Kernel::kLeftAlongDepth, Kernel::kLeftWidth, T> next_left;
  SlabShare<Kernel::kRightAlongDepth, Kernel::kRightWidth, T> next_right;
  const auto fetch_slabs = [&](Index first_k) {
    next_left.fetch(first_row, kernel.rows(), first_k, kernel.depth(),
                    [&](Index row, Index k) { return kernel.left(matrix, row, k); });
    next_right.fetch(first_column, kernel.columns(), first_k, kernel.depth(),
                     [&](Index column, Index k) { return kernel.right(matrix, column, k); });
  };

  T sums[kPlainPatch][kPlainPatch] = {};
  fetch_slabs(0);
  for (Index first_k = 0; first_k < kernel.depth(); first_k += kPlainDepth) {
    next_left.put(shared.left);
    next_right.put(shared.right);
    sync_threads<256>();
    fetch_slabs(first_k + kPlainDepth);
    // Summing each slab by itself keeps the rounding of a long K small.
    T of_slab[kPlainPatch][kPlainPatch] = {};
#pragma unroll
    for (int k = 0; k < kPlainDepth; ++k) {
      const auto left = load<kPlainPatch>(&shared.left[k][patch_row]);
      const auto right = load<kPlainPatch>(&shared.right[k][patch_column]);
#pragma unroll
      for (int i = 0; i < kPlainPatch; ++i) {
#pragma unroll
        for (int j = 0; j < kPlainPatch; ++j)
          of_slab[i][j] = multiply_add(left[i], right[j], of_slab[i][j]);
      }
    }
#pragma unroll
    for (int i = 0; i < kPlainPatch; ++i) {
#pragma unroll
      for (int j = 0; j < kPlainPatch; ++j) sums[i][j] = Add()(sums[i][j], of_slab[i][j]);
    }
    sync_threads<256>();
  }

#pragma unroll
  for (int i = 0; i < kPlainPatch; ++i) {
#pragma unroll
    for (int j = 0; j < kPlainPatch; j += Kernel::kWidth) {
      const Index row = first_row + patch_row + i;
      const Index column = first_column + patch_column + j;
      Vector<T, Kernel::kWidth> run;
#pragma unroll
      for (int lane = 0; lane < Kernel::kWidth; ++lane) run[lane] = sums[i][j + lane];
      if constexpr (kReduces<Kernel>) {
        constexpr int kTeam = kPlainTile / kPlainPatch;
        reduce_part<kTeam>(kernel, fetch_part<kTeam>(kernel, matrix, row, first_column), matrix,
                           row, first_column, &run);
      } else if (row < kernel.rows() && column < kernel.columns()) {
        fetch_and_finish(kernel, matrix, row, column, run);
      }
    }
  }
}

// Gives a kernel whose weight is stored in 8 or 4 bits its `right`.
template <class Kernel>
struct Decoding : Kernel {
  using Weight = Encoded<Kernel>;
  using Index = typename Kernel::Index;
  static constexpr bool kRightAlongDepth = true;
  static constexpr int kRightWidth = 4;
  Weight weight;

  DEVICE Vector<float, 4> right(Index matrix, Index column, Index k) const {
    k += this->right_start(matrix);
    const int first = k % Weight::kPerWord;
    const u32 word = *reinterpret_cast<const u32*>(weight.at(column, k - first));
    const auto group = weight.group(column, k);
    Vector<float, 4> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = Weight::value(word, first + i, group);
    return values;
  }
};

template <class Kernel>
DEVICE void matmul_plain(const Kernel& kernel, const i8* right, Task task = own_task()) {
  matmul_plain(Decoding<Kernel>{kernel, {right}}, task);
}
