// Multiplies a few rows by a weight (a GEMV, for one row): the stage that decoding is made of.
//
// Each weight is used once, so the kernel is bound by latency and not by arithmetic. A block owns
// kGroups groups of 8 columns, and its warps split K, the inner dimension. It asks for its weights
// first, while the work ahead of it still runs. Then it computes the rows itself (`process`, often
// a whole layer norm), which costs less than another launch would.
//
// A block takes kMaxRows rows: 1, 2, 4, 8 or 16. With 16, further blocks take any further rows.
// That suits a short input to a small model, which is latency-bound too.
#pragma once

#include "base/epilogue.cuh"
#include "base/ptx_mma.cuh"
#include "base/team.cuh"
#include "matmul/encoded.cuh"

// A weight that is stored as it is multiplied, with each column's values side by side.
template <class Kernel>
struct Unencoded {
  using T = typename Kernel::Operand;
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kGroupBytes = 0;
  struct Group {};
  const T* columns;

  DEVICE void operator+=(int) {}  // only a stage has parts, and it reads no values from here
  DEVICE const T* at(typename Kernel::Index column, int k) const {
    return columns + column * Kernel::depth() + k;
  }
  DEVICE Group group(typename Kernel::Index, int) const { return {}; }
  DEVICE static Packet piece(const Packet& values, int, Group) { return values; }
  DEVICE static auto floats(const Packet& values, int, Group) { return unpack<T>(values); }
};

template <class Kernel, class T>
DEVICE Unencoded<Kernel> weight_at(const T* right) {
  return {right};
}

template <class Kernel>
DEVICE Encoded<Kernel> weight_at(const i8* right) {
  return {right};
}

template <class Kernel>
struct FewRows {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Operand;
  using Weight = decltype(weight_at<Kernel>(static_cast<const typename Kernel::Weight*>(nullptr)));
  static constexpr int kWarps = Kernel::kThreads / 32;
  static constexpr int kRows = Kernel::kMaxRows;
  static constexpr int kGroups = Kernel::kGroups;
  static constexpr int kColumns = 8 * kGroups;
  static constexpr int kWidth = Kernel::kWidth;
  static constexpr int kPackets = Kernel::kPackets;  // that a thread holds of each group at once
  static constexpr int kPerPacket = Weight::kPerPacket;
  // A packet of an encoded weight meets several packets of a row. Each of those is a piece.
  static constexpr int kPerPiece = 16 / sizeof(T);
  static constexpr int kPiecesEach = kPerPacket / kPerPiece;
  static constexpr int kPieces = kPackets * kPiecesEach;
  static constexpr int kStride = kWarps * 4 * kPerPacket;  // between a thread's packets
  static constexpr int kDepth = Kernel::depth();
  // Each mma waits for the last one into its sums, so a group alone takes turns between several.
  static constexpr int kChains = !Kernel::kTensorCores || kGroups > 1 ? 1 : kPieces > 4 ? 4 : 2;
  static constexpr int kSums = Kernel::kTensorCores ? 4 : kRows;
  static constexpr bool kWeightsAreLeft = Kernel::kTensorCores && kRows <= 4;

  struct Shared {
    TeamSlots slots[kRows <= 4 ? kRows : 1];
    // The padding puts neighbouring rows in different banks.
    alignas(16) T rows[kRows][kDepth + (kPiecesEach == 1 ? 4 : 1) * kPerPiece];
    float partial[kWarps][kRows][8 * (kGroups | 1)];  // padded likewise
  };

  // Addresses that are worked out early take registers.
  const u32 thread = Kernel::kSparesRegisters ? own_thread() : threadIdx.x;
  // Four neighbouring lanes read 64 adjacent bytes of one column's weights.
  const int warp = thread / 32;
  const int quad = thread % 32 / 4;
  const int part = thread % 4;
  Packet weights[kGroups][kPackets];
  typename Weight::Group scales[kGroups][kPackets];
  typename Weight::Group next_scales[kGroups][kPackets];
  float sums[kGroups * kChains][kSums];

