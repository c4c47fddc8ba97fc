// Finds small sizes for checking a program, by lowering each for as long as it still selects it.
#include "engine/inspect/check_calls.h"

#include <algorithm>

#include "engine/tune/seeded_step.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// A step is checked on top of this many cached tokens, if they fit: not a whole tile.
constexpr int64_t kCachedTokens = 150;
constexpr int64_t kMostContext = 4 * kCachedTokens;

int64_t cached_length(const Plan& plan, const Bindings& sizes) {
  const int64_t room = plan.language_model.value().capacity - sizes.at(step::kTokens);
  return std::clamp<int64_t>(room, 0, kCachedTokens);
}

Selection select(const Plan& plan, const Program& like, Bindings sizes) {
  if (is_step(plan, like.role)) {
    const std::optional<Role> role = samples(like.role) ? std::nullopt : std::optional(like.role);
    Selection selection =
        select_even_step(plan, role, sizes, cached_length(plan, sizes), like.schedule);
    // The CPU would take long over a whole context, most of which is masked.
    int64_t& context = selection.sizes.at(step::kContext);
    context = std::min(context, kMostContext + sizes.at(step::kTokens));
    for (const char* pool : {step::kPoolPages, step::kWindowPoolPages})
      selection.sizes.at(pool) = sizes.at(step::kBatch) * pages_for(context);
    return selection;
  }
  if (like.role == Role::encode) return select_even_texts(plan, sizes);
  if (like.role == Role::score)
    sizes[step::kScored] = (evaluate(plan.inputs[0].type.shape[1], sizes) * 3 + 3) / 4;
  return select_forward(plan, sizes, like.role);
}

}  // namespace

std::optional<Selection> sizes_for(const Plan& plan, int index, const Bindings& dims,
                                   const Gpu& gpu) {
  const Program& program = plan.programs[index];
  Bindings sizes = program.typical;
  for (const auto& [name, value] : dims) sizes[name] = value;
  sizes[kMultiprocessors] = gpu.multiprocessors;
  if (program.role == Role::decode) sizes[step::kTokens] = 1;
  if (program.role == Role::score && has_cache(plan) && !plan.language_model.value().packs_rows)
    sizes[step::kBatch] = 1;
  if (program.role == Role::encode &&
      sizes[step::kBatch] * sizes[step::kTokens] > step::kMostTokens)
    return std::nullopt;
  Selection best = select(plan, program, sizes);
  // Typical sizes are round, so a program for aligned ones may have taken them.
  if (best.program != index && program.role == Role::forward) {
    for (const auto& [name, symbol] : input_symbols(plan))
      sizes[name] -= !dims.contains(name) && sizes[name] > range_of(symbol).min ? 1 : 0;
    try {
      best = select(plan, program, sizes);
    } catch (const Error&) {
      return std::nullopt;
    }
  }
  if (best.program != index) return std::nullopt;
  for (const auto& [name, typical] : program.typical) {
    if (name.starts_with('$') || dims.contains(name)) continue;
    for (const int64_t value : {3, 11, 131, 256, 521, 1031, 2053}) {
      if (value >= sizes[name] || (value < 100 && name != step::kBatch)) continue;
      Bindings smaller = best.sizes;
      smaller[name] = value;
      try {
        Selection selection = select(plan, program, smaller);
        if (selection.program != index) continue;
        best = std::move(selection);
        break;
      } catch (const Error&) {
        // The graph does not allow this size.
      }
    }
  }
  return best;
}

Tensors varied_step_inputs(const Plan& plan, Selection& selection, const Tensor& ids) {
  const Role role = plan.programs[selection.program].role;
  const int64_t batch = ids.shape[0];
  const std::vector<Sampling> ways = {
      {},
      {.temperature = 0.8F, .top_p = 0.9F, .top_k = 40, .seed = 1},
      {.repetition_penalty = 1.5F},
      {.temperature = 1, .top_k = 5, .repetition_penalty = 3, .seed = 2}};
  Bindings& sizes = selection.sizes;
  std::vector<SeededRow> rows = even_rows(role, sizes, 0);
  const int64_t cached = cached_length(plan, sizes);
  sizes[step::kScored] = 0;
  for (int64_t i = 0; i < batch; ++i) {
    SeededRow& row = rows[i];
    row.cached = std::max<int64_t>(cached - 7 * i, 0);
    // The first row gives the second half of its tokens, as far as that one has room.
    if (i == 1 && plan.language_model.value().packs_rows) {
      const int64_t moved = std::min(rows[0].added / 2, cached - row.cached);
      rows[0].added -= moved;
      row.added += moved;
    }
    row.sampling = ways[(i + selection.program) % ways.size()];
  }
  for (SeededRow& row : rows) {
    if (role == Role::score) row.scored = (row.added * 3 + 3) / 4;
    sizes[step::kScored] += std::max<int64_t>(row.scored, 1);
  }
  Tensors inputs = seeded_step(plan, rows, sizes, ids);
  const Tensor& seen = inputs[step::kSeen];
  for (int64_t token = 0; token < seen.count(); token += 2) seen.as<uint8_t>()[token] = 1;
  return inputs;
}

}  // namespace tinyfuse
