// Holds what all users of a plan share on a GPU: its kernels and its weights.
#pragma once

#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/plan/plan.h"
#include "runtime/staged_copier.h"

namespace tinyfuse {

class InputFile;
class LoadedPlan;

// Gives the cubins of the plan's kernels at these indices, as build_cubins does, or one cubin
// that holds them all.
using CubinSource = std::function<std::vector<std::string>(const Plan&, const std::vector<int>&)>;

// Gives a weight buffer's bytes by name, ready for the GPU. Several threads call it at once.
using WeightSource = std::function<WeightBytes(const std::string& name)>;
// Fills some of the weight buffers that are `lacking` in a faster way, and takes them off that
// list.
using WeightStreamer =
    std::function<void(const LoadedPlan&, StagedCopier&, std::set<std::string>& lacking)>;

// Reads weights that lie in a file at these offsets, and have these sizes.
WeightSource weights_in_file(std::shared_ptr<const InputFile> file,
                             std::map<std::string, size_t> sizes,
                             std::map<std::string, size_t> offsets);

// The size of each weight buffer that the plan's programs of these roles read.
std::map<std::string, size_t> weight_sizes(const Plan& plan, const std::set<Role>& roles);

inline const std::set<Role> kEveryRole = {Role::forward, Role::prefill, Role::decode, Role::score,
                                          Role::encode};

// What to have ready when loading ends.
struct Preload {
  std::set<Role> roles;       // only these can run, since only their weights are on the GPU
  std::vector<int> programs;  // the kernels of any other are loaded when it first runs
};

// Throws an Error that names the card and the way out.
void require_runs_on(const Target& target, const Gpu& gpu);

class LoadedPlan {
 public:
  // Neither `weights` nor its bytes are kept.
  LoadedPlan(Plan plan, const Gpu& gpu, const Preload& preload, const WeightSource& weights,
             CubinSource cubins, const WeightStreamer& streamer = nullptr);

  const Plan& plan() const { return plan_; }
  const Device& device() const { return *device_; }
  cuda::Address weight(const std::string& name) const;

  // One for each of the plan's kernels, of which the program's own are not null. Thread-safe.
  std::vector<cuda::Handle> functions_for(const Program& program);
  void load_every_program();  // after which no call waits for a kernel

 private:
  void upload_weights(const std::set<Role>& roles, const WeightSource& source,
                      const WeightStreamer& streamer);
  void load_kernels(const std::vector<int>& kernels, const std::vector<std::string>& cubins);

  Plan plan_;
  CubinSource cubins_;
  std::optional<Device> device_;  // opened while the kernels compile
  DeviceMemory weights_;
  std::map<std::string, size_t> weight_offsets_;
  std::mutex functions_mutex_;
  std::vector<Module> modules_;
  std::vector<cuda::Handle> functions_;  // by kernel; null until it is loaded
  // A persistent kernel takes longest to compile, and a prompt's first token does not need it.
  std::vector<int> late_kernels_;
  std::future<std::vector<std::string>> late_cubins_;
};

}  // namespace tinyfuse
