// Builds a kernel's parameters and buffers, and chooses 32-bit or 64-bit offsets.
#include "passes/lower/kernel_builder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "passes/fusion/f32_parts.h"
#include "passes/graph/queries.h"
#include "support/error.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// Interval arithmetic cannot see that row // tokens is below the batch, but the prover can.
double largest_magnitude(const std::shared_ptr<const Atom>& atom) {
  int64_t most = atom->range.max;
  const bool may_be_loose = atom->kind == Atom::Kind::floor_div && !atom->right.constant();
  while (may_be_loose && most > 1 && provably_le(size_of(atom), most / 2)) most /= 2;
  return static_cast<double>(std::max(most, -atom->range.min));
}

// Whether computing a size could pass 32 bits on the way. Templates add up to a block's worth.
bool needs_wide(const Size& size) {
  constexpr double kLimit = 0x1p31 - 0x1p20;
  double sum = 0;
  for (const Size::Term& term : size.terms()) {
    auto product = static_cast<double>(std::abs(term.coefficient));
    for (const auto& factor : term.factors) {
      if (!factor->is_variable() && (needs_wide(factor->left) || needs_wide(factor->right)))
        return true;
      product *= std::max(largest_magnitude(factor), 1.0);
    }
    sum += product;
  }
  return sum >= kLimit;
}

std::vector<Size> sizes_in(const Kernel& kernel) {
  std::vector<Size> sizes;
  sizes.reserve(kernel.sizes.size());
  for (const NamedSize& size : kernel.sizes) sizes.push_back(size.value);
  for (const Function& function : kernel.functions) {
    sizes.push_back(function.columns);
    for (const Instruction& instruction : function.body) {
      if (instruction.code == Opcode::lookup && instruction.parameter < 0) continue;  // unchecked
      sizes.push_back(instruction.index);
      sizes.insert(sizes.end(), instruction.guard.begin(), instruction.guard.end());
    }
  }
  return sizes;
}

}  // namespace

int ProgramDraft::add_buffer(Buffer buffer) {
  const auto next = static_cast<int>(program.buffers.size());
  if (buffer.storage != Storage::arena) {
    const auto [entry, is_new] = named.try_emplace({buffer.storage, buffer.name}, next);
    if (!is_new) return entry->second;
  }
  program.buffers.push_back(std::move(buffer));
  return next;
}

int ProgramDraft::buffer_of(NodeId id) {
  if (const auto found = buffers.find(id); found != buffers.end()) return found->second;
  const Graph& graph = choices.graph;
  const Node& node = graph[id];
  Buffer buffer{.name = node.name, .type = stored_type(node), .node = is_f32_split(node) ? -1 : id};
  if (node.op == Op::input) buffer.storage = Storage::input;
  if (node.op == Op::weight) buffer.storage = Storage::weight;
  if (node.op == Op::cache_write)
    buffer = {graph[node.inputs[0]].name, Storage::state, node.type, 0, id};
  if (const auto output = output_names.find(id); output != output_names.end())
    buffer = {output->second, Storage::output, node.type, 0, id};
  const int added = buffers[id] = add_buffer(std::move(buffer));
  if (node.op == Op::scatter) buffers[node.inputs[0]] = added;  // the copy that it writes over
  return added;
}

KernelBuilder::KernelBuilder(ProgramDraft& draft, const Template& origin)
    : draft(draft),
      graph(draft.choices.graph),
      kernel{.kind = std::string(origin.kind),
             .tier = origin.tier,
             .origin = &origin,
             .template_file = std::string(origin.file),
             .template_function = std::string(origin.function),
             .takes_tasks = origin.form == Template::Form::tasks} {}

Size KernelBuilder::from_host(const std::string& symbol, const Size& value) {
  if (value.constant()) return value;
  from_host_[symbol] = value;
  return Size::symbol(symbol, range_of(value).min, range_of(value).max);
}

int KernelBuilder::add_parameter(int buffer, bool writes, const std::string& label) {
  using Kind = Parameter::Kind;
  const Buffer& held = draft.program.buffers[buffer];
  const Kind kind = writes                            ? Kind::written
                    : held.storage == Storage::weight ? Kind::weight
                    : held.storage == Storage::input  ? Kind::input
                                                      : Kind::read;
  kernel.parameters.push_back({kind, {label}, held.type.dtype});
  launch.arguments.emplace_back(BufferArgument{buffer});
  if (writes && held.storage != Storage::fault) launch.writes.push_back(buffer);
  return static_cast<int>(kernel.parameters.size()) - 1;
}

int KernelBuilder::access(int buffer, bool writes, const Size& elements) {
  elements_of_buffer_[buffer] = elements_of_buffer_[buffer] + elements;
  if (!parameter_of_buffer_.contains(buffer))
    parameter_of_buffer_[buffer] =
        add_parameter(buffer, writes, draft.program.buffers[buffer].name);
  return parameter_of_buffer_[buffer];
}

void KernelBuilder::pass_buffer(int buffer, bool writes, const Size& elements,
                                const std::string& label) {
  elements_of_buffer_[buffer] = elements_of_buffer_[buffer] + elements;
  kernel.template_arguments.push_back(add_parameter(buffer, writes, label));
}

