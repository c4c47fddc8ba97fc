// Tunes tiles on the GPU. Each candidate is a program that differs from the plan's in one choice.
// All of them join one plan, so that they share its weights and compile side by side.
#include "engine/tune/tune.h"

#include <algorithm>
#include <mutex>

#include "codegen/cuda.h"
#include "engine/load/build.h"
#include "engine/tune/trial.h"
#include "engine/weights/weights.h"
#include "passes/lower/defer_norms.h"
#include "passes/schedule_program.h"
#include "runtime/cuda/kernel_cache.h"
#include "support/error.h"
#include "support/json.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

constexpr size_t kMostTiles = 8;
constexpr int kFewStages = 3;

std::vector<Candidate> candidates_for(const TileChoice& choice) {
  std::vector<Candidate> candidates;
  // Without a split of 1, the cost model could give it the norm.
  const bool names_split = choice.chosen.splits > 1 || (choice.has_norm && !choice.chosen.norm);
  for (Tile tile : std::span(choice.tiles).first(std::min(kMostTiles, choice.tiles.size()))) {
    tile.splits = names_split ? std::max(choice.chosen.splits, 1) : 0;
    tile.norm = choice.chosen.norm;
    candidates.push_back({tile});
  }
  if (Tile shallow = candidates[0].tile; shallow.stages > kFewStages) {
    shallow.stages = kFewStages;
    candidates.push_back({shallow});
  }
  // Another split, or the norm, takes the tile that the cost model gives it.
  for (const int other : choice.splits) {
    if (other > 1 && other != choice.chosen.splits) candidates.push_back({{.splits = other}});
  }
  if (choice.chosen.splits > 1 || choice.chosen.norm) candidates.push_back({{.splits = 1}});
  if (choice.has_norm && !choice.chosen.norm) candidates.push_back({{.norm = true}});
  return candidates;
}

std::string to_entry(const std::vector<Candidate>& candidates) {
  Json::List entry;
  for (const Candidate& each : candidates)
    entry.push_back({Json::List{{to_string(each.tile)}, {each.microseconds}, {each.refusal}}});
  return to_line({std::move(entry)});
}

std::vector<Candidate> from_entry(const std::string& entry) {
  std::vector<Candidate> candidates;
  const Json saved = parse_json(entry);
  for (const Json& each : saved.list("it")) {
    const Json::List& fields = each.list("it");
    candidates.push_back({parse_tile(fields.at(0).text("it")), fields.at(1).number().value_or(0),
                          fields.at(2).text("it")});
  }
  return candidates;
}

// A kernel that is yet to be timed.
struct Contest {
  size_t kernel;  // among the tuned ones
  int program;
  std::string launch;  // the name of its first
  std::string cache_key;
  std::vector<int> entrants;  // a program for each candidate
};

class Tuner {
 public:
  Tuner(const Source& source, const CompileOptions& chosen, const Gpu& gpu, const Options& options)
      : source_(source),
        chosen_(chosen),
        gpu_(gpu),
        options_(options),
        compilation_(build(source, chosen)) {}

  std::vector<TunedKernel> run() {
    for (int program = 0; program < plan().programs.size(); ++program) {
      // Only `run` uses a language model's forward program, whose logits would take gigabytes.
      if (plan().language_model && plan().programs[program].role == Role::forward) continue;
      const std::vector<TileChoice>& choices = compilation_.choices[program];
      for (auto choice = choices.rbegin(); choice != choices.rend(); ++choice) {
        if (!choice->is_by_hand) add_kernel(program, *choice);
      }
    }
    if (contests_.empty()) return std::move(kernels_);
    add_entrants();
    compile_kernels();
    hold_contests();
    std::erase_if(kernels_, [](const TunedKernel& kernel) { return kernel.candidates.empty(); });
    return std::move(kernels_);
  }

 private:
  const Plan& plan() const { return compilation_.plan; }

  void add_kernel(int program, const TileChoice& choice) {
    TunedKernel kernel{choice.key, candidates_for(choice)};
    // The source holds the templates and the epilogue, so a change to either is tuned anew.
    const auto& launches = plan().programs[program].launches;
    std::string key = fmt::format("{} of {}\n{}\n{}\n", gpu_.name, gpu_.multiprocessors, choice.key,
                                  to_entry(kernel.candidates));
    std::set<int> named;
    for (const Launch& launch : launches) {
      if (launch.name == choice.name && named.insert(launch.kernel).second)
        key += plan().kernels[launch.kernel].source;
    }
    if (const auto entry = read_cached(plan().target, key, "tuned")) {
      kernel = {choice.key, from_entry(*entry), true};
    } else {
      contests_.push_back({kernels_.size(), program, choice.name, std::move(key), {program}});
    }
    kernels_.push_back(std::move(kernel));
  }

