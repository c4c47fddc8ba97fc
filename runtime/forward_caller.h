// Runs a plan's graph on memory and a stream that belong to the caller.
#pragma once

#include <list>
#include <optional>

#include "runtime/executor.h"

namespace tinyfuse {

class ForwardCaller {
 public:
  // With `replays`, a call that keeps coming back becomes a CUDA graph.
  ForwardCaller(std::shared_ptr<LoadedPlan> loaded, cuda::Handle stream, bool replays = false)
      : executor_(std::move(loaded), stream), replays_(replays) {}

  // Queues the call. Throws an Error for sizes that the plan does not allow, and for memory that
  // a kernel could not use. A call like a recent one is not checked or bound again.
  void run(const Bindings& sizes, const CallAddresses& call);
  bool has_faulted() const { return executor_.has_faulted(); }
  void finish() { executor_.finish(); }

 private:
  struct BoundCall {
    Bindings sizes;
    CallAddresses addresses;
    BoundProgram program;
    int uses = 0;
    std::optional<CudaGraph> graph;
  };

  BoundCall& find_or_bind(const Bindings& sizes, const CallAddresses& call);

  Executor executor_;
  bool replays_;
  std::list<BoundCall> recent_;  // the latest first
  int64_t epoch_ = 0;            // the executor's, when those were bound
};

}  // namespace tinyfuse
