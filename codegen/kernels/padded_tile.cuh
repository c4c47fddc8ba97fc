// Tiles in shared memory, as cp.async writes them and mma.sync multiplies them.
//
// An f32 operand is kept as two bf16 parts: the value rounded, and what that rounding lost. Three
// products of the parts give about 16 bits of the f32 product, over f32's whole range.
#pragma once

#include "ptx_copy.cuh"
#include "ptx_mma.cuh"
#include "vector.cuh"

template <class T>
constexpr int kPartsOf = kIsHalf<T> ? 1 : 2;

// A warp's 16 x 16 values: one left operand of mma, or two right ones.
template <class T>
struct Fragment {
  u32 parts[kPartsOf<T>][4];

  DEVICE void set_pair(int i, float first, float second) {
    if constexpr (kIsHalf<T>) {
      parts[0][i] = pack(first, second, T{});
    } else {
      parts[0][i] = pack(first, second, bf16{});
      parts[1][i] = pack(first - __uint_as_float(parts[0][i] << 16),
                         second - __uint_as_float(parts[0][i] & 0xffff0000), bf16{});
    }
  }
};

// sums[16 x 16] += left * right, in eight registers of each lane.
template <class T>
DEVICE void add_product(float* sums, const Fragment<T>& left, const Fragment<T>& right) {
  const auto add = [&](int left_part, int right_part, auto type) {
    const u32(&b)[4] = right.parts[right_part];
    mma(*reinterpret_cast<float(*)[4]>(sums), left.parts[left_part], {b[0], b[1]}, type);
    mma(*reinterpret_cast<float(*)[4]>(sums + 4), left.parts[left_part], {b[2], b[3]}, type);
  };
  if constexpr (kIsHalf<T>) {
    add(0, 0, T{});
  } else {
    add(1, 0, bf16{});
    add(0, 1, bf16{});
    add(0, 0, bf16{});
  }
}

template <class T, int Rows, int Columns>
struct PaddedTile {
  static constexpr int kPackets = ceil_div(Columns, 16) * 2;
  // An odd number of packets puts eight neighbouring rows in different banks.
  Packet parts[kPartsOf<T>][Rows][kPackets + 1];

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
        Fragment<T> split;
#pragma unroll
        for (int i = 0; i < 4; ++i) split.set_pair(i, values[2 * i], values[2 * i + 1]);
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const u32(&words)[4] = split.parts[part];
          parts[part][row][packet] = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }

  // The 16 x 16 values from (row, column) as a left operand,
  DEVICE Fragment<T> left(int row, int column) const {
    return read<false>(row + threadIdx.x % 16, column / 8 + threadIdx.x % 32 / 16);
  }
  // as a right operand,
  DEVICE Fragment<T> right(int row, int column) const {
    return read<true>(row + threadIdx.x % 16, column / 8 + threadIdx.x % 32 / 16);
  }
  // and as a right operand whose columns are the tile's rows.
  DEVICE Fragment<T> right_transposed(int row, int column) const {
    return read<false>(row + threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8,
                       column / 8 + threadIdx.x / 8 % 2);
  }

  template <bool DownColumns>
  DEVICE Fragment<T> read(int row, int packet) const {
    Fragment<T> fragment;
#pragma unroll
    for (int part = 0; part < kPartsOf<T>; ++part) {
      if constexpr (DownColumns) {
        load_matrices_transposed(fragment.parts[part], &parts[part][row][packet]);
      } else {
        load_matrices(fragment.parts[part], &parts[part][row][packet]);
      }
    }
    return fragment;
  }
};
