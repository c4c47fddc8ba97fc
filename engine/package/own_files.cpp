// Lists a model's files on disk. A checkpoint's folder may hold others too, such as outputs.
#include "engine/package/own_files.h"

#include "engine/load/adapter.h"
#include "engine/load/manifest.h"
#include "engine/load/open_checkpoint.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// The other files that the weights at `path` are read from.
std::set<std::string> weight_files(const Path& path) {
  const bool is_folder = std::filesystem::is_directory(path);
  const Path index = is_folder ? path / kShardIndexFile : path;
  if (!is_shard_index(index)) return {};
  std::set<std::string> names = {kWeightsFile, index.filename()};
  try {
    for (const auto& entry : read_shard_index(index)) names.insert(entry.second);
  } catch (const Error&) {
    // A checkpoint needs no index, and a bad one is for the reader of the weights to report.
  }
  return names;
}

std::vector<Path> files_at(const Location& location) {
  if (location.repo) return {};
  std::set<std::string> names = weight_files(location.path);
  names.insert({"graph.json", "config.json", "generation_config.json", "tokenizer.json",
                kAdapterConfig, kAdapterWeights, "modules.json", "1_Pooling/config.json",
                "sentence_bert_config.json", "config_sentence_transformers.json"});
  names.insert(Tokenizer::kOlderFiles.begin(), Tokenizer::kOlderFiles.end());
  names.insert(kChatFiles.begin(), kChatFiles.end());
  std::vector<Path> files = {location.path};
  for (const std::string& name : names) {
    if (const std::optional<Path> file = find_file(location, name)) files.push_back(*file);
  }
  return files;
}

}  // namespace

void refuse_to_replace(const Path& input, const Path& output, std::string_view what) {
  if (std::error_code absent; std::filesystem::equivalent(input, output, absent))
    fail("{}: that is {}. Name another for the output.", output.string(), what);
}

void refuse_to_replace(const Source& source, const Path& output) {
  if (!is_present(output)) return;
  refuse_to_replace(source.name, output, "the model itself");
  for (const std::string& file : source.loaded.imported_files)
    refuse_to_replace(file, output, "a file that the graph imports");
  std::vector<Location> locations = source.origins.checkpoints;
  for (const std::optional<Location>& named :
       {source.origins.weights, source.origins.tokenizer, source.origins.adapter}) {
    if (named) locations.push_back(*named);
  }
  if (source.origins.weights && !source.origins.weights->repo)
    locations.push_back({local_weights(source)});  // the config may name a file of its own
  for (const Location& location : locations) {
    for (const Path& file : files_at(location))
      refuse_to_replace(file, output, "a file of the model");
  }
  if (!source.plan) return;
  for (const std::string& entry : entries_of_plan(source.plan->folder))
    refuse_to_replace(source.plan->folder / entry, output, "a file of the plan");
}

}  // namespace tinyfuse
