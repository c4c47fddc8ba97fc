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
  StreamCallers(std::shared_ptr<LoadedPlan> loaded, CallNames names)
      : loaded_(std::move(loaded)), names_(std::move(names)) {}

  // Queues the call, and throws an Error for an index that is out of range. If the stream is being
  // captured it records the call instead, and such an index makes a replay's float outputs NaN.
  void run(cuda::Handle stream, const Bindings& sizes, std::span<const cuda::Address> addresses);

 private:
  struct OfStream {
    std::mutex mutex;
    std::optional<ForwardCaller> caller;
  };

  std::shared_ptr<LoadedPlan> loaded_;
  CallNames names_;
  std::mutex mutex_;
  std::map<std::pair<cuda::Handle, std::thread::id>, OfStream> streams_;
};

}  // namespace tinyfuse
