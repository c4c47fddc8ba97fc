// Makes the passes over a row's logits that sampling needs. A team of threads in each of several
// blocks takes a share: runs of Threads tokens, dealt out in turn.
#pragma once

#include "sample/odds.cuh"

// Of some tokens: how many, and the sum of their odds. It is one word, so that it is merged as one.
using Tally = u64;
DEVICE Tally tally_of(u32 count, float mass) { return u64{count} << 32 | __float_as_uint(mass); }
DEVICE u32 count_in(Tally tally) { return tally >> 32; }
DEVICE float mass_in(Tally tally) { return __uint_as_float(static_cast<u32>(tally)); }

struct AddTallies {
  DEVICE Tally operator()(Tally a, Tally b) const {
    return tally_of(count_in(a) + count_in(b), mass_in(a) + mass_in(b));
  }
};

// What a pass finds among the tokens of some rank or higher.
struct Survey {
  Tally tally;
  Ranked drawn;  // the token whose logit is largest once scaled and with its noise, and that sum

  template <class Team>
  DEVICE Survey over(Team& team, bool draws) const {
    return {team.merge(tally, AddTallies()), draws ? team.merge(drawn, Likelier()) : 0};
  }
};

// A thread has the loads of up to Batch logits on their way at once.
template <int Threads, int Vocabulary, int Batch>
struct LogitShare {
  const float* logits;
  Team<Threads>& team;
  int share;
  int shares;

  // Calls visit(first, logits) for each batch of this thread's, whose tokens are `apart()` apart.
  // Those past the end are -inf.
  DEVICE int apart() const { return shares * Threads; }
  template <int Count, class Visit>
  DEVICE void for_batches(Visit visit) const {
#pragma unroll 1
    for (int first = share * Threads + team.rank; first < Vocabulary; first += Count * apart()) {
      float batch[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i)
        batch[i] = i * apart() < Vocabulary - first ? (logits + first)[i * apart()] : -infinity();
      visit(first, batch);
    }
  }

  // This thread's likeliest token, after prepare(first, logits) has seen each batch.
  template <class Prepare>
  DEVICE Ranked own_likeliest(Prepare prepare) const {
    float best = -infinity();
    int best_at = 0;
    for_batches<Batch>([&](int first, float(&batch)[Batch]) {
      prepare(first, batch);
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (batch[i] > best) best_at = first + i * apart();
        best = fmaxf(best, batch[i]);
      }
    });
    return ranked(best_at, best);
  }

  // Gives own_likeliest, and sets the log of the sum of exp(logit) over the share.
  DEVICE Ranked weigh(float& log_total) const {
    float origin = origin_at(-infinity());
    float mass = 0;
    const Ranked own = own_likeliest([&](int, const float(&batch)[Batch]) {
      const float earlier = origin;
#pragma unroll
      for (const float logit : batch) origin = fmaxf(origin, logit);
      mass *= mass_of(earlier, origin);
#pragma unroll
      for (const float logit : batch) mass += mass_of(logit, origin);
    });
    log_total = log_of_total(team, origin, mass);
    return own;
  }

  // Goes on with a copy of the logits in which the tokens that the sequence has are less likely,
  // and gives own_likeliest of that.
  DEVICE Ranked penalise(const bool* seen, float penalty, float* copy) {
    const Ranked own = own_likeliest([&](int first, float(&batch)[Batch]) {
      bool is_seen[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        is_seen[i] = i * apart() < Vocabulary - first && (seen + first)[i * apart()];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (is_seen[i]) batch[i] = batch[i] < 0 ? batch[i] * penalty : batch[i] / penalty;
        if (i * apart() < Vocabulary - first) (copy + first)[i * apart()] = batch[i];
      }
    });
    logits = copy;
    return own;
  }

  // Of the share's tokens whose rank is at least `lowest`. Drawing costs most, so it is optional.
  DEVICE Survey survey(const Odds& odds, u32 lowest, bool draws) const {
    // -inf weighs nothing and is never drawn, so it is left out, as NaN is.
    const float least = logit_of(max(lowest, rank_of(-infinity()) + 1));
    u32 count = 0;
    float mass = 0;
    Ranked drawn = 0;
    const auto counts = [&](float logit) {
      count += logit >= least;
      mass += logit >= least ? exp_fast(odds.scaled(logit)) : 0;
    };
    if (draws) {
      constexpr int kFew = Batch < 8 ? Batch : 8;
      for_batches<kFew>([&](int first, const float(&batch)[kFew]) {
#pragma unroll
        for (int i = 0; i < kFew; ++i) {
          counts(batch[i]);
          const Ranked own = odds.perturbed(first + i * apart(), batch[i]);
          if (batch[i] >= least && odds.passes_min_p(batch[i])) drawn = Likelier()(drawn, own);
        }
      });
    } else {
      for_batches<Batch>([&](int, const float(&batch)[Batch]) {
#pragma unroll
        for (const float logit : batch) counts(logit);
      });
    }
    return Survey{tally_of(count, mass), drawn}.over(team, draws);
  }
};

// The most passes that `draw` makes: one, 32 to find a k-th logit, and two for each of 31 draws. It
// needs about ln(vocabulary / kept) draws, and runs out less than once in 10^10.
constexpr int kMostSurveys = 95;

// Draws among the tokens that the settings keep, and gives the `likeliest` if it runs out of
// passes. `all` is a survey of every token, and survey(lowest, draws) makes another over the whole
// row. Each read of `logits` comes before one.
//
// The token with the largest noisy logit is a draw from all. If the tokens above it leave it within
// top-k and top-p, it is also the largest among the kept. If not, neither it nor any below it is
// kept, so the draw is made again among those above. With a top-p of 0.9, one in ten is.
template <class MakeSurvey>
DEVICE int draw(const Odds& odds, const float* logits, int vocabulary, int likeliest, Survey all,
                MakeSurvey survey) {
  const Sampling& settings = odds.settings;
  if (settings.top_k == 0 && settings.top_p >= 1) return token_of(all.drawn);
  const u32 most = settings.top_k > 0 ? settings.top_k : ~0u;
  int surveys = 1;
  // Top-p is a share of what top-k keeps, so with both a bisection finds the k-th logit first.
  if (settings.top_p < 1 && count_in(all.tally) > most) {
    u32 low = 0;
    for (u32 high = rank_of(odds.top); low < high && count_in(all.tally) > most; ++surveys) {
      const u32 middle = high - (high - low) / 2;
      const Tally tally = survey(middle, false).tally;
      if (count_in(tally) >= most) all.tally = tally;
      count_in(tally) >= most ? low = middle : high = middle - 1;
    }
  }
#pragma unroll 1
  for (Ranked drawn = all.drawn; surveys + 2 <= kMostSurveys; surveys += 2) {
    const int token = min(static_cast<u32>(token_of(drawn)), vocabulary - 1u);
    if (token == likeliest) break;
    const u32 higher = rank_of(logits[token]) + 1;
    const Tally above = survey(higher, false).tally;
    const bool in_top_p = settings.top_p >= 1 || count_in(above) == 0 ||
                          mass_in(above) < settings.top_p * mass_in(all.tally);
    if (count_in(above) < most && in_top_p) return token;
    drawn = survey(higher, true).drawn;
  }
  return likeliest;
}
