// Parses the command line, for the program and for the Python package.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/commands/commands.h"

namespace tinyfuse::cli {

// A command that the Python package runs: chat or serve.
struct PythonCommand {
  std::string name;
  std::string model;
  Options options;
  std::map<std::string, std::vector<std::string>> given;  // each option's checked words
};

// Gives the exit status: 0; 1 for bad input or a failure; 2 for bad usage. It only parses a command
// of Python's, and refuses one unless there is a place for it.
int run_command_line(int argc, const char* const* argv, PythonCommand* for_python = nullptr);

// Only the options that every command shares, with --dim and --program. Throws an Error.
Arguments parse_flags(std::vector<std::string> flags);

}  // namespace tinyfuse::cli
