// Parses the options that both the command line and the library take as text.
#include "engine/load/options.h"

#include <algorithm>
#include <charconv>

#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr std::string_view kNumbered = "cuda:";

std::optional<int> ordinal_in(std::string_view text) {
  int ordinal = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, ordinal);
  if (parsed.ec != std::errc() || parsed.ptr != end || ordinal < 0) return std::nullopt;
  return ordinal;
}

}  // namespace

void set_device(Options& options, std::string_view name) {
  options.device = name == "auto"  ? DeviceKind::automatic
                   : name == "cpu" ? DeviceKind::cpu
                                   : DeviceKind::cuda;
  if (options.device != DeviceKind::cuda || name == "cuda") return;
  const std::optional<int> ordinal =
      name.starts_with(kNumbered) ? ordinal_in(name.substr(kNumbered.size())) : std::nullopt;
  if (!ordinal) fail("\"{}\" is not one of auto, cpu, cuda, cuda:N", name);
  options.ordinal = *ordinal;
}

void set_devices(Options& options, std::string_view list) {
  options.device = DeviceKind::cuda;
  std::vector<int>& ordinals = options.replicas.emplace();
  if (list == "all") return;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    const std::optional<int> ordinal = ordinal_in(list.substr(start, end - start));
    if (!ordinal) fail("\"{}\" is neither all, nor GPUs' numbers such as 0,1,2", list);
    ordinals.push_back(*ordinal);
    start = end + 1;
  }
  options.ordinal = ordinals.front();
}

}  // namespace tinyfuse
