// Turns what a task's graph gives into embeddings, labels and ranks.
#pragma once

#include "engine/encode/task_runner.h"

namespace tinyfuse {

// These give a value for each item, which means nothing if the report has an error for it.

// Writes a row of `settings().width` values for each. A bad item's is NaN.
TextReport embed_texts(TaskRunner& encoder, const TextRequest& request, std::span<float> rows);

TextReport classify_texts(TaskRunner& encoder, const TextRequest& request,
                          std::vector<Classification>& classes);

// Each item is a query, with a text as its pair.
TextReport score_pairs(TaskRunner& encoder, const TextRequest& request, std::vector<float>& scores);

Span in_characters(Span span, std::string_view text);  // from bytes

// The best first, and of equals the earlier.
void sort_ranks(std::vector<RankedText>& ranks);

// Says how many texts were cut, or is empty.
std::string truncation_note(const TaskRunner& encoder, int64_t truncated);

}  // namespace tinyfuse
