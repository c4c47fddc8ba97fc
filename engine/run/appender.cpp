// Implements Appender. Its texts take turns at the pool's pages, so that none has neighbouring
// ones.
#include "engine/run/appender.h"

#include "support/error.h"

namespace tinyfuse {

Tensor Appender::append(const Tensor& ids) {
  const LanguageModel& language = model_.language_model();
  const int64_t batch = ids.shape.at(0);
  const int64_t tokens = ids.shape.at(1);
  const int64_t cached = length();
  if (cached + tokens > language.capacity)
    fail("the text has {} tokens, but the context holds {}", cached + tokens, language.capacity);
  const int64_t pages_each = pages_for(cached + tokens);
  model_.grow_cache({batch * pages_each});

  const Tensor added = convert_ids(ids, DType::i32);
  std::vector<std::vector<int32_t>> texts = texts_;
  texts.resize(batch);
  std::vector<std::vector<int32_t>> pages(batch);
  std::vector<StepRow> rows;
  for (int64_t row = 0; row < batch; ++row) {
    const int32_t* first = added.as<int32_t>() + row * tokens;
    texts[row].insert(texts[row].end(), first, first + tokens);
    for (int64_t i = 0; i < pages_each; ++i)
      pages[row].push_back(static_cast<int32_t>(i * batch + row));
    rows.push_back({texts[row], cached, pages[row]});
  }
  model_.begin_step({tokens == 1 ? Role::decode : Role::prefill, rows});
  while (!model_.next_tokens(true).empty()) continue;
  texts_ = std::move(texts);
  return model_.last_logits();
}

}  // namespace tinyfuse
