// Writing files and folders whole, whatever gets in the way.
#include "support/files.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <set>

#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

struct Files : TemporaryFolder {
  Names names() const {
    Names found;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path)) {
      found.insert(entry.path().lexically_relative(path));
    }
    return found;
  }
};

// The wait status of a child that does `work`, and in which a write past 4 bytes fails.
int with_full_disk(void (*on_full)(int), const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit limit{4, 4};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, on_full);
    std::_Exit(work() ? 0 : 1);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

TEST_CASE_FIXTURE(Files, "a write that fails names its file, and leaves what was there") {
  write_file(path / "file", "old");
  write_folder(path / "plan", {{"in/part", "old"}});
  CHECK(with_full_disk(SIG_IGN, [&] {
          return contains(error_of([&] { write_file(path / "file", "too long"); }),
                          "/file: cannot write") &&
                 contains(error_of([&] {
                            write_folder(path / "plan", {{"new", "too long"}});
                          }),
                          "/plan/new: cannot write");
        }) == 0);
  CHECK(names() == Names{"file", "plan", "plan/in", "plan/in/part"});
  CHECK(read_file(path / "file") == "old");
}

TEST_CASE_FIXTURE(Files, "a signal during a write ends the program only once it has tidied up") {
  const auto interrupt = [](int) { std::raise(SIGTERM); };
  const int status = with_full_disk(interrupt, [&] {
    std::signal(SIGTERM, SIG_DFL);
    finish_writes_before_signals();
    return error_of([&] { write_folder(path / "plan", {{"part", "too long"}}); }).empty();
  });
  CHECK(WIFSIGNALED(status));
  CHECK(WTERMSIG(status) == SIGTERM);
  CHECK(names().empty());
}

TEST_CASE_FIXTURE(Files, "a link is written through, and a broken one is named") {
  write_file(path / "file", "old");
  fs::create_directory(path / "folder");
  fs::create_symlink("file", path / "to file");
  fs::create_symlink("folder", path / "to folder");
  write_file(path / "to file", "new");
  write_folder(path / "to folder", {{"part", "new"}});
  CHECK(read_file(path / "file") == "new");
  CHECK(read_file(path / "folder/part") == "new");
  fs::remove(path / "file");
  CHECK(is_present(path / "to file"));
  CHECK(
      contains(error_of([&] { read_file(path / "to file"); }), "a link to file, which is missing"));
}

}  // namespace
}  // namespace tinyfuse::testing
