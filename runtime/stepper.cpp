// Runs steps. A decode step leaves its tokens where the next one reads its ids, so the host only
// queues launches or CUDA graph replays, and polls mapped memory for the tokens.
#include "runtime/stepper.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr int64_t kUnwritten = -1;
// Steps queued ahead of the caller: enough to hide a slow one, and little waste if it stops.
constexpr int64_t kStepsAhead = 4;
constexpr int kPollsPerQuery = 4096;
// A prefill of so few tokens takes the GPU little longer than binding it takes the host.
constexpr int64_t kFewTokens = 16;

// A persistent kernel cannot be stopped, so a launch lasts a few milliseconds at most: long enough
// to hide its start, and too short for anybody to notice.
int64_t steps_in_a_launch(const Program& program) {
  constexpr int64_t kMicroseconds = 4000;
  return std::clamp<int64_t>(kMicroseconds / std::max<int64_t>(program.predicted_microseconds, 1),
                             1, 32);
}

bool is_kept_bound(Role role, const Bindings& sizes) {
  return role == Role::decode || sizes.at(step::kPacked) <= kFewTokens;
}

size_t place_in_history(size_t row, int64_t position) {
  return row * step::kMostRepeats + position % step::kMostRepeats;
}

}  // namespace

int64_t bound_context(const LanguageModel& model, int64_t longest) {
  constexpr uint64_t kLeast = 1024;
  return std::min<int64_t>(std::bit_ceil(std::max<uint64_t>(longest, kLeast)), model.capacity);
}

Token token_in(int64_t record) {
  return {static_cast<int32_t>(record), std::bit_cast<float>(static_cast<int32_t>(record >> 32))};
}

Stepper::Stepper(Executor& executor, DecodeMode schedule, Note note)
    : executor_(executor),
      model_(executor.plan().language_model.value()),
      schedule_(schedule),
      note_(std::move(note)),
      history_(executor.device(), 2 * model_.max_batch * step::kMostRepeats) {
  const Plan& plan = executor.plan();
  const auto any_step = std::ranges::find_if(
      plan.programs, [&](const Program& program) { return is_step(plan, program.role); });
  if (any_step == plan.programs.end()) fail("the plan has no program that uses a KV cache");
  std::ranges::copy_if(any_step->buffers, std::back_inserter(caches_),
                       [](const Buffer& buffer) { return buffer.storage == Storage::state; });
}

// What is still queued would write to memory that is about to go.
Stepper::~Stepper() {
  try {
    if (queued_ > 0) executor_.finish();
  } catch (const Error&) {  // nobody is left to tell
  }
}

void Stepper::grow_cache(const PoolPages& pages) {
  PoolPages grown = pools_;
  if (!grown.grow_to(pages)) return;
  try {
    for (const Buffer& cache : caches_) executor_.state(cache, grown.symbols());
  } catch (const OutOfMemory&) {
    throw OutOfMemory(executor_.device(), grown.bytes(model_) - pools_.bytes(model_),
                      "more of the KV cache",
                      "Use a shorter text, or a GPU with more memory free.");
  }
  pools_ = grown;
}

void Stepper::clear_page(int32_t page, bool in_window) {
  const PoolPages one = in_window ? PoolPages{0, 1} : PoolPages{1, 0};
  for (const Buffer& cache : caches_) {
    const int64_t bytes = evaluate(byte_count(cache.type), one.symbols());
    executor_.stream().zero(executor_.state(cache, pools_.symbols()) + page * bytes, bytes);
  }
}

