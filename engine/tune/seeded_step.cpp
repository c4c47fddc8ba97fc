// Fills a call's inputs from seeded tokens.
#include "engine/tune/seeded_step.h"

#include "engine/load/token_inputs.h"
#include "engine/weights/random.h"
#include "ir/plan/texts.h"

namespace tinyfuse {

std::vector<SeededRow> even_rows(Role role, const Bindings& sizes, int64_t cached) {
  const int64_t tokens = sizes.at(step::kTokens);
  const SeededRow row{role == Role::decode ? cached : sizes.at(step::kContext) - tokens, tokens,
                      role == Role::score ? tokens : 0};
  std::vector<SeededRow> rows(sizes.at(step::kBatch), row);
  return rows;
}

Tensors seeded_step(const Plan& plan, std::span<const SeededRow> rows, const Bindings& sizes,
                    const std::optional<Tensor>& ids) {
  const int64_t vocabulary = plan.language_model.value().vocabulary;
  const int64_t batch = std::ssize(rows);
  const int64_t context = sizes.at(step::kContext);
  const Tensor texts = random_integers(step::kIds, DType::i32, {batch, context + 1}, vocabulary);
  std::vector<std::vector<int32_t>> pages(batch);
  std::vector<StepRow> filled;
  Bindings own = sizes;
  own[step::kScored] = 0;
  for (const SeededRow& row : rows) {
    const int64_t index = std::ssize(filled);
    for (int64_t i = 0; i < std::min(pages_for(context), sizes.at(step::kPoolPages) / batch); ++i)
      pages[index].push_back(
          static_cast<int32_t>(sizes.at(step::kPoolPages) - 1 - i * batch - index));
    const int64_t length = row.cached + row.added;
    const std::span<const int32_t> text(texts.as<int32_t>() + index * (context + 1), length + 1);
    filled.push_back(
        {text.first(length), row.cached, pages[index], row.sampling, text.last(row.scored)});
    own[step::kScored] += filled.back().kept();
  }
  Tensors inputs = step_tensors(filled, own);
  if (ids) inputs[step::kIds].data = convert_ids(*ids, DType::i32).data;
  inputs[step::kSeen] = Tensor::zeros(DType::boolean, {batch, vocabulary});
  return inputs;
}

Tensors seeded_inputs(const Plan& plan, Role role, const Graph& source, const Bindings& sizes) {
  if (is_step(plan, role)) return seeded_step(plan, even_rows(role, sizes, 0), sizes);
  if (role == Role::encode) return pack_texts(random_texts(source, sizes, true)).inputs;
  select_forward(plan, sizes, role);  // for its checks
  Tensors inputs = random_inputs(source, sizes);
  if (role == Role::score) inputs[step::kTargets] = random_targets(plan, sizes);
  return inputs;
}

}  // namespace tinyfuse
