// Conversions, fast functions and cooperation between threads, against plain C++.
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "runtime/cuda/nvrtc.h"
#include "tests/instructions/rig.h"

using namespace tinyfuse;
using namespace tinyfuse::testing;

TEST_CASE("the kernels compile for sm_90a" * doctest::test_suite("nvrtc") * doctest::skip()) {
  if (const std::string error = error_of(nvrtc); error != "no error") skip_program(error);
  for (const EmbeddedFile& file : kernel_files()) {
    CHECK(compile_to_cubin(code_of(file.name), Target()).bytes.starts_with("\177ELF"));
  }
}

TEST_CASE("narrowing rounds to the nearest, ties to even") {
  std::vector<float> x;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {0x0, 0x1000, 0x1001, 0x3000, 0x8000, 0xefff, 0xf000}) {
      const float value = std::bit_cast<float>(high << 16 | low);
      if (high % 3 != 1 && !std::isnan(value)) x.push_back(value);
    }
  }
  std::vector<uint32_t> expected;
  for (const float value : x) {
    const uint32_t half = f16_bits(value);
    const uint32_t brain = bf16_bits(value);
    expected.insert(expected.end(), {half, brain, half | 0x3c00 << 16, 0x3f80 | brain << 16});
  }
  x.push_back(NAN);
  expected.insert(expected.end(), {0x7fff, 0x7fff, 0x3c007fff, 0x7fff3f80});
  Rig rig("threads.cu");
  const auto out = rig.allocate(16 * x.size());
  const int count = static_cast<int>(x.size());
  rig.launch("narrow", {count / 256u + 1, 256}, rig.upload(x), out, count);
  CHECK(rig.download<uint32_t>(out, expected.size()) == expected);
}

TEST_CASE("widening is exact for every value") {
  Rig rig("threads.cu");
  const auto from_f16 = rig.allocate(4 << 16);
  const auto from_bf16 = rig.allocate(4 << 16);
  rig.launch("widen_all", {64, 1024}, from_f16, from_bf16);
  const auto halves = rig.download<float>(from_f16, 1 << 16);
  const auto brains = rig.download<float>(from_bf16, 1 << 16);
  const auto same = [](float a, float b) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  };
  int wrong = 0;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    wrong += !same(halves[bits], from_f16_bits(bits)) || !same(brains[bits], from_bf16_bits(bits));
  }
  CHECK(wrong == 0);
}

TEST_CASE("conversion to integers truncates and saturates") {
  using Narrow = std::numeric_limits<int32_t>;
  using Wide = std::numeric_limits<int64_t>;
  Rig rig("threads.cu");
  const auto narrow = rig.allocate(24);
  const auto wide = rig.allocate(48);
  const auto x = rig.upload<float>({2.9f, -2.9f, 0x1p31f, 0x1p63f, -INFINITY, NAN});
  rig.launch("to_integers", {1, 6}, x, narrow, wide);
  CHECK(rig.download<int32_t>(narrow, 6) ==
        std::vector<int32_t>{2, -2, Narrow::max(), Narrow::max(), Narrow::min(), 0});
  CHECK(rig.download<int64_t>(wide, 6) ==
        std::vector<int64_t>{2, -2, int64_t{1} << 31, Wide::max(), Wide::min(), Wide::min()});
}

TEST_CASE("the fast functions are as close as they promise") {
  const std::vector<float> x = {-130, -20.5f, -1, -0.01f, 0, 0.3f, 2.7f, 100};
  Rig rig("threads.cu");
  const auto out = rig.allocate(16 * x.size());
  rig.launch("fast_functions", {1, 8}, rig.upload(x), out);
  const auto y = rig.download<float>(out, 4 * x.size());
  const auto close = [](float a, float b, float bound) {
    return std::abs(a - b) <= bound * std::abs(b);
  };
  for (size_t i = 0; i < x.size(); ++i) {
    CAPTURE(x[i]);
    CHECK(close(y[4 * i], x[i] < -126 ? 0 : std::exp2(x[i]), 1e-6f));
    CHECK(close(y[4 * i + 1], std::tanh(x[i]), 1e-3f));
    CHECK(close(y[4 * i + 2], x[i] / 3, 1e-6f));
    CHECK(close(y[4 * i + 3], 1 / std::sqrt(std::abs(x[i]) + 1), 1e-6f));
  }
}

TEST_CASE("a maximum keeps a NaN from either side") {
  Rig rig("threads.cu");
  const auto out = rig.allocate(16);
  rig.launch("maxima", {1, 4}, rig.upload<float>({-INFINITY, 2, -3, NAN, 5}), out);
  const auto y = rig.download<float>(out, 4);
  CHECK((y[0] == 2 && y[1] == 2 && std::isnan(y[2]) && std::isnan(y[3])));
}

TEST_CASE("barriers, shuffles and votes, after a warp has exited") {
  std::vector<int64_t> expected;
  for (int64_t t = 0; t < 64; ++t) {
    expected.insert(expected.end(), {3 * (63 - t), t / 32 * 32 + (t + 5) % 32, (t ^ 9) << 40,
                                     2 * (t ^ 16), t >= 32, 1, 0, -(t ^ 1)});
  }
  Rig rig("threads.cu");
  const auto out = rig.allocate(8 * expected.size());
  rig.launch("exchange", {1, 96, 256}, out);
  CHECK(rig.download<int64_t>(out, expected.size()) == expected);
}

TEST_CASE("atomics in shared and global memory") {
  Rig rig("threads.cu");
  const auto total = rig.upload<uint64_t>({0});
  const auto highest = rig.upload<int>({-1000});
  rig.launch("count_atomically", {7, 100, 4}, total, highest);
  CHECK(rig.download<uint64_t>(total, 1)[0] == (uint64_t{7} * 4950) << 32);
  CHECK(rig.download<int>(highest, 1)[0] == -94);
}

TEST_CASE("the last block to take a ticket sees the work of all") {
  Rig rig("threads.cu");
  const auto total = rig.allocate(4);
  rig.launch("merge_last", {200}, rig.allocate(800), rig.upload<int>({0}), total);
  CHECK(rig.download<float>(total, 1)[0] == 19900);
}

TEST_CASE("resident blocks can wait on one another") {
  Rig rig("threads.cu");
  const auto totals = rig.allocate(24);
  rig.launch("wait_for_all", {6, 1024}, rig.upload(std::vector<float>(6)), totals);
  CHECK(rig.download<float>(totals, 6) == std::vector<float>(6, 21));
}

TEST_CASE("a graph replays a chain of dependent launches") {
  std::vector<uint32_t> values(1024);
  std::iota(values.begin(), values.end(), 0);
  Rig rig("threads.cu");
  const auto weights = rig.upload(values);
  const auto even = rig.upload(values);
  const auto odd = rig.allocate(4096);
  const auto add_twice = [&] {
    rig.launch("add_weights", {4, 64}, weights, even, odd);
    rig.launch("add_weights", {4, 64, 0, true}, weights, odd, even);
  };
  add_twice();
  const CudaGraph graph = rig.stream().capture(add_twice);
  rig.stream().replay(graph);
  rig.stream().replay(graph);
  for (uint32_t& value : values) value *= 7;
  CHECK(rig.download<uint32_t>(even, values.size()) == values);
}
