// Runs a plan's graph on whichever stream each call names, as a framework's op must.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "runtime/forward_caller.h"

namespace tinyfuse {

// Each stream gets its own memory for intermediate results. Any thread may call at any time.
class StreamCallers {
 public:
  explicit StreamCallers(std::shared_ptr<LoadedPlan> loaded) : loaded_(std::move(loaded)) {}

  // Queues the call, or records it if the stream is being captured. With `reports_faults`, a graph
  // that can meet an index out of range is waited for, and throws. Otherwise a later call does.
  void run(cuda::Handle stream, const Bindings& sizes, const CallAddresses& call,
           bool reports_faults);

 private:
  struct OfStream {
    std::mutex mutex;
    std::optional<ForwardCaller> caller;
  };

  std::shared_ptr<LoadedPlan> loaded_;
  std::mutex mutex_;
  std::map<std::pair<cuda::Handle, std::thread::id>, OfStream> streams_;
};

}  // namespace tinyfuse