  void add_entrants() {
    for (size_t done = 0; Contest & contest : contests_) {
      const TunedKernel& kernel = kernels_[contest.kernel];
      std::vector<ScheduledProgram> scheduled(kernel.candidates.size() - 1);
      parallel_for(scheduled.size(), [&](size_t i) {
        CompileOptions varied = chosen_;
        varied.tiles.tuned = {{kernel.key, kernel.candidates[i + 1].tile}};
        scheduled[i] = std::get<ScheduledProgram>(
            schedule_program(compilation_.sources[contest.program], varied, plan().language_model));
      });
      for (ScheduledProgram& each : scheduled) {
        contest.entrants.push_back(static_cast<int>(plan().programs.size()));
        each.graph = {};  // only `check` reads it
        add_program(compilation_, std::move(each));
      }
      options_.progress("scheduling candidates", static_cast<int64_t>(++done),
                        std::ssize(contests_));
    }
    add_column_sums(compilation_.plan);
    print_kernels(compilation_.plan, compilation_.kernels);
  }

  // Fills the kernel cache. Some do not compile, as when their sums outgrow the registers.
  void compile_kernels() {
    std::vector<int> entrants;
    for (const Contest& contest : contests_)
      entrants.insert(entrants.end(), contest.entrants.begin(), contest.entrants.end());
    const std::vector<int> kernels = kernels_of(plan(), entrants);
    std::mutex mutex;
    int64_t done = 0;
    parallel_for(kernels.size(), [&](size_t i) {
      try {
        build_cubins(plan(), {kernels[i]});
      } catch (const InternalError&) {
        const std::scoped_lock lock(mutex);
        broken_.insert(kernels[i]);
      }
      const std::scoped_lock lock(mutex);
      options_.progress("compiling candidates", ++done, std::ssize(kernels));
    });
  }

  bool compiles(int program) const {
    return std::ranges::none_of(kernels_of(plan().programs[program]),
                                [&](int kernel) { return broken_.contains(kernel); });
  }

  std::shared_ptr<LoadedPlan> load() const {
    Preload preload;
    for (const Contest& contest : contests_)
      preload.roles.insert(plan().programs[contest.program].role);
    return std::make_shared<LoadedPlan>(
        plan(), gpu_, preload,
        prepare_weights(plan(), random_weights(source_.graph(), chosen_.encodings)), build_cubins);
  }

  void hold_contest(Trial& trial, const Contest& contest) {
    std::vector<Candidate>& candidates = kernels_[contest.kernel].candidates;
    std::vector<int> sound;
    for (size_t i = 0; i < candidates.size(); ++i) {
      const int entrant = contest.entrants[i];
      if (i > 0)
        candidates[i].refusal =
            compiles(entrant) ? trial.find_fault(entrant, contest.launch) : "does not compile";
      if (candidates[i].refusal.empty()) sound.push_back(entrant);
    }
    const std::vector<double> times = trial.time(sound);
    for (size_t next = 0; Candidate & candidate : candidates) {
      if (candidate.refusal.empty()) {
        candidate.microseconds = times[next++];
      } else {
        options_.note(fmt::format("{} on {} is left out: it {}", kernels_[contest.kernel].key,
                                  to_string(candidate.tile), candidate.refusal));
      }
    }
    write_cached(plan().target, contest.cache_key, "tuned", to_entry(candidates));
  }

  void hold_contests() {
    const std::shared_ptr<LoadedPlan> loaded = load();
    std::optional<Trial> trial;
    int program = -1;
    for (int64_t done = 0; const Contest& contest : contests_) {
      if (std::exchange(program, contest.program) != contest.program) {
        try {
          trial.emplace(loaded, program, source_.graph(), compilation_.graphs[program]);
        } catch (const Error& error) {
          options_.note(
              fmt::format("{} is not tuned: {}", plan().programs[program].name, error.what()));
        }
      }
      if (trial) {
        with_error_context(kernels_[contest.kernel].key, [&] { hold_contest(*trial, contest); });
      } else {
        kernels_[contest.kernel].candidates.clear();
      }
      options_.progress("timing candidates", ++done, std::ssize(contests_));
    }
  }

  const Source& source_;
  const CompileOptions& chosen_;
  const Gpu& gpu_;
  const Options& options_;
  Compilation compilation_;
  std::vector<TunedKernel> kernels_;
  std::vector<Contest> contests_;
  std::set<int> broken_;  // kernels that do not compile
};

}  // namespace

const Candidate& TunedKernel::winner() const {
  return *std::ranges::min_element(candidates, {}, [](const Candidate& candidate) {
    return std::pair(!candidate.refusal.empty(), candidate.microseconds);
  });
}

std::vector<TunedKernel> tune(const Source& source, CompileOptions chosen, const Gpu& gpu,
                              const Options& options) {
  require_runs_on(chosen.target, gpu);
  chosen.tiles.tuned.clear();
  return Tuner(source, chosen, gpu, options).run();
}

std::map<std::string, Tile> winners_of(const std::vector<TunedKernel>& kernels) {
  std::map<std::string, Tile> winners;
  for (const TunedKernel& kernel : kernels) winners[kernel.key] = kernel.winner().tile;
  return winners;
}

}  // namespace tinyfuse
