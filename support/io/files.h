// Reads files, and writes them so that a failure leaves nothing half-written.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace tinyfuse {

using Path = std::filesystem::path;

// Throws an Error, "PATH: cannot ACTION: what errno says".
[[noreturn]] void fail_on(const Path& path, std::string_view action);

// A link counts even if its target is gone, so that a broken file is not taken for an absent one.
bool is_present(const Path& path);

std::string read_file(const Path& path);

// Writes beside `path`, then renames, so readers see the old file or the whole new one. A link
// is written through.
void write_file(const Path& path, std::string_view bytes);

// Writes the files, by relative path, to a new folder beside `path`, then puts that in the place of
// whatever was there.
void write_folder(const Path& path, const std::map<std::string, std::string>& files);

// Makes SIGINT, SIGTERM and SIGHUP wait for the two functions above, which then leave nothing
// behind. For a program's main function: a library leaves its host's signals alone.
void finish_writes_before_signals();

// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace tinyfuse
