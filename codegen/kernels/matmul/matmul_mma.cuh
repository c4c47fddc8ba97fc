// Multiplies matrices on the tensor cores of sm_80 and later, with mma.sync.
//
// A block's four warps each take a quarter of its tile. cp.async keeps a ring of stages filled, so
// that the slabs of the next kStages - 1 steps are on their way while one is multiplied.
#pragma once

#include "base/padded_tile.cuh"
#include "matmul/encoded.cuh"
#include "matmul/tile_epilogue.cuh"

// Operands are read from memory, where each matrix has a start, and its rows a stride.
template <class Kernel>
concept MmaMatmulKernel = MatmulKernel<Kernel> && requires(const Kernel kernel) {
  Kernel::kTileRows + Kernel::kTileColumns + Kernel::kTileDepth + Kernel::kStages;
  kernel.left_start(0) + kernel.left_stride();
  kernel.right_start(0) + kernel.right_stride();
};

// An operand's rows or columns, which are its `lines`, over one step along K. They lie in shared
// memory as they do in global memory.
template <class T, int Lines, int Depth, bool Transposed, class Operand = T>
struct MmaSlab {
  PaddedTile<T, (Transposed ? Depth : Lines), (Transposed ? Lines : Depth), Operand> tile;

  // Of the `lines` from `first` on, line_at(i) goes to place i. A transposed operand has them in
  // order.
  template <class Index, class LineAt>
  DEVICE void start_fill(const T* matrix, Index stride, Index first, Index lines, Index k,
                         int depth, LineAt line_at) {
    if constexpr (Transposed) {
      tile.template start_fill<128>([&](int row) { return matrix + (k + row) * stride + first; },
                                    [&](int row) { return row < depth; },
                                    min(lines - first, Index{Lines}));
    } else {
      tile.template start_fill<128>(
          [&](int row) { return matrix + first * stride + line_at(row) * stride + k; },
          [&](int row) { return first + line_at(row) < lines; }, depth);
    }
  }

  // For each thread, once its own copies have landed.
  DEVICE void end_fill() {}

  DEVICE Fragment<Operand> left(int line, int k) const {
    return Transposed ? tile.left_transposed(k, line) : tile.left(line, k);
  }
  DEVICE Fragment<Operand> right(int line, int k) const {
    return Transposed ? tile.right(k, line) : tile.right_transposed(line, k);
  }
};

template <class RightSlab, class Kernel, class T, class Right>
DEVICE void multiply_slabs(const Kernel& kernel, const T* left, Right right) {
  using Index = typename Kernel::Index;
  using Operand = typename Kernel::Operand;
  constexpr int kStages = Kernel::kStages;
  constexpr int kDepth = Kernel::kTileDepth;
  // Warps lie two by two, unless each must hold a wide part that the epilogue reduces.
  constexpr int kAcross = kPartOf < Kernel >> 64 ? 1 : 2;
  constexpr int kBands = Kernel::kTileRows * kAcross / 4 / 16;
  constexpr int kColumns = Kernel::kTileColumns / kAcross;
  using Epilogue = TileEpilogue<Kernel, kBands, 16, kColumns>;
  struct Stage {
    MmaSlab<T, Kernel::kTileRows, kDepth, kLeftIsTransposed<Kernel>, Operand> left;
    RightSlab right;
  };
  static_assert(kStages * sizeof(Stage) <= Kernel::kSharedBytes && Kernel::kThreads == 128);
  Stage* const stages = &shared_memory<Stage>();
  start_next_kernel();
  wait_for_earlier_kernels();

  const Corner<Index> corner = corner_of<Kernel::kTileRows>(kernel, static_cast<Index>(blockIdx.x));
  left += kernel.left_start(corner.matrix);
  right += kernel.right_start(corner.matrix);
  const int steps = ceil_div(kernel.depth(), kDepth);
  // Every step commits a group, even an empty one, so that copy_wait can count them.
  const auto load_step = [&](int step) {
    if (step < steps) {
      const Index k = static_cast<Index>(step) * kDepth;
      const int depth =
          kernel.depth() % kDepth == 0 ? kDepth : min(kernel.depth() - k, Index{kDepth});
      Stage& stage = stages[step % kStages];
      stage.left.start_fill(left, kernel.left_stride(), corner.row, kernel.rows(), k, depth,
                            [](int row) { return row; });
      stage.right.start_fill(right, kernel.right_stride(), corner.column, kernel.columns(), k,
                             depth, [](int place) { return Epilogue::dealt(place); });
    }
    copy_commit();
  };
  for (int step = 0; step < kStages - 1; ++step) load_step(step);

  const int first_row = threadIdx.x / (32 * kAcross) * 16 * kBands;
  const int first_column = threadIdx.x / 32 % kAcross * kColumns;
  const Corner<Index> of_warp{corner.matrix, corner.row + first_row, corner.column + first_column};
  const auto row_values = Epilogue{kernel, of_warp}.summarise_rows();
  typename Epilogue::Sums sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // Past this barrier the step's slabs are there, and no warp still reads those of the last.
    copy_wait<kStages - 2>();
    stages[step % kStages].right.end_fill();
    __syncthreads();
    load_step(step + kStages - 1);
    const Stage& stage = stages[step % kStages];
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      Fragment<Operand> rows[kBands];
#pragma unroll
      for (int i = 0; i < kBands; ++i) rows[i] = stage.left.left(first_row + 16 * i, k);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        const Fragment<Operand> columns = stage.right.right(first_column + column, k);
#pragma unroll
        for (int i = 0; i < kBands; ++i) add_product(&sums[i][column / 2], rows[i], columns);
      }
    }
  }
  const Epilogue epilogue{kernel, of_warp};
  epilogue.finish(sums, row_values, epilogue.fetch_ahead());
}

template <MmaMatmulKernel Kernel, class T>
DEVICE void matmul_mma(const Kernel& kernel, const T* left, const T* right) {
  using Slab = MmaSlab<T, Kernel::kTileColumns, Kernel::kTileDepth, kRightIsTransposed<Kernel>>;
  multiply_slabs<Slab>(kernel, left, right);
}

// Two values of FP8 move as one of 16 bits. The kernel's depth and strides count such pairs.
template <MmaMatmulKernel Kernel>
DEVICE void matmul_mma(const Kernel& kernel, const f8* left, const i8* right) {
  using Slab = MmaSlab<f16, Kernel::kTileColumns, Kernel::kTileDepth, false, f8>;
  multiply_slabs<Slab>(kernel, reinterpret_cast<const f16*>(left),
                       reinterpret_cast<const f16*>(right));
}

// A slab whose values come from codes.
template <class Kernel, class T, int Lines = Kernel::kTileColumns, int Depth = Kernel::kTileDepth>
struct DecodedSlab : MmaSlab<T, Lines, Depth, false> {
  CodeSlab<Kernel, Lines, Depth> codes;

  template <class Index, class LineAt>
  DEVICE void start_fill(const Encoded<Kernel>& weight, Index, Index first, Index, Index k, int,
                         LineAt line_at) {
    codes.start_fill(weight, first, k, line_at);
  }

  DEVICE void end_fill() {
    codes.decode([&](int line, int i) -> Packet& { return this->tile.parts[0][line][i]; });
  }
};

template <MmaMatmulKernel Kernel, class T>
DEVICE void matmul_mma(const Kernel& kernel, const T* left, const i8* right) {
  multiply_slabs<DecodedSlab<Kernel, T>>(kernel, left, Encoded<Kernel>{right});
}
