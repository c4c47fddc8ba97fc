// Holds tiles in shared memory, as cp.async writes them and mma.sync multiplies them.
//
// An f32 operand is kept as 16-bit parts: the value rounded, what that rounding lost, and so on.
// Three products of two parts give about 22 bits of the f32 product with f16 parts, and 16 with
// bf16. Six products of three bf16 parts give all 24.
#pragma once

#include "base/ptx_copy.cuh"
#include "base/ptx_narrow.cuh"
#include "base/vector.cuh"

// A warp's 16 x 16 values: one left operand of mma, or two right ones.
template <class Part, int Parts = 1>
struct Fragment {
  u32 parts[Parts][4];

  DEVICE void set_pair(int i, float first, float second) {
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      parts[part][i] = pack(first, second, Part{});
      const Vector<float, 2> rounded = unpack_pair<Part>(parts[part][i]);
      first -= rounded[0];
      second -= rounded[1];
    }
  }
};

// sums[16 x 16] += left * right, in eight registers of each lane. The smallest products go first.
template <class Part, int Parts>
DEVICE void add_product(float* sums, const Fragment<Part, Parts>& left,
                        const Fragment<Part, Parts>& right) {
  // Tensor cores truncate as they add, so where every bit counts they start from zero.
  float own[8] = {};
  float* const to = Parts == 3 ? own : sums;
#pragma unroll
  for (int both = Parts - 1; both >= 0; --both) {
#pragma unroll
    for (int part = both; part >= 0; --part) {
      const u32(&b)[4] = right.parts[both - part];
      mma(*reinterpret_cast<float(*)[4]>(to), left.parts[part], {b[0], b[1]}, Part{});
      mma(*reinterpret_cast<float(*)[4]>(to + 4), left.parts[part], {b[2], b[3]}, Part{});
    }
  }
#pragma unroll
  for (int i = 0; Parts == 3 && i < 8; ++i) sums[i] += own[i];
}

// f32 values are multiplied by Lift before they are split.
template <class T, int Rows, int Columns, class Part = T, int Parts = 1, int Lift = 1>
struct PaddedTile {
  using Values = Fragment<Part, Parts>;
  static constexpr int kPackets = ceil_div(Columns, 16) * 2;
  // An odd number of packets puts eight neighbouring rows in different banks.
  Packet parts[Parts][Rows][kPackets + 1];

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
        for (int part = 0; part < Parts; ++part) {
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
  // as a left operand whose rows are the tile's columns,
  DEVICE Values left_transposed(int row, int column) const {
    return read<true>(row + threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8,
                      column / 8 + threadIdx.x / 8 % 2);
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
    for (int part = 0; part < Parts; ++part) {
      if constexpr (DownColumns) {
        load_matrices_transposed(fragment.parts[part], &parts[part][row][packet]);
      } else {
        load_matrices(fragment.parts[part], &parts[part][row][packet]);
      }
    }
    return fragment;
  }
};

// A tile of f16 that is filled from FP8. Each packet of codes lands where its first values belong,
// and the thread that copied it widens it there, so nothing waits for more than its own copies.
template <class Code, int Rows, int Columns>
struct WidenedTile : PaddedTile<f16, Rows, Columns> {
  static constexpr int kAlong = Columns / 16;

  template <int Threads, class Visit>
  DEVICE void for_own_packets(Visit visit) {
#pragma unroll
    for (int first = 0; first < Rows * kAlong; first += Threads) {
      const u32 own = first + threadIdx.x % Threads;
      if (first + Threads > Rows * kAlong && own >= Rows * kAlong) break;
      visit(&this->parts[0][own / kAlong][own % kAlong * 2], own / kAlong, own % kAlong * 16);
    }
  }

  template <int Threads, class RowAt, class HasRow>
  DEVICE void start_fill(RowAt row_at, HasRow has_row, int) {
    for_own_packets<Threads>([&](Packet* place, int row, int column) {
      copy_async(place, row_at(row) + column, has_row(row));
    });
  }

  template <int Threads>
  DEVICE void finish_fill() {
    for_own_packets<Threads>([](Packet* place, int, int) {
      const Packet codes = place[0];
      place[0] = widen_words(codes.words, Code{});
      place[1] = widen_words(codes.words + 2, Code{});
    });
  }
};
