// Words between blocks, bulk copies and the arithmetic of 8-bit weights, against plain C++.
#include <algorithm>
#include <numeric>

#include "tests/instructions/rig.h"

using namespace tinyfuse;
using namespace tinyfuse::testing;

TEST_CASE("a published word reaches every block, and with fences so do earlier writes") {
  Rig rig("grid.cu");
  const auto totals = rig.allocate(12);
  rig.launch("gather_words", {3, 32}, rig.upload(std::vector<uint64_t>(12)), rig.allocate(12),
             totals);
  CHECK(rig.download<uint32_t>(totals, 3) == std::vector<uint32_t>(3, 300 + 3 * 6));
}

TEST_CASE("the host's memory is read back, with the thread's own stores") {
  Rig rig("grid.cu");
  const SharedWords words(rig.stream().device(), 3);
  words.store(0, 40);
  rig.launch("add_to_host", {1, 32}, words.address());
  rig.stream().synchronize();
  CHECK(words.load(2) == 42);
}

TEST_CASE("bytes reach shared memory, in bulk or by packets, and a barrier tells of it") {
  std::vector<uint32_t> values(32);
  std::iota(values.begin(), values.end(), 1);
  std::vector<uint32_t> swapped = values;
  std::rotate(swapped.begin(), swapped.begin() + 16, swapped.end());
  Rig rig("grid.cu");
  for (const char* kernel : {"copy_bytes", "copy_packets"}) {
    const auto out = rig.allocate(128);
    rig.launch(kernel, {1, 32, 256}, rig.upload(values), out);
    CHECK(rig.download<uint32_t>(out, 32) == swapped);
  }
}

TEST_CASE("pairs are subtracted and multiplied, and bytes and bits are picked") {
  Rig rig("grid.cu");
  const auto out = rig.allocate(32);
  rig.launch("move_bits", {1, 1, 16}, rig.upload(std::vector<uint32_t>{4, 0x33221100, 0x77665544}),
             out);
  CHECK(rig.download<uint32_t>(out, 8) == std::vector<uint32_t>{0xc2003c00, 0xc0403f80, 0x77114400,
                                                                93, 43, 0xc6000400, 0xc0c03a00,
                                                                0x33221100});
}
