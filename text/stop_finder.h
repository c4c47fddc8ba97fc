// Finds the first of some stop texts in a text that arrives in pieces.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tinyfuse {

// The stop that is complete first counts, and of several at once the longest. So the result does
// not depend on how the text is cut.
class StopFinder {
 public:
  // Throws an Error for a stop that is empty or not UTF-8.
  explicit StopFinder(std::vector<std::string> stops);

  // Gives the text that is now known to come before any stop.
  std::string push(std::string_view piece);
  bool has_stopped() const { return has_stopped_; }

  // Ends the text. Gives what was held back as the possible start of a stop.
  std::string finish();

 private:
  std::vector<std::string> stops_;  // longest first
  std::string held_;
  bool has_stopped_ = false;
};

}  // namespace tinyfuse
