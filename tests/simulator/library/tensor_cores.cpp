// The tensor cores: ldmatrix and mma for a warp, and wgmma for a warpgroup. A wgmma
// poisons its sums at issue, and delivers them only when it is waited for.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "device_memory.h"
#include "machine.h"
#include "tensor_map.h"

using namespace simulator;

namespace {

// Has one thread do `work` for `count` threads, given the first. None of them may have exited.
template <class Work>
void together(Gate& gate, u32 count, Place place, void* operands, Work&& work) {
  meet(gate, place, operands, [&] {
    if (gate.expected != count)
      fault("{} needs {} threads, not {}", place.call, count, gate.expected);
    work(self->index / count * count);
  });
}

Warpgroup& own_warpgroup() { return self->block->warpgroups[self->index / 128]; }

// The value of each pattern of 16 bits. Those of f8 have two, of which this gives one.
const float* values_of(Element element, int which) {
  static const std::vector<float> table = [] {
    const auto from_f8 = [](u32 bits) {
      const auto wider = static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7f) << 7);
      return (bits & 0x7f) == 0x7f ? NAN : widen(f16{wider}) * 256;
    };
    std::vector<float> values(4 << 16);
    for (u32 i = 0; i < 1 << 16; ++i) {
      values[i] = widen(f16{static_cast<uint16_t>(i)});
      values[i + (1 << 16)] = widen(bf16{static_cast<uint16_t>(i)});
      values[i + (2 << 16)] = from_f8(i);
      values[i + (3 << 16)] = from_f8(i >> 8);
    }
    return values;
  }();
  return &table[(static_cast<int>(element) + which) << 16];
}

// Where a thread's pair of values number `pair` lies in a row-major matrix, as an `a` operand or as
// sums. Each warp has 16 rows; pairs alternate between their halves, and move 8 columns on.
int place_of(u32 thread, int pair, int columns) {
  const u32 row = thread / 32 * 16 + thread % 32 / 4 + pair % 2 * 8;
  return static_cast<int>(row * columns + pair / 2 * 8 + thread % 4 * 2);
}

// sums[rows x columns] += a[rows x 16] * b[16 x columns], where `b` may be stored transposed.
#if defined(__x86_64__) && defined(__GLIBC__)
[[gnu::target_clones("avx2", "default")]]
#endif
void multiply_by_table(float* sums, int rows, int columns, const uint16_t* a, const uint16_t* b,
              bool b_by_columns, const float* values) {
  float wide[16][256];
  for (int k = 0; k < 16; ++k) {
    for (int j = 0; j < columns; ++j)
      wide[k][j] = values[b[b_by_columns ? j * 16 + k : k * columns + j]];
  }
  for (int i = 0; i < rows; ++i, sums += columns) {
    float left[16];
    for (int k = 0; k < 16; ++k) left[k] = values[a[i * 16 + k]];
    for (int j = 0; j < columns; ++j) {
      float sum = 0;
      for (int k = 0; k < 16; ++k) sum += left[k] * wide[k][j];
      sums[j] += sum;
    }
  }
}

void multiply(float* sums, int rows, int columns, const uint16_t* a, const uint16_t* b,
              bool b_by_columns, Element element) {
  for (int which = 0; which < (element == Element::f8 ? 2 : 1); ++which)
    multiply_by_table(sums, rows, columns, a, b, b_by_columns, values_of(element, which));
}

void load_fragments(const char* call, u32 (&to)[4], const void* from, bool transposed) {
  struct Matrices {
    const uint16_t* row;
    uint16_t values[4][2];
  } own = {static_cast<const uint16_t*>(from)};
  check_shared(own.row, 16, 16, Access::read);
  together(own_warp().gate, 32, {call}, &own, [&](u32 first) {
    for (u32 lane = 0; lane < 32; ++lane) {
      const uint16_t* row = operands_of<Matrices>(first + lane).row;
      for (u32 column = 0; column < 8; ++column) {
        const u32 value = transposed ? column * 8 + lane % 8 : lane % 8 * 8 + column;
        operands_of<Matrices>(first + value / 2).values[lane / 8][value % 2] = row[column];
      }
    }
  });
  std::memcpy(to, own.values, sizeof to);
}

