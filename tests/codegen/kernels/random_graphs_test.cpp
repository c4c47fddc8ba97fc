// Random graphs through their generated kernels.
#include "tests/codegen/kernels/running.h"
#include "tests/fuzz/random_graph.h"

namespace tinyfuse::testing {
namespace {

// Every other seed runs on the card's best tier, and the rest take turns on those below it.
Target target_for(uint64_t seed, const Target& best) {
  if (seed % 2 == 0 || best.tier == Tier::plain) return best;
  return {best.capability, seed % 4 == 1 ? Tier::mma : Tier::plain};
}

// Gives the ops, the features and the templates that they reached.
std::set<std::string> check_seeds(const Gpu& gpu, const std::vector<uint64_t>& seeds,
                                  fuzz::RandomCase (*make)(uint64_t)) {
  const Target best = targets_of(gpu).front();
  std::set<std::string> reached;
  const auto check = [&](const fuzz::RandomCase& test, const fuzz::Oracle& oracle) {
    reached.insert(test.covers.begin(), test.covers.end());
    CompileOptions options{.target = target_for(test.seed, best)};
    if (test.seed % 16 == 6) options.disabled = {"fuse"};
    if (test.seed % 16 == 10) options.disabled = {"recompute", "vectorise", "bands"};
    const Tensors outputs =
        load_on(gpu, oracle.graph, options, fuzz::leaves_of(test), &reached).run(test.inputs);
    return fuzz::find_mismatch(test, outputs, oracle.outputs);
  };
  for (const uint64_t seed : seeds) {
    const std::string report = fuzz::check_seed(seed, check, make);
    CHECK_MESSAGE(report.empty(), report);
  }
  return reached;
}

TEST_CASE("generated kernels keep the meaning of large and lopsided graphs") {
  check_seeds(require_gpu(), fuzz::seeds_to_run(6), fuzz::large_case);
}

TEST_CASE("generated kernels keep the meaning of random graphs") {
  const Gpu gpu = require_gpu();
  const Target best = targets_of(gpu).front();
  const std::vector<uint64_t> seeds = fuzz::seeds_to_run(200);
  const std::set<std::string> reached = check_seeds(gpu, seeds, fuzz::random_case);
  if (seeds.size() < 200 || best.tier != Tier::wgmma) return;
  CHECK(fuzz::missing_from(reached) == "");
  for (const std::string name :
       {"map_elements", "reduce_rows", "scan_lines", "matmul_plain", "matmul_wgmma",
        "matmul_few_rows", "matmul_mma", "attention_mma", "attention_plain",
        "attention_few_queries", "attention_wgmma", "plain", "mma", "wgmma"}) {
    CHECK_MESSAGE(reached.contains(name), name, " was never reached");
  }
}

}  // namespace
}  // namespace tinyfuse::testing