// The inputs lie side by side, so that one copy sends them all. The sizes decide their places.
void Stepper::upload(const Step& step) {
  constexpr size_t kAlignedWords = kBufferAlignment / sizeof(int32_t);
  host_inputs_.clear();
  call_ = {};
  for (const StepInput& input : step_inputs()) {
    if (role_ == Role::decode && !input.is_for_decode) continue;
    if (input.is_for_window && model_.window == 0) continue;
    host_inputs_.resize(host_inputs_.size() + -host_inputs_.size() % kAlignedWords);
    call_.inputs[input.name] = sizeof(int32_t) * host_inputs_.size();
    append_input(input, step.rows, sizes_, host_inputs_);
  }
  // Memory grows in powers of two, since each growth unbinds every step.
  const auto memory = [&](Storage storage, const char* name, size_t count, size_t each) {
    return executor_.scratch(storage, name, std::bit_ceil(count) * each);
  };
  const size_t rows = step.rows.size();
  const size_t words = host_inputs_.size();
  const cuda::Address start = memory(Storage::input, step::kIds, words, sizeof(int32_t));
  for (auto& input : call_.inputs) input.second += start;
  if (role_ == Role::score) {
    for (const char* name : {step::kLogprob, step::kGreedy, step::kBest, step::kBestLogprob})
      call_.outputs[name] = memory(Storage::output, name, sizes_.at(step::kScored), sizeof(float));
  } else {
    for (const char* name : {step::kLogits, step::kPenalised})
      call_.outputs[name] = memory(Storage::output, name, rows, sizeof(float) * model_.vocabulary);
    call_.outputs[step::kNext] = call_.inputs[step::kIds];
    call_.outputs[step::kHistory] = history_.address();
    call_.inputs[step::kSeen] = memory(Storage::input, step::kSeen, rows, model_.vocabulary);
    upload_seen(step);
  }
  executor_.stream().upload(start, host_inputs_.data(), sizeof(int32_t) * words);
}

// The sampler marks each new token, so a row that carries on from the last step needs nothing. A
// chained row has seen one token more than the row before it, and that may be a wrong guess.
void Stepper::upload_seen(const Step& step) {
  if (seen_.size() < step.rows.size()) seen_.assign(std::bit_ceil(step.rows.size()), {});
  for (size_t i = 0; i < step.rows.size(); ++i) {
    const StepRow& row = step.rows[i];
    const bool penalises = row.sampling.repetition_penalty != 1;
    const bool carries_on = penalises && row.chained == 0 && row.owner != 0;
    const SeenRow wanted = carries_on ? SeenRow(row.owner, std::ssize(row.text)) : SeenRow();
    if ((std::exchange(seen_[i], wanted) == wanted && carries_on) || !penalises) continue;
    const cuda::Address own = call_.inputs[step::kSeen] + i * model_.vocabulary;
    if (row.chained > 0) {
      static constexpr bool kIsSeen = true;
      executor_.stream().copy(own, own - model_.vocabulary, model_.vocabulary);
      executor_.stream().upload(own + row.text.back(), &kIsSeen, 1);
      continue;
    }
    const std::vector<uint8_t> seen = mark_seen(row.text, model_.vocabulary);
    executor_.stream().upload(own, seen.data(), seen.size());
    executor_.stream().synchronize();
  }
}

// Queues the step once, and more often if the same launch can do that.
void Stepper::enqueue() {
  const Plan& plan = executor_.plan();
  const Program& program = plan.programs[select_step(plan, role_, choosing_, schedule_).program];
  const Stream& stream = executor_.stream();
  int64_t steps = 1;
  if (!is_kept_bound(role_, sizes_)) {
    executor_.bind(program, sizes_, call_).launch(stream);
  } else if (RecurringCall& bound = executor_.bind_once(program, sizes_, call_);
             program.schedule == DecodeMode::launches) {
    bound.launch(stream);
  } else {
    // Launches grow as the step repeats, so a short text that is stopped leaves little to wait for.
    steps = std::min(
        {repeats_ - queued_, std::max(kStepsAhead, queued_ / 2), steps_in_a_launch(program)});
    try {
      bound.program.launch_steps(stream, static_cast<int32_t>(steps));
    } catch (const NotCoResident& refusal) {
      if (schedule_ == DecodeMode::persistent)
        fail("{}. Give [[schedule=launches]].", refusal.what());
      note_(fmt::format("decoding with a launch for each stage: {}", refusal.what()));
      schedule_ = DecodeMode::launches;
      return enqueue();
    }
  }
  queued_ += steps;
}

