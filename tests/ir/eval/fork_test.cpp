// A process forks while another of its threads multiplies matrices.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "ir/eval/evaluate_ops.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE("fork hangs neither the parent nor a thread that is in BLAS") {
  const cpu::Array square = cpu::new_array(DType::f32, {400, 400});  // enough for BLAS's threads
  std::atomic<int> products = 0;
  alarm(120);  // which ends a hang
  {
    const std::jthread worker([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++products) cpu::matmul(square, square, DType::f32);
    });
    for (int forks = 0; forks < 30; ++forks) {
      for (const int before = products; products == before;) std::this_thread::yield();
      const pid_t child = fork();
      if (child == 0) _exit(7);
      int status = 0;
      waitpid(child, &status, 0);
      CHECK(WEXITSTATUS(status) == 7);
    }
  }
  alarm(0);
}

}  // namespace
}  // namespace tinyfuse::testing
