// Draws the tokens of the rows that are not greedy, in the persistent kernel's last stage.
//
// In every block a team of threads takes each row, and a share of its logits. After each pass all
// blocks swap what they found, so all come to the same token. A small top-k goes to a few blocks.
#pragma once

#include "persistent/persistent.cuh"
#include "sample/logit_share.cuh"
#include "sample/shortlist.cuh"

// One polling pass covers this many blocks, which is more than an H100 has multiprocessors.
constexpr int kBlocksInAPoll = 160;

// 64 bits travel as two words.
DEVICE Vector<int, 2> halves_of(u64 bits) {
  return {static_cast<int>(bits), static_cast<int>(bits >> 32)};
}
DEVICE u64 joined(int low, int high) { return u64{bits_of(high)} << 32 | bits_of(low); }

// Calls visit(words) for the blocks `first`, `first + Stride` and so on. One that does not exist
// has zeros.
template <int Stride, int Words, class Visit>
DEVICE void receive_from_blocks(Exchanged<int> of_blocks, u32 first, Visit visit) {
  constexpr int kTogether = ceil_div(kBlocksInAPoll, Stride);
  for (; first < gridDim.x; first += kTogether * Stride) {
    Vector<int, Words> words[kTogether];
    receive([&](Poll& poll) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const u32 other = first + i * Stride;
        poll.read(words[i], of_blocks + Words * other, other < gridDim.x);
      }
    });
#pragma unroll
    for (const Vector<int, Words>& each : words) visit(each);
  }
}

template <int Stride>
DEVICE Ranked receive_likeliest(Exchanged<int> of_blocks, u32 first) {
  Ranked best = 0;
  receive_from_blocks<Stride, 2>(of_blocks, first, [&](const Vector<int, 2>& words) {
    best = Likelier()(best, joined(words[0], words[1]));
  });
  return best;
}

// Whether a row's token may be other than the likeliest.
DEVICE bool is_drawn(const Sampling& settings) {
  return settings.temperature != 0 || penalises(settings);
}

template <class Step, class Kernel>
struct Drawing {
  static constexpr int kVocabulary = Kernel::vocabulary();
  static constexpr int kTeams = Step::kMaxRows > 4 ? 8 : Step::kMaxRows > 2 ? 4 : Step::kMaxRows;
  static constexpr int kTeam = kWorkers / kTeams;
  static constexpr int kEach = ceil_div(kVocabulary, 128 * kTeam);  // logits a thread, on an H100
  using Share = LogitShare<kTeam, kVocabulary, (kEach < 20 ? kEach : 20)>;
  using Few = Shortlist<kWorkers, kVocabulary>;
  struct Shared {
    TeamSlots of_teams[kTeams > 4 ? 1 : kTeams];
    TeamSlots of_block;
    typename Few::Shared few;
    Ranked chosen[kTeams];
  };
  static_assert(sizeof(Shared) <= Kernel::kSharedBytes && kMostSurveys == Kernel::kSurveys);

  const StepInputs& inputs;
  Shared& shared;
  const int rows;
  const float* logits;
  bool* seen;
  float* penalised;
  Exchanged<int> likeliest;  // of each block in the first row, and each further row 2 grids later
  Exchanged<int> surveys;    // of each block, in each pass over each row
  Exchanged<int> found;
  Exchanged<int> drawn;

  DEVICE static bool is_listed(const Sampling& settings) {
    return settings.temperature != 0 && Few::handles(settings);
  }

  // The last of a row's passes is kept for its penalty.
  DEVICE Exchanged<int> words_of(int row, int pass) const {
    return surveys + (pass * Step::kMaxRows + row) * 4 * gridDim.x;
  }
  DEVICE Exchanged<int> raw_likeliest(int row) const { return likeliest + 4 * row * gridDim.x; }
  DEVICE Exchanged<int> final_likeliest(int row) const {
    return penalises(inputs.sampling[row]) ? words_of(row, kMostSurveys) : raw_likeliest(row);
  }
  DEVICE const float* final_logits(int row) const {
    return (penalises(inputs.sampling[row]) ? penalised : logits) + row * kVocabulary;
  }

  // The likeliest token of all, after which the team may read what the blocks wrote before theirs.
  DEVICE static Ranked await_logits(Team<kTeam>& team, Exchanged<int> of_blocks) {
    const Ranked own = receive_likeliest<kTeam>(of_blocks, team.rank);
    fence_after_reading();  // It counts only in the thread that polled.
    __syncwarp();
    return team.merge(own, Likelier());
  }

