// Picks a template for each matmul and attention, and says which operands must be in memory for it.
#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "ir/bind.h"
#include "ir/graph.h"
#include "ir/plan/target.h"
#include "passes/fusion/strided.h"
#include "passes/fusion/template.h"

namespace tinyfuse {

inline constexpr int kFewRows = 8;
// Up to this many rows, a small matmul is latency-bound, as one of a few rows is.
inline constexpr int kShortRows = 256;

// The rows that a block of the few-row matmul takes.
inline int rows_in_a_block(const Size& rows) {
  const int64_t most = range_of(rows).max;
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(most, 1, 16)));
}

// The shared memory of that block, with `groups` groups of 8 columns.
inline int64_t few_rows_shared_bytes(int rows, int64_t row_bytes, int groups) {
  constexpr int64_t kSumsOfAGroup = 8 * 8 * sizeof(float);  // one set for each warp
  return 512 * (rows <= 4 ? rows : 1) + rows * (row_bytes + 64 + (groups | 1) * kSumsOfAGroup);
}

inline bool has_tensor_cores(const Target& target, DType dtype) {
  return is_half(dtype) && target.tier >= Tier::mma;
}

Problem problem_of(const Graph& graph, const Node& matmul, const Target& target,
                   const Bindings& typical);

// The parts that a stage cuts its depth into, so that no block reads much of the rows.
int parts_of_stage(const Problem& matmul);

// Whether the few-row template takes a matmul, and is faster than tiles.
bool has_few_rows(const Problem& matmul, bool for_stages = false);

// Whether a right operand is all of a concat for which `is_stack` holds.
bool is_whole_stack(const Graph& graph, const Operand& right);
// Whether a matmul by an input is faster as a part of one by such a concat.
bool gains_by_stack(const Problem& matmul);

struct TemplateChoices {
  Graph graph;  // with the copies and checks that its kernels need
  std::map<NodeId, const Template*> templates;
  std::vector<bool> must_store;
  std::vector<bool> is_copy;         // stored only because a template cannot read it where it is
  std::set<NodeId> alone;            // each of these has a group to itself
  std::set<NodeId> checked_earlier;  // gathers and scatters, which then only clamp their positions
  Bindings typical;
  std::map<Operand, Strided> places;  // of the operands that templates read in place
};

std::string to_string(
    const TemplateChoices& choices);  // the graph, then each template and stored node

// What rules some templates out, besides the target.
struct TemplateLimits {
  bool only_tiles = false;  // for matmuls, whatever their rows
  // A language model's f32 is held to a bound on each logit, and a few positions magnify rounding
  // twentyfold. So its attention keeps all of f32's bits. An imported one looks like any other
  // graph, so that goes for all that have matmuls too.
  bool is_model = false;
  bool is_waited_for = false;  // up to its last check of a position, as a call from Python is
};

TemplateChoices choose_templates(Graph graph, const TemplateSet& templates, const Target& target,
                                 const Bindings& typical, const TemplateLimits& limits = {});

}  // namespace tinyfuse