  DEVICE int depth_of(int round, int packet) const {
    return (round * kPackets + packet) * kStride + (warp * 4 + part) * kPerPacket;
  }

  DEVICE int depth_of_piece(int round, int piece) const {
    return depth_of(round, piece / kPiecesEach) + piece % kPiecesEach * kPerPiece;
  }

  DEVICE Packet operand(int group, int piece) const {
    const int packet = piece / kPiecesEach;
    return Weight::piece(weights[group][packet], piece % kPiecesEach, scales[group][packet]);
  }

  DEVICE Vector<float, kPerPiece> floats(int group, int piece) const {
    const int packet = piece / kPiecesEach;
    return Weight::floats(weights[group][packet], piece % kPiecesEach, scales[group][packet]);
  }

  // Calls visit(group, packet, column, k) for each that this thread holds in a round.
  template <class Visit>
  DEVICE void for_packets(Index first_column, int round, Visit visit) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Index column = min(first_column + 8 * group + quad, Kernel::columns() - 1);
#pragma unroll
      for (int packet = 0; packet < kPackets; ++packet)
        visit(group, packet, column, depth_of(round, packet));
    }
  }

  // A load queues behind all the weights on their way, so scales are asked for a round early.
  DEVICE void load_scales(const Weight& weight, Index first_column, int round) {
    for_packets(first_column, round, [&](int group, int packet, Index column, int k) {
      next_scales[group][packet] = in_depth(k) ? weight.group(column, k) : typename Weight::Group{};
    });
  }

  DEVICE static bool in_depth(int k) { return kDepth % (kPackets * kStride) == 0 || k < kDepth; }

  DEVICE static Packet read_row(const Shared& shared, int row, int k) {
    return in_depth(k) ? *reinterpret_cast<const Packet*>(&shared.rows[row][k]) : Packet{};
  }

  // mma expects a lane to hold depths 2i, 2i + 1, 2i + 8 and 2i + 9. Ours are adjacent instead, in
  // both operands alike, and a sum does not care about its order.
  DEVICE void multiply_on_tensor_cores(const Shared& shared, int round) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const Packet x = read_row(shared, quad, depth_of_piece(round, piece));
      const Packet y =
          kRows > 8 ? read_row(shared, quad + 8, depth_of_piece(round, piece)) : Packet{};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Packet w = operand(group, piece);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          mma(sums[group + (2 * piece + i / 2) % kChains],
              {x.words[i], y.words[i], x.words[i + 1], y.words[i + 1]},
              {w.words[i], w.words[i + 1]}, T{});
        }
      }
    }
  }

  // Up to four rows would leave most of `a` empty, so a packet of weights is all of `a` instead.
  // Row g then has the packet's even words and row g + 8 its odd ones, and each two columns of `b`
  // have a row's. Sums 0 and 3 are the two that match.
  DEVICE void multiply_weights_left(const Shared& shared, int round) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int k = depth_of_piece(round, piece);
      const u32* words = reinterpret_cast<const u32*>(&shared.rows[quad / 2 % kRows][k]) + quad % 2;
      const u32 x[2] = {in_depth(k) ? words[0] : 0, in_depth(k) ? words[2] : 0};
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        mma(sums[group + piece % kChains], operand(group, piece).words, x, T{});
    }
  }

  DEVICE void multiply_on_threads(const Shared& shared, int round) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const auto x = unpack<T>(read_row(shared, row, depth_of_piece(round, piece)));
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const auto w = floats(group, piece);
#pragma unroll
          for (int i = 0; i < kPerPiece; ++i) sums[group][row] += x[i] * w[i];
        }
      }
    }
  }

  // The first round's weights are in hand.
  template <class Source>
  DEVICE void multiply(const Shared& shared, Source& source, Index first_column, Index next_set) {
    constexpr int kRounds = ceil_div(kDepth, kPackets * kStride);
#pragma unroll
    for (int i = 0; i < kGroups * kChains * kSums; ++i) sums[i / kSums][i % kSums] = 0;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0) source.load_weights(*this, first_column, round);
      for_packets(0, 0, [&](int i, int j, Index, int) { scales[i][j] = next_scales[i][j]; });
      const bool is_last = round == kRounds - 1;
      if (!is_last || (Kernel::kWalks && next_set < Kernel::columns()))
        load_scales(source.weight, is_last ? next_set : first_column, is_last ? 0 : round + 1);
      if constexpr (kWeightsAreLeft) {
        multiply_weights_left(shared, round);
      } else if constexpr (Kernel::kTensorCores) {
        multiply_on_tensor_cores(shared, round);
      } else {
        multiply_on_threads(shared, round);
      }
    }
