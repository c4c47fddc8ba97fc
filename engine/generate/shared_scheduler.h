// Lets any number of threads share one scheduler, and so share its steps.
//
// It has no thread of its own. A caller who waits drives the scheduler for all, a token at a time,
// unless another is doing so. So a lone request never passes between threads, and a caller who is
// busy with its tokens holds nobody up.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "engine/generate/scheduler.h"

namespace tinyfuse {

class SharedScheduler {
 public:
  SharedScheduler(std::unique_ptr<Instance> model, std::optional<int64_t> cache_bytes)
      : model_(std::move(model)), scheduler_(*model_, cache_bytes) {}

  const Instance& model() const { return *model_; }
  void require_room(int64_t tokens) const { scheduler_.cache().require_room(tokens); }
  // Does some work on the scheduler now, or leaves that to the thread that is driving.
  void order(std::function<void(Scheduler&)> work);

  // One thread's requests. Those that have not ended are cancelled when it goes.
  class Caller {
   public:
    explicit Caller(SharedScheduler& shared) : shared_(shared) {}
    Caller(const Caller&) = delete;
    Caller& operator=(const Caller&) = delete;
    ~Caller();

    int64_t add(Request request);  // gives its id
    void cancel(int64_t id);
    std::vector<Update> poll();  // after one token or one chunk, of any caller's
    // Gives at least one update. Some request must not have ended.
    std::vector<Update> wait();

   private:
    friend SharedScheduler;
    SharedScheduler& shared_;
    std::vector<Update> updates_;
  };

 private:
  void drive(std::unique_lock<std::mutex>& lock, bool advances);

  std::unique_ptr<Instance> model_;
  Scheduler scheduler_;  // which only the driver touches
  std::mutex mutex_;     // for all that follows, and each caller's updates
  std::condition_variable has_driven_;
  bool is_driven_ = false;
  std::vector<std::function<void(Scheduler&)>> orders_;  // for the scheduler, from any thread
  std::map<int64_t, Caller*> callers_;                   // of each request that has not ended
  int64_t last_id_ = 0;
};

}  // namespace tinyfuse
