// Implements the thread between a server's event loop and a scheduler.
#include "python/core/streams.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "support/error.h"

namespace tinyfuse::python {
namespace {

// With no limit from the user: half of what a GPU can spare, or this much of the host's memory.
int64_t bytes_to_preallocate(const LoadedModel& model, const Instance& replica) {
  constexpr int64_t kOnCpu = int64_t{1} << 30;
  return model.options().cache_memory.value_or(model.on_gpu() ? replica.spare_bytes() / 2 : kOnCpu);
}

Streams::Load load_of(const Scheduler& scheduler) {
  const KvCache& cache = scheduler.cache();
  return {scheduler.count_waiting(), cache.pool().size() + cache.window_pool().size(),
          cache.pool().available() + cache.window_pool().available()};
}

}  // namespace

Streams::Streams(LoadedModel& model, SharedScheduler& scheduler)
    : model_(model), scheduler_(scheduler) {
  const auto callers = model.keep_context();
  scheduler.order([this](Scheduler& own) {
    own.cache().preallocate(bytes_to_preallocate(model_, scheduler_.model()));
    load_ = load_of(own);
  });
  alarm_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  if (alarm_ < 0) throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
  thread_ = std::thread([this] { drive(); });
}

Streams::~Streams() {
  close();
  ::close(alarm_);
}

void Streams::close() {
  std::unique_lock<std::mutex> lock(mutex_);
  if (std::exchange(is_closed_, true)) return;
  lock.unlock();
  has_work_.notify_one();
  thread_.join();
}

void Streams::add(int64_t number, std::vector<int32_t> prompt, const FullOptions& options,
                  int64_t tenant) {
  scheduler_.require_room(std::ssize(prompt));
  Stream stream{number, model_.prepare(std::move(prompt), options, nullptr)};
  stream.request = stream.generation.take_request();
  stream.request.tenant = tenant;
  const std::scoped_lock lock(mutex_);
  if (stream.generation.has_ended()) {
    publish(stream, nullptr);
    return ring();
  }
  arrived_.push_back(std::move(stream));
  has_work_.notify_one();
}

void Streams::cancel(int64_t number) {
  const std::scoped_lock lock(mutex_);
  cancelled_.insert(number);
  has_work_.notify_one();
}

std::map<int64_t, Chunk> Streams::take() {
  eventfd_t ignored = 0;
  eventfd_read(alarm_, &ignored);
  const std::scoped_lock lock(mutex_);
  is_awaited_ = chunks_.empty();
  return std::exchange(chunks_, {});
}

Streams::Load Streams::load() {
  const std::scoped_lock lock(mutex_);
  return load_;
}

void Streams::ring() {
  if (chunks_.empty() || !(is_awaited_ || is_urgent_)) return;
  is_awaited_ = is_urgent_ = false;
  eventfd_write(alarm_, 1);
}

// Adds an update to its request's chunk, and says whether that is the last.
bool Streams::publish(Stream& stream, const Update* update) {
  Chunk& chunk = chunks_[stream.number];
  const auto add_to_chunk = [&](const FullCompletion& all) {
    chunk.text.append(all.text, std::exchange(stream.text_sent, all.text.size()));
    for (size_t& i = stream.tokens_sent; i < all.tokens.size(); ++i) {
      chunk.tokens.push_back(all.tokens[i]);
      if (!all.likeliest.empty()) chunk.likeliest.push_back(all.likeliest[i]);
    }
    chunk.reused_tokens = all.reused_tokens;
    chunk.guessed_tokens = all.guessed_tokens;
    chunk.kept_guesses = all.kept_guesses;
  };
  is_urgent_ = is_urgent_ || stream.tokens_sent == 0;
  try {
    if (update != nullptr) stream.generation.add(*update);
    add_to_chunk(stream.generation.so_far());
    if (!stream.generation.has_ended()) return false;
    const FullCompletion whole = stream.generation.finish();
    add_to_chunk(whole);
    chunk.stop_reason = whole.stop_reason;
  } catch (const std::exception& error) {
    chunk.error = error.what();
    chunk.has_failed = update == nullptr || update->error.empty() || update->gave_nan;
  }
  is_urgent_ = true;
  return true;
}

void Streams::deliver(const std::vector<Update>& updates, SharedScheduler::Caller& caller) {
  std::vector<decltype(running_)::node_type> ended;
  const std::scoped_lock lock(mutex_);
  for (const Update& update : updates) {
    const auto found = running_.find(update.request);
    if (found == running_.end() || !publish(found->second, &update)) continue;
    caller.cancel(update.request);
    ended.push_back(running_.extract(found));
  }
  ring();
}

void Streams::drive() {
  SharedScheduler::Caller caller(scheduler_);
  for (;;) {
    std::unique_lock<std::mutex> lock(mutex_);
    has_work_.wait(lock, [&] {
      return is_closed_ || !running_.empty() || !arrived_.empty() || !cancelled_.empty();
    });
    if (is_closed_) return;
    std::list<Stream> arrived = std::exchange(arrived_, {});
    const std::set<int64_t> cancelled = std::exchange(cancelled_, {});
    lock.unlock();

    for (Stream& stream : arrived) {
      const int64_t id = caller.add(std::move(stream.request));
      running_.emplace(id, std::move(stream));
    }
    if (!cancelled.empty()) {
      std::erase_if(running_, [&](const auto& each) {
        if (cancelled.contains(each.second.number)) caller.cancel(each.first);
        return cancelled.contains(each.second.number);
      });
    }
    try {
      if (!running_.empty()) deliver(caller.poll(), caller);
      scheduler_.order([this](const Scheduler& own) {
        const Load now = load_of(own);
        const std::scoped_lock held(mutex_);
        load_ = now;
      });
    } catch (...) {  // which the scheduler could lay to no request
      std::vector<Update> failed;
      for (const auto& each : running_)
        failed.push_back({.request = each.first, .failure = std::current_exception()});
      deliver(failed, caller);
    }
  }
}

}  // namespace tinyfuse::python
