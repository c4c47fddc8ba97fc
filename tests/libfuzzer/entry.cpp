// The two functions through which libFuzzer calls a harness.
#include <cstdint>

#include "support/error.h"
#include "support/io/files.h"
#include "tests/libfuzzer/harness.h"

// Puts the seeds into the corpus, if the first argument names one.
// NOLINTNEXTLINE(readability-identifier-naming,readability-non-const-parameter)
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  if (*count < 2 || !std::filesystem::is_directory((*arguments)[1])) return 0;
  int number = 0;
  for (const std::string& seed : tinyfuse::harness::seeds())
    tinyfuse::write_file(fmt::format("{}/seed-{}", (*arguments)[1], number++), seed);
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    tinyfuse::harness::read({reinterpret_cast<const char*>(data), size});
  } catch (const tinyfuse::Error&) {
    return 0;
  }
  return 0;
}
