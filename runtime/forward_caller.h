// Runs a plan's graph on memory and a stream that belong to the caller.
#pragma once

#include <array>
#include <list>
#include <optional>
#include <span>

#include "runtime/executor.h"

namespace tinyfuse {

// The names of a graph's inputs and outputs. A caller with hundreds of them gives only their
// addresses, in this order, which are far quicker to compare than a map.
struct CallNames {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;

  CallAddresses with(std::span<const cuda::Address> addresses) const;
};

class ForwardCaller {
 public:
  ForwardCaller(std::shared_ptr<LoadedPlan> loaded, cuda::Handle stream)
      : executor_(std::move(loaded), stream) {}

  // Queues the call. Throws an Error for sizes that the plan does not allow, and for memory that
  // a kernel could not use. A call like a recent one is not checked or bound again.
  void run(const Bindings& sizes, const CallAddresses& call);
  // Waits for the stream. Throws an Error if a `run` since the last has met an index out of range.
  void finish() { executor_.finish(); }

  // As `run`, but it waits until the indices are checked, and throws for one that is out of range.
  // A call that keeps coming back is replayed from CUDA graphs. An object takes only one of the two
  // kinds of call, and always the same `names`.
  void run_and_check(const Bindings& sizes, const CallNames& names,
                     std::span<const cuda::Address> addresses);

 private:
  struct BoundCall {
    Bindings sizes;
    std::vector<cuda::Address> addresses;
    BoundProgram program;
    int uses = 0;
    // One graph of the launches up to the last index check, and one of the rest.
    std::array<CudaGraph, 2> graphs;
  };

  // `name_them` is called only if no recent call had these sizes and addresses.
  BoundCall& find_or_bind(const Bindings& sizes, std::span<const cuda::Address> addresses,
                          const std::function<CallAddresses()>& name_them);

  void enqueue_part(const BoundCall& bound, CudaGraph& graph, size_t first, size_t end);

  Executor executor_;
  std::optional<Event> checked_;
  std::list<BoundCall> recent_;  // the latest first
  int64_t epoch_ = 0;            // the executor's, when those were bound
};

}  // namespace tinyfuse
