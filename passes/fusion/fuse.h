// Decides which nodes share a kernel. fuse.cpp has the main rules. These are the others:
//
// - A scatter is a map kernel that writes over a copy of its table. One that updates an input in
//   place joins the kernel that makes its updates.
// - After a reduction, a thread computes again what it needs of other columns of its row. So rotary
//   positions and the cache write join a norm's kernel.
// - A norm before a matmul of few rows is its prologue (prologues.h). So are a norm and a residual
//   add before that, for one row of up to 8,192 values, or for 2 to 8 rows of up to 1,024.
// - A reduction over parts of a tiled matmul's rows runs in its epilogue (reduce_in_tiles.h). A
//   part has 64 columns, or on tensor cores 128. For heads of 256, a launch is faster.
// - On tensor cores, each tile can compute a reduction over rows of up to 128 values that comes
//   just before the matmul, if it gives f32 values that only the epilogue reads.
// - A kernel takes about 1,000 instructions an element or ten reductions, and an epilogue half of
//   that. A concat of more than 64 parts is made 64 at a time.
#pragma once

#include <set>
#include <vector>

#include "passes/fusion/choose_templates.h"
#include "passes/fusion/invert_view.h"
#include "passes/graph/queries.h"

namespace tinyfuse {

// Where a rows group runs in a matmul's tiles, in terms of their row, part and column.
struct InTiles {
  Index point;              // of its own domain
  Index sum;                // the matmul's element there
  std::vector<Size> guard;  // which parts it takes
};

// The nodes that one kernel computes at each point of its domain.
struct Group {
  // A product has an epilogue, as a scan does too. `alone` is a map that no other node may join.
  enum class Kind { map, rows, product, alone };
  Kind kind = Kind::map;
  Shape domain;
  std::vector<NodeId> members;  // in order; a matmul or an attention comes first
  int axis = 0;                 // that a rows group reduces
  int prologue = -1;           // a rows group that makes this product's rows or query in each block
  int key_prologue = -1;       // and one that makes this attention's newest key
  std::vector<NodeId> kept;    // the prologue's members that a tiled matmul's epilogue reads
  std::vector<int> epilogues;  // rows groups that this matmul computes on parts of its tiles
  InTiles in_tiles;            // of such an epilogue
  int second = -1;             // an independent rows group that further blocks of this one compute
  bool is_second = false;
  bool is_prologue = false;
  bool is_epilogue = false;
  // Its domain ends in pairs of columns and then their two sides, which are computed together. So
  // a member may read what the group holds on the other side.
  bool paired = false;
  // It reads members at other columns than a thread holds, as rotary positions do after a norm. The
  // thread computes those again, from memory and the row's reductions.
  bool recomputes_members = false;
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

// The members of groups that read a node, directly or through loose nodes.
std::set<NodeId> readers_of(const Fusion& fusion, const std::vector<std::vector<NodeId>>& users,
                            NodeId node);

// An element of each part of a concat, of which one is the given element. The others' positions
// wrap around, so that all can be read with no guard. Empty if a part may be empty.
std::vector<Element> wrapped_parts(const Graph& graph, const Element& element);

struct FusionOptions {
  bool joins = true;       // or else each op gets a kernel of its own
  bool recomputes = true;  // or else a value that would be computed more than once is stored
};

Fusion fuse(const TemplateChoices& choices, const FusionOptions& options);

std::string to_string(const TemplateChoices& choices,
                      const Fusion& fusion);  // each group and its members

}  // namespace tinyfuse