#pragma unroll
    for (int i = kSums; i < kChains * kSums; ++i) sums[0][i % kSums] += sums[i / kSums][i % kSums];
  }

  DEVICE static Vector<float, kWidth> total(const Shared& shared, int row, int column) {
    Vector<float, kWidth> run;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      run[lane] = merge_tree<kWarps>(
          [&](int warp) { return load<kWidth>(&shared.partial[warp][row][column])[lane]; }, Add());
    }
    return run;
  }

  DEVICE void share_sums(Shared& shared) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (kWeightsAreLeft) {
        if (part < kRows)
          shared.partial[warp][kRows == 1 ? 0 : part][8 * group + quad] =
              sums[group][0] + sums[group][3];
      } else if constexpr (Kernel::kTensorCores) {
#pragma unroll
        for (int row = 0; row < kRows; row += 8) {
          const Vector<float, 2> pair{sums[group][row / 4], sums[group][row / 4 + 1]};
          store(&shared.partial[warp][row + quad][8 * group + 2 * part], pair);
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

// The body of both schedules. `source` gives the weights and the block's sets of columns, and knows
// how to wait for the inputs.
template <class Kernel, class Source>
DEVICE void multiply_few_rows(const Kernel& kernel, Source source,
                              typename FewRows<Kernel>::Shared& shared) {
  using Index = typename Kernel::Index;
  using Stage = FewRows<Kernel>;
  static_assert(sizeof(typename Stage::Shared) <= Kernel::kSharedBytes);
  constexpr int kRuns = Stage::kColumns / Stage::kWidth;
  static_assert(Stage::kRows * kRuns <= Kernel::kThreads);

  constexpr bool kSharesRows = Stage::kRows > 8;
  constexpr u32 kAcross = ceil_div(Kernel::columns(), Stage::kColumns);
  const u32 set = source.first_set;
  const Index first_row = kSharesRows ? static_cast<Index>(set / kAcross) * Stage::kRows : 0;
  const int rows = min(kernel.rows() - first_row, Index{Stage::kRows});
  Index first = static_cast<Index>(kSharesRows ? set % kAcross : set) * Stage::kColumns;

  // One thread finishes each run of a set's results. A set of encoded weights takes less time than
  // its epilogue's loads, so there several crews of threads take turns.
  constexpr int kCrew = ceil_div(Stage::kRows * kRuns, 32) * 32;
  constexpr int kCrews = Kernel::kWalks && Stage::kPiecesEach > 1 ? Kernel::kThreads / kCrew : 1;
  Stage stage;
  const Index apart = static_cast<Index>(source.sets_apart) * Stage::kColumns;
  const int crew = kCrews == 1 ? 0 : min(stage.thread / kCrew, kCrews - 1);
  const int my_row = (stage.thread - crew * kCrew) / kRuns;
  const Index row = first_row + my_row;
  const int offset = (stage.thread - crew * kCrew) % kRuns * Stage::kWidth;
  Index mine = first + crew * apart;  // the next set that this thread's crew finishes
  const auto finishes = [&] { return my_row < rows && mine + offset < kernel.columns(); };
  typename Kernel::Fetched fetched;
  stage.load_scales(source.weight, first, 0);
  if constexpr (Source::kLoadsFirst) source.load_weights(stage, first, 0);
  if (finishes()) kernel.fetch_settled(fetched, 0, row, mine + offset);
  source.wait_for_inputs();
  if (finishes()) kernel.fetch_fresh(fetched, 0, row, mine + offset);

  // Half a warp cannot sit out the other half's shuffles, so it does the last row again.
  constexpr int kTeam = Kernel::kThreads / Stage::kRows;
  auto team = team_among<Stage::kRows, kTeam>(shared.slots, stage.thread);
  const int team_row = Stage::kRows == 1 ? 0 : stage.thread / kTeam;
  if (kTeam < 32 || team_row < rows)
    kernel.process(team, first_row + min(team_row, rows - 1), shared.rows[team_row]);
  if constexpr (!Source::kLoadsFirst) source.load_weights(stage, first, 0);
  sync_threads<Kernel::kThreads>();

  // With kWalks there are more columns than blocks, and each block goes on to further ones.
  while (true) {
    const Index next = first + apart;
    const bool has_turn = kCrews == 1 || mine == first;
    const bool goes_on = Kernel::kWalks && next < kernel.columns();
    stage.multiply(shared, source, first, next);
    if (goes_on) source.load_weights(stage, next, 0);
    stage.share_sums(shared);
    sync_threads<Kernel::kThreads>();
    if (has_turn && finishes())
      kernel.finish(fetched, 0, row, first + offset, stage.total(shared, my_row, offset));
    if (!goes_on) break;
    first = next;
    if (has_turn) mine = first + (kCrews - 1) * apart;
    if (has_turn && finishes()) fetched = fetch(kernel, Index{0}, row, mine + offset);
    sync_threads<Kernel::kThreads>();
  }
}

// A kernel of its own reads the weights straight from global memory.
template <class Kernel>
struct WeightsInMemory {
  using Stage = FewRows<Kernel>;
  using Index = typename Kernel::Index;
  static constexpr bool kLoadsFirst = true;
  const typename Stage::Weight weight;
  const u32 first_set = blockIdx.x;
  const u32 sets_apart = gridDim.x;

  DEVICE void load_weights(Stage& stage, Index first_column, int round) const {
    stage.for_packets(first_column, round, [&](int group, int packet, Index column, int k) {
      stage.weights[group][packet] =
          Stage::in_depth(k) ? load_once(weight.at(column, k)) : Packet{};
    });
  }

  DEVICE void wait_for_inputs() const { wait_for_earlier_kernels(); }
};

// All blocks together bring these bytes into L2.
template <int Bytes, int Threads>
DEVICE void prefetch(const void* from) {
  constexpr int kLine = 128;
  for (u32 line = blockIdx.x * Threads + threadIdx.x; line < Bytes / kLine;
       line += gridDim.x * Threads)
    prefetch_to_l2(static_cast<const char*>(from) + line * kLine);
}

// Its `process(team, row, into)` computes one row of the left operand.
template <class Kernel>
concept FewRowsKernel = MatmulKernel<Kernel> && requires {
  typename Kernel::Weight;
  Kernel::kMaxRows + Kernel::kGroups;
};

// `right` holds each column's weights side by side. `next_weights` are those of a later kernel.
template <FewRowsKernel Kernel>
DEVICE void matmul_few_rows(const Kernel& kernel, const typename Kernel::Weight* right,
                            const void* next_weights = nullptr) {
  start_next_kernel();
  multiply_few_rows(kernel, WeightsInMemory<Kernel>{{right}},
                    shared_memory<typename FewRows<Kernel>::Shared>());
  // This comes last, to fill the gap between two launches and not to delay this one's own loads.
  if constexpr (Kernel::kPrefetchBytes > 0)
    prefetch<Kernel::kPrefetchBytes, Kernel::kThreads>(next_weights);
}
