// Resolves a model's origins. A checkpoint named by --weights brings its config and tokenizer too.
#include "engine/load/origins.h"

#include <algorithm>

#include "engine/load/adapter.h"
#include "runtime/weights/checkpoint.h"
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

// An adapter that added tokens brings its tokenizer.
void set_adapter(Origins& origins, const Location& adapter) {
  if (origins.random_weights || !origins.weights) {
    fail("{}: an adapter is merged into a checkpoint. Give that as [[weights]].", adapter.name());
  }
  // A plan may point to the tokenizer of the adapter that this one replaces.
  if (origins.adapter && !origins.checkpoints.empty() &&
      is_same_place(origins.checkpoints.back(), *origins.adapter))
    origins.checkpoints.back() = *origins.weights;
  origins.adapter = adapter;
  if (!origins.tokenizer &&
      with_error_context(adapter.how_name_was_taken(), [&] { return has_tokenizer(adapter); }))
    origins.tokenizer = adapter;
}

// If the hub cannot say, opening the weights will ask again.
bool is_adapter(const Location& location) {
  try {
    return !location.is_file() && find_file(location, kAdapterConfig);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

bool is_graph_file(const Location& location) {
  return location.is_file() && !is_weights_file(location.path);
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
  if (!options.revision.empty()) {
    apply_revision(
        {options.weights.empty() ? std::nullopt : origins.weights, model, origins.tokenizer},
        options.revision);
  }
  if (origins.random_weights) origins.adapter.reset();
  if (!options.adapter.empty()) {
    set_adapter(origins, find_location(options.adapter));
  } else if (origins.bundle_has_adapter && origins.weights) {
    fail("the bundle's weights have an adapter merged in. With [[weights]], give [[adapter]] too.");
  } else if (origins.adapter && !options.weights.empty()) {
    set_adapter(origins, Location(*origins.adapter));  // its tokenizer still wins over theirs
  }
}

Location follow_adapter(Origins& origins, const Location& model, const Options& options) {
  if (origins.random_weights && find_file(model, "config.json")) return model;
  if (!is_adapter(model)) return model;
  if (origins.adapter && !is_same_place(*origins.adapter, model))
    fail("{}: it holds an adapter, and only one can be merged. Leave [[adapter]] out.",
         model.name());
  // As in transformers, a folder that also holds a whole model is its own base.
  const bool is_whole =
      !model.repo && (find_file(model, kWeightsFile) || find_file(model, kShardIndexFile));
  const bool names_weights = !options.weights.empty() && origins.weights;
  Location base = names_weights ? *origins.weights : is_whole ? model : find_base_model(model);
  origins.weights = base;
  origins.checkpoints = {base};
  set_adapter(origins, model);
  return base;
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
