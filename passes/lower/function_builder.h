// Turns graph nodes into scalar instructions. This is where loose (unstored) nodes are inlined, and
// where views become address arithmetic.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "passes/graph/queries.h"
#include "passes/lower/kernel_builder.h"

namespace tinyfuse {

class FunctionBuilder {
 public:
  // `calls` is how many elements the function covers in a launch, for the predicted figures.
  FunctionBuilder(KernelBuilder& kernel, std::string name, Function::Form form,
                  std::vector<std::string> variables, Size calls);

  // One element of a node: computed here if it is loose, and otherwise loaded.
  ValueId element(NodeId id, const Index& index, const std::vector<Size>& guard = {});
  // Computes a group's members at a point of its domain, and stores those that are needed later.
  void compute_group(const Group& group, const Index& at, bool stores = true);
  // Stores a member of a prologue, which many blocks compute, in those where `guard` holds.
  void store_member(NodeId id, const Index& at, std::vector<Size> guard);
  // Members of a prologue pass through the template's registers from its function to the epilogue.
  void keep(const std::vector<NodeId>& members);
  void take_kept(const std::vector<NodeId>& members);
  // Takes a bool node to have this value, wherever it is read.
  void assume(NodeId id, bool value);
  ValueId index_value(const Size& value, DType dtype);
  // One element of a buffer that no node of the graph stands for.
  ValueId load_buffer(int buffer, const Size& index);

  Function finish();
  Function finish_with(ValueId result);

 private:
  ValueId add(Instruction instruction);
  ValueId compute(NodeId id, const Index& index, const std::vector<Size>& guard);
  ValueId concat(NodeId id, const Index& index, const std::vector<Size>& guard);
  ValueId load(NodeId id, const Index& index, std::vector<Size> guard);
  void store(NodeId id, const Placement& placement);
  ValueId clamped(ValueId position, const Size& extent, bool from_end);
  Index look_up(NodeId id, const Index& index, std::vector<Size>& guard);
  ValueId unrounded(ValueId value) const;

  KernelBuilder& kernel_;
  const Graph& graph_;
  Function function_;
  Size calls_;
  bool recomputes_members_ = false;
  std::map<NodeId, std::map<Index, ValueId>> members_;
  std::map<std::tuple<NodeId, Index, std::vector<Size>>, ValueId> elements_;
  using Key = std::tuple<Opcode, DType, Pointwise, std::string, int, Size, std::vector<ValueId>,
                         std::vector<Size>, bool>;
  std::map<Key, ValueId> known_;
};

// Drops what nothing reads. A checked lookup stays, since it may raise the fault flag.
void drop_unused(Function& function);

}  // namespace tinyfuse
