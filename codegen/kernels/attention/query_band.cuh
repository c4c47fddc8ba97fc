// Does the softmax and the epilogue of attention on tensor cores. wgmma and mma leave their sums in
// the same registers, so both templates share it.
#pragma once

#include "attention/masks.cuh"

// How a tile of keys lies in the mask of a run of queries, given that of its first and its last.
template <int Keys>
struct MaskOfRows {
  KeyRange of_first;
  KeyRange of_last;

  DEVICE bool keeps_some(int key) const { return key < of_last.end && key + Keys > of_first.begin; }
  DEVICE bool keeps_all(int key) const {
    return key >= of_last.begin && key + Keys <= of_first.end;
  }
};

// A block's head, and its turn among that head's tiles. Heads go in sets whose keys fit in L2, and
// a set goes turn by turn. Leftover heads join the last set: alone, their long walks would start
// late.
struct HeadAndTurn {
  u32 head;
  u32 turn;

  DEVICE HeadAndTurn(u32 all, u32 tiles, u32 together) {
    u32 set = blockIdx.x / (together * tiles) * together;
    if (set > 0 && all - set < together) set -= together;
    const u32 heads = all - set < 2 * together ? all - set : together;
    const u32 within = blockIdx.x - set * tiles;
    head = set + within % heads;
    turn = within / heads;
  }
};

// The queries of one head that a block takes, and the tiles of keys that they see.
template <class Kernel>
struct QueryTile : QueryRun<Kernel, Kernel::kTileQueries> {
  KeyRange keys;  // begins with a whole tile
  int steps;
  int unpadded = 0;  // the first of those keys from which on none is padding

  // The last queries, which see most keys, go first.
  DEVICE explicit QueryTile(const Kernel& kernel) {
    const u32 tiles = this->tiles(kernel);
    const HeadAndTurn own(this->heads(kernel), tiles, kernel.heads_together());
    this->find(kernel, own.head, tiles - 1 - own.turn);
    const auto mask = mask_of_rows(kernel, 0, Kernel::kTileQueries);
    keys = {mask.of_first.begin, mask.of_last.end};
    if constexpr (kHasPadding<Kernel>) unpadded = trim_padding(kernel, this->matrix, keys);
    keys.begin = keys.begin / Kernel::kTileKeys * Kernel::kTileKeys;
    steps = ceil_div(keys.end - keys.begin, Kernel::kTileKeys);
  }

  DEVICE MaskOfRows<Kernel::kTileKeys> mask_of_rows(const Kernel& kernel, int first,
                                                    int count) const {
    if (this->is_past_end(first)) return {};
    return {keys_of(kernel, this->position_of(first), this->key_count(kernel)),
            keys_of(kernel, this->position_of(first + count - 1), this->key_count(kernel))};
  }
  DEVICE Padding<Kernel> padding_at(const Kernel& kernel, int first_key) const {
    return {kernel, this->matrix, first_key, {unpadded, keys.end}};
  }
  DEVICE int first_key(int step) const { return keys.begin + step * Kernel::kTileKeys; }
};

// A warp computes one query, a key at a time. On tensor cores an excluded key has a weight of 0,
// which does not cancel a value of NaN or inf. So rows that come out as NaN are redone here,
// as are those with extreme scores.
template <class Kernel, class T, class Stored, class Index>
DEVICE void attend_slowly(const Kernel& kernel, const T* queries, const Stored* keys,
                          const Stored* values, Index matrix, Index query, KeyRange kept) {
  constexpr int kWidth = Kernel::kWidth;
  const int lane = threadIdx.x % 32;
  queries += kernel.query_start(matrix) + query * kernel.query_stride();
  keys += kernel.key_start(matrix);
  values += kernel.value_start(matrix);
#pragma unroll 1
  for (int first = 0; first < kernel.columns(); first += 32 * kWidth) {
    const Index column = first + lane * kWidth;
    OnlineSoftmax<Kernel> softmax;
    Vector<float, kWidth> sums{};
#pragma unroll 1
    for (Index key = kept.begin; key < kept.end; ++key) {
      if (is_padding(kernel, matrix, key)) continue;
      const auto shift = page_shift(kernel, matrix, key);
      const Stored* key_row = keys + (key + shift.key) * kernel.key_stride();
      const Stored* value_row = values + (key + shift.value) * kernel.value_stride();
      float product = 0;
      for (int k = lane; k < kernel.depth(); k += 32)
        product += widen(queries[k]) * widen(key_row[k]);
      const float score = kernel.score(matrix, query, key, merge_lanes<32>(product, Add()));
      const float shrink = softmax.raise_top(score);
      const float weight = softmax.weight_of(score);
      softmax.total += weight;
      for (int j = 0; j < kWidth && column < kernel.columns(); ++j)
        sums[j] = sums[j] * shrink + weight * widen(value_row[column + j]);
    }
    softmax.keep_log_sum(kernel, matrix, query, column == 0);
    for (int j = 0; j < kWidth; ++j) sums[j] *= softmax.normaliser(kernel);
    if (column < kernel.columns()) fetch_and_finish(kernel, matrix, query, column, sums);
  }
}

