// Binds a program to its sizes and addresses, so that launching it computes nothing.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ir/plan/plan.h"
#include "runtime/cuda/device.h"
#include "tinyfuse/error.h"

namespace tinyfuse {

// The card cannot hold all of a persistent kernel's blocks at once. Nothing was launched.
struct NotCoResident : Error {
  using Error::Error;
};

// Whether the launch may meet a position that is out of range, and raise the fault flag.
bool checks_positions(const Plan& plan, const Program& program, const Launch& launch);

// The input and the output of a launch of kCopyKind, as buffers.
std::optional<std::pair<int, int>> copied_buffers(const Plan& plan, const Launch& launch);

class BoundProgram {
 public:
  // `addresses` has one for each of the program's buffers, and `functions` one for each of the
  // plan's kernels. The memory and the functions must outlast every launch, and so must this
  // object if the program is persistent.
  BoundProgram(const Plan& plan, const Program& program, const Bindings& sizes,
               std::vector<cuda::Address> addresses, cuda::Address exchange,
               std::span<const cuda::Handle> functions, const Stream& stream);
  // The driver's argument lists point into this object's vectors, which a move leaves in place.
  BoundProgram(const BoundProgram&) = delete;
  BoundProgram(BoundProgram&&) = default;

  cuda::Address address(int buffer) const { return addresses_[buffer]; }
  size_t launch_count() const { return launches_.size(); }

  // The number of launches up to and including the last that bounds-checks positions.
  size_t checking_launches() const { return checking_launches_; }

  void launch(const Stream& stream) const;
  // Queues the launches from `first` up to `end`, of a program that is not persistent.
  void launch_range(const Stream& stream, size_t first, size_t end) const;
  // Runs several steps of a persistent program. Unless `clocks` is 0, it gets a u32 for each step,
  // stage and block: the time in nanoseconds at which that block ended that stage.
  void launch_steps(const Stream& stream, int32_t steps, cuda::Address clocks = 0) const;
  // Runs only the launch at this index of the program, after all earlier work has ended.
  void launch_one(const Stream& stream, size_t index) const;

 private:
  using Value = std::variant<cuda::Address, int32_t, int64_t, cuda::TensorMap>;

  struct BoundLaunch {
    std::string action;  // for messages
    cuda::Handle function = nullptr;
    unsigned blocks = 0;
    unsigned threads = 0;
    unsigned shared_bytes = 0;
    bool opens_call = false;  // as in Kernel
    std::vector<Value> values;
    std::vector<void*> arguments;
  };

  Value bind(const Argument& argument, const Program& program, const Bindings& sizes) const;
  void upload_table(const Launch& launch, const Program& program, const Bindings& sizes,
                    const Stream& stream);
  static void enqueue(const Stream& stream, const BoundLaunch& launch, std::vector<void*> arguments,
                      std::optional<int> attribute);

  std::vector<cuda::Address> addresses_;
  std::vector<BoundLaunch> launches_;
  size_t checking_launches_ = 0;
  bool dependent_launch_;
  cuda::Address exchange_;
  std::optional<DeviceMemory> table_;  // of a persistent program's stages
};

}  // namespace tinyfuse
