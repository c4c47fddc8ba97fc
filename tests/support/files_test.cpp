// Writing files and folders whole, whatever gets in the way.
#include "support/io/files.h"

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

TEST_CASE_FIXTURE(Files,
                  "a kill during a write leaves what was there, and the next one tidies up") {
  write_folder(path / "plan", {{"part", "old"}});
  const auto kill = [](int) { std::raise(SIGKILL); };
  const int status = with_full_disk(kill, [&] {
    return error_of([&] { write_folder(path / "plan", {{"part", "too long"}}); }).empty();
  });
  CHECK(WTERMSIG(status) == SIGKILL);
  CHECK(read_file(path / "plan/part") == "old");
  CHECK(names().size() == 4);
  write_file(path / "file", "new");
  CHECK(names() == Names{"file", "plan", "plan/part"});
}

TEST_CASE_FIXTURE(Files,
                  "what another machine is writing stays for a day, and a user's file stays") {
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(25);
  const std::string elsewhere = ".tinyfuse-" + std::string(20, '1');
  for (const std::string& name : Names{elsewhere + "-2-3", ".tinyfuse-2024-01-15"}) {
    write_file(path / name, "");
    fs::last_write_time(path / name, long_ago);
  }
  write_file(path / (elsewhere + "-999999999-4"), "");
  write_file(path / "file", "");
  CHECK(names() == Names{elsewhere + "-999999999-4", ".tinyfuse-2024-01-15", "file"});
}

TEST_CASE_FIXTURE(Files, "a folder that is read-only, or lies in one, is left as it is") {
  write_folder(path / "plan", {{"part", "old"}});
  for (const Path& locked : {path, path / "plan"}) {
    for (const Path& folder : {path, path / "plan"})
      fs::permissions(folder, static_cast<fs::perms>(folder == locked ? 0555 : 0777));
    CHECK(with_full_disk(SIG_IGN, [&] {
            constexpr uid_t kNobody = 65534;  // since root may write anywhere
            return (geteuid() != 0 || setuid(kNobody) == 0) &&
                   contains(error_of([&] {
                              write_folder(path / "plan", {{"part", "new"}});
                            }),
                            "Permission denied");
          }) == 0);
    fs::permissions(locked, fs::perms::all);
    CHECK(names() == Names{"plan", "plan/part"});
    CHECK(read_file(path / "plan/part") == "old");
  }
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
