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

  // Queues the call, and throws an Error for an index that is out of range. If the stream is being
  // captured it records the call instead, and such an index makes a replay's float outputs NaN.
  void run(cuda::Handle stream, const Bindings& sizes, const CallAddresses& call);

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
