// Finds stop strings by their bytes. A stop starts with a whole character, so no match splits one.
#include "text/stop_finder.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "text/unicode.h"

namespace tinyfuse {

StopFinder::StopFinder(std::vector<std::string> stops) : stops_(std::move(stops)) {
  for (const std::string& stop : stops_) {
    if (stop.empty()) fail("a stop text is empty, so it would stop everything");
    with_error_context("a stop text", [&] { require_utf8(stop); });
  }
  std::ranges::stable_sort(stops_, std::greater(), &std::string::size);
}

std::string StopFinder::push(std::string_view piece) {
  if (has_stopped_) return "";
  for (const char byte : piece) {
    held_ += byte;
    for (const std::string& stop : stops_) {
      if (!held_.ends_with(stop)) continue;
      has_stopped_ = true;
      held_.resize(held_.size() - stop.size());
      return finish();
    }
  }
  std::string_view rest = held_;
  const auto may_follow = [&](const std::string& stop) { return stop.starts_with(rest); };
  while (!rest.empty() && std::ranges::none_of(stops_, may_follow)) rest.remove_prefix(1);
  std::string safe = held_.substr(0, held_.size() - rest.size());
  held_.erase(0, safe.size());
  return safe;
}

std::string StopFinder::finish() { return std::exchange(held_, {}); }

}  // namespace tinyfuse
