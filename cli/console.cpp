// Writes to stdout and stderr, and keeps track of unfinished lines.
#include "cli/console.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <system_error>
#include <tuple>

#include "support/error.h"

namespace tinyfuse::cli {
namespace {

std::recursive_mutex console_mutex;  // a replica may have a note, on its own thread
bool line_is_open = false;
bool bar_is_shown = false;

void erase_bar() {
  if (bar_is_shown) std::fputs("\r\033[K", stderr);
  bar_is_shown = false;
}

}  // namespace

bool print(std::string_view text) {
  const std::scoped_lock lock(console_mutex);
  if (text.empty()) return true;
  erase_bar();
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) {
    line_is_open = text.back() != '\n';
    return true;
  }
  line_is_open = false;
  if (errno == EPIPE) return false;
  fail("cannot write to stdout: {}", std::generic_category().message(errno));
}

void end_line() {
  const std::scoped_lock lock(console_mutex);
  if (line_is_open) print("\n");
}

void tell(std::string_view label, std::string_view message) {
  const std::scoped_lock lock(console_mutex);
  erase_bar();
  if (line_is_open) {
    std::fputc('\n', stdout);
    std::fflush(stdout);
    line_is_open = false;
  }
  std::fputs(fmt::format("{}: {}\n", label, message).c_str(), stderr);
}

void tell_if_interrupted(const char* literal) {
  static std::atomic<const char*> text;
  static struct sigaction earlier {};
  if (text.exchange(literal) != nullptr) return;  // the handler is in place
  sigaction(SIGINT, nullptr, &earlier);
  if (earlier.sa_handler == SIG_IGN) return;
  std::signal(SIGINT, [](int number) {
    std::ignore = write(STDERR_FILENO, text, std::strlen(text));
    sigaction(number, &earlier, nullptr);
    std::raise(number);
  });
}

void show_progress(std::string_view task, int64_t done, int64_t total) {
  const std::scoped_lock lock(console_mutex);
  using Clock = std::chrono::steady_clock;
  constexpr int64_t kWidth = 30;
  constexpr std::chrono::seconds kBetweenLines(5);
  static Clock::time_point last_line = Clock::now();
  const std::string bar = fmt::format("[{:<{}}] {:>3}%", std::string(kWidth * done / total, '#'),
                                      kWidth, 100 * done / total);
  if (isatty(STDERR_FILENO) != 0) {
    erase_bar();
    bar_is_shown = done < total;
    if (bar_is_shown) std::fputs(fmt::format("{}: {}", task, bar).c_str(), stderr);
  } else if (Clock::now() - last_line >= kBetweenLines) {
    last_line = Clock::now();
    tell(task, bar);
  }
}

}  // namespace tinyfuse::cli
