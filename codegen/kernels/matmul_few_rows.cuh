// Matmul of a few rows by a weight: the stage that decoding is made of.
//
// Each weight is used once, so the time goes to waiting and not to arithmetic. A block owns kGroups
// groups of 8 columns, and its warps split the depth. It asks for its weights first, while the
// kernel ahead of it still runs. Then it computes the rows itself (`process`, often a whole layer
// norm), which costs less than another launch would.
//
// A block takes kMaxRows rows: 1, 8 or 16. With 16, further blocks take any further rows. That
// serves a short input to a small model, whose time goes to waiting too.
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
  static constexpr int kWidth = Kernel::kWidth;
  static constexpr int kPackets = Kernel::kPackets;  // that a thread holds of each group at once
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kStride = kWarps * 4 * kPerPacket;  // between a thread's packets
  static constexpr int kDepth = Kernel::depth();
  // Each mma waits for the last one into its sums, so a long chain of them is cut in two.
  static constexpr bool kTwoChains = kGroups == 1 && kPackets > 4;
  static constexpr int kSums = Kernel::kTensorCores ? 4 : kRows;

  struct Shared {
    TeamSlots slots;
    // 64 bytes of padding put neighbouring rows in different banks.
    alignas(16) T rows[kRows][kDepth + 4 * kPerPacket];
    float partial[kWarps][kRows][8 * (kGroups | 1)];  // padded likewise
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
  // both operands alike, and a sum does not care about its order.
  DEVICE void multiply_on_tensor_cores(const Shared& shared, int round) {
    float second[4] = {};
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      const Packet x = read_row(shared, quad % kRows, depth_of(round, packet));
      const Packet y = kRows > 8 ? read_row(shared, quad + 8, depth_of(round, packet)) : Packet{};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Packet& w = weights[group][packet];
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          mma(kTwoChains && i > 0 ? second : sums[group],
              {x.words[i], y.words[i], x.words[i + 1], y.words[i + 1]},
              {w.words[i], w.words[i + 1]}, T{});
        }
      }
    }
    if constexpr (kTwoChains) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][i] += second[i];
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

  DEVICE static Vector<float, kWidth> total(const Shared& shared, int row, int column) {
    Vector<float, kWidth> run{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto of_warp = load<kWidth>(&shared.partial[warp][row][column]);
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) run[lane] += of_warp[lane];
    }
    return run;
  }

  DEVICE void share_sums(Shared& shared) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (Kernel::kTensorCores) {
#pragma unroll
        for (int row = 0; row < kRows; row += 8) {
          const Vector<float, 2> pair{sums[group][row / 4], sums[group][row / 4 + 1]};
          if (quad < kRows) store(&shared.partial[warp][row + quad][8 * group + 2 * part], pair);
        }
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

// All blocks together bring these bytes into L2.
template <int Bytes, int Threads>
DEVICE void prefetch(const void* from) {
  constexpr int kLine = 128;
  for (u32 line = blockIdx.x * Threads + threadIdx.x; line < Bytes / kLine;
       line += gridDim.x * Threads)
    prefetch_to_l2(static_cast<const char*>(from) + line * kLine);
}

// `right` holds each column's weights side by side. `next_weights` are those of a later kernel.
template <class Kernel>
DEVICE void matmul_few_rows(const Kernel& kernel, const typename Kernel::Operand* right,
                            const void* next_weights = nullptr) {
  using Index = typename Kernel::Index;
  using Stage = FewRows<Kernel>;
  static_assert(sizeof(typename Stage::Shared) <= Kernel::kSharedBytes);
  constexpr int kRuns = Stage::kColumns / Stage::kWidth;
  static_assert(Stage::kRows * kRuns <= Kernel::kThreads);
  auto& shared = shared_memory<typename Stage::Shared>();
  start_next_kernel();

  constexpr bool kSharesRows = Stage::kRows > 8;
  constexpr u32 kAcross = ceil_div(Kernel::columns(), Stage::kColumns);
  const Index first_row = kSharesRows ? static_cast<Index>(blockIdx.x / kAcross) * Stage::kRows : 0;
  const int rows = min(kernel.rows() - first_row, Index{Stage::kRows});
  Index first =
      static_cast<Index>(kSharesRows ? blockIdx.x % kAcross : blockIdx.x) * Stage::kColumns;

  // One thread finishes each run of the block's results.
  const int my_row = threadIdx.x / kRuns;
  const Index row = first_row + my_row;
  const int offset = threadIdx.x % kRuns * Stage::kWidth;
  const auto finishes = [&] { return my_row < rows && first + offset < kernel.columns(); };
  Stage stage;
  typename Kernel::Fetched fetched;
  stage.load_weights(kernel, right, first, 0);
  if (finishes()) kernel.fetch_settled(fetched, 0, row, first + offset);
  wait_for_earlier_kernels();
  if (finishes()) kernel.fetch_fresh(fetched, 0, row, first + offset);

  // Half a warp cannot sit out the other half's shuffles, so it does the last row again.
  constexpr int kTeam = Kernel::kThreads / Stage::kRows;
  Team<kTeam> team{&shared.slots};
  const int team_row = threadIdx.x / kTeam;
  if (kTeam < 32 || team_row < rows)
    kernel.process(team, first_row + min(team_row, rows - 1), shared.rows[team_row]);
  __syncthreads();

  // With kWalks there are more columns than blocks, and each block goes on to further ones.
  while (true) {
    const Index next = first + static_cast<Index>(gridDim.x) * Stage::kColumns;
    const bool goes_on = Kernel::kWalks && next < kernel.columns();
    stage.multiply(kernel, shared, right, first);
    if (goes_on) stage.load_weights(kernel, right, next, 0);
    stage.share_sums(shared);
    __syncthreads();
    if (finishes())
      kernel.finish(fetched, 0, row, first + offset, stage.total(shared, my_row, offset));
    if (!goes_on) break;
    first = next;
    if (finishes()) fetched = fetch(kernel, Index{0}, row, first + offset);
    __syncthreads();
  }
  // This comes last, to fill the gap between two launches and not to delay this one's own loads.
  if constexpr (Kernel::kPrefetchBytes > 0)
    prefetch<Kernel::kPrefetchBytes, Kernel::kThreads>(next_weights);
}
