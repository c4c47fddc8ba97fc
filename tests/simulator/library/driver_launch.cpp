// Stands in for libcuda: modules, tensor maps and launches, refused where the driver refuses them.
#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <fstream>
#include <span>

#include "device_memory.h"
#include "driver.h"
#include "machine.h"
#include "scratch_folder.h"
#include "tensor_map.h"

namespace simulator {

struct Function {
  std::shared_ptr<void> library;
  std::string name;
  const Entry* entry = nullptr;
  int card = 0;
  int shared_limit = kDefaultSharedLimit;
};

struct Module {
  std::shared_ptr<void> library;
  int card = 0;
  std::map<std::string, Function> functions;
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  Index grid;
  Index block;
  u32 shared_bytes;
  Stream* stream;
  const LaunchAttribute* attributes;
  u32 attribute_count;
};

namespace {

constexpr int kMaxDynamicShared = 8;  // attributes of a function
constexpr int kSharedCarveout = 9;
constexpr int kCooperative = 2;  // attributes of a launch
constexpr int kProgrammaticSerialization = 6;

std::shared_ptr<void> open_image(const char* image) {
  require(std::strncmp(image, ELFMAG, SELFMAG) == 0, kInvalidImage, "the image is not a cubin");
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  require(header.e_machine != EM_CUDA, kInvalidImage, "the simulator cannot run a real cubin");
  // The caller gives no size, but the section headers come last.
  const size_t bytes = header.e_shoff + size_t{header.e_shnum} * header.e_shentsize;
  const ScratchFolder folder;
  const std::string path = folder.path / "kernel.so";
  std::ofstream(path, std::ios::binary) << std::string_view(image, bytes);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Refusal(kInvalidImage, dlerror());
  return {library, dlclose};
}

Launch checked_launch(const LaunchConfig& config, const Function& function) {
  const auto& [grid, block, shared_bytes, stream, attributes, attribute_count] = config;
  const std::string& name = function.name;
  require(grid.y == 1 && grid.z == 1 && block.y == 1 && block.z == 1, kNotSupported,
          "kernel {}: only one-dimensional launches are simulated", name);
  require(grid.x >= 1 && grid.x < 1u << 31, kInvalidValue, "kernel {}: {} blocks", name, grid.x);
  require(grid.x % function.entry->cluster == 0, kInvalidValue,
          "kernel {}: {} blocks do not make whole pairs", name, grid.x);
  const u32 max_threads = std::min(function.entry->max_threads, 1024);
  require(block.x >= 1 && block.x <= max_threads, kInvalidValue,
          "kernel {}: {} threads, where it takes 1 to {}", name, block.x, max_threads);
  require(shared_bytes <= function.shared_limit, kInvalidValue,
          "kernel {}: {} bytes of shared memory, over its limit of {}", name, shared_bytes,
          function.shared_limit);
  Launch launch = {name, function.entry, grid.x, block.x, shared_bytes};
  for (const auto& [id, value] : std::span(attributes, attribute_count)) {
    if (id == kProgrammaticSerialization) {
      launch.dependent = value[0] != 0;
    } else {
      require(id == kCooperative, kNotSupported, "launch attribute {} is not simulated", id);
      require(value[0] == 0 || grid.x <= resident_blocks(launch), kCooperativeLaunchTooLarge,
              "kernel {}: {} cooperating blocks do not fit on the card", name, grid.x);
    }
  }
  return launch;
}

// The bytes in an element of a CUtensorMapDataType.
u64 element_bytes(int type) {
  constexpr int kFloat16 = 6;
  constexpr int kFloat32 = 7;
  constexpr int kBFloat16 = 9;
  constexpr std::array<u64, 4> kIntegers = {1, 2, 4, 4};
  if (type == kFloat16 || type == kBFloat16) return 2;
  if (type == kFloat32) return 4;
  require(type >= 0 && type < 4, kNotSupported, "tensor map: type {} is not simulated", type);
  return kIntegers[type];
}

}  // namespace
}  // namespace simulator

using namespace simulator;

extern "C" {

EXPORT int cuModuleLoadData(Module** module, const char* image) {
  return context_call([&] {
    const std::shared_ptr<void> library = open_image(image);
    const auto* architecture = static_cast<int*>(dlsym(library.get(), "module_architecture"));
    require(architecture != nullptr && *architecture == 90, kNoBinaryForGpu,
            "the cubin was not compiled for sm_90");
    *module = new Module{library, current_card};
  });
}

EXPORT int cuModuleUnload(Module* module) {
  return driver_call([&] { delete module; });
}

EXPORT int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return driver_call([&] {
    const void* entry = dlsym(module->library.get(), fmt::format("{}_entry", name).c_str());
    require(entry != nullptr, kNotFound, "the module has no kernel {}", name);
    const Function found = {module->library, name, static_cast<const Entry*>(entry), module->card};
    *function = &module->functions.try_emplace(name, found).first->second;
  });
}

