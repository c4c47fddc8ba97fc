// Joins a graph file and the files that it imports into one graph.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "ir/read/read_graph.h"
#include "support/error.h"
#include "support/json.h"

namespace tinyfuse::reader {

struct WholeGraph {
  Json json;  // has no "import"
  bool had_imports = false;
  Names on_disk;  // the paths of the imported files that are there
  // The file of each imported entry, by its section, such as "functions", and its name.
  std::map<std::pair<std::string, std::string>, std::string> files;

  // Empty for an entry of the graph's own.
  std::string file_of(const std::string& section, const std::string& name) const {
    const auto found = files.find({section, name});
    return found == files.end() ? "" : found->second;
  }

  // Runs `work`, and names the entry's file in any Error that it throws.
  template <class Work>
  auto in_file_of(const std::string& section, const std::string& name, Work&& work) const {
    const std::string file = file_of(section, name);
    return file.empty() ? work() : with_error_context(file, work);
  }
};

WholeGraph read_with_imports(const GraphSource& source);

}  // namespace tinyfuse::reader
