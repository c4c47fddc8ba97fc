// Lists a step's inputs: the shape of each, and what a row puts into it.
#include "ir/plan/step.h"

#include <algorithm>
#include <array>
#include <bit>

namespace tinyfuse {
namespace {

using Filling = StepInput::Filling;

Shape of_rows(const StepShape& sizes) { return {sizes.batch}; }
Shape of_row_edges(const StepShape& sizes) { return {sizes.batch + 1}; }
Shape of_tokens(const StepShape& sizes) { return {sizes.tokens}; }

void put(const Filling& to, int64_t word) { to.words.push_back(static_cast<int32_t>(word)); }

void put_all(const Filling& to, std::span<const int32_t> words) {
  to.words.insert(to.words.end(), words.begin(), words.end());
}

void put_range(const Filling& to, int64_t begin, int64_t end) {
  for (int64_t word = begin; word < end; ++word) put(to, word);
}

void put_running_total(const Filling& to, int64_t count) {
  if (to.words.size() == to.start) put(to, 0);
  put(to, to.words.back() + count);
}

Shape of_pages(const StepShape& sizes) {
  return {sizes.batch, ceil_div(sizes.context, step::kPageTokens)};
}

std::span<const int32_t> in_window(const StepRow& row) {
  return row.window_pages.empty() ? row.pages : row.window_pages;
}

// A kernel may look up a key before the window or past the row's end, which it then masks. That
// finds the nearest page that the row holds.
void put_page_table(std::span<const int32_t> pages, const Filling& to) {
  const int64_t first = std::ranges::count(pages, step::kNoPage);
  for (int64_t i = 0; i < to.table_width; ++i)
    put(to, pages[std::clamp(i, first, std::ssize(pages) - 1)]);
}

void put_token_pages(const StepRow& row, std::span<const int32_t> pages, const Filling& to) {
  for (int64_t at = row.cached; at < std::ssize(row.text); ++at)
    put(to, pages[at / step::kPageTokens]);
}

// clang-format off
constexpr StepInput kStepInputs[] = {
    {step::kIds, true, of_tokens,
     [](const StepRow& row, const Filling& to) { put_all(to, row.added()); }},
    {step::kLengths, true, of_rows,
     [](const StepRow& row, const Filling& to) { put(to, row.cached); }},
    {step::kPages, true, of_pages,
     [](const StepRow& row, const Filling& to) { put_page_table(row.pages, to); }},
    {step::kWindowPages, true, of_pages,
     [](const StepRow& row, const Filling& to) { put_page_table(in_window(row), to); }, true},
    {step::kSampling, true, [](const StepShape& it) { return Shape{it.batch, kSamplingWords}; },
     [](const StepRow& row, const Filling& to) {
       put_all(to, std::bit_cast<std::array<int32_t, kSamplingWords>>(row.sampling));
     }},
    {step::kChained, true, of_rows,
     [](const StepRow& row, const Filling& to) { put(to, row.chained); }},
    {step::kOffsets, false, of_row_edges,
     [](const StepRow& row, const Filling& to) { put_running_total(to, std::ssize(row.added())); }},
    {step::kPositions, false, of_tokens,
     [](const StepRow& row, const Filling& to) { put_range(to, row.cached, std::ssize(row.text)); }},
    {step::kTokenPages, false, of_tokens,
     [](const StepRow& row, const Filling& to) { put_token_pages(row, row.pages, to); }},
    {step::kTokenWindowPages, false, of_tokens,
     [](const StepRow& row, const Filling& to) { put_token_pages(row, in_window(row), to); }, true},
    {step::kKept, false, [](const StepShape& it) { return Shape{it.scored}; },
     [](const StepRow& row, const Filling& to) {
       const int64_t end = to.first_token + std::ssize(row.added());
       put_range(to, end - row.kept(), end);
     }},
    {step::kKeptOffsets, false, of_row_edges,
     [](const StepRow& row, const Filling& to) { put_running_total(to, row.kept()); }},
    {step::kKeptLengths, false, of_rows,
     [](const StepRow& row, const Filling& to) { put(to, std::ssize(row.text) - row.kept()); }},
    {step::kTargets, false, [](const StepShape& it) { return Shape{it.scored}; },
     [](const StepRow& row, const Filling& to) {
       row.targets.empty() ? put(to, 0) : put_all(to, row.targets);
     }},
};
// clang-format on

}  // namespace

bool PoolPages::grow_to(const PoolPages& least) {
  const bool grows = whole < least.whole || window < least.window;
  *this = {std::max(whole, least.whole), std::max(window, least.window)};
  return grows;
}

int64_t PoolPages::bytes(const LanguageModel& model) const {
  return whole * (model.page_bytes - model.window_page_bytes) + window * model.window_page_bytes;
}

Bindings PoolPages::symbols() const {
  return {{step::kPoolPages, whole}, {step::kWindowPoolPages, window}};
}

std::span<const StepInput> step_inputs() { return kStepInputs; }

TensorType type_of_step_input(std::string_view name, const StepShape& sizes) {
  return {DType::i32, std::ranges::find(kStepInputs, name, &StepInput::name)->shape(sizes)};
}

Bindings sizes_of(std::span<const StepRow> rows, const PoolPages& pools) {
  int64_t packed = 0;
  int64_t scored = 0;
  int64_t context = 0;
  for (const StepRow& row : rows) {
    packed += std::ssize(row.added());
    scored += row.kept();
    context = std::max(context, std::ssize(row.text));
  }
  return {{step::kBatch, std::ssize(rows)},
          {step::kTokens, packed / std::ssize(rows)},
          {step::kPacked, packed},
          {step::kScored, scored},
          {step::kContext, context},
          {step::kPoolPages, pools.whole},
          {step::kWindowPoolPages, pools.window}};
}

StepShape step_shape(const Bindings& sizes) {
  return {sizes.at(step::kBatch), sizes.at(step::kPacked), sizes.at(step::kScored),
          sizes.at(step::kContext)};
}

void append_input(const StepInput& input, std::span<const StepRow> rows, const Bindings& sizes,
                  std::vector<int32_t>& words) {
  Filling to{words, words.size(), 0, pages_for(sizes.at(step::kContext))};
  for (const StepRow& row : rows) {
    input.fill(row, to);
    to.first_token += std::ssize(row.added());
  }
}

}  // namespace tinyfuse
