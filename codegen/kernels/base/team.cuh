// Reduces a row across a team: the threads that share it. Partial results merge in a fixed order,
// so a thread gets the same bits on every run.
#pragma once

#include "base/integer.cuh"
#include "base/scalar.cuh"
#include "base/task.cuh"
#include "base/vector.cuh"

template <class T>
DEVICE T lowest() {
  if constexpr (kSameType<T, float>) {
    return -infinity();
  } else {
    return kSameType<T, bool> ? T{0} : static_cast<T>(u64{1} << (8 * sizeof(T) - 1));
  }
}

template <class T>
DEVICE T highest() {
  if constexpr (kSameType<T, float>) {
    return infinity();
  } else {
    return static_cast<T>(~static_cast<i64>(lowest<T>()));
  }
}

struct Add {
  DEVICE float operator()(float a, float b) const { return a + b; }
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return wrap_add(a, b);
  }
};

// A thread sums in runs, so that a long row's rounding error does not grow with its length.
template <class T>
struct Sum {
  T earlier_runs = 0;
  T run = 0;
  int count = 0;

  DEVICE void add(T x) {
    run = Add()(run, x);
    if (++count < 1024) return;
    earlier_runs = Add()(earlier_runs, run);
    run = 0;
    count = 0;
  }
  template <class Team>
  DEVICE T over(Team& team) const {
    return team.merge(Add()(earlier_runs, run), Add());
  }
};

template <class T>
struct Max {
  T best = lowest<T>();

  DEVICE void add(T x) { best = maximum(best, x); }
  template <class Team>
  DEVICE T over(Team& team) const {
    return team.merge(best, [](T a, T b) { return maximum(a, b); });
  }
};

template <class T>
struct Min {
  T best = highest<T>();

  DEVICE void add(T x) { best = minimum(best, x); }
  template <class Team>
  DEVICE T over(Team& team) const {
    return team.merge(best, [](T a, T b) { return minimum(a, b); });
  }
};

// The first column of the largest value, where NaN is larger than any number. A thread meets its
// columns in order. One that meets only the lowest value answers 0, which is right if all do.
template <class T>
struct ArgMax {
  Max<T> value;
  i64 column = 0;

  DEVICE void add(T x, i64 at) {
    if (value.best == value.best && !(x <= value.best)) column = at;
    value.add(x);
  }
  template <class Team>
  DEVICE i64 over(Team& team) const {
    const T best = value.over(team);
    const bool has_it = value.best == best || value.best != value.best;
    return Min<i64>{has_it ? column : highest<i64>()}.over(team);
  }
};

// The results of a thread that reduces several rows at once.
template <class Partial, int Rows, class Team>
DEVICE auto over_each(const Partial (&partials)[Rows], Team& team) {
  Vector<decltype(partials[0].over(team)), Rows> results;
#pragma unroll
  for (int i = 0; i < Rows; ++i) results[i] = partials[i].over(team);
  return results;
}

// Merges over each aligned run of `Lanes` lanes, skipping the lowest `Apart`: lanes that many
// apart are partners. The whole warp must call it.
template <int Lanes, int Apart = 1, class T, class Merge>
DEVICE T merge_lanes(T value, Merge merge) {
#pragma unroll
  for (int distance = Apart; distance < Lanes; distance *= 2) {
    value = merge(value, static_cast<T>(__shfl_xor_sync(~0u, +value, distance)));
  }
  return value;
}

// Merges value(0) to value(Count - 1) in pairs, so that few merges wait for each other.
template <int Count, int First = 0, class Value, class Merge>
DEVICE auto merge_tree(Value value, Merge merge) {
  if constexpr (Count == 1) {
    return value(First);
  } else {
    return merge(merge_tree<Count / 2, First>(value, merge),
                 merge_tree<Count - Count / 2, First + Count / 2>(value, merge));
  }
}

// Two sets of slots take turns, so that a merge needs one barrier and not two.
struct TeamSlots {
  Vector<u64, 32> turns[2];
};

// One thread, up to a warp, or several warps.
template <int Threads>
struct Team {
  static constexpr int kThreads = Threads;
  TeamSlots* slots;
  int rank = threadIdx.x % Threads;
  int barrier = 1;  // that of sync_threads, unless the block has other teams of several warps
  int turn = 0;

  // Calls visit(column) for this thread's runs of `Width` columns.
  template <int Width, class Index, class Visit>
  DEVICE void for_columns(Index columns, Visit visit) const {
#pragma unroll 4
    for (Index column = rank * Width; column < columns; column += Threads * Width) visit(column);
  }

  // The same for a short row, unrolled, as visit(column, step). An array that is indexed by `step`
  // then stays in registers from one pass to the next.
  template <int Width, int Columns, class Visit>
  DEVICE void for_columns(Visit visit) const {
#pragma unroll
    for (int first = 0; first < Columns; first += Threads * Width) {
      const int column = first + rank * Width;
      if (first + Threads * Width <= Columns || column < Columns) {
        visit(column, first / (Threads * Width));
      }
    }
  }

  template <class T, class Merge>
  DEVICE T merge(T value, Merge merge) {
    value = merge_lanes<(Threads < 32 ? Threads : 32)>(value, merge);
    if constexpr (Threads > 32) {
      T* of_warp = reinterpret_cast<T*>(&slots->turns[turn++ % 2]);
      if (rank % 32 == 0) of_warp[rank / 32] = value;
      named_barrier_wait(barrier, Threads);
      if constexpr (Threads == 32 * 32) {
        value = merge_lanes<32>(of_warp[rank % 32], merge);
      } else {
        value = merge_tree<Threads / 32>([&](int warp) { return of_warp[warp]; }, merge);
      }
    }
    return value;
  }
};

// This thread's team, where a block has Teams of them. Those of several warps need a slot each.
template <int Teams, int Threads>
DEVICE Team<Threads> team_among(TeamSlots* slots, u32 thread) {
  const int own = Teams > 1 && Threads > 32 ? thread / Threads : 0;
  return {slots + own, static_cast<int>(thread % Threads), Teams > 1 ? 4 + own : 1};
}
