// Copies, layouts and tensor-core products, against plain C++.
#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "tests/instructions/rig.h"

using namespace tinyfuse;
using namespace tinyfuse::testing;

namespace {

std::vector<uint16_t> numbered(size_t count) {
  std::vector<uint16_t> values(count);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

// Of small integers, so that products are exact in any order.
struct Matrix {
  Matrix(size_t rows, size_t columns, unsigned seed) : rows(rows), columns(columns) {
    std::minstd_rand random(seed);
    for (size_t i = 0; i < rows * columns; ++i)
      values.push_back(static_cast<float>(random() % 17) - 8);
  }

  float at(size_t row, size_t column) const { return values[row * columns + column]; }

  cuda::Address upload(Rig& rig, const std::string& kernel) const {
    if (contains(kernel, "f8")) {
      std::vector<uint8_t> bytes(values.size());
      std::ranges::transform(values, bytes.begin(), fp8_bits);
      return rig.upload(bytes);
    }
    const auto narrow = contains(kernel, "bf16") ? bf16_bits : f16_bits;
    std::vector<uint16_t> bits(values.size());
    std::transform(values.begin(), values.end(), bits.begin(), narrow);
    return rig.upload(bits);
  }

  cuda::TensorMap map(Rig& rig, const std::string& kernel, uint32_t box_rows) const {
    const size_t halves = contains(kernel, "f8") ? columns / 2 : columns;
    return rig.tensor_map(upload(rig, kernel), {halves, rows, 1}, {2 * halves, 2 * halves * rows},
                          {64, box_rows, 1});
  }

  size_t rows;
  size_t columns;
  std::vector<float> values;
};

std::vector<float> product(const Matrix& a, const Matrix& b, bool transpose_b, float start) {
  const size_t columns = transpose_b ? b.rows : b.columns;
  std::vector<float> sums(a.rows * columns, start);
  for (size_t i = 0; i < sums.size(); ++i) {
    for (size_t k = 0; k < a.columns; ++k) {
      sums[i] += a.at(i / columns, k) * (transpose_b ? b.at(i % columns, k) : b.at(k, i % columns));
    }
  }
  return sums;
}

// Fetches a box of 1,024 values, and compares it with the swizzled box of the numbered tensor.
void check_box(const std::vector<uint64_t>& extents, const std::vector<uint64_t>& byte_strides,
               const std::vector<uint32_t>& box, const std::array<int, 4>& corner) {
  std::vector<uint16_t> expected(1024);
  for (size_t i = 0; i < expected.size(); ++i) {
    bool inside = true;
    uint64_t offset = 0;
    for (size_t axis = 0, rest = i; axis < box.size(); rest /= box[axis++]) {
      const uint64_t position = corner[axis] + rest % box[axis];
      inside = inside && position < extents[axis];
      offset += position * (axis == 0 ? 2 : byte_strides[axis - 1]);
    }
    expected[i ^ i / 64 % 8 * 8] = inside ? offset / 2 + 1 : 0;
  }
  Rig rig("hopper.cu");
  const auto map = rig.tensor_map(rig.upload(numbered(40000)), extents, byte_strides, box);
  for (const uint32_t blocks : {1, 2}) {
    const auto out = rig.allocate(size_t{2048} * blocks);
    rig.launch(blocks == 1 ? "fetch" : "fetch_for_pair", {blocks, 128, 4096}, map, out,
               static_cast<int>(box.size()), corner[0], corner[1], corner[2], corner[3]);
    for (size_t block = 0; block < blocks; ++block)
      CHECK(rig.download<uint16_t>(out + 2048 * block, 1024) == expected);
  }
}

}  // namespace

TEST_CASE("cp.async lands a group at a time, and fills with zeros") {
  std::vector<uint16_t> values = numbered(512);
  Rig rig("warps.cu");
  const auto out = rig.allocate(1024);
  rig.launch("copy_groups", {1, 32, 1024}, rig.upload(values), out);
  for (size_t i = 256; i < 512; ++i) values[i] *= i / 8 % 2 == 0;
  CHECK(rig.download<uint16_t>(out, 512) == values);
}

TEST_CASE("ldmatrix gives each lane two neighbours of each matrix") {
  const std::vector<uint16_t> values = numbered(256);
  std::vector<uint16_t> flipped(256);
  for (size_t i = 0; i < 256; ++i) flipped[i] = values[i / 64 * 64 + i % 8 * 8 + i / 8 % 8];
  Rig rig("warps.cu");
  const auto plain = rig.allocate(512);
  const auto transposed = rig.allocate(512);
  rig.launch("move_matrices", {1, 32, 1024}, rig.upload(values), plain, transposed);
  CHECK(rig.download<uint16_t>(plain, 256) == values);
  CHECK(rig.download<uint16_t>(transposed, 256) == flipped);
}

TEST_CASE("mma") {
  Rig rig("warps.cu");
  for (const std::string kernel : {"mma_f16", "mma_bf16", "mma_f8"}) {
    if (kernel == "mma_f8" && require_gpu().capability < 89) continue;
    const Matrix a(16, kernel == "mma_f8" ? 32 : 16, 1);
    const Matrix b(8, a.columns, 2);
    const auto out = rig.allocate(512);
    rig.launch(kernel, {}, a.upload(rig, kernel), b.upload(rig, kernel), out);
    CHECK_MESSAGE(rig.download<float>(out, 128) == product(a, b, true, 1), kernel);
  }
}

TEST_CASE("TMA swizzles a box, and reads zeros out of bounds, for one block or a pair") {
  SUBCASE("inside") { check_box({200, 40, 2}, {400, 16000}, {64, 16, 1}, {72, 3, 1}); }
  SUBCASE("over the far edges") { check_box({99, 13, 2}, {208, 4160}, {64, 8, 2}, {64, 8, 1}); }
  SUBCASE("before the near edges") { check_box({99, 13, 2}, {208, 4160}, {64, 16, 1}, {-8, -2}); }
  SUBCASE("wholly outside") { check_box({64, 4, 1}, {128, 512}, {64, 16, 1}, {0, 16}); }
  SUBCASE("larger than the tensor") { check_box({24, 1, 1}, {48, 48}, {64, 16, 1}, {}); }
  SUBCASE("a pair of every run of rows") {
    check_box({64, 8, 9}, {128, 1024}, {64, 2, 8}, {0, 6, 3});
  }
  SUBCASE("one of the heads that share rows") {
    check_box({40, 3, 20, 2}, {80, 240, 4800}, {64, 1, 16, 1}, {0, 2, 8, 1});
  }
}

TEST_CASE("wgmma in a pipeline with a producer and two consumers") {
  const std::map<std::string, uint32_t> kernels = {
      {"wgmma_f16_64", 64}, {"wgmma_bf16_128", 128}, {"wgmma_f16_192", 192}, {"wgmma_f8_96", 96}};
  Rig rig("hopper.cu");
  for (const auto& entry : kernels) {
    const std::string& kernel = entry.first;
    const uint32_t columns = entry.second;
    const Matrix a(320, contains(kernel, "f8") ? 336 : 168, 3);
    const Matrix b(columns, a.columns, 4);
    const auto out = rig.allocate(4 * a.rows * columns);
    rig.launch(kernel, {1, 384, 256 * (64 + columns) + 32}, a.map(rig, kernel, 64),
               b.map(rig, kernel, columns), out, 5, 3);
    CHECK_MESSAGE(rig.download<float>(out, a.rows * columns) == product(a, b, true, 0), kernel);
  }
}

TEST_CASE("FP8 rounds to the nearest, ties to even, and saturates") {
  std::vector<float> x;
  std::vector<uint32_t> expected;
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    x.push_back(std::isnan(from_bf16_bits(bits)) ? NAN : from_bf16_bits(bits));
    expected.push_back(fp8_bits(x.back()) | 0x3800);
  }
  Rig rig("hopper.cu");
  const auto out = rig.allocate(4 * x.size());
  rig.launch("narrow_to_f8", {256, 256}, rig.upload(x), out);
  CHECK(rig.download<uint32_t>(out, x.size()) == expected);
}

TEST_CASE("wgmma from registers") {
  const Matrix a(64, 64, 5);
  const Matrix b(64, 64, 6);
  Rig rig("hopper.cu");
  for (const std::string kernel : {"registers_f16", "registers_bf16"}) {
    const auto out = rig.allocate(16384);
    rig.launch(kernel, {1, 128, 8200}, a.upload(rig, kernel), b.map(rig, kernel, 64), out);
    CHECK_MESSAGE(rig.download<float>(out, 4096) == product(a, b, false, 1), kernel);
  }
}

TEST_CASE("wgmma of transposed operands") {
  const Matrix stored(64, 64, 7);
  const Matrix b(64, 128, 8);
  Matrix a = stored;
  for (size_t i = 0; i < a.values.size(); ++i) a.values[i] = stored.at(i % 64, i / 64);
  Rig rig("hopper.cu");
  const std::string kernel = "transposed_f16";
  const auto out = rig.allocate(32768);
  rig.launch(kernel, {1, 128, 24584}, stored.map(rig, kernel, 64), b.map(rig, kernel, 64), out);
  CHECK(rig.download<float>(out, 8192) == product(a, b, false, 0));
}
