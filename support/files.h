// Reading files, and writing them so that a failure leaves nothing half-written.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace tinyfuse {

using Path = std::filesystem::path;

std::string read_file(const Path& path);

// Writes beside `path`, then renames, so readers see the old file or the whole new one.
void write_file(const Path& path, std::string_view bytes);

// Has `fill` write a new folder beside `path`, then puts it in the place of whatever was there.
void write_folder(const Path& path, const std::function<void(const Path&)>& fill);

// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {data_, size_}; }

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace tinyfuse
