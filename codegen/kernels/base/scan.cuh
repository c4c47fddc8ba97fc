// Running sums along one axis, in one pass over memory. A line is the elements along that axis.
//
// A team of threads sums a tile of a line, or of a few adjacent lines. If a line has several tiles,
// each publishes a total and waits for a fixed set of earlier totals. That is a decoupled look-back
// (Merrill and Garland), except that timing never changes the order of the additions.
#pragma once

#include "base/epilogue.cuh"
#include "base/ptx_grid.cuh"

// The operand is [matrices, rows, columns], and `read(matrix, row, column)` gives kWidth adjacent
// columns of it. With kAlongRows a line is a row, and otherwise a column. A team is kTeam threads
// along the lines by kAcross side by side, and each thread takes kSteps vectors.
template <class Kernel>
concept ScanKernel = HasEpilogue<Kernel> && requires(const Kernel kernel) {
  typename Kernel::Value;
  Kernel::kAlongRows;
  Kernel::kTeam;
  Kernel::kAcross;
  Kernel::kSteps;
  kernel.matrices();
  kernel.rows();
  kernel.columns();
  kernel.read(0, 0, 0);
};

template <class T, int Width>
DEVICE Vector<T, Width> add_lanes(Vector<T, Width> a, const Vector<T, Width>& b) {
#pragma unroll
  for (int i = 0; i < Width; ++i) a[i] = Add()(a[i], b[i]);
  return a;
}

template <class T, int Width>
DEVICE Vector<T, Width> from_lane(Vector<T, Width> values, int lane) {
#pragma unroll
  for (int i = 0; i < Width; ++i) values[i] = __shfl_sync(~0u, values[i], lane & 31);
  return values;
}

template <class Kernel>
struct ScanTeam {
  static constexpr int kAcross = Kernel::kAcross;
  static constexpr int kInWarp = Kernel::kTeam < 32 / kAcross ? Kernel::kTeam : 32 / kAcross;
  static constexpr int kWarps = Kernel::kTeam / kInWarp;
  static constexpr int kLines = Kernel::kAlongRows ? 1 : Kernel::kWidth;  // of one thread
  using Sums = Vector<typename Kernel::Value, kLines>;
  struct Prefix {
    Sums before;
    Sums all;
  };
  struct Shared {
    Sums of_warps[2][Kernel::kThreads / 32][kAcross];  // they take turns, which saves a barrier
    u64 ticket;
  };

  Shared& shared;
  int across = threadIdx.x % kAcross;
  int rank = threadIdx.x / kAcross % Kernel::kTeam;
  int turn = 0;

  DEVICE Prefix over_lanes(Sums own) const {
    const int lane = threadIdx.x % 32;
    const int place = rank % kInWarp;
    if constexpr (kInWarp == 1) return {Sums{}, own};
#pragma unroll
    for (int distance = 1; distance < kInWarp; distance *= 2) {
      const Sums earlier = from_lane(own, lane - distance * kAcross);
      if (place >= distance) own = add_lanes(earlier, own);
    }
    const Sums before = from_lane(own, lane - kAcross);
    return {place > 0 ? before : Sums{}, from_lane(own, lane + (kInWarp - 1 - place) * kAcross)};
  }

  DEVICE Prefix over_warps(const Sums& of_warp) {
    if constexpr (kWarps == 1) return {Sums{}, of_warp};
    auto* slots = shared.of_warps[turn++ % 2] + threadIdx.x / 32 / kWarps * kWarps;
    if (rank % kInWarp == 0) slots[rank / kInWarp][across] = of_warp;
    __syncthreads();
    Prefix prefix{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == rank / kInWarp) prefix.before = prefix.all;
      prefix.all = add_lanes(prefix.all, slots[warp][across]);
    }
    return prefix;
  }
};

// Totals pass between blocks 32 bits to a word, beside a tag that tells this launch's words from
// those of earlier ones. So nothing has to be cleared or fenced.
template <class T, int Lines>
struct TaggedTotals {
  static constexpr int kParts = sizeof(T) / 4;
  static constexpr int kWords = Lines * kParts;
  u64* words;
  u32 tag;

  DEVICE void send(const Vector<T, Lines>& totals) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      u32 bits;
      if constexpr (kSameType<T, float>) {
        bits = __float_as_uint(totals[i]);
      } else {
        bits = static_cast<u64>(totals[i / kParts]) >> (i % kParts * 32);
      }
      publish(words + i, u64{tag} << 32 | bits);
    }
  }

  DEVICE Vector<T, Lines> receive() const {
    u64 seen[kWords] = {};
    for (bool is_whole = false; !is_whole;) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) peek(seen[i], words + i, seen[i] >> 32 != tag);
      is_whole = true;
#pragma unroll
      for (int i = 0; i < kWords; ++i) is_whole = is_whole && seen[i] >> 32 == tag;
    }
    Vector<T, Lines> totals{};
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const u32 bits = static_cast<u32>(seen[i]);
      if constexpr (kSameType<T, float>) {
        totals[i] = __uint_as_float(bits);
      } else {
        totals[i / kParts] |= static_cast<T>(u64{bits} << (i % kParts * 32));
      }
    }
    return totals;
  }
};

// Numbers the blocks as they start, so that one waits only for others that are running. The low
// half of the result is that number. The high half is the launch's tag, which is never 0.
DEVICE u64 take_tile(u64* counter, u64& shared) {
  constexpr u64 kLaunch = u64{1} << 32;
  if (threadIdx.x == 0) {
    shared = atomicAdd(counter, u64{1}) + kLaunch;
    const u64 tag = shared >> 32;
    if (static_cast<u32>(shared) == gridDim.x - 1) publish(counter, tag % 0xffffffff * kLaunch);
  }
  __syncthreads();
  return shared;
}

