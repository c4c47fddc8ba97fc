// Prints results to stdout, and notes and progress to stderr, never on the same line.
#pragma once

#include <cstdint>
#include <string_view>

namespace tinyfuse::cli {

// False if the reader has gone, as `head` does, which is no failure.
bool print(std::string_view text);
void end_line();  // if one is open on stdout

// Writes "label: message" to stderr.
void tell(std::string_view label, std::string_view message);

// Makes the next Ctrl-C write this to stderr first.
void tell_if_interrupted(const char* literal);

// A bar that is redrawn on a terminal, and anywhere else gets a line every few seconds.
void show_progress(std::string_view task, int64_t done, int64_t total);

}  // namespace tinyfuse::cli
