// The options of the command line that the programs here take too.
#pragma once

#include <string>
#include <vector>

#include "engine/options.h"

namespace tinyfuse {

// Removes these, each with its value: --device, --dtype, --quantize, --tier, --schedule,
// --max-context, --set and --disable.
Options take_options(std::vector<std::string>& arguments);

}  // namespace tinyfuse