EXPORT int cuFuncSetAttribute(Function* function, int attribute, int value) {
  return driver_call([&] {
    if (attribute == kSharedCarveout) {
      return require(value >= -1 && value <= 100, kInvalidValue, "a carve-out of {}%", value);
    }
    require(attribute == kMaxDynamicShared, kNotSupported, "function attribute {} is not simulated",
            attribute);
    require(value >= 0 && value <= kHighestSharedLimit, kInvalidValue,
            "kernel {}: {} bytes of shared memory, over the card's limit of {}", function->name,
            value, kHighestSharedLimit);
    function->shared_limit = value;
  });
}

EXPORT int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments,
                            void**) {
  return context_call([&] {
    check_card(function->card, "a kernel");
    Launch launch = checked_launch(*config, *function);
    // The arguments are copied, for a graph to keep. None is larger than a tensor map.
    std::vector<TensorMap> values(launch.entry->parameters);
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t bytes = launch.entry->parameter_bytes[i];
      require(bytes <= sizeof(TensorMap), kNotSupported, "a parameter has {} bytes", bytes);
      require(arguments != nullptr && arguments[i] != nullptr, kInvalidValue,
              "kernel {}: argument {} is missing", launch.name, i);
      std::memcpy(&values[i], arguments[i], bytes);
    }
    enqueue(config->stream, [launch, values, keep_loaded = function->library]() mutable {
      launch.arguments.clear();
      for (TensorMap& value : values) launch.arguments.push_back(&value);
      const std::string diagnosis = run(launch);
      require(diagnosis.empty(), kLaunchFailed, "{}", diagnosis);
    });
  });
}

EXPORT int cuTensorMapEncodeTiled(void* map, int type, u32 rank, const std::byte* base,
                                  const uint64_t* extents, const uint64_t* byte_strides,
                                  const u32* box, const u32* element_strides, int interleave,
                                  int swizzle, int /*l2_promotion*/, int fill) {
  constexpr int kSwizzle128 = 3;
  const auto check = [](bool holds, const char* rule) {
    require(holds, kInvalidValue, "tensor map: {}", rule);
  };
  return context_call([&] {
    check(reinterpret_cast<uintptr_t>(map) % 64 == 0, "it must lie on a multiple of 64 bytes");
    check(base != nullptr && reinterpret_cast<uintptr_t>(base) % 16 == 0,
          "the base must be a multiple of 16 bytes");
    check(rank >= 1 && rank <= 5, "the rank must be 1 to 5");
    TensorLayout layout = {.rank = rank, .base = base, .swizzled = swizzle == kSwizzle128};
    u64 box_bytes = element_bytes(type);
    for (u32 axis = 0; axis < rank; ++axis) {
      check(extents[axis] >= 1 && extents[axis] <= u64{1} << 32, "an extent must be 1 to 2^32");
      check(box[axis] >= 1 && box[axis] <= 256, "a side of the box must be 1 to 256");
      const u64 stride = axis == 0 ? element_bytes(type) : byte_strides[axis - 1];
      check(axis == 0 || (stride % 16 == 0 && stride < u64{1} << 40),
            "a stride must be a multiple of 16 bytes below 2^40");
      if (axis > 0) {
        const u64 last = layout.byte_strides[axis - 1];
        check(stride % last == 0 && stride / last >= extents[axis - 1],
              "strides must nest: each a multiple of the one before, spanning that whole axis");
      }
      require(element_strides[axis] == 1, kNotSupported, "tensor map: steps are not simulated");
      layout.extents[axis] = extents[axis];
      layout.byte_strides[axis] = stride;
      layout.box[axis] = box[axis];
      box_bytes *= box[axis];
    }
    const u64 row_bytes = box[0] * element_bytes(type);
    check(row_bytes % 16 == 0, "a row of the box must be a multiple of 16 bytes");
    check(!layout.swizzled || row_bytes <= 128, "a row of the box must fit in the swizzle");
    check(box_bytes <= kSharedPerMultiprocessor, "the box must fit in shared memory");
    require(interleave == 0 && fill == 0 && (layout.swizzled ? row_bytes == 128 : swizzle == 0),
            kNotSupported,
            "tensor map: only plain rows and swizzled rows of 128 bytes, filled with zeros, are "
            "simulated");
    std::memset(map, 0, sizeof(TensorMap));
    std::memcpy(map, &layout, sizeof layout);
  });
}
}
