// Runs continuous batching on a Stepper. A batch keeps one prefill and one decode program, and no
// kernel mixes rows, so a sequence gets the same bits whatever else is in the batch.
#include <algorithm>
#include <bit>

#include "runtime/stepper.h"

namespace tinyfuse {

std::vector<int32_t> padded_prompts(std::span<const BatchRow> rows, int64_t width) {
  std::vector<int32_t> ids(rows.size() * width);
  for (size_t i = 0; i < rows.size(); ++i)
    std::copy_n(rows[i].text.begin(), std::min(width, std::ssize(rows[i].text)), &ids[i * width]);
  return ids;
}

int64_t least_width(std::span<const BatchRow> rows) {
  int64_t width = 1;
  for (const BatchRow& row : rows) width = std::max(width, std::ssize(row.text) - 1);
  return width;
}

// The queries of one QueryBand decide together when to rescale, which shows in their rounding. So a
// sequence's last band is always filled with the same padding, however long the others are.
int64_t padded_width(std::span<const BatchRow> rows, const LanguageModel& model) {
  constexpr int64_t kBand = 16;
  return std::min((least_width(rows) + kBand - 1) / kBand * kBand, model.capacity);
}

// Binding the steps that need the most memory leaves nothing to allocate later.
void Stepper::begin_batch(int64_t size) {
  largest_prefill_ = {contexts_in_a_prefill(model_, size), model_.capacity};
  largest_decode_ = {size, 1, model_.capacity - 1};
  const std::vector<Program>& programs = executor_.plan().programs;
  const auto arena_of = [&](const Selection& each) {
    return evaluate(programs[each.program].arena_bytes, each.sizes);
  };
  Selection prefill = select(largest_prefill_, largest_prefill_);
  for (int64_t rows = largest_prefill_.batch + 1; rows <= size; ++rows) {
    const int64_t tokens = largest_prefill_.batch * model_.capacity / rows;
    Selection wider = select({rows, std::max<int64_t>(tokens, 1)}, largest_prefill_);
    if (arena_of(wider) > arena_of(prefill)) prefill = std::move(wider);
  }
  executor_.finish_after([&] {
    for (const Selection& each :
         {prefill, select({size, 1}, largest_prefill_), select(largest_decode_, largest_decode_)})
      executor_.bind(programs[each.program], each.sizes, call_);
  });
}

// The tokens that a prefill samples follow the padding, and are left unused.
void Stepper::start_rows(std::span<const BatchRow> rows) {
  std::vector<RowInputs> inputs;
  for (const BatchRow& row : rows) {
    inputs.push_back({row.slot});
    if (row.sampling.repetition_penalty != 1)
      executor_.finish_after([&] { upload_seen(row.text, row.slot); });
  }
  const int64_t width = padded_width(rows, model_);
  executor_.finish_after([&] {
    upload(padded_prompts(rows, width), inputs);
    enqueue({std::ssize(rows), width}, 1, largest_prefill_);
  });
}

// A sequence's row is its slot, so its seen tokens never move. A free row runs on an empty context,
// which costs little. The row count is rounded up, so that few CUDA graphs are needed.
std::vector<Token> Stepper::advance_rows(std::span<const BatchRow> rows, int64_t steps) {
  uint32_t used = 1;
  for (const BatchRow& row : rows) used = std::max<uint32_t>(used, row.slot + 1);
  const int64_t batch = std::min<int64_t>(std::bit_ceil(used), largest_decode_.batch);
  std::vector<int32_t> ids(batch);
  std::vector<RowInputs> inputs(batch);
  for (int32_t slot = 0; slot < batch; ++slot) inputs[slot].slot = slot;
  for (const BatchRow& row : rows) {
    ids[row.slot] = row.text.back();
    inputs[row.slot] = {row.slot, static_cast<int32_t>(row.text.size() - 1), row.sampling};
  }
  executor_.finish_after([&] {
    upload(ids, inputs);
    for (int64_t queued = 0; queued < steps;)
      queued += enqueue({batch, 1, largest_decode_.length}, steps - queued, largest_decode_);
  });
  std::vector<Token> tokens;
  tokens.reserve(rows.size() * steps);
  for (const BatchRow& row : rows) {
    const int64_t first = row.slot * (model_.capacity + 1) + std::ssize(row.text);
    for (int64_t i = 0; i < steps; ++i) tokens.push_back(token_in(history_.load_pair(first + i)));
  }
  return tokens;
}

}  // namespace tinyfuse
