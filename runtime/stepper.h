// Runs a language model's steps on a GPU, through an executor's pool of cache pages.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ir/plan/select_program.h"
#include "runtime/executor.h"

namespace tinyfuse {

using Note = std::function<void(const std::string&)>;

// The token in a word of step::kHistory.
Token token_in(int64_t record);

// The context of a step that is kept bound. It grows in powers of two, so that the step recurs.
int64_t bound_context(const LanguageModel& model, int64_t longest);

// Its methods are those of the same names in engine/run/instance.h.
class Stepper {
 public:
  Stepper(Executor& executor, DecodeMode schedule, Note note);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  ~Stepper();

  const PoolPages& pools() const { return pools_; }
  void grow_cache(const PoolPages& pages);
  void clear_page(int32_t page, bool in_window);

  void begin_step(const Step& step);
  std::vector<Token> next_tokens(bool goes_on);
  // Copies the latest step's logits, for as many rows as fill `logits`.
  void read_logits(std::span<float> logits) const;
  std::vector<Token> last_best() const;

 private:
  // Whose tokens a row of step::kSeen marks, and how many.
  using SeenRow = std::pair<int64_t, int64_t>;

  void upload(const Step& step);
  void upload_seen(const Step& step);
  void enqueue();
  std::vector<Token> await_tokens();
  template <class Id>
  std::vector<Token> read_scores(const char* ids, const char* logprobs) const;
  template <class Work>
  auto or_abandon(Work work);

  Executor& executor_;
  const LanguageModel& model_;
  DecodeMode schedule_;
  Note note_;
  std::vector<Buffer> caches_;
  PoolPages pools_;
  SharedWords history_;
  std::vector<SeenRow> seen_;

  // The step in progress.
  Role role_ = Role::prefill;
  Bindings sizes_;
  Bindings choosing_;  // the sizes that choose its program
  CallAddresses call_;
  std::vector<int32_t> host_inputs_;  // kept until their copy has run
  std::vector<int64_t> lengths_;      // of each row, when its first token is made
  int64_t repeats_ = 0;
  int64_t queued_ = 0;
  int64_t delivered_ = 0;
};

}  // namespace tinyfuse
