// Settles a graph's config values from its defaults, a checkpoint's config.json and --set.
#pragma once

#include <map>
#include <string>

#include "ir/read/read_expression.h"
#include "ir/read/read_imports.h"

namespace tinyfuse::reader {

using Values = std::map<std::string, Value>;

// The values of the graph's "config" and "let". Throws an Error if they break its "require".
Values read_config(const WholeGraph& graph, const GraphSource& source);

// Throws an Error with the nearest name if `name` is not there.
const Value& look_up(const Values& values, const std::string& name);

}  // namespace tinyfuse::reader
