// Reads the file that `score` is given: plain text, or JSON Lines.
#pragma once

#include <string>
#include <vector>

#include "cli/commands/score_text.h"

namespace tinyfuse {

struct Passages {
  bool is_json_lines = false;
  std::vector<Passage> all;
};

// "-" is stdin. Plain text is one passage. Throws an Error that names the line of the first fault.
Passages read_passages(const std::string& file);

}  // namespace tinyfuse
