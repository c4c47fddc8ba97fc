// Decides which nodes share a kernel.
#pragma once

#include <vector>

#include "passes/fusion/choose_templates.h"
#include "passes/fusion/invert_view.h"

namespace tinyfuse {

// The nodes that one kernel computes at each point of its domain.
struct Group {
  enum class Kind { map, rows, product };
  Kind kind = Kind::map;
  Shape domain;
  std::vector<NodeId> members;  // in order; a matmul or an attention comes first
  int axis = 0;                 // that a rows group reduces
  int prologue = -1;            // a rows group that this matmul computes for its own rows
  std::vector<NodeId> kept;     // the prologue's members that a tiled matmul's epilogue reads
  int epilogue = -1;            // a rows group that this matmul computes on parts of its tiles
  bool is_prologue = false;
  bool is_epilogue = false;
  // Its domain ends in pairs of columns and then their two sides, which are computed together. So
  // a member may read what the group holds on the other side.
  bool paired = false;
  NodeId also_stored = -1;  // a member that keeps it from being a matmul's prologue
  NodeId starter = -1;      // the node that could join no earlier group
  int size = 0;             // of its code, in about instructions
  bool is_full = false;     // it has refused a node for its size
};

// A member's placements: one, or in a paired group one for each side that has it.
std::vector<Placement> by_side(const Group& group, const Placement& placement);

// A node in no group is "loose": never stored, and recomputed by each kernel that reads it.
inline constexpr int kNoGroup = -1;

struct Fusion {
  std::vector<Group> groups;  // in launch order
  std::vector<int> group_of;
  std::vector<Placement> placements;  // of members, in the axis variables of their group's domain
};

struct FusionOptions {
  bool joins = true;       // or else each op gets a kernel of its own
  bool recomputes = true;  // or else a value that would be computed more than once is stored
};

Fusion fuse(const TemplateChoices& choices, const FusionOptions& options);

std::string to_string(const TemplateChoices& choices,
                      const Fusion& fusion);  // each group and its members

}  // namespace tinyfuse
