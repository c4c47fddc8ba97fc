// Collects one kernel's parameters, and the launch that gives them their values.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/plan/kernel.h"
#include "ir/plan/plan.h"
#include "passes/fusion/fuse.h"
#include "passes/lower/tiles.h"

namespace tinyfuse {

// A program whose kernels are being built, last first. A member of a group gets a buffer when a
// later kernel loads it, so by the time its own kernel is built it is known whether to store it.
struct ProgramDraft {
  const TemplateChoices& choices;
  const Fusion& fusion;
  const Target& target;
  TileChooser& tiles;
  Program program;
  bool vectorises = true;  // its map and rows kernels
  std::map<NodeId, int> buffers;
  std::optional<int> next_weights;  // the buffer of the few-row matmul that runs next
  std::map<std::pair<Storage, std::string>, int> named;  // the buffers outside the arena
  std::map<NodeId, std::string> output_names;
  std::map<NodeId, int> newest;  // for each cache, the buffer that exchanges what a step adds

  int buffer_of(NodeId node);
  int add_buffer(Buffer buffer);  // one of a name, unless it is in the arena
  int fault_flag() { return add_buffer({"$fault", Storage::fault, {DType::i32, {}}}); }
  bool is_stored(NodeId node) const { return choices.must_store[node] || buffers.contains(node); }
  int64_t typical(const Size& size) const { return evaluate(size, program.typical); }
};

struct ScheduledKernel {
  Kernel kernel;
  Launch launch;
};

class KernelBuilder {
 public:
  KernelBuilder(ProgramDraft& draft, const Template& origin);

  bool is_stage() const { return kernel.origin->is_stage(); }
  void set(std::string name, std::variant<int, bool, float, DType> value) {
    kernel.constants.push_back({std::move(name), value});
  }
  void set_size(std::string name, Size value, std::vector<std::string> variables = {}) {
    kernel.sizes.push_back({std::move(name), std::move(value), std::move(variables)});
  }

  // A symbol for a size that the host computes for each launch, or the size itself if constant.
  Size from_host(const std::string& symbol, const Size& value);

  // The parameter through which the kernel's functions reach `elements` elements of a buffer.
  int access(int buffer, bool writes, const Size& elements);
  // Hands a buffer or a tensor map to the template, after those handed to it so far.
  void pass_buffer(int buffer, bool writes, const Size& elements, const std::string& label);
  void pass_tensor_map(TensorMapArgument map, const Size& elements, const std::string& label);
  // Counts a node among the ops that the launch carries out.
  void carries_out(NodeId node) { nodes_.insert(node); }

  // Of the accesses so far, with each tensor read or written at most once.
  Size bytes() const;
  // The size of a block in which each of `threads` moves its share of those: `least`, unless the
  // card would then spend longer on starting blocks than on their memory.
  int block_size(const Size& threads, int least) const;

  ScheduledKernel finish(const std::string& name, const std::string& shapes);

  ProgramDraft& draft;
  const Graph& graph;
  Kernel kernel;
  Launch launch;

 private:
  int add_parameter(int buffer, bool writes, const std::string& label);
  void add_size_parameters();
  std::vector<std::string> names_read_by(NodeId id) const;
  void list_nodes();

  std::map<int, int> parameter_of_buffer_;
  std::map<int, Size> elements_of_buffer_;
  std::set<NodeId> nodes_;
  Substitution from_host_;
};

}  // namespace tinyfuse
