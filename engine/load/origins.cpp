// Resolves a model's origins. A checkpoint named by --weights brings its config and tokenizer too.
#include "engine/load/origins.h"

#include <algorithm>

#include "support/error.h"

namespace tinyfuse {
namespace {

// The revision is that of the first hub name among `named`, wherever that name is given.
void apply_revision(const std::vector<std::optional<Location>>& named,
                    const std::string& revision) {
  std::string name;
  for (const std::optional<Location>& location : named) {
    if (!location || !location->repo) continue;
    if (name.empty()) name = location->name();
    if (location->name() == name) location->repo->set_revision(revision);
  }
  if (name.empty()) {
    fail(
        "[[revision]] chooses a version on the hub, but none of the model, [[weights]] and "
        "[[tokenizer]] is a hub name. Leave it out.");
  }
}

}  // namespace

bool is_graph_file(const Location& location) {
  return !location.repo && !std::filesystem::is_directory(location.path) &&
         !is_weights_file(location.path);
}

void apply_options(Origins& origins, const Options& options, const std::optional<Location>& model) {
  if (!options.weights.empty()) origins.bundle.reset();
  if (options.weights == "random") {
    origins.weights.reset();
    origins.random_weights = true;
  } else if (!options.weights.empty()) {
    origins.weights = find_location(options.weights);
    origins.random_weights = false;
    origins.checkpoints.insert(origins.checkpoints.begin(), *origins.weights);
  }
  if (!options.tokenizer.empty()) origins.tokenizer = find_location(options.tokenizer);
  if (options.revision.empty()) return;
  apply_revision(
      {options.weights.empty() ? std::nullopt : origins.weights, model, origins.tokenizer},
      options.revision);
}

Origins origins_of(const Location& model, const Options& options) {
  Origins origins;
  if (!is_graph_file(model)) {
    origins.weights = model;
    origins.checkpoints = {model};
  }
  apply_options(origins, options, model);
  return origins;
}

std::optional<Location> find_tokenizer(const Origins& origins) {
  if (origins.tokenizer) return origins.tokenizer;
  const auto found =
      std::find_if(origins.checkpoints.begin(), origins.checkpoints.end(), has_tokenizer);
  return found == origins.checkpoints.end() ? std::nullopt : std::optional(*found);
}

Tokenizer load_tokenizer(const Origins& origins) {
  if (const std::optional<Location> location = find_tokenizer(origins))
    return read_tokenizer(*location);
  for (const Location& location : origins.checkpoints) {
    if (location.repo && location.repo->update_for(Tokenizer::kVocabularyFiles))
      return read_tokenizer(location);
    if (location.repo && location.repo->is_offline())
      location.repo->fetch("tokenizer.json");  // fails, and says why
    if (!location.repo && !is_present(location.path)) {
      fail("the tokenizer is no longer at {}. Say where the checkpoint is with [[weights]].",
           location.name());
    }
  }
  const std::string place =
      origins.checkpoints.empty() ? "the model" : origins.checkpoints[0].name();
  fail(
      "found no tokenizer (tokenizer.json, vocab.txt, or vocab.json and merges.txt) for {}. Give "
      "one with [[tokenizer]], or a checkpoint that has one with [[weights]].",
      place);
}

}  // namespace tinyfuse
