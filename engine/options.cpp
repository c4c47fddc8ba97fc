// Reading the options that both the command line and the library spell as text.
#include "engine/options.h"

#include <charconv>

#include "support/error.h"

namespace tinyfuse {

void set_device(Options& options, std::string_view name) {
  constexpr std::string_view kNumbered = "cuda:";
  options.device = name == "auto"  ? DeviceKind::automatic
                   : name == "cpu" ? DeviceKind::cpu
                                   : DeviceKind::cuda;
  if (options.device != DeviceKind::cuda || name == "cuda") return;
  if (name.starts_with(kNumbered)) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kNumbered.size(), end, options.ordinal);
    if (parsed.ec == std::errc() && parsed.ptr == end && options.ordinal >= 0) return;
  }
  fail("\"{}\" is not one of auto, cpu, cuda, cuda:N", name);
}

}  // namespace tinyfuse
