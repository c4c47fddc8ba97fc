// Matmul of at most 8 rows by a weight: the stage that decoding is made of.
//
// Each weight is used once, so the time goes to waiting and not to arithmetic. A block owns kGroups
// groups of 8 columns, and its warps split the depth. It asks for its weights first, while the
// kernel ahead of it still runs. Then it computes the rows itself (`process`, often a whole layer
// norm), which costs less than another launch would.
#pragma once

#include "epilogue.cuh"
#include "ptx_mma.cuh"
#include "team.cuh"

template <class Kernel>
struct FewRows {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Operand;
  static constexpr int kWarps = Kernel::kThreads / 32;
  static constexpr int kRows = Kernel::kMaxRows;
  static constexpr int kGroups = Kernel::kGroups;
  static constexpr int kColumns = 8 * kGroups;
  static constexpr int kPackets = Kernel::kPackets;  // that a thread holds of each group at once
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kStride = kWarps * 4 * kPerPacket;  // between a thread's packets
  static constexpr int kDepth = Kernel::depth();
  static constexpr int kSums = Kernel::kTensorCores ? 4 : kRows;

  struct Shared {
    TeamSlots slots;
    // 64 bytes of padding put neighbouring rows in different banks.
    alignas(16) T rows[kRows][kDepth + 4 * kPerPacket];
    float partial[kWarps][kRows][kColumns];
  };

  // Four neighbouring lanes read 64 adjacent bytes of one column's weights.
  const int warp = threadIdx.x / 32;
  const int quad = threadIdx.x % 32 / 4;
  const int part = threadIdx.x % 4;
  Packet weights[kGroups][kPackets];
  float sums[kGroups][kSums];

  DEVICE int depth_of(int round, int packet) const {
    return (round * kPackets + packet) * kStride + (warp * 4 + part) * kPerPacket;
  }

  DEVICE static bool in_depth(int k) { return kDepth % (kPackets * kStride) == 0 || k < kDepth; }

  DEVICE void load_weights(const Kernel& kernel, const T* right, Index first_column, int round) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Index column = min(first_column + 8 * group + quad, kernel.columns() - 1);
      const T* of_column = right + column * kDepth;
#pragma unroll
      for (int packet = 0; packet < kPackets; ++packet) {
        const int k = depth_of(round, packet);
        weights[group][packet] = in_depth(k) ? load_once(of_column + k) : Packet{};
      }
    }
  }

  DEVICE static Packet read_row(const Shared& shared, int row, int k) {
    return in_depth(k) ? *reinterpret_cast<const Packet*>(&shared.rows[row][k]) : Packet{};
  }

  // mma expects a lane to hold depths 2i, 2i + 1, 2i + 8 and 2i + 9. Ours are adjacent instead, in
  // both operands alike, and a sum does not care about its order. Rows 8 to 15 stay zero.
  DEVICE void multiply_on_tensor_cores(const Shared& shared, int round) {
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      const Packet x = read_row(shared, quad % kRows, depth_of(round, packet));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Packet& w = weights[group][packet];
        mma(sums[group], {x.words[0], 0, x.words[1], 0}, {w.words[0], w.words[1]}, T{});
        mma(sums[group], {x.words[2], 0, x.words[3], 0}, {w.words[2], w.words[3]}, T{});
      }
    }
  }

  DEVICE void multiply_on_threads(const Shared& shared, int round) {
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const auto x = unpack<T>(read_row(shared, row, depth_of(round, packet)));
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const auto w = unpack<T>(weights[group][packet]);
#pragma unroll
          for (int i = 0; i < kPerPacket; ++i) sums[group][row] += x[i] * w[i];
        }
      }
    }
  }

  // The first round's weights are in hand.
  DEVICE void multiply(const Kernel& kernel, const Shared& shared, const T* right,
                       Index first_column) {
#pragma unroll
    for (int i = 0; i < kGroups * kSums; ++i) sums[i / kSums][i % kSums] = 0;
#pragma unroll 1
    for (int round = 0; round < ceil_div(kDepth, kPackets * kStride); ++round) {
      if (round > 0) load_weights(kernel, right, first_column, round);
      if constexpr (Kernel::kTensorCores) {
        multiply_on_tensor_cores(shared, round);
      } else {
        multiply_on_threads(shared, round);
      }
    }
  }

  DEVICE static Vector<float, 1> total(const Shared& shared, int row, int column) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.partial[warp][row][column];
    return {sum};
  }

  DEVICE void share_sums(Shared& shared) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (Kernel::kTensorCores) {
        const Vector<float, 2> pair{sums[group][0], sums[group][1]};
        if (quad < kRows) store(&shared.partial[warp][quad][8 * group + 2 * part], pair);
      } else {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const float sum = merge_lanes<4>(sums[group][row], Add());
          if (part == 0) shared.partial[warp][row][8 * group + quad] = sum;
        }
      }
    }
  }
};

// `right` holds each column's weights side by side.
template <class Kernel>
DEVICE void matmul_few_rows(const Kernel& kernel, const typename Kernel::Operand* right) {
  using Index = typename Kernel::Index;
  using Stage = FewRows<Kernel>;
  static_assert(sizeof(typename Stage::Shared) <= Kernel::kSharedBytes);
  static_assert(Stage::kRows * Stage::kColumns <= Kernel::kThreads && Kernel::kWidth == 1);
  auto& shared = shared_memory<typename Stage::Shared>();
  start_next_kernel();

  // One thread finishes each of the block's results.
  const Index row = threadIdx.x / Stage::kColumns;
  const int offset = threadIdx.x % Stage::kColumns;
  const auto finishes = [&](Index first) {
    return row < kernel.rows() && first + offset < kernel.columns();
  };
  Index first = static_cast<Index>(blockIdx.x) * Stage::kColumns;
  Stage stage;
  typename Kernel::Fetched fetched;
  stage.load_weights(kernel, right, first, 0);
  if (finishes(first)) kernel.fetch_weights(fetched, 0, row, first + offset);
  wait_for_earlier_kernels();
  if (finishes(first)) kernel.fetch_inputs(fetched, 0, row, first + offset);

  Team<Kernel::kTeam> team{&shared.slots};
  const int team_row = threadIdx.x / Kernel::kTeam;
  if (team_row < kernel.rows()) kernel.process(team, team_row, shared.rows[team_row]);
  __syncthreads();

  // With kWalks there are more columns than blocks, and each block goes on to further ones.
  while (true) {
    const Index next = first + static_cast<Index>(gridDim.x) * Stage::kColumns;
    const bool goes_on = Kernel::kWalks && next < kernel.columns();
    stage.multiply(kernel, shared, right, first);
    if (goes_on) stage.load_weights(kernel, right, next, 0);
    stage.share_sums(shared);
    __syncthreads();
    if (finishes(first))
      kernel.finish(fetched, 0, row, first + offset, stage.total(shared, row, offset));
    if (!goes_on) return;
    first = next;
    if (finishes(first)) fetched = fetch(kernel, Index{0}, row, first + offset);
    __syncthreads();
  }
}
