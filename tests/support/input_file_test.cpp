// An InputFile gives the bytes that the file had when it was opened, or an error.
#include "support/io/input_file.h"

#include <fstream>

#include "support/hash.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

TEST_CASE("a file that is removed, replaced or linked to reads as it was") {
  const TemporaryFolder folder;
  const Path path = folder.path / "f";
  write_file(path, "before");
  const InputFile file(path);
  SUBCASE("removed") { fs::remove(path); }
  SUBCASE("replaced") { write_file(path, "after!"); }
  SUBCASE("linked to") { fs::create_hard_link(path, folder.path / "link"); }
  CHECK(file.read(1, 5) == "efore");
}

TEST_CASE("a file that is overwritten or truncated is an error that names it") {
  const TemporaryFolder folder;
  const Path path = folder.path / "f";
  write_file(path, "before");
  const fs::file_time_type long_ago = fs::last_write_time(path) - std::chrono::hours(1);
  fs::last_write_time(path, long_ago);
  const int64_t changed = status_of_file(path).value().changed;
  const InputFile file(path);
  SUBCASE("truncated") { fs::resize_file(path, 0); }
  SUBCASE("overwritten") { std::ofstream(path) << "after!"; }
  SUBCASE("overwritten with its time kept") {
    std::ofstream(path) << "after!";
    do {  // until the file system's clock has ticked
      fs::last_write_time(path, long_ago);
    } while (status_of_file(path).value().changed == changed);
  }
  CHECK(contains(error_of([&] { file.read(0, 6); }), "/f: the file has changed"));
}

TEST_CASE("part of a file hashes as its bytes do, over several blocks") {
  const TemporaryFolder folder;
  std::string bytes;
  while (bytes.size() < 2'500'000) bytes += std::to_string(bytes.size());
  write_file(folder.path / "f", bytes);
  const InputFile file(folder.path / "f");
  CHECK(hash_hex(file, 3, bytes.size() - 5) == hash_hex(bytes.substr(3, bytes.size() - 5)));
  CHECK(hash_hex(file, 0, 0) == hash_hex(""));
}

}  // namespace
}  // namespace tinyfuse::testing
