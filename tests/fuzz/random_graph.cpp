// The kinds of random graph: any ops at all, or work around a reduction, matmuls or attention.
#include "tests/fuzz/random_graph.h"

#include <algorithm>

#include "support/error.h"
#include "support/io/files.h"
#include "tests/fuzz/draft.h"

namespace tinyfuse::fuzz {
namespace {

using enum DType;

// Adds any ops until the graph has this many nodes, mostly to the newest value.
void grow(Draft& draft, int nodes) {
  Random& random = draft.random;
  while (draft.state.node_lines.size() < nodes) {
    draft.attempt([&] {
      const std::vector<Value>& offered = draft.state.offered;
      if (offered.empty() || random.chance(0.04)) random_input(draft);
      const Value x = random.chance(0.7) ? offered.back() : offered[random.next() % offered.size()];
      // Without this, a graph that reaches bools or nothing at all would seldom leave them.
      if ((x.dtype() == boolean || x.data.count() <= 1) && random.chance(0.4)) {
        add_any(draft, random_input(draft));
      } else {
        add_any(draft, x);
      }
    });
  }
}

void add_rows(Draft& draft) {
  Random& random = draft.random;
  Shape shape(random.between(1, 3));
  for (Size& size : shape) size = random.choose({1, 2, 3, 5, 9});
  const int axis = random.between(0, static_cast<int>(shape.size()) - 1);
  shape[axis] = draft.sometimes_symbol(random.choose({1, 7, 32, 33, 96, 255, 768, 1031, 4099}));
  Value x = draft.input(random.choose({f32, f32, f16, bf16}), shape);
  if (x.dtype() == f32 && random.chance(0.2)) x = draft.apply("add", x, 8);
  for (int round = random.between(1, 3); round > 0; --round) {
    maybe(draft, 0.7, x, add_pointwise);
    maybe(draft, 0.3, x, add_row_function);
    maybe(draft, 0.9, x, [&](Draft&, const Value& row) {
      if (!is_float(row.dtype()) || row.rank() != shape.size()) throw Unsafe();
      const char* op = random.choose({"reduce_sum", "reduce_mean", "reduce_max", "reduce_min"});
      Value summary = draft.reduce(op, row, axis, true);
      maybe(draft, 0.4, summary, add_pointwise);
      if (summary.dtype() != row.dtype()) throw Unsafe();
      return draft.apply(random.choose({"sub", "add", "mul", "div", "max"}), {row, summary});
    });
  }
  maybe(draft, 0.5, x, add_reduction);
}

// What follows must neither drop the attention nor make another, or its label would be wrong.
void add_attention_block(Draft& draft) {
  Value y = add_attention(draft);
  if (y.rank() == 4 && draft.random.chance(0.5)) {
    y = draft.transpose(y, {0, 2, 1, 3});
    y = draft.reshape(y, {y.shape[0], y.shape[1], y.shape[2] * y.shape[3]});
  }
  maybe(draft, 0.2, y, [&](Draft&, const Value& x) { return add_linear(draft, x, 32); });
  maybe(draft, 0.25, y, add_activation);
}

}  // namespace

RandomCase random_case(uint64_t seed) {
  Draft draft(seed);
  const int kind = draft.random.between(0, 99);
  const auto until_safe = [&](void (*part)(Draft&)) {
    while (!draft.attempt([&] { part(draft); })) continue;
  };
  if (kind < 25) {
    until_safe(add_attention_block);
  } else if (kind < 43) {
    until_safe(add_projections);
    if (draft.random.chance(0.3)) grow(draft, static_cast<int>(draft.state.node_lines.size()) + 3);
  } else if (kind < 65) {
    until_safe(kind < 56 ? add_layer : add_rows);
    const int nodes = static_cast<int>(draft.state.node_lines.size());
    grow(draft, std::max(1, nodes + draft.random.between(0, 7)));
  } else {
    grow(draft, draft.random.between(4, 32));
  }
  RandomCase test = draft.finish();
  test.seed = seed;
  return test;
}

RandomCase large_case(uint64_t seed) {
  const std::string text = environment("TINYFUSE_ELEMENTS").value_or("262144");
  const uint64_t elements = parse_count(text).value_or(0);
  if (elements < 1 << 16 || elements > 1 << 24)  // beyond which a sum may not be exact
    fail("TINYFUSE_ELEMENTS must be from 65536 to 16777216, not \"{}\"", text);
  Draft draft(~seed);
  draft.most_elements = 2 * static_cast<int64_t>(elements);
  while (!draft.attempt([&] { add_large(draft); })) draft.fuses_attention.reset();
  RandomCase test = draft.finish();
  test.seed = seed;
  return test;
}

}  // namespace tinyfuse::fuzz