  DEVICE void penalise(Team<kTeam>& team, int row) const {
    await_logits(team, raw_likeliest(row));
    const int start = row * kVocabulary;
    Share share{logits + start, team, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)};
    const Ranked own =
        share.penalise(seen + start, inputs.sampling[row].repetition_penalty, penalised + start);
    __syncwarp();
    const Ranked best = team.merge(own, Likelier());
    if (team.rank != 0) return;
    fence_grid();
    store(final_likeliest(row) + 2 * blockIdx.x, halves_of(best));
  }

  // One block would take long to read all the logits, so several each search a share. The last gets
  // the tokens that the others found: a word for each thread, which is -1 past the end of a list.
  // It tells all blocks the token, or -1 if there were too many.
  DEVICE void search_shortlist(int row, int share) const {
    static_assert(Few::kMostTokens == kWorkers);
    constexpr int kOthers = Kernel::kShares - 1;
    const Exchanged<int> lists = found + row * kOthers * kWorkers;
    const Sampling& settings = inputs.sampling[row];
    Team<kWorkers> team{&shared.of_block, static_cast<int>(own_thread())};
    const Ranked own = receive_likeliest<kWorkers / 2>(final_likeliest(row), team.rank / 2);
    fence_after_reading();
    sync_threads<kWorkers>();
    const Ranked best = team.merge(own, Likelier());
    Few few{final_logits(row), shared.few, team};
    few.find_tokens(few.kth_of_parts(own, settings.top_k), share, Kernel::kShares);
    if (share < kOthers) {
      return store(lists + (share * kWorkers + team.rank),
                   team.rank < few.shared.count ? few.shared.tokens[team.rank] : -1);
    }
    const Odds odds{settings, inputs.lengths[row] + 1, logit_of(best >> 32)};
    Vector<int, 1> theirs[kOthers];
    receive([&](Poll& poll) {
#pragma unroll
      for (int i = 0; i < kOthers; ++i) poll.read(theirs[i], lists + (i * kWorkers + team.rank));
    });
#pragma unroll
    for (const Vector<int, 1>& token : theirs) {
      if (static_cast<u32>(token[0]) < kVocabulary) few.add(token[0]);
    }
    sync_threads<kWorkers>();
    const int token = few.has_all() && !odds.is_settled() ? few.draw(odds) : -1;
    if (team.rank == 0) store(drawn + 2 * row, halves_of(with_logit(row, token)));
  }

  // After a poll has timed out, a token may be any number. Only the first block uses the logit.
  DEVICE Ranked with_logit(int row, int token) const {
    if (static_cast<u32>(token) >= kVocabulary) return 0;
    return ranked(token, logits[row * kVocabulary + token]);
  }

  DEVICE Ranked draw_together(Team<kTeam>& team, int row) const {
    const Ranked best = await_logits(team, final_likeliest(row));
    const Odds odds{inputs.sampling[row], inputs.lengths[row] + 1, logit_of(best >> 32)};
    const Share share{final_logits(row), team, static_cast<int>(blockIdx.x),
                      static_cast<int>(gridDim.x)};
    int passes = 0;
    const auto survey = [&](u32 lowest, bool draws) {
      const Exchanged<int> of_blocks = words_of(row, passes++);
      Survey sum = share.survey(odds, lowest, draws);
      if (team.rank < 2)
        store(of_blocks + (4 * blockIdx.x + 2 * team.rank),
              halves_of(team.rank == 0 ? sum.tally : sum.drawn));
      sum = {};
      receive_from_blocks<kTeam, 4>(of_blocks, team.rank, [&](const Vector<int, 4>& words) {
        sum = {AddTallies()(sum.tally, joined(words[0], words[1])),
               Likelier()(sum.drawn, joined(words[2], words[3]))};
      });
      return sum.over(team, draws);
    };
    if (odds.is_settled()) return with_logit(row, token_of(best));
    return with_logit(
        row, draw(odds, share.logits, kVocabulary, token_of(best), survey(0, true), survey));
  }

  // Leaves each such row's token, with its logit before any penalty, in `shared.chosen`.
  DEVICE void run() const {
    const u32 thread = own_thread();
    const int row = thread / kTeam;
    auto team = team_among<kTeams, kTeam>(shared.of_teams, thread);
    const bool has_row = row < rows && is_drawn(inputs.sampling[row]);
    if (has_row && penalises(inputs.sampling[row])) penalise(team, row);
#pragma unroll 1
    for (int task = blockIdx.x; task < rows * Kernel::kShares; task += gridDim.x) {
      if (is_listed(inputs.sampling[task / Kernel::kShares]))
        search_shortlist(task / Kernel::kShares, task % Kernel::kShares);
    }
    if (has_row) {
      Ranked chosen = 0;
      if (is_listed(inputs.sampling[row])) {
        const Vector<int, 2> words = load<2>(drawn + 2 * row);
        // The threads read the same, unless a poll timed out. They must branch alike even then.
        chosen = team.merge(joined(words[0], words[1]), Likelier());
      }
      if (chosen == 0) chosen = draw_together(team, row);
      if (team.rank == 0) shared.chosen[row] = chosen;
    }
    sync_threads<kWorkers>();
  }
};
