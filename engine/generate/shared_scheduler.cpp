// Implements the turns that threads take at driving a scheduler. No lock is held during a step.
#include "engine/generate/shared_scheduler.h"

#include <chrono>

#include "support/interruption.h"

namespace tinyfuse {

// Carries out the orders, also those that come meanwhile, since their givers may not wait.
void SharedScheduler::drive(std::unique_lock<std::mutex>& lock, bool advances) {
  if (std::exchange(is_driven_, true)) return;
  std::exception_ptr failure;
  do {
    const auto orders = std::exchange(orders_, {});
    lock.unlock();
    try {
      for (const auto& work : orders) work(scheduler_);
      std::exchange(advances, false) ? scheduler_.advance() : scheduler_.settle();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    for (Update& update : scheduler_.take_updates()) {
      const auto caller = callers_.find(update.request);
      if (caller == callers_.end()) continue;
      if (caller->second->updates_.emplace_back(std::move(update)).has_ended)
        callers_.erase(caller);
    }
  } while (!orders_.empty());
  is_driven_ = false;
  has_driven_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

void SharedScheduler::order(std::function<void(Scheduler&)> work) {
  std::unique_lock<std::mutex> lock(mutex_);
  orders_.push_back(std::move(work));
  drive(lock, false);
}

SharedScheduler::Caller::~Caller() {
  std::unique_lock<std::mutex> lock(shared_.mutex_);
  std::erase_if(shared_.callers_, [&](const std::pair<const int64_t, Caller*>& each) {
    if (each.second != this) return false;
    shared_.orders_.emplace_back([id = each.first](Scheduler& to) { to.cancel(id); });
    return true;
  });
  try {
    shared_.drive(lock, false);
  } catch (...) {  // the next caller meets it again
  }
}

int64_t SharedScheduler::Caller::add(Request request) {
  const std::scoped_lock lock(shared_.mutex_);
  const int64_t id = ++shared_.last_id_;
  shared_.callers_[id] = this;
  shared_.orders_.emplace_back([id, request = std::move(request)](Scheduler& to) mutable {
    to.add(id, std::move(request));
  });
  return id;
}

void SharedScheduler::Caller::cancel(int64_t id) {
  const std::scoped_lock lock(shared_.mutex_);
  shared_.callers_.erase(id);
  shared_.orders_.emplace_back([id](Scheduler& to) { to.cancel(id); });
}

std::vector<Update> SharedScheduler::Caller::poll() {
  check_interruption();
  std::unique_lock<std::mutex> lock(shared_.mutex_);
  if (updates_.empty() && shared_.is_driven_)
    shared_.has_driven_.wait_for(lock, std::chrono::milliseconds(100));
  if (updates_.empty()) shared_.drive(lock, true);
  return std::exchange(updates_, {});
}

std::vector<Update> SharedScheduler::Caller::wait() {
  for (;;) {
    if (std::vector<Update> updates = poll(); !updates.empty()) return updates;
  }
}

}  // namespace tinyfuse
