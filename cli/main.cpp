// Starts the tinyfuse program.
#include "cli/command_line.h"

int main(int argc, char** argv) { return tinyfuse::cli::run_command_line(argc, argv); }
