// Loads a plan onto a GPU. NVRTC runs while the context is created and the weights are uploaded.
#include "runtime/loaded_plan.h"

#include <algorithm>
#include <future>

#include "ir/plan/select_program.h"
#include "support/error.h"
#include "support/io/input_file.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

std::string how_to_shrink_weights(const Plan& plan) {
  const bool is_narrow = plan.dtype && is_half(*plan.dtype);
  if (plan.quantize) return "Use a smaller model, or a GPU with more memory free.";
  return phrase("Compile with {}[[quantize=int8]], or use a GPU with more memory free.",
                is_narrow ? "" : phrase("[[dtype=f16]] or "));
}

}  // namespace

WeightSource weights_in_file(std::shared_ptr<const InputFile> file,
                             std::map<std::string, size_t> sizes,
                             std::map<std::string, size_t> offsets) {
  return [file = std::move(file), offsets = std::move(offsets),
          sizes = std::move(sizes)](const std::string& name) {
    const auto offset = offsets.find(name);
    const size_t size = sizes.at(name);
    if (offset == offsets.end() || offset->second > file->size() ||
        size > file->size() - offset->second) {
      fail("{}: it lacks the weight \"{}\", so it is cut off or is another model's",
           file->path().string(), name);
    }
    return WeightBytes{size, [file, start = offset->second](size_t at, std::span<std::byte> to) {
                         file->read(start + at, to);
                       }};
  };
}

std::map<std::string, size_t> weight_sizes(const Plan& plan, const std::set<Role>& roles) {
  std::map<std::string, size_t> sizes;
  for (const Program& program : plan.programs) {
    for (const Buffer& buffer : program.buffers) {
      if (roles.contains(program.role) && buffer.storage == Storage::weight)
        sizes[buffer.name] = evaluate(byte_count(buffer.type), {});
    }
  }
  return sizes;
}

void require_runs_on(const Target& target, const Gpu& gpu) {
  if (runs_on(target, gpu)) return;
  fail("code for {} does not run on cuda:{} ({}, sm_{}). Compile the model with [[arch=sm_{}]].",
       target.arch(), gpu.ordinal, gpu.name, gpu.capability, gpu.capability);
}

LoadedPlan::LoadedPlan(Plan plan, const Gpu& gpu, const Preload& preload,
                       const WeightSource& weights, CubinSource cubins,
                       const WeightStreamer& streamer)
    : plan_(std::move(plan)), cubins_(std::move(cubins)), functions_(plan_.kernels.size()) {
  require_runs_on(plan_.target, gpu);
  std::vector<int> kernels;
  for (const int kernel : kernels_of(plan_, preload.programs))
    (plan_.kernels[kernel].bodies.empty() ? kernels : late_kernels_).push_back(kernel);
  if (!late_kernels_.empty())
    late_cubins_ = std::async(std::launch::async, [this] { return cubins_(plan_, late_kernels_); });
  auto compiled = std::async(std::launch::async, [&] { return cubins_(plan_, kernels); });
  device_.emplace(gpu);
  upload_weights(preload.roles, weights, streamer);
  load_kernels(kernels, compiled.get());
  if (late_cubins_.valid() &&
      late_cubins_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    load_kernels(late_kernels_, late_cubins_.get());
}

void LoadedPlan::upload_weights(const std::set<Role>& roles, const WeightSource& source,
                                const WeightStreamer& streamer) {
  const std::map<std::string, size_t> sizes = weight_sizes(plan_, roles);
  std::set<std::string> lacking;
  size_t total = 0;
  for (const auto& [name, bytes] : sizes) {
    lacking.insert(name);
    weight_offsets_[name] = total;
    total += bytes + -bytes % kBufferAlignment;
  }
  weights_ = DeviceMemory(device(), total, "the weights", how_to_shrink_weights(plan_));
  StagedCopier copier(device(), total);
  if (streamer) streamer(*this, copier, lacking);

  // The largest go first, so that no thread is left with one at the end.
  std::vector<std::string> names(lacking.begin(), lacking.end());
  std::ranges::sort(names, std::greater(), [&](const std::string& name) { return sizes.at(name); });
  parallel_for(names.size(), [&](size_t i) {
    const WeightBytes given = source(names[i]);
    if (given.size != sizes.at(names[i]))
      internal_error("the weight \"{}\" has the wrong size", names[i]);
    copier.upload(weight(names[i]), given, 1);
  });
}

cuda::Address LoadedPlan::weight(const std::string& name) const {
  const auto found = weight_offsets_.find(name);
  if (found == weight_offsets_.end()) internal_error("the weight \"{}\" was not loaded", name);
  return weights_.address() + found->second;
}

void LoadedPlan::load_kernels(const std::vector<int>& kernels,
                              const std::vector<std::string>& cubins) {
  for (size_t i = 0; i < kernels.size(); ++i) {
    const KernelCode& kernel = plan_.kernels[kernels[i]];
    if (i < cubins.size()) modules_.emplace_back(device(), kernel.name, cubins[i]);
    functions_[kernels[i]] = modules_.back().function(kernel);
  }
}

std::vector<cuda::Handle> LoadedPlan::functions_for(const Program& program) {
  const std::lock_guard<std::mutex> lock(functions_mutex_);
  if (program.schedule == DecodeMode::persistent && late_cubins_.valid())
    load_kernels(late_kernels_, late_cubins_.get());
  std::vector<int> missing = kernels_of(program);
  std::erase_if(missing, [&](int kernel) { return functions_[kernel] != nullptr; });
  if (!missing.empty()) load_kernels(missing, cubins_(plan_, missing));
  return functions_;
}

void LoadedPlan::load_every_program() {
  for (const Program& program : plan_.programs) functions_for(program);
}

}  // namespace tinyfuse
