// Runs prefill and decode steps. A step leaves its token where the next one reads its ids, so the
// host only queues launches or CUDA graph replays, and polls mapped memory for the tokens.
#include "runtime/stepper.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr int64_t kUnwritten = -1;
// Steps queued ahead of the callback: enough to hide a slow one, and little waste if it stops.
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

}  // namespace

Token token_in(int64_t record) {
  return {static_cast<int32_t>(record), std::bit_cast<float>(static_cast<int32_t>(record >> 32))};
}

Stepper::Stepper(Executor& executor, DecodeMode schedule, Note note)
    : executor_(executor),
      model_(executor.plan().language_model.value()),
      schedule_(schedule),
      note_(std::move(note)),
      seen_(executor.device(), model_.max_batch * model_.vocabulary, "the seen tokens"),
      logits_(executor.device(), sizeof(float) * seen_.bytes(), "the logits"),
      penalised_(executor.device(), logits_.bytes(), "the logits"),
      history_(executor.device(), 2 * model_.max_batch * (model_.capacity + 1)) {
  const int64_t bytes = sizeof(Sampling) * model_.max_batch;  // of the largest but the ids
  const int64_t room = (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
  inputs_ = DeviceMemory(executor.device(),
                         3 * room + sizeof(int32_t) * model_.max_batch * model_.capacity,
                         "the token ids");
  call_.inputs = {{step::kSampling, inputs_.address()},
                  {step::kSlots, inputs_.address() + room},
                  {step::kLengths, inputs_.address() + 2 * room},
                  {step::kIds, inputs_.address() + 3 * room},
                  {step::kSeen, seen_.address()}};
  call_.outputs = {{step::kLogits, logits_.address()},
                   {step::kPenalised, penalised_.address()},
                   {step::kNext, call_.inputs[step::kIds]},
                   {step::kHistory, history_.address()}};
}

void Stepper::upload(std::span<const int32_t> ids, std::span<const RowInputs> rows) {
  const auto start = [&](const char* name) {
    return &host_inputs_[(call_.inputs.at(name) - inputs_.address()) / sizeof(int32_t)];
  };
  host_inputs_.resize((call_.inputs.at(step::kIds) - inputs_.address()) / sizeof(int32_t));
  int32_t* sampling = start(step::kSampling);
  int32_t* slots = start(step::kSlots);
  int32_t* lengths = start(step::kLengths);
  for (size_t row = 0; row < rows.size(); ++row) {
    std::memcpy(sampling + row * kSamplingWords, &rows[row].sampling, sizeof(Sampling));
    slots[row] = rows[row].slot;
    lengths[row] = rows[row].length;
  }
  host_inputs_.insert(host_inputs_.end(), ids.begin(), ids.end());
  executor_.stream().upload(inputs_.address(), host_inputs_.data(),
                            sizeof(int32_t) * host_inputs_.size());
}

void Stepper::upload_seen(std::span<const int32_t> text, int64_t row) {
  host_seen_ = mark_seen(text, model_.vocabulary);
  executor_.stream().upload(seen_.address() + row * model_.vocabulary, host_seen_.data(),
                            host_seen_.size());
}

// Selects the program for `like`, which is no smaller than `shape`, with the sizes of `shape`.
Selection Stepper::select(const StepShape& shape, const StepShape& like) const {
  Selection selection =
      select_step(executor_.plan(),
                  executor_.complete({{step::kBatch, like.batch}, {step::kTokens, like.tokens}}),
                  like.length, schedule_);
  selection.sizes[step::kBatch] = shape.batch;
  selection.sizes[step::kTokens] = shape.tokens;
  selection.sizes[step::kContext] = shape.length + shape.tokens;
  return selection;
}

const Stepper::BoundStep& Stepper::bound_step(const Selection& selection) {
  const std::pair key(selection.program, selection.sizes);
  if (const auto found = bound_.find(key); found != bound_.end() && epoch_ == executor_.epoch())
    return found->second;
  const Stream& stream = executor_.stream();
  const Program& program = executor_.plan().programs[selection.program];
  BoundProgram bound = executor_.bind(program, selection.sizes, call_);
  if (std::exchange(epoch_, executor_.epoch()) != executor_.epoch()) bound_.clear();
  CudaGraph graph;
  if (program.role == Role::decode && program.schedule == DecodeMode::launches)
    graph = stream.capture([&] { bound.launch(stream); });
  return bound_.emplace(key, BoundStep{std::move(bound), graph}).first->second;
}

// Queues a step, and more if the same launch can run them. Returns how many.
int64_t Stepper::enqueue(const StepShape& shape, int64_t most_steps,
                         const std::optional<StepShape>& like) {
  Selection selection = select(shape, like.value_or(shape));
  const Program& program = executor_.plan().programs[selection.program];
  const Stream& stream = executor_.stream();
  if (program.role == Role::prefill && shape.batch * shape.tokens > kFewTokens) {
    executor_.bind(program, selection.sizes, call_).launch(stream);
    return 1;
  }
  selection.sizes[step::kContext] = model_.capacity;  // so that it handles any length
  const BoundStep& bound = bound_step(selection);
  if (program.schedule == DecodeMode::launches) {
    bound.graph.executable ? stream.replay(bound.graph) : bound.program.launch(stream);
    return 1;
  }
  const int64_t steps = std::min(most_steps, steps_in_a_launch(program));
  try {
    bound.program.launch_steps(stream, static_cast<int32_t>(steps));
    return steps;
  } catch (const NotCoResident& refusal) {
    if (schedule_ == DecodeMode::persistent)
      fail("{}. Give [[schedule=launches]].", refusal.what());
    note_(fmt::format("decoding with a launch for each stage: {}", refusal.what()));
    schedule_ = DecodeMode::launches;
    return enqueue(shape, 1, like);
  }
}

Token Stepper::step(std::span<const int32_t> ids, int64_t batch, int64_t length) {
  const int64_t tokens = std::ssize(ids) / batch;
  std::vector<RowInputs> rows(batch);
  for (int32_t row = 0; row < batch; ++row) rows[row] = {row, static_cast<int32_t>(length)};
  executor_.finish_after([&] {
    upload(ids, rows);
    enqueue({batch, tokens, length});
  });
  return token_in(history_.load_pair(length + tokens));
}

void Stepper::read_logits(std::span<float> logits) const {
  executor_.stream().download(logits.data(), logits_.address(), logits.size_bytes());
  executor_.stream().synchronize();
}

// Gives nothing if a kernel has faulted, since the token then means nothing.
std::optional<Token> Stepper::await_token(int64_t position) const {
  for (int64_t polls = 1; history_.load_pair(position) == kUnwritten; ++polls) {
    if (executor_.has_faulted()) return std::nullopt;
    // Querying the stream is slower than polling memory, but only it reveals a failed launch.
    if (polls % kPollsPerQuery == 0 && executor_.stream().is_idle() &&
        history_.load_pair(position) == kUnwritten && !executor_.has_faulted()) {
      internal_error("the GPU finished without writing the token at position {}", position);
    }
  }
  if (executor_.has_faulted()) return std::nullopt;
  return token_in(history_.load_pair(position));
}

// The prompt's step is queued already, and makes the first token.
bool Stepper::stream_tokens(int64_t length, int64_t count, const TokenCallback& on_token) {
  int64_t queued = 1;
  for (int64_t made = 0; made < count; ++made) {
    // The first token goes out before a decode step is needed, whose kernel may still be compiling.
    // Launches grow with the sequence, so a short one that is stopped leaves little to wait for.
    while (made > 0 && queued < std::min(count, made + 1 + kStepsAhead)) {
      queued += enqueue({1, 1, length + queued - 1},
                        std::min(count - queued, std::max(kStepsAhead, queued / 2)));
    }
    const std::optional<Token> token = await_token(length + made);
    if (!token || !on_token(*token)) return false;
  }
  return true;
}

bool Stepper::generate(std::span<const int32_t> text, int64_t cached, int64_t count,
                       const Sampling& sampling, const TokenCallback& on_token) {
  const int64_t length = std::ssize(text);
  bool completed = false;
  executor_.finish_after([&] {
    if (sampling.repetition_penalty != 1) upload_seen(text, 0);
    const RowInputs row{0, static_cast<int32_t>(cached), sampling};
    upload(text.subspan(cached), {&row, 1});
    for (int64_t i = 0; i < count; ++i) history_.store_pair(length + i, kUnwritten);
    enqueue({1, length - cached, cached});
    completed = stream_tokens(length, count, on_token);
  });
  return completed;
}

}  // namespace tinyfuse
