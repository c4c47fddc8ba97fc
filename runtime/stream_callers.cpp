// Runs or records calls on callers' streams. A stream's own order keeps its arena safe.
#include "runtime/stream_callers.h"

#include <cstdlib>

#include "support/error.h"

namespace tinyfuse {
namespace {

std::mutex exit_mutex;
bool is_exiting = false;

// Frees a recorded call. The driver calls this, and forbids its own functions there, so another
// thread does the work. That must not run on while the driver shuts down.
void release(void* caller) {
  std::thread([caller] {
    const std::scoped_lock lock(exit_mutex);
    if (!is_exiting) delete static_cast<ForwardCaller*>(caller);
  }).detach();
}

// The caller's CUDA graph may be replayed at any time, so it owns all that the call uses.
void record(const std::shared_ptr<LoadedPlan>& loaded, cuda::Handle stream, const Bindings& sizes,
            const CallAddresses& call) {
  [[maybe_unused]] static const int added = std::atexit([] {
    const std::scoped_lock lock(exit_mutex);
    is_exiting = true;
  });
  const RelaxedCapture relaxed;
  const char* const action = "record a call in a CUDA graph";
  const Driver& api = loaded->device().enter();
  int status = 0;
  cuda::Handle graph = nullptr;
  check_cuda(api.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr), action);
  auto made = std::make_unique<ForwardCaller>(loaded, stream);
  cuda::Handle owner = nullptr;
  check_cuda(api.user_object_create(&owner, made.get(), release, 1, cuda::kNoDestructorSync),
             action);
  ForwardCaller* caller = made.release();
  check_cuda(api.graph_retain(graph, owner, 1, cuda::kMoveReference), action);
  caller->run(sizes, call);
}

}  // namespace

void StreamCallers::run(cuda::Handle stream, const Bindings& sizes,
                        std::span<const cuda::Address> addresses) {
  if (Stream(loaded_->device(), stream).is_captured())
    return record(loaded_, stream, sizes, names_.with(addresses));
  const bool is_per_thread = reinterpret_cast<uintptr_t>(stream) == cuda::kStreamPerThread;
  std::unique_lock<std::mutex> finding(mutex_);
  OfStream& own =
      streams_[{stream, is_per_thread ? std::this_thread::get_id() : std::thread::id()}];
  finding.unlock();

  const std::lock_guard<std::mutex> lock(own.mutex);
  if (!own.caller) own.caller.emplace(loaded_, stream);
  own.caller->run_and_check(sizes, names_, addresses);
}

}  // namespace tinyfuse
