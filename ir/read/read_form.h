// Checks what a graph file must satisfy whatever its config: the keys, the ops and the lengths. So
// a misspelling is refused even in a function that is not called, or a case that is not chosen.
#pragma once

#include <map>
#include <string>

#include "ir/read/read_imports.h"
#include "support/json.h"

namespace tinyfuse::reader {

// docs/graph.schema.json has the same keys, and a test holds it to them.
const std::map<std::string, Names>& keys_by_part();  // "file", "input", "function" and so on
const std::map<std::string, Names>& keys_by_op();    // of a node

void check_form(const WholeGraph& graph);
void check_imported_form(const Json& file);  // its functions are checked with the whole graph

}  // namespace tinyfuse::reader
