// Chooses each row's next token, and advances the row.
//
// Each of a row's kShares blocks sums up a share of its logits, and draws a token from them. The
// last to end merges those. It alone makes the further passes that top-k and top-p may need.
#pragma once

#include "sample/logit_share.cuh"
#include "sample/shortlist.cuh"

// What a block finds in its share. Its survey is against its own largest logit.
struct alignas(16) ShareSummary {
  Survey survey;
  Ranked likeliest;  // after any penalty
  float log_total;   // before it
};

// This step has `appended` some tokens to each row. With kAdvances, the lengths are updated for the
// next step. The host finds a row's last kHistory tokens in `history`.
template <class Kernel>
concept SampleKernel = requires(const Kernel kernel) {
  kernel.vocabulary();
  Kernel::kShares + Kernel::kHistory;
  Kernel::kAdvances;
  kernel.appended();
};

// The token, from the `summary` of one share in each of the first threads.
template <class Share, class Few>
DEVICE int choose_token(Share& whole, Few few, const Sampling& settings, int position,
                        const ShareSummary& summary) {
  const Ranked likeliest = whole.team.merge(summary.likeliest, Likelier());
  const Odds odds{settings, position, logit_of(likeliest >> 32)};
  if (odds.is_settled()) return token_of(likeliest);
  const auto survey = [&](u32 lowest, bool draws) { return whole.survey(odds, lowest, draws); };
  Survey all{};
  if (Few::handles(settings)) {
    few.find_tokens(few.kth_of_parts(whole.own_likeliest([](int, auto&) {}), settings.top_k), 0, 1);
    if (few.has_all()) return few.draw(odds);
  } else {
    const float shift = odds.scaled(origin_at(summary.likeliest));
    const auto [tally, drawn] = summary.survey;
    all = Survey{tally_of(count_in(tally), mass_in(tally) * exp_fast(shift)),
                 drawn == 0 ? 0 : ranked(token_of(drawn), logit_of(drawn >> 32) + shift)}
              .over(whole.team, true);
  }
  // A share knows only its own largest logit, so its draw may be one that min-p leaves out.
  if (all.drawn == 0 ||
      (settings.min_p > 0 && !odds.passes_min_p(whole.logits[token_of(all.drawn)])))
    all = survey(0, true);
  return draw(odds, whole.logits, Few::kVocabulary, token_of(likeliest), all, survey);
}

// This is a program's last kernel, and the only one that writes its inputs.
template <SampleKernel Kernel, class Length>
DEVICE void sample_next(const Kernel& kernel, const float* logits, const int* sampling,
                        Length* lengths, int* next, i64* history, bool* seen, float* penalised,
                        i64* summaries, int* tickets) {
  constexpr int kShares = Kernel::kShares;
  using Few = Shortlist<Kernel::kThreads, Kernel::vocabulary()>;
  struct Shared {
    TeamSlots slots;
    typename Few::Shared few;
  };
  static_assert(sizeof(Shared) <= Kernel::kSharedBytes && sizeof(ShareSummary) == 4 * sizeof(i64));
  Shared& shared = shared_memory<Shared>();
  Team<Kernel::kThreads> team{&shared.slots};
  const i64 row = blockIdx.x / kShares;
  const Sampling settings = reinterpret_cast<const Sampling*>(sampling)[row];
  const int position = lengths[row] + kernel.appended();
  wait_for_earlier_kernels();

  const i64 start = row * kernel.vocabulary();
  using Share = LogitShare<Kernel::kThreads, Kernel::vocabulary(), 16>;
  Share share{logits + start, team, static_cast<int>(blockIdx.x % kShares), kShares};
  ShareSummary own{};
  own.likeliest = share.weigh(own.log_total);
  if (penalises(settings))
    own.likeliest = share.penalise(seen + start, settings.repetition_penalty, penalised + start);
  own.likeliest = team.merge(own.likeliest, Likelier());
  if (settings.temperature != 0 && !Few::handles(settings))
    own.survey = share.survey({settings, position, origin_at(own.likeliest)}, 0, true);

  ShareSummary* const of_shares = reinterpret_cast<ShareSummary*>(summaries) + row * kShares;
  if constexpr (kShares > 1) {
    if (team.rank == 0) of_shares[share.share] = own;
    if (!is_last_block(tickets + row, kShares)) return;
    if (team.rank < kShares) own = of_shares[team.rank];
  }
  if (team.rank >= kShares) own = {.log_total = -infinity()};
  const float origin = origin_at(own.log_total);
  const float log_total = log_of_total(team, origin, mass_of(own.log_total, origin));
  Share whole{share.logits, team, 0, 1};
  const int token =
      choose_token(whole, Few{share.logits, shared.few, team}, settings, position, own);

  if (threadIdx.x != 0) return;
  if constexpr (Kernel::kAdvances) lengths[row] = position;
  next[row] = token;
  if (penalises(settings)) seen[start + token] = true;
  tell_host(history + (row * Kernel::kHistory + position % Kernel::kHistory),
            record_of(token, logits[start + token] - log_total));
}
