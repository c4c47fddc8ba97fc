// Multiplies matrices on the tensor cores of sm_80 and later, with mma.sync. cp.async fills the
// stages of warp_tiles.cuh.
#pragma once

#include "base/padded_tile.cuh"
#include "matmul/encoded.cuh"
#include "matmul/warp_tiles.cuh"

// Operands are read from memory, where each matrix has a start, and its rows a stride.
template <class Kernel>
concept MmaMatmulKernel = MatmulKernel<Kernel> && requires(const Kernel kernel) {
  Kernel::kTileRows + Kernel::kTileColumns + Kernel::kTileDepth + Kernel::kStages;
  Kernel::kWarpRows + Kernel::kWarpColumns;
  kernel.left_start(0) + kernel.left_stride();
  kernel.right_start(0) + kernel.right_stride();
};

// An operand's rows or columns, which are its `lines`, over one step along K. They lie in shared
// memory as they do in global memory.
template <class Kernel, class T, int Lines, bool Transposed>
struct MmaSlab {
  using Index = typename Kernel::Index;
  using Operand = typename Kernel::Operand;
  static constexpr int kDepth = Kernel::kTileDepth;
  PaddedTile<T, (Transposed ? kDepth : Lines), (Transposed ? Lines : kDepth), Operand> tile;

  // Of the `lines` from `first` on, line_at(i) goes to place i. A transposed operand has them in
  // order.
  template <class LineAt>
  DEVICE void start_fill(const Kernel& kernel, const T* matrix, Index stride, Index first,
                         Index lines, Index k, LineAt line_at) {
    const int depth =
        kernel.depth() % kDepth == 0 ? kDepth : min(kernel.depth() - k, Index{kDepth});
    if constexpr (Transposed) {
      tile.template start_fill<Kernel::kThreads>(
          [&](int row) { return matrix + (k + row) * stride + first; },
          [&](int row) { return row < depth; }, min(lines - first, Index{Lines}));
    } else {
      tile.template start_fill<Kernel::kThreads>(
          [&](int row) { return matrix + first * stride + line_at(row) * stride + k; },
          [&](int row) { return first + line_at(row) < lines; }, depth);
    }
  }

  DEVICE Fragment<Operand> left(int line, int k) const {
    return Transposed ? tile.left_transposed(k, line) : tile.left(line, k);
  }
  DEVICE Fragment<Operand> right(int line, int k) const {
    return Transposed ? tile.right(k, line) : tile.right_transposed(line, k);
  }
};

template <class Kernel, class T>
struct LeftOfStage {
  using Index = typename Kernel::Index;
  MmaSlab<Kernel, T, Kernel::kTileRows, kLeftIsTransposed<Kernel>> left;

  DEVICE void start_left(const Kernel& kernel, const T* rows, Corner<Index> corner, Index k) {
    left.start_fill(kernel, rows + kernel.left_start(corner.matrix), kernel.left_stride(),
                    corner.row, kernel.rows(), k, [](int row) { return row; });
  }
};

template <class Kernel, class T>
struct ValueStage : LeftOfStage<Kernel, T> {
  using Index = typename Kernel::Index;
  using Operand = typename Kernel::Operand;
  static constexpr bool kRightIsWeight = false;  // as far as is known
  static constexpr int kDepthAtOnce = 16;
  MmaSlab<Kernel, T, Kernel::kTileColumns, kRightIsTransposed<Kernel>> right;

  DEVICE void start_right(const Kernel& kernel, const T* rows, Corner<Index> corner, Index k) {
    right.start_fill(kernel, rows + kernel.right_start(corner.matrix), kernel.right_stride(),
                     corner.column, kernel.columns(), k,
                     [](int place) { return WarpEpilogue<Kernel>::dealt(place); });
  }

  template <int Bands, int Held>
  DEVICE void multiply(float (&sums)[Bands][Held], int row, int column, int k) const {
    Fragment<Operand> rows[Bands];
#pragma unroll
    for (int i = 0; i < Bands; ++i) rows[i] = this->left.left(row + 16 * i, k);
#pragma unroll
    for (int held = 0; held < Held; held += 8) {
      const Fragment<Operand> columns = right.right(column + 2 * held, k);
#pragma unroll
      for (int i = 0; i < Bands; ++i) add_product(&sums[i][held], rows[i], columns);
    }
  }
};

template <MmaMatmulKernel Kernel, class T>
DEVICE void matmul_mma(const Kernel& kernel, const T* left, const T* right) {
  multiply_stages<ValueStage<Kernel, T>>(kernel, left, right);
}

// Two values of FP8 move as one of 16 bits. The kernel's depth and strides count such pairs.
template <MmaMatmulKernel Kernel>
DEVICE void matmul_mma(const Kernel& kernel, const f8* left, const i8* right) {
  multiply_stages<ValueStage<Kernel, f16>>(kernel, reinterpret_cast<const f16*>(left),
                                           reinterpret_cast<const f16*>(right));
}

template <class Kernel, class T>
struct CodeStage : LeftOfStage<Kernel, T> {
  using Index = typename Kernel::Index;
  static constexpr bool kRightIsWeight = true;
  static constexpr int kDepthAtOnce = 64;
  CodeSlab<Kernel, Kernel::kTileColumns, Kernel::kTileDepth, Kernel::kThreads> right;

  DEVICE void start_right(const Kernel& kernel, const i8* columns, Corner<Index> corner, Index k) {
    right.start_fill({columns, static_cast<u32>(kernel.right_start(corner.matrix))}, corner.column,
                     k, [](int place) { return WarpEpilogue<Kernel>::dealt(place); });
  }

  template <class Sums>
  DEVICE void multiply(Sums& sums, int row, int column, int k) const {
    multiply_codes<Kernel>(
        sums, k, [&](int i, int packet) { return this->left.tile.parts[0][row + i][packet]; },
        [&](int i, int packet) { return &right.codes[(column + i) * right.kAlong + packet]; },
        [&](int i, int packet) { return right.group(column + i, packet); });
  }
};

template <MmaMatmulKernel Kernel, class T>
DEVICE void matmul_mma(const Kernel& kernel, const T* left, const i8* right) {
  multiply_stages<CodeStage<Kernel, T>>(kernel, left, right);
}
