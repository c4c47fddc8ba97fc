// Parses the command line, for the program and for the Python package.
#pragma once

#include <string>
#include <vector>

#include "cli/commands/commands.h"

namespace tinyfuse::cli {

// Gives the exit status: 0; 1 for bad input or a failure; 2 for bad usage.
int run_command_line(int argc, const char* const* argv);

// Only the options that every command shares, with --dim and --program. Throws an Error.
Arguments parse_flags(std::vector<std::string> flags);

}  // namespace tinyfuse::cli
