// Holds the user's options for a model. Anything unset has a default, or comes from a plan.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/plan/select_program.h"
#include "passes/lower/tiles.h"
#include "passes/pass_list.h"

namespace tinyfuse {

enum class DeviceKind { automatic, cpu, cuda };

// Receives the progress of a long task.
using Progress = std::function<void(std::string_view task, int64_t done, int64_t total)>;

struct Options {
  std::string weights;    // a folder, a file, a hub name or "random"
  std::string tokenizer;  // a folder, a file or a hub name
  std::string revision;   // of the checkpoint on the hub; empty for main
  std::string adapter;    // a folder or a hub name
  DeviceKind device = DeviceKind::automatic;
  int ordinal = 0;                           // of the GPU, or the first replica's
  std::optional<std::vector<int>> replicas;  // the GPU of each; empty for one on every GPU
  std::optional<std::string> arch;
  std::optional<Tier> tier;
  std::optional<DType> dtype;
  std::optional<int64_t> max_batch;
  std::optional<int64_t> max_context;
  std::optional<int64_t> cache_memory;          // in bytes
  int64_t forward_batch = 1;                    // as in CompileOptions
  std::map<std::string, std::string> settings;  // config values
  std::set<std::string> disabled;               // passes
  std::optional<DecodeMode> schedule;
  std::optional<Code> quantize;
  bool has_fp8_cache = false;
  std::map<std::string, Tile> tiles;  // as TileSettings::by_hand
  std::set<std::string> donated;      // as in CompileOptions, for a plan that is never saved
  bool speculates = true;             // a request that is no list's may guess tokens

  // Receives what the user should know, such as that the model runs on the CPU.
  std::function<void(const std::string&)> note = [](const std::string&) {};
  Progress progress = [](std::string_view, int64_t, int64_t) {};
};

// From auto, cpu, cuda or cuda:N. Throws an Error for anything else.
void set_device(Options& options, std::string_view name);

// From all, or GPUs' numbers between commas. Throws an Error for anything else.
void set_devices(Options& options, std::string_view list);

}  // namespace tinyfuse
