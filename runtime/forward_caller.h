// Runs a plan's graph on memory and a stream that belong to the caller.
#pragma once

#include <optional>

#include "runtime/executor.h"

namespace tinyfuse {

class ForwardCaller {
 public:
  ForwardCaller(std::shared_ptr<LoadedPlan> loaded, cuda::Handle stream)
      : executor_(std::move(loaded), stream) {}

  // Queues the call. Throws an Error for sizes that the plan does not allow, and for memory that
  // a kernel could not use. A call like the one before it is not checked or bound again.
  void run(const Bindings& sizes, const CallAddresses& call);
  void finish() { executor_.finish(); }

 private:
  struct BoundCall {
    Bindings sizes;
    CallAddresses addresses;
    BoundProgram program;
  };

  Executor executor_;
  std::optional<BoundCall> latest_;
};

}  // namespace tinyfuse
