// Finds small sizes for checking a program, by lowering each for as long as it still selects it.
#include "engine/inspect/check_calls.h"

#include <algorithm>

#include "engine/run/instance.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// A step is checked on top of this many cached tokens, if they fit: not a whole tile.
constexpr int64_t kCachedTokens = 150;

int64_t cached_length(const Plan& plan, const Bindings& sizes) {
  const int64_t room = plan.language_model.value().capacity - sizes.at(step::kTokens);
  return std::clamp<int64_t>(room, 0, kCachedTokens);
}

Selection select(const Plan& plan, const Program& like, Bindings sizes) {
  if (like.role == Role::score)
    sizes[scoring::kScored] = (evaluate(plan.inputs[0].type.shape[1], sizes) * 3 + 3) / 4;
  if (!is_step(like.role)) return select_forward(plan, sizes, like.role);
  return select_step(plan, sizes, cached_length(plan, sizes), like.schedule);
}

}  // namespace

std::optional<Selection> sizes_for(const Plan& plan, int index, const Bindings& dims,
                                   const Gpu& gpu) {
  const Program& program = plan.programs[index];
  Bindings sizes = program.typical;
  for (const auto& [name, value] : dims) sizes[name] = value;
  sizes[kMultiprocessors] = gpu.multiprocessors;
  if (program.role == Role::decode) sizes[step::kTokens] = 1;
  Selection best = select(plan, program, sizes);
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

Tensors varied_step_inputs(const Plan& plan, const Selection& selection, const Tensor& ids) {
  Tensors inputs = step_inputs(convert_ids(ids, DType::i32), 0);
  const int64_t batch = ids.shape[0];
  const std::vector<Sampling> ways = {
      {},
      {.temperature = 0.8F, .top_p = 0.9F, .top_k = 40, .seed = 1},
      {.repetition_penalty = 1.5F},
      {.temperature = 1, .top_k = 5, .repetition_penalty = 3, .seed = 2}};
  std::vector<Sampling> rows;
  for (int64_t row = 0; row < batch; ++row) {
    inputs[step::kSlots].set(row, plan.language_model.value().max_batch - 1 - row);
    inputs[step::kLengths].set(
        row, std::max<int64_t>(cached_length(plan, selection.sizes) - 7 * row, 0));
    rows.push_back(ways[(row + selection.program) % ways.size()]);
  }
  add_sampling_inputs(inputs, rows, plan.language_model.value().vocabulary);
  const Tensor& seen = inputs[step::kSeen];
  for (int64_t token = 0; token < seen.count(); token += 2) seen.as<uint8_t>()[token] = 1;
  return inputs;
}

}  // namespace tinyfuse