void KernelBuilder::pass_tensor_map(TensorMapArgument map, const Size& elements,
                                    const std::string& label) {
  elements_of_buffer_[map.buffer] = elements_of_buffer_[map.buffer] + elements;
  kernel.template_arguments.push_back(static_cast<int>(kernel.parameters.size()));
  kernel.parameters.push_back({Parameter::Kind::tensor_map, {label}});
  launch.arguments.emplace_back(std::move(map));
}

void KernelBuilder::add_size_parameters() {
  std::map<std::string, Size> symbols;
  for (const Size& size : sizes_in(kernel)) {
    kernel.wide_index = kernel.wide_index || needs_wide(size);
    for (const auto& [name, value] : variables_of(size)) {
      if (value.atom()->kind == Atom::Kind::symbol) symbols.try_emplace(name, value);
    }
  }
  for (const auto& [buffer, elements] : elements_of_buffer_) {
    kernel.wide_index =
        kernel.wide_index || needs_wide(element_count(draft.program.buffers[buffer].type.shape));
  }
  for (const auto& [name, symbol] : symbols) {
    kernel.parameters.push_back({.kind = Parameter::Kind::size, .name = {name}, .symbol = name});
    launch.arguments.emplace_back(SizeArgument{substitute(symbol, from_host_), kernel.wide_index});
  }
}

// A node's operands, looking through those that only move or convert a value for it. Of a write to
// the cache, only the value counts.
std::vector<std::string> KernelBuilder::names_read_by(NodeId id) const {
  const Node& node = graph[id];
  std::vector<std::string> names;
  for (NodeId input : node.op == Op::cache_write ? std::vector{node.inputs[1]} : node.inputs) {
    while ((graph[input].op == Op::view || graph[input].op == Op::cast) &&
           !draft.buffers.contains(input))
      input = graph[input].inputs[0];
    const Node& read = graph[input];
    const bool is_inner = read.name == node.name && nodes_.contains(input);
    if (!is_inner && read.op != Op::constant && !read.name.starts_with('$'))
      names.push_back(read.name);
  }
  return names;
}

// The casts and views that passes add count only in a kernel that has nothing else.
void KernelBuilder::list_nodes() {
  std::map<std::string, size_t> places;
  for (const NodeId id : nodes_) {
    const Node& node = graph[id];
    if (!node.remark.empty()) add_once(launch.notes, node.remark);
    if (node.source_op.empty() && !(places.empty() && id == *nodes_.rbegin())) continue;
    const auto [place, is_new] = places.emplace(node.name, launch.nodes.size());
    ComputedNode& listed = is_new ? launch.nodes.emplace_back() : launch.nodes[place->second];
    listed.name = node.name;
    const std::string op(node.source_op.empty() ? name_of(node.op) : node.source_op);
    if (add_once(listed.ops, op)) launch.ops.push_back(op);
    for (const std::string& name : names_read_by(id)) add_once(listed.reads, name);
  }
  for (ComputedNode& node : launch.nodes) {
    std::vector<std::string> operands(node.reads.size());
    std::ranges::transform(node.reads, operands.begin(), without_layer);
    node.formula = fmt::format("{}({})", node.ops.back(), fmt::join(operands, ", "));
  }
}

Size KernelBuilder::bytes() const {
  Size sum;
  for (const auto& [buffer, elements] : elements_of_buffer_) {
    const TensorType& type = draft.program.buffers[buffer].type;
    sum = sum + min(elements, element_count(type.shape)) * size_of(type.dtype);
  }
  return sum;
}

// Hopper starts a block every 1.2 ns, in which time its memory moves 4 to 6 KB.
int KernelBuilder::block_size(const Size& threads, int least) const {
  constexpr int64_t kLeastBytes = 8 << 10;
  constexpr int64_t kFewBlocks = 16 * kTypicalMultiprocessors;
  const int64_t most_blocks = std::max(draft.typical(bytes()) / kLeastBytes, kFewBlocks);
  int size = least;
  while (size < 512 && !is_stage() && draft.typical(threads) / size > most_blocks) size *= 2;
  return size;
}

ScheduledKernel KernelBuilder::finish(const std::string& name, const std::string& shapes) {
  if (kernel.takes_tasks) set_size("tasks", launch.blocks);
  add_size_parameters();
  set("kThreads", kernel.threads);
  if (kernel.shared_bytes > draft.target.max_shared_bytes())
    internal_error("kernel \"{}\" needs {} bytes of shared memory", name, kernel.shared_bytes);
  if (kernel.shared_bytes > 0) set("kSharedBytes", kernel.shared_bytes);
  launch.bytes = launch.bytes + bytes();
  constexpr int64_t kStreamedBytes = 48 << 20;  // which take so long that overlap hardly counts
  kernel.prefers_l1 = draft.program.role == Role::forward && kernel.tier != Tier::wgmma &&
                      draft.typical(launch.bytes) >= kStreamedBytes;
  list_nodes();
  launch.name = name;
  kernel.name = {name};
  launch.operands = shapes;
  return {std::move(kernel), std::move(launch)};
}

}  // namespace tinyfuse