// The sum of the tiles before this one. They form a Fenwick tree of radix kTeam: a tile publishes
// the total of the largest aligned run of kTeam^k tiles that ends with it. So at each level a
// thread needs one total, and no wait passes through more tiles than there are levels.
template <class Kernel, class Index, class Sums, class TotalsOf>
DEVICE Sums look_back(ScanTeam<Kernel>& team, Index tile, Sums own, TotalsOf totals_of) {
  constexpr int kRadix = Kernel::kTeam;
  Sums before{};
  bool is_sent = false;
  for (Index run = tile, span = 1;; run /= kRadix, span *= kRadix) {
    const int earlier_runs = run % kRadix;
    if (!is_sent && earlier_runs < kRadix - 1) {
      if (team.rank == 0) totals_of(tile).send(own);
      is_sent = true;
    }
    if (run == 0) return before;
    Sums earlier{};
    if (team.rank < earlier_runs)
      earlier = totals_of((run - earlier_runs + team.rank + 1) * span - 1).receive();
    earlier = team.over_warps(team.over_lanes(earlier).all).all;
    before = add_lanes(earlier, before);
    own = add_lanes(earlier, own);
  }
}

// A kernel whose lines may have several tiles is given `progress`: a counter, and each tile's
// totals. Its team is then the whole block.
template <ScanKernel Kernel, class Progress = bool>
DEVICE void scan_lines(const Kernel& kernel, Progress progress = false) {
  using Index = typename Kernel::Index;
  using Value = typename Kernel::Value;
  using Team = ScanTeam<Kernel>;
  using Sums = typename Team::Sums;
  constexpr bool kHasTiles = !kSameType<Progress, bool>;
  constexpr bool kAlongRows = Kernel::kAlongRows;
  constexpr int kWidth = Kernel::kWidth;
  constexpr int kSteps = Kernel::kSteps;
  constexpr int kTeamThreads = Kernel::kTeam * Team::kAcross;
  constexpr int kOfThread = kAlongRows ? kWidth : 1;  // positions of a line, in one step
  constexpr int kOfStep = Team::kInWarp * kOfThread;
  constexpr int kOfTile = Team::kWarps * kSteps * kOfStep;
  static_assert(sizeof(typename Team::Shared) <= Kernel::kSharedBytes);
  static_assert(!kHasTiles || kTeamThreads == Kernel::kThreads);

  const Task task = own_task();
  Team team{task.shared<typename Team::Shared>()};
  const Index length = kAlongRows ? kernel.columns() : kernel.rows();
  const Index tiles = kHasTiles ? ceil_div(length, kOfTile) : 1;
  const Index strips = kAlongRows ? 1 : ceil_div(kernel.columns(), Team::kAcross * kWidth);
  u64 ticket = task.index;
  if constexpr (kHasTiles) {
    if (tiles > 1) ticket = take_tile(reinterpret_cast<u64*>(progress), team.shared.ticket);
  }
  const Index block = static_cast<u32>(ticket);
  const Index number = block * (Kernel::kThreads / kTeamThreads) + threadIdx.x / kTeamThreads;
  const Index tile = number / strips % tiles;
  const Index matrix = number / strips / tiles;
  const Index column = (number % strips * Team::kAcross + team.across) * kWidth;
  const bool has_line = matrix < kernel.matrices() && column < kernel.columns();

  // A warp has an unbroken part of the tile, so it meets the other warps only once.
  const Index warp_first = tile * kOfTile + team.rank / Team::kInWarp * kSteps * kOfStep;
  const Index first = warp_first + team.rank % Team::kInWarp * kOfThread;
  Vector<Value, kWidth> sums[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Index at = first + step * kOfStep;
    if (has_line && at < length)
      sums[step] = kernel.read(matrix, kAlongRows ? 0 : at, kAlongRows ? at : column);
  }

  const auto add_to = [](Vector<Value, kWidth>& vector, const Sums& before) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vector[i] = Add()(before[kAlongRows ? 0 : i], vector[i]);
  };
  Sums of_warp{};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (kHasTiles && warp_first + step * kOfStep >= length) continue;
    Sums own;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (kAlongRows && i > 0) sums[step][i] = Add()(sums[step][i - 1], sums[step][i]);
      own[kAlongRows ? 0 : i] = sums[step][i];
    }
    const auto lanes = team.over_lanes(own);
    add_to(sums[step], add_lanes(of_warp, lanes.before));
    of_warp = add_lanes(of_warp, lanes.all);
  }
  auto warps = team.over_warps(of_warp);

  if constexpr (kHasTiles) {
    using Totals = TaggedTotals<Value, Team::kLines>;
    const auto totals_of = [&](Index other) {
      const Index slot = (number + (other - tile) * strips) * Team::kAcross + team.across;
      return Totals{reinterpret_cast<u64*>(progress) + 1 + slot * Totals::kWords,
                    static_cast<u32>(ticket >> 32)};
    };
    if (tiles > 1)
      warps.before = add_lanes(look_back(team, tile, warps.all, totals_of), warps.before);
  }

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Index at = first + step * kOfStep;
    if (!has_line || at >= length) continue;
    add_to(sums[step], warps.before);
    fetch_and_finish<Kernel, Index>(kernel, matrix, kAlongRows ? 0 : at, kAlongRows ? at : column,
                                    sums[step]);
  }
}
