// Reads a JSON graph and lowers it to the op IR. docs/graph-format.md describes the format.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

// Everything that decides which graph is read. A plan keeps it, so that it can be rebuilt.
struct GraphSource {
  std::string name;                             // the file, for messages
  std::string text;                             // its JSON
  std::string config;                           // the text of a checkpoint's config.json, or empty
  std::map<std::string, std::string> settings;  // --set name=value, which wins over the config
  std::string path;  // of the file on disk, if it is there; else only the built-in library imports
};

// What a graph makes of whole texts, apart from its outputs.
// Its inputs are the ids, and then perhaps these.
inline constexpr const char* kMaskInput = "attention_mask";
inline constexpr const char* kTypesInput = "token_type_ids";
enum class Task { embed, classify, classify_tokens };
struct TaskResult {
  Task kind;
  NodeId result;               // [batch, width], or [batch, tokens, width] for the last kind
  bool gives_outputs = false;  // in place of the graph's own
};

struct LoadedGraph {
  Graph graph;  // every declared input is a node, used or not
  // For each weight node, the names to look for in a checkpoint, in order of preference.
  std::map<std::string, std::vector<std::string>> weight_names;
  // Shell patterns, with each prefix, of the tensors that a checkpoint may hold beyond those.
  std::optional<std::vector<std::string>> ignored_weights;
  bool has_model_type = false;  // so it describes a whole trained model
  // If the graph imports files, one text that holds it all and imports none.
  std::optional<std::string> whole_text;
  std::optional<TaskResult> task;
  std::string why_no_task;                  // if it has one that its inputs do not allow
  std::vector<std::string> imported_files;  // those on disk
};

LoadedGraph read_graph(const GraphSource& source);

// The values of a config.json's `model_type` that a graph file handles.
std::vector<std::string> model_types_of(const std::string& graph_text);

}  // namespace tinyfuse
