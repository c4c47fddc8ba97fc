// Walks and prints programs.
#include "ir/plan/plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "support/names.h"

namespace tinyfuse {
namespace {

std::string print_launches(const std::vector<Launch>& launches, const std::string& prefix) {
  std::string text;
  for (const Launch& launch : launches) {
    std::vector<std::string> reads;
    std::vector<std::string> writes;
    for (const int buffer : buffers_of(launch))
      (std::ranges::count(launch.writes, buffer) > 0 ? writes : reads)
          .push_back(fmt::format("@{}", buffer));
    text += fmt::format("{} {} -> {}, in {} blocks  # {}\n", prefix, fmt::join(reads, ", "),
                        fmt::join(writes, ", "), to_string(launch.blocks), launch.name);
    text += print_launches(launch.stages, "  stage");
  }
  return text;
}

}  // namespace

std::string to_string(const ComputedNode& node) {
  const std::string text = fmt::format("{} = {}", without_layer(node.name), node.formula);
  return node.is_shared ? text + ", shared with another kernel" : text;
}

std::vector<int> buffers_of(const Launch& launch) {
  std::vector<int> buffers;
  for (const Argument& argument : launch.arguments) {
    const auto* plain = std::get_if<BufferArgument>(&argument);
    const auto* map = std::get_if<TensorMapArgument>(&argument);
    const int buffer = plain ? plain->buffer : map ? map->buffer : -1;
    if (buffer >= 0 && std::ranges::count(buffers, buffer) == 0) buffers.push_back(buffer);
  }
  return buffers;
}

std::string to_string(const Program& program) {
  std::string text = fmt::format("arena of {} bytes\n", to_string(program.arena_bytes));
  for (size_t i = 0; i < program.buffers.size(); ++i) {
    const Buffer& buffer = program.buffers[i];
    const bool has_offset = buffer.storage == Storage::arena || buffer.storage == Storage::exchange;
    text += fmt::format("@{} = {}{} : {}  # {}\n", i, name_of(buffer.storage),
                        has_offset ? " at " + to_string(buffer.offset) : "", to_string(buffer.type),
                        buffer.name);
  }
  return text + print_launches(program.launches, "launch");
}

std::string_view name_of(Storage storage) {
  constexpr std::array<std::string_view, 8> kNames = {"input", "output",  "weight", "state",
                                                      "arena", "tickets", "fault",  "exchange"};
  return kNames[static_cast<int>(storage)];
}

}  // namespace tinyfuse
