// Holds tiles in shared memory, as cp.async writes them and mma.sync multiplies them.
//
// An f32 operand is kept as two 16-bit parts: the value rounded, and what that rounding lost. Three
// products of the parts give about 22 bits of the f32 product with f16 parts, and 16 with bf16.
#pragma once

#include "base/ptx_copy.cuh"
#include "base/ptx_mma.cuh"
#include "base/vector.cuh"

// A warp's 16 x 16 values of type T: one left operand of mma, or two right ones.
template <class T, class Part = T>
struct Fragment {
  u32 parts[sizeof(T) / 2][4];

  DEVICE void set_pair(int i, float first, float second) {
    parts[0][i] = pack(first, second, Part{});
    if constexpr (!kIsHalf<T>) {
      const Vector<float, 2> rounded = unpack_pair<Part>(parts[0][i]);
      parts[1][i] = pack(first - rounded[0], second - rounded[1], Part{});
    }
  }
};

// sums[16 x 16] += left * right, in eight registers of each lane.
template <class T, class Part>
DEVICE void add_product(float* sums, const Fragment<T, Part>& left,
                        const Fragment<T, Part>& right) {
  const auto add = [&](int left_part, int right_part) {
    const u32(&b)[4] = right.parts[right_part];
    mma(*reinterpret_cast<float(*)[4]>(sums), left.parts[left_part], {b[0], b[1]}, Part{});
    mma(*reinterpret_cast<float(*)[4]>(sums + 4), left.parts[left_part], {b[2], b[3]}, Part{});
  };
  if constexpr (!kIsHalf<T>) {
    add(1, 0);
    add(0, 1);
  }
  add(0, 0);
}

// f32 values are multiplied by Lift before they are split.
template <class T, int Rows, int Columns, class Part = T, int Lift = 1>
struct PaddedTile {
  using Values = Fragment<T, Part>;
  static constexpr int kParts = sizeof(T) / 2;
  static constexpr int kPackets = ceil_div(Columns, 16) * 2;
  // An odd number of packets puts eight neighbouring rows in different banks.
  Packet parts[kParts][Rows][kPackets + 1];

  // Starts filling the tile from the rows at row_at(0), row_at(1) and so on. Rows for which
  // has_row is false, and columns from `columns` on, become zeros.
  template <int Threads, class RowAt, class HasRow>
  DEVICE void start_fill(RowAt row_at, HasRow has_row, int columns) {
#pragma unroll
    for (int first = 0; first < Rows * kPackets; first += Threads) {
      const u32 thread = threadIdx.x % Threads;
      const int row = (first + thread) / kPackets;
      const int packet = (first + thread) % kPackets;
      if (first + Threads > Rows * kPackets && row >= Rows) break;
      const bool in_bounds = has_row(row) && 8 * packet < columns;
      const T* from = row_at(row) + 8 * packet;
      if constexpr (kIsHalf<T>) {
        copy_async(&parts[0][row][packet], from, in_bounds);
      } else {
        const Vector<float, 8> values = in_bounds ? load<8>(from) : Vector<float, 8>{};
        Values split;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          split.set_pair(i, values[2 * i] * Lift, values[2 * i + 1] * Lift);
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const u32(&words)[4] = split.parts[part];
          parts[part][row][packet] = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }

  // The 16 x 16 values from (row, column) as a left operand,
  DEVICE Values left(int row, int column) const {
    return read<false>(row + threadIdx.x % 16, column / 8 + threadIdx.x % 32 / 16);
  }
  // as a right operand,
  DEVICE Values right(int row, int column) const {
    return read<true>(row + threadIdx.x % 16, column / 8 + threadIdx.x % 32 / 16);
  }
  // and as a right operand whose columns are the tile's rows.
  DEVICE Values right_transposed(int row, int column) const {
    return read<false>(row + threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8,
                       column / 8 + threadIdx.x / 8 % 2);
  }

  template <bool DownColumns>
  DEVICE Values read(int row, int packet) const {
    Values fragment;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if constexpr (DownColumns) {
        load_matrices_transposed(fragment.parts[part], &parts[part][row][packet]);
      } else {
        load_matrices(fragment.parts[part], &parts[part][row][packet]);
      }
    }
    return fragment;
  }
};
