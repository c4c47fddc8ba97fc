// Gives the importers the graph reader's own sizes and type rules, a node at a time.
#pragma once

#include <map>
#include <string>

#include "ir/builder.h"

namespace tinyfuse {

class Draft {
 public:
  Size symbol(const std::string& name, int64_t min, int64_t max);
  void leaf(const std::string& name, const TensorType& type);

  // `text` is the JSON of one core op, with no nested node. Gives the type of its result.
  TensorType add(const std::string& text);

  // Whether every element of an integer tensor provably lies from `low` to `high`.
  bool is_within(const std::string& name, const Size& low, const Size& high) const;

 private:
  Builder builder_;
  std::map<std::string, Size> symbols_;
  std::map<std::string, NodeId> nodes_;
};

}  // namespace tinyfuse
