// Runs a loaded plan for one user, who owns a stream, the arena and the state between calls.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "ir/tensor.h"
#include "runtime/launcher.h"
#include "runtime/loaded_plan.h"

namespace tinyfuse {

// The caller's device memory for a program's input and output buffers, by name.
struct CallAddresses {
  std::map<std::string, cuda::Address> inputs;
  std::map<std::string, cuda::Address> outputs;

  bool operator==(const CallAddresses&) const = default;
};

// A call that is kept bound, and after a few runs is replayed from a CUDA graph.
struct RecurringCall {
  BoundProgram program;
  int64_t runs = 0;
  CudaGraph graph;
  int64_t used_at = 0;

  void launch(const Stream& stream);
};

class Executor {
 public:
  explicit Executor(std::shared_ptr<LoadedPlan> loaded,
                    std::optional<cuda::Handle> callers_stream = std::nullopt);

  const std::shared_ptr<LoadedPlan>& loaded() const { return loaded_; }
  const Plan& plan() const { return loaded_->plan(); }
  const Device& device() const { return loaded_->device(); }
  const Stream& stream() const { return stream_; }

  // Adds the symbols that depend on the card. Every other method expects sizes that have them.
  Bindings complete(Bindings sizes) const;

  // Allocates only if the call needs more memory than any before it. That changes `epoch`, and
  // programs that were bound or captured in an earlier epoch must not be launched again.
  BoundProgram bind(const Program& program, const Bindings& sizes, const CallAddresses& call);
  int64_t epoch() const { return epoch_; }
  // The same, but only once for sizes that keep coming. The memory of `call` must be the executor's
  // own.
  RecurringCall& bind_once(const Program& program, const Bindings& sizes,
                           const CallAddresses& call);

  // Where a state buffer is. One that must grow for these sizes keeps its values, and gains zeros.
  cuda::Address state(const Buffer& buffer, const Bindings& sizes);
  // The executor's own memory for an input or an output, which is reused by the next call.
  cuda::Address scratch(Storage storage, const std::string& name, size_t bytes);

  // Copies the program's inputs to such memory, and allocates its outputs there.
  CallAddresses stage(const Program& program, const Bindings& sizes, const Tensors& inputs);
  // Waits for the stream.
  Tensor read(cuda::Address address, const TensorType& type, const Bindings& sizes) const;

  // Whether a kernel has met an index out of range or timed out so far. It does not wait.
  bool has_faulted() const { return fault_.load(0) != 0 || fault_.load(1) != 0; }
  // Waits for the stream. If a kernel has faulted, clears the flag and throws an Error.
  void finish();
  // Finishes even if `enqueue` throws, since what it queued may use memory that is about to go.
  void finish_after(const std::function<void()>& enqueue);

  // All of the above, from host tensors to host tensors. A call whose sizes recur is kept bound.
  Tensors run(const Program& program, const Bindings& sizes, const Tensors& inputs,
              bool recurs = false);

 private:
  void end_epoch();
  bool grow(DeviceMemory& memory, size_t bytes, std::string_view purpose);

  std::shared_ptr<LoadedPlan> loaded_;
  Stream stream_;
  SharedWords fault_;  // in host memory, so that watching it costs no copy
  DeviceMemory arena_;
  DeviceMemory exchange_;
  std::map<std::pair<Storage, std::string>, DeviceMemory> named_;
  mutable std::unique_ptr<StagedCopier> copier_;  // for large outputs
  int64_t epoch_ = 0;
  int64_t uses_ = 0;
  std::map<std::pair<const Program*, Bindings>, RecurringCall> recurring_;
};

}  // namespace tinyfuse
