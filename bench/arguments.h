// The options of the command line that the programs here take too.
#pragma once

#include <string>
#include <vector>

#include "engine/options.h"

namespace tinyfuse {

// Removes --device, --dtype, --tier, --max-context, --set and --disable, each with its value.
Options take_options(std::vector<std::string>& arguments);

}  // namespace tinyfuse
