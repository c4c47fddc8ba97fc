// Computes attention's backward pass without tensor cores. Read backward.cuh first.
//
// A block owns kTileRows rows of one head, and walks the others a tile at a time through shared
// memory. As in attention_plain, its threads are 16 teams of 16, and each team owns a few rows.
#pragma once

#include "attention/attention_plain.cuh"
#include "attention/backward.cuh"

template <class Kernel>
struct PlainBackward {
  using Index = typename Kernel::Index;
  static constexpr int kRows = Kernel::kTileRows;
  static constexpr int kOthers = Kernel::kTileOthers;
  static constexpr int kMyRows = kRows / 16;
  static constexpr int kMyOthers = kOthers / 16;
  static constexpr int kPitch = kPlainPitch<Kernel>;
  using Pairs = float[kMyRows][kMyOthers];
  template <int Columns>
  using Sums = Vector<float, 4>[kMyRows][ceil_div(Columns, 64)];

  struct Shared {
    float factors[kRows][kPitch];
    float carried[kRows][kPitch];
    float tile[kOthers][kPitch];  // of either operand of the others
    float pairs[kRows][kOthers + 4];
  };

  const BackwardHead<Kernel> head;
  const Index first_row;
  Shared& shared;
  const int first_mine = threadIdx.x / 16 * kMyRows;
  const int rank = threadIdx.x % 16;

  template <int Columns, class Rows>
  DEVICE void load_tile(Rows rows, Index first, Index end) const {
    __syncthreads();
    copy_rows<Columns, Kernel::kLoadWidth>(shared.tile, rows, first, end);
    __syncthreads();
  }

  // Turns the two products of each pair into its weight, and the gradient of its score.
  DEVICE void weigh(Pairs& weights, Pairs& of_scores, Index first_other) const {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      const Index row = first_row + first_mine + i;
      const KeyRange kept = row < head.rows() ? head.others_of(row) : KeyRange{0, 0};
#pragma unroll
      for (int j = 0; j < kMyOthers; ++j) {
        const Index other = first_other + 16 * j + rank;
        if (!kept.holds(other)) {
          weights[i][j] = of_scores[i][j] = 0;
          continue;
        }
        const float product = weights[i][j];
        const auto statistics = head.statistics_of(Kernel::kRowsAreKeys ? other : row);
        weights[i][j] = head.weight_of(row, other, product, statistics[0]);
        of_scores[i][j] =
            weights[i][j] * head.slope_of(row, other, product) * (of_scores[i][j] - statistics[1]);
      }
    }
  }

  // sums += pairs x the tile. A team's pairs pass through shared memory, since each thread needs
  // all of them.
  template <int Runs>
  DEVICE void accumulate(Vector<float, 4> (&sums)[kMyRows][Runs], const Pairs& pairs) const {
#pragma unroll
    for (int i = 0; i < kMyRows * kMyOthers; ++i)
      shared.pairs[first_mine + i % kMyRows][i / kMyRows * 16 + rank] =
          pairs[i % kMyRows][i / kMyRows];
    __syncwarp();
#pragma unroll 4
    for (int other = 0; other < kOthers; ++other) {
#pragma unroll
      for (int j = 0; j < Runs; ++j) {
        const auto run = load<4>(&shared.tile[other][64 * j + 4 * rank]);
#pragma unroll
        for (int i = 0; i < 4 * kMyRows; ++i)
          sums[i / 4][j][i % 4] += shared.pairs[first_mine + i / 4][other] * run[i % 4];
      }
    }
  }

  template <int Columns>
  DEVICE void finish(const Sums<Columns>& sums, int first_column) const {
    constexpr int kWidth = Kernel::kWidth;
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * ceil_div(Columns, 64); j += kWidth) {
        const Index row = first_row + first_mine + i;
        const Index column = j / 4 * 64 + 4 * rank + j % 4;
        Vector<float, kWidth> results;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) results[lane] = sums[i][j / 4][j % 4 + lane];
        if (row < head.rows() && column < Columns)
          fetch_and_finish(head.kernel, head.matrix, row, first_column + column, results);
      }
    }
  }
};

template <BackwardKernel Kernel, class T>
DEVICE void attention_backward_plain(const Kernel& kernel, const T* queries, const T* keys,
                                     const T* incoming, const T* values) {
  using Index = typename Kernel::Index;
  using Head = BackwardHead<Kernel>;
  using Block = PlainBackward<Kernel>;
  constexpr int kDepth = Kernel::depth();
  constexpr int kColumns = Kernel::columns();
  static_assert(sizeof(typename Block::Shared) <= Kernel::kSharedBytes && Kernel::kThreads == 256);
  const Task task = own_task();
  auto& shared = task.shared<typename Block::Shared>();
  const Head head{kernel, static_cast<Index>(task.index % kernel.matrices())};
  const Index first_row = Head::first_row_in(kernel, task.index / kernel.matrices());
  const Block block{head, first_row, shared};
  const auto own = head.template side<Kernel::kRowsAreKeys>(queries, keys, incoming, values);
  const auto others = head.template side<!Kernel::kRowsAreKeys>(queries, keys, incoming, values);
  copy_rows<kDepth, Kernel::kLoadWidth>(shared.factors, own.factors, first_row, head.rows());
  if (Kernel::kThroughScores)
    copy_rows<kColumns, Kernel::kLoadWidth>(shared.carried, own.carried, first_row, head.rows());

  typename Block::template Sums<kDepth> of_rows = {};
  typename Block::template Sums<kColumns> of_values = {};
  const Index end = head.others_of(first_row + Block::kRows - 1).end;
  for (Index first = head.others_of(first_row).begin; first < end; first += Block::kOthers) {
    typename Block::Pairs weights = {};
    typename Block::Pairs of_scores = {};
    block.template load_tile<kDepth>(others.factors, first, end);
    add_row_products<kDepth>(weights, shared.factors + block.first_mine, shared.tile);
    block.template load_tile<kColumns>(others.carried, first, end);
    if (Kernel::kThroughScores)
      add_row_products<kColumns>(of_scores, shared.carried + block.first_mine, shared.tile);
    block.weigh(weights, of_scores, first);
    if (Kernel::kForValues) block.accumulate(of_values, weights);
    if (Kernel::kThroughScores) {
      block.template load_tile<kDepth>(others.factors, first, end);
      block.accumulate(of_rows, of_scores);
    }
  }
  if (Kernel::kThroughScores) block.template finish<kDepth>(of_rows, 0);
  if (Kernel::kForValues) block.template finish<kColumns>(of_values, Head::kFirstValueColumn);
}