// Calls visit(values, in_shared) on each 16 bytes of an operand that has a descriptor. Its rows lie
// 128 bytes apart in groups of eight. They hold 16 of K or, if it is transposed, 64 lines, and the
// descriptor's leading offset leads to the next 64.
template <class Visit>
void for_each_piece(Operand& operand, Visit&& visit) {
  const u32 start = (operand.descriptor & 0x3fff) << 4;
  const u32 group_bytes = (operand.descriptor >> 32 & 0x3fff) << 4;
  const u32 leading_bytes = (operand.descriptor >> 16 & 0x3fff) << 4;
  const u32 rows = operand.transposed ? 16 : operand.lines;
  const u32 pieces = operand.transposed ? operand.lines / 8 : 2;
  uint16_t* values = operand.values.data();
  for (u32 row = 0; row < (operand.lines > 0 ? rows : 0); ++row) {
    for (u32 piece = 0; piece < pieces; ++piece, values += 8) {
      const u32 address = swizzle(start + row / 8 * group_bytes + row % 8 * 128 +
                                  piece / 8 * leading_bytes + piece % 8 * 16);
      visit(values, self->block->shared + address - kReservedShared);
    }
  }
}

void read_operand(Operand& operand, u64 descriptor, int lines, bool transposed) {
  if (descriptor >> 46 != 1 << 16) {
    fault("wgmma descriptor {:#x} does not have the 128-byte swizzle with no offset", descriptor);
  }
  operand = {descriptor, lines, transposed};
  operand.values.resize(size_t{16} * lines);
  for_each_piece(operand, [](uint16_t* values, const std::byte* in_shared) {
    check_shared(in_shared, 16, 16, Access::read);
    std::memcpy(values, in_shared, 16);
  });
}

void check_unchanged(Operand& operand) {
  for_each_piece(operand, [](const uint16_t* values, const std::byte* in_shared) {
    if (std::memcmp(values, in_shared, 16) == 0) return;
    fault("shared offset {} changed while a wgmma was reading it", in_shared - self->block->shared);
  });
}

struct Issue {
  float* sums;
  const u32* a_registers;
  u64 a;
  u64 b;
  bool transposed_a;
  bool transposed_b;
};

// Takes the warpgroup's registers over, unless an unfinished wgmma already accumulates in them.
void claim_registers(Product& product, u32 first, int columns) {
  for (const Product& earlier : own_warpgroup().products) {
    if (!earlier.accumulator) continue;
    if (earlier.accumulator->registers[0] != operands_of<Issue>(first).sums) continue;
    if (earlier.accumulator->columns != columns) fault("wgmmas of two shapes share their sums");
    product.accumulator = earlier.accumulator;
    return;
  }
  product.accumulator = std::make_shared<Accumulator>();
  Accumulator& accumulator = *product.accumulator;
  accumulator.columns = columns;
  accumulator.sums.resize(size_t{64} * columns);
  for (u32 thread = 0; thread < 128; ++thread) {
    float* registers = accumulator.registers[thread] = operands_of<Issue>(first + thread).sums;
    for (int i = 0; i < columns / 2; i += 2) {
      std::copy_n(registers + i, 2, &accumulator.sums[place_of(thread, i / 2, columns)]);
    }
    std::memset(registers, kPoison, columns / 2 * sizeof(float));
  }
}

void return_registers(const Accumulator& accumulator) {
  for (u32 thread = 0; thread < 128; ++thread) {
    float* registers = accumulator.registers[thread];
    for (int i = 0; i < accumulator.columns / 2; ++i) {
      if (std::bit_cast<u32>(registers[i]) != ~0u) fault("sums changed before their wgmma_wait");
      registers[i] = accumulator.sums[place_of(thread, i / 2, accumulator.columns) + i % 2];
    }
  }
}