// Of 16 columns, a thread holds two pairs, 8 apart. Neighbours swap one, so that each has a run of
// four and a quad's stores fill whole sectors.
struct RunOfFour {
  int column;
  Vector<float, 4> values;

  // `sums` is the first of the thread's pairs in a row.
  DEVICE RunOfFour(const float* sums, float factor) {
    const int odd = threadIdx.x % 2;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float near = sums[j] * factor;
      const float far = sums[4 + j] * factor;
      const float theirs = __shfl_xor_sync(~0u, odd ? near : far, 1);
      values[j] = odd ? theirs : near;
      values[2 + j] = odd ? far : theirs;
    }
    column = 8 * odd + threadIdx.x % 4 / 2 * 4;
  }
};

// Sixteen queries in one warp's registers. A thread has two of them, 8 apart, and shares each with
// its quad: of every four scores or sums, the first pair is the first query's.
template <class Kernel>
struct QueryBand {
  using Index = typename Kernel::Index;
  static constexpr int kKeys = Kernel::kTileKeys;
  static constexpr int kSums = ceil_div(Kernel::columns(), 16) * 8;
  using Scores = float[kKeys / 2];

  Index first_query;
  OnlineSoftmax<Kernel> softmax[2];
  float sums[ceil_div(kSums, 32)][32] = {};  // in parts of 64 columns

  DEVICE float& sum(int i) { return sums[i / 32][i % 32]; }
  DEVICE Index query(int half) const {
    return first_query + static_cast<int>(threadIdx.x % 32 / 4) + 8 * half;
  }