// If `work` throws, the step is over. A kernel's fault is then the error, if there is one.
template <class Work>
auto Stepper::or_abandon(Work work) {
  try {
    return work();
  } catch (...) {
    repeats_ = queued_ = delivered_ = 0;
    seen_.clear();
    executor_.finish();
    throw;
  }
}

void Stepper::begin_step(const Step& step) {
  if (queued_ > 0) internal_error("a step began before the last one had ended");
  role_ = step.role;
  repeats_ = step.repeats;
  sizes_ = executor_.complete(sizes_of(step.rows, pools_));
  if (is_kept_bound(role_, sizes_)) {
    int64_t& context = sizes_.at(step::kContext);
    context = bound_context(model_, context + repeats_ - 1);
  }
  choosing_ = step.fixed_batch > 0 ? fixed_sizes(model_, role_, step.fixed_batch) : sizes_;
  lengths_.clear();
  for (const StepRow& row : step.rows) {
    for (int64_t i = 0; i < repeats_; ++i)
      history_.store_pair(place_in_history(lengths_.size(), std::ssize(row.text) + i), kUnwritten);
    lengths_.push_back(std::ssize(row.text));
  }
  or_abandon([&] {
    upload(step);
    enqueue();
  });
}

std::vector<Token> Stepper::next_tokens(bool goes_on) {
  return or_abandon([&]() -> std::vector<Token> {
    if (!goes_on) repeats_ = queued_;
    while (queued_ < std::min(repeats_, delivered_ + 1 + kStepsAhead)) enqueue();
    if (delivered_ < queued_) {
      std::vector<Token> tokens = role_ == Role::score
                                      ? read_scores<uint8_t>(step::kGreedy, step::kLogprob)
                                      : await_tokens();
      ++delivered_;
      return tokens;
    }
    executor_.finish();
    for (size_t i = 0; samples(role_) && i < std::min(lengths_.size(), seen_.size()); ++i)
      seen_[i].second += queued_;
    repeats_ = queued_ = delivered_ = 0;
    return {};
  });
}

std::vector<Token> Stepper::await_tokens() {
  std::vector<Token> tokens;
  for (size_t row = 0; row < lengths_.size(); ++row) {
    const size_t place = place_in_history(row, lengths_[row] + delivered_);
    const auto is_pending = [&] {
      return history_.load_pair(place) == kUnwritten && !executor_.has_faulted();
    };
    for (int64_t polls = 1; is_pending(); ++polls) {
      // Querying the stream is slower than polling memory, but only it reveals a failed launch.
      if (polls % kPollsPerQuery == 0 && executor_.stream().is_idle() && is_pending())
        internal_error("the GPU finished without writing the token of row {}", row);
    }
    tokens.push_back(token_in(history_.load_pair(place)));
  }
  if (executor_.has_faulted()) executor_.finish();  // which throws, since the tokens mean nothing
  return tokens;
}

template <class Id>
std::vector<Token> Stepper::read_scores(const char* ids, const char* logprobs) const {
  const size_t count = sizes_.at(step::kScored);
  std::vector<float> values(count);
  std::vector<Id> chosen(count);
  const Stream& stream = executor_.stream();
  executor_.finish_after([&] {
    stream.download(values.data(), call_.outputs.at(logprobs), sizeof(float) * count);
    stream.download(chosen.data(), call_.outputs.at(ids), sizeof(Id) * count);
  });
  std::vector<Token> scores(count);
  for (size_t i = 0; i < count; ++i) scores[i] = {chosen[i], values[i]};
  return scores;
}

std::vector<Token> Stepper::last_best() const {
  return read_scores<int32_t>(step::kBest, step::kBestLogprob);
}

void Stepper::read_logits(std::span<float> logits) const {
  executor_.stream().download(logits.data(), call_.outputs.at(step::kLogits), logits.size_bytes());
  executor_.stream().synchronize();
}

}  // namespace tinyfuse