void issue(Issue own, int columns, bool accumulate, Element element) {
  Warpgroup& warpgroup = own_warpgroup();
  const bool from_registers = own.a_registers != nullptr;
  const Place place = {from_registers ? "wgmma_from_registers" : "wgmma"};
  together(warpgroup.gate, 128, place, &own, [&](u32 first) {
    Product& product = warpgroup.products.emplace_back();
    product.accumulate = accumulate;
    product.element = element;
    product.group = warpgroup.committed;
    claim_registers(product, first, columns);
    read_operand(product.b, own.b, columns, own.transposed_b);
    if (!from_registers) read_operand(product.a, own.a, 64, own.transposed_a);
    product.a.values.resize(size_t{64} * 16);
    for (u32 thread = 0; thread < 128; ++thread) {
      const Issue& other = operands_of<Issue>(first + thread);
      if (other.a != own.a || other.b != own.b) fault("a warpgroup's wgmma descriptors differ");
      for (int pair = 0; from_registers && pair < 4; ++pair) {
        std::memcpy(&product.a.values[place_of(thread, pair, 16)], &other.a_registers[pair], 4);
      }
    }
  });
}

void finish(Product& product) {
  check_unchanged(product.a);
  check_unchanged(product.b);
  Accumulator& accumulator = *product.accumulator;
  if (!product.accumulate) std::fill(accumulator.sums.begin(), accumulator.sums.end(), 0.0f);
  std::array<uint16_t, size_t{64} * 16> a{};  // not on the heap, since a fault never returns
  for (size_t i = 0; i < a.size(); ++i)
    a[i] = product.a.values[product.a.transposed ? i % 16 * 64 + i / 16 : i];
  multiply(accumulator.sums.data(), 64, accumulator.columns, a.data(), product.b.values.data(),
           !product.b.transposed, product.element);
  const bool last_of_chain = product.accumulator.use_count() == 1;
  if (last_of_chain) return_registers(accumulator);
}

}  // namespace

void load_matrices(u32 (&to)[4], const void* row) {
  load_fragments("load_matrices", to, row, false);
}

void load_matrices_transposed(u32 (&to)[4], const void* row) {
  load_fragments("load_matrices_transposed", to, row, true);
}

void simulator::mma(float* sums, const u32* a, const u32* b, Element element) {
  struct Fragments {
    float* sums;
    const u32* a;
    const u32* b;
  } own = {sums, a, b};
  together(own_warp().gate, 32, {"mma"}, &own, [&](u32 first) {
    uint16_t left[16 * 16];
    uint16_t right[8 * 16];
    float products[16 * 8] = {};
    for (u32 lane = 0; lane < 32; ++lane) {
      const Fragments& other = operands_of<Fragments>(first + lane);
      for (int i = 0; i < 4; ++i) std::memcpy(&left[place_of(lane, i, 16)], &other.a[i], 4);
      for (int i = 0; i < 2; ++i) std::memcpy(&right[place_of(lane, 2 * i, 16)], &other.b[i], 4);
    }
    multiply(products, 16, 8, left, right, true, element);
    for (u32 lane = 0; lane < 32; ++lane) {
      float* registers = operands_of<Fragments>(first + lane).sums;
      for (int i = 0; i < 4; ++i) registers[i] += products[place_of(lane, i / 2, 8) + i % 2];
    }
  });
}

void simulator::wgmma(float* sums, int columns, u64 a, u64 b, bool accumulate, Element element,
                      bool transposed_a, bool transposed_b) {
  issue({sums, nullptr, a, b, transposed_a, transposed_b}, columns, accumulate, element);
}

void simulator::wgmma_from_registers(float* sums, const u32* a, u64 b, Element element) {
  issue({sums, a, 0, b, false, true}, 64, true, element);
}

void wgmma_commit() {
  Warpgroup& warpgroup = own_warpgroup();
  together(warpgroup.gate, 128, {"wgmma_commit"}, nullptr, [&](u32) { ++warpgroup.committed; });
}

void simulator::wgmma_wait(int pending, int line) {
  Warpgroup& warpgroup = own_warpgroup();
  const Place place = {"wgmma_wait", line};
  together(warpgroup.gate, 128, place, nullptr, [&](u32) {
    // Gives a producer every chance to refill a stage that was released too soon.
    stall(place);
    std::list<Product>& products = warpgroup.products;
    while (!products.empty() && products.front().group < warpgroup.committed - pending) {
      finish(products.front());
      products.pop_front();
    }
  });
}