  // Rows past the end of a packed sequence hold the next one's queries. A warp decides as one when
  // to rescale, which shows in its rounding, so they get a top that they can never outgrow.
  DEVICE void start(const QueryTile<Kernel>& tile, int first_row) {
    first_query = tile.first_query + first_row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (is_anothers(tile, half)) softmax[half].top = infinity();
    }
  }

  DEVICE bool is_anothers(const QueryTile<Kernel>& tile, int half) const {
    return tile.is_past_end(query(half) - tile.first_query);
  }

  // Starts loading the bias of one of the tile's steps, once the whole warp has read the last.
  template <class Bias>
  DEVICE void load_bias(const Kernel& kernel, const QueryTile<Kernel>& tile,
                        BiasTile<Kernel, Bias>& to, const Bias* bias, int step) const {
    if constexpr (!kSameType<Bias, NoBias>) {
      __syncwarp();
      if (step < tile.steps)
        to.start_fill(kernel, bias, tile.matrix, first_query, tile.first_key(step));
    }
  }

  // Only tiles on the edge of the mask, or with padding, pay for it.
  template <bool OnEdge, class Bias>
  DEVICE void apply_score(const Kernel& kernel, const QueryTile<Kernel>& tile, Scores& scores,
                          int first_key, Padding<Kernel> padding,
                          const BiasTile<Kernel, Bias>& bias) const {
    const int key = first_key + threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Index row = min(query(half), tile.end(kernel) - 1);
      const KeyRange kept = keys_of(kernel, tile.position + row, tile.key_count(kernel));
      const KeyRange offsets{Kernel::kHasWindow ? kept.begin - key : 0, kept.end - key};
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        if (OnEdge && (!offsets.holds(offset) || padding.has(i))) {
          score = -infinity();
        } else if constexpr (kSameType<Bias, NoBias>) {
          score = kernel.score(tile.matrix, row, key + offset, score);
        } else {
          score = kernel.biased_score(tile.matrix, row, key + offset, score,
                                      bias.pair(half, i / 2 * 8)[i % 2]);
        }
      }
    }
  }

  DEVICE static float own_top(const Scores& scores, int half) {
    float top = -infinity();
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) top = fmaxf(top, scores[i / 2 * 4 + 2 * half + i % 2]);
    return top;
  }

  // Any origin gives the same softmax. So the running maximum ("top") is kept until a weight would
  // pass 256, which after the first tile is rare.
  DEVICE bool is_outgrown_by(const Scores& scores) const {
    constexpr float kSlack = 8 / OnlineSoftmax<Kernel>::kExponent;
    return __any_sync(~0u, own_top(scores, 0) > softmax[0].top + kSlack ||
                               own_top(scores, 1) > softmax[1].top + kSlack);
  }

  // Returns the factors that the two queries' sums must shrink by.
  DEVICE Vector<float, 2> raise_tops(const Scores& scores) {
    Vector<float, 2> shrink;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      shrink[half] = softmax[half].raise_top(merge_lanes<4>(own_top(scores, half), Larger()));
    return shrink;
  }

  // Adds what the same queries have summed over other keys.
  DEVICE void absorb(QueryBand& other) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float shrink = softmax[half].raise_top(other.softmax[half].top);
      const float weight = softmax[half].weight_of(other.softmax[half].top);
      softmax[half].total += other.softmax[half].total * weight;
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        const int at = i / 2 * 4 + 2 * half + i % 2;
        sum(at) = sum(at) * shrink + other.sum(at) * weight;
      }
    }
  }

  // The weights of one pair of scores. Pairs lie just as the next product wants its left operand.
  DEVICE Vector<float, 2> weigh(const Scores& scores, int pair) {
    constexpr float kExponent = OnlineSoftmax<Kernel>::kExponent;
    OnlineSoftmax<Kernel>& row = softmax[pair % 2];
    Vector<float, 2> weights;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // The first is one instruction fewer, but would overflow on a score that a mask has filled.
      weights[i] = Kernel::kScoreIsProduct
                       ? exp2_fast(fmaf(scores[2 * pair + i], kExponent, -row.origin() * kExponent))
                       : row.weight_of(scores[2 * pair + i]);
    }
    row.total += weights[0] + weights[1];
    return weights;
  }

  // Whether a sum is NaN, or a top so large that `weigh` has rounded its own weight far from 1.
  DEVICE bool is_doubtful(const QueryTile<Kernel>& tile) {
    constexpr float kLargestTop = (1 << 20) / OnlineSoftmax<Kernel>::kExponent;
    float all[2] = {};
#pragma unroll
    for (int i = 0; i < kSums; ++i) all[i / 2 % 2] += sum(i);
    const auto doubts = [&](int half) {
      const bool is_extreme =
          Kernel::kScoreIsProduct && fabsf(softmax[half].origin()) > kLargestTop;
      return !is_anothers(tile, half) && (all[half] != all[half] || is_extreme);
    };
    return doubts(0) || doubts(1);
  }

  DEVICE void finish(const Kernel& kernel, const QueryTile<Kernel>& tile) {
    static_assert(Kernel::kWidth == 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax[half].total = merge_lanes<4>(softmax[half].total, Add());
      softmax[half].keep_log_sum(kernel, tile.matrix, query(half),
                                 threadIdx.x % 4 == 0 && query(half) < tile.end(kernel));
      const float normaliser = softmax[half].normaliser(kernel);
#pragma unroll
      for (int first = 0; first < Kernel::columns(); first += 16) {
        const RunOfFour run(&sum(first / 2 + 2 * half), normaliser);
        const Index column = first + run.column;
        if (query(half) < tile.end(kernel) && column < kernel.columns())
          fetch_and_finish(kernel, tile.matrix, query(half), column, run.values);
      }
    }
  }

  template <class T, class Stored>
  DEVICE void finish_or_redo(const Kernel& kernel, const T* queries, const Stored* keys,
                             const Stored* values, const QueryTile<Kernel>& tile,
                             bool overflowed = false) {
    if (!__any_sync(~0u, overflowed || is_doubtful(tile))) return finish(kernel, tile);
#pragma unroll 1
    for (Index row = first_query; row < min(first_query + 16, tile.end(kernel)); ++row) {
      attend_slowly(kernel, queries, keys, values, tile.matrix, row,
                    keys_of(kernel, tile.position + row, tile.key_count(kernel)));
    }
  }
};
