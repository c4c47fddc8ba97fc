// What all users of a plan share on a GPU: its kernels and its weights.
#pragma once

#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/evaluate.h"
#include "ir/plan.h"
#include "runtime/device.h"

namespace tinyfuse {

// Gives the cubins of the plan's kernels at these indices, as build_cubins does.
using CubinSource = std::function<std::vector<std::string>(const Plan&, const std::vector<int>&)>;

// What to have ready when loading ends.
struct Preload {
  std::set<Role> roles;       // only these can run, since only their weights are on the GPU
  std::vector<int> programs;  // the kernels of any other are loaded when it first runs
};

// Throws an Error that names the card and the way out.
void require_runs_on(const Target& target, const Gpu& gpu);

class LoadedPlan {
 public:
  // `checkpoint` serves the weight nodes of plan.weights, from several threads at once. Neither it
  // nor its tensors are kept.
  LoadedPlan(Plan plan, const Gpu& gpu, const Preload& preload, const LeafSource& checkpoint,
             CubinSource cubins);

  const Plan& plan() const { return plan_; }
  const Device& device() const { return *device_; }
  cuda::Address weight(const std::string& name) const;

  // One for each of the plan's kernels, of which the program's own are not null. Thread-safe.
  std::vector<cuda::Handle> functions_for(const Program& program);

 private:
  void upload_weights(const std::set<Role>& roles, const LeafSource& checkpoint);
  std::vector<int> missing_kernels(const std::vector<const Program*>& programs) const;
  void load_kernels(const std::vector<int>& kernels, const std::vector<std::string>& cubins);

  Plan plan_;
  CubinSource cubins_;
  std::optional<Device> device_;  // opened while the kernels compile
  DeviceMemory weights_;
  std::map<std::string, size_t> weight_offsets_;
  std::mutex functions_mutex_;
  std::map<int, LoadedKernel> functions_;
  // A persistent kernel takes longest to compile, and a prompt's first token does not need it.
  std::vector<int> late_kernels_;
  std::future<std::vector<std::string>> late_cubins_;
};

}  // namespace tinyfuse
