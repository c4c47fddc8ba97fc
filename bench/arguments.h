// What the programs here share: the command line's options, and their way of ending.
#pragma once

#include <string>
#include <vector>

#include "engine/load/options.h"

namespace tinyfuse {

// Removes these, each with its value: --device, --dtype, --quantize, --cache-dtype, --tier,
// --schedule, --max-context, --tile, --set and --disable.
Options take_options(std::vector<std::string>& arguments);

// Throws an Error unless all of the text is a decimal number of at least `least`.
int64_t whole_number(const std::string& text, int64_t least);

// The exit status of `run`, which gets the arguments. Its error goes to stderr.
int run_program(int argc, char** argv, void (*run)(std::vector<std::string>));

}  // namespace tinyfuse
