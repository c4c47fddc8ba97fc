// Checks and launches calls on the caller's memory. A host pointer would kill the CUDA context.
#include "runtime/forward_caller.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/plan/select_program.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// Bound calls to keep. A caching allocator gives a loop the same few sets of addresses in turn.
constexpr size_t kRecentCalls = 16;
constexpr int kUsesBeforeGraph = 3;

struct Extent {
  const Buffer* buffer;
  cuda::Address begin;
  cuda::Address end;
};

// The inputs whose memory is also that of the output that a scatter makes of them.
std::set<const Buffer*> find_overwritten(const Plan& plan, const Program& program,
                                         const CallAddresses& call) {
  std::set<const Buffer*> inputs;
  for (const Launch& launch : program.launches) {
    const auto copied = copied_buffers(plan, launch);
    if (!copied) continue;
    const Buffer& input = program.buffers[copied->first];
    if (call.inputs.at(input.name) == call.outputs.at(program.buffers[copied->second].name))
      inputs.insert(&input);
  }
  return inputs;
}

void check_memory(const Device& device, const Plan& plan, const Program& program,
                  const Bindings& sizes, const CallAddresses& call) {
  const std::set<const Buffer*> overwritten = find_overwritten(plan, program, call);
  std::vector<Extent> extents;
  for (const Buffer& buffer : program.buffers) {
    const bool is_input = buffer.storage == Storage::input;
    if (is_input ? overwritten.contains(&buffer) : buffer.storage != Storage::output) continue;
    const cuda::Address begin = (is_input ? call.inputs : call.outputs).at(buffer.name);
    const cuda::Address end = begin + evaluate(byte_count(buffer.type), sizes);
    if (begin == end) continue;
    if (!device.can_reach(begin) || !device.can_reach(end - 1)) {
      fail("the {} bytes of \"{}\" are not memory of cuda:{}. Allocate them with cudaMalloc.",
           end - begin, buffer.name, device.gpu().ordinal);
    }
    for (const Extent& other : extents) {
      const bool are_inputs = is_input && other.buffer->storage == Storage::input;
      if (!are_inputs && begin < other.end && other.begin < end) {
        fail("\"{}\" overlaps \"{}\", but an output needs memory of its own", buffer.name,
             other.buffer->name);
      }
    }
    extents.push_back({&buffer, begin, end});
  }
}

}  // namespace

CallAddresses CallNames::with(std::span<const cuda::Address> addresses) const {
  CallAddresses call;
  auto address = addresses.begin();
  for (const std::string& name : inputs) call.inputs[name] = *address++;
  for (const std::string& name : outputs) call.outputs[name] = *address++;
  return call;
}

ForwardCaller::BoundCall& ForwardCaller::find_or_bind(
    const Bindings& sizes, std::span<const cuda::Address> addresses,
    const std::function<CallAddresses()>& name_them) {
  const auto forget_stale = [&] {
    if (std::exchange(epoch_, executor_.epoch()) != executor_.epoch()) recent_.clear();
  };
  forget_stale();  // a call that failed may have moved the arena too
  const auto found = std::find_if(recent_.begin(), recent_.end(), [&](const BoundCall& each) {
    return std::ranges::equal(each.addresses, addresses) && each.sizes == sizes;
  });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
    return recent_.front();
  }
  const Selection selection = select_forward(executor_.plan(), executor_.complete(sizes));
  const Program& program = executor_.plan().programs[selection.program];
  const CallAddresses call = name_them();
  check_memory(executor_.device(), executor_.plan(), program, selection.sizes, call);
  BoundProgram bound = executor_.bind(program, selection.sizes, call);
  forget_stale();
  if (recent_.size() == kRecentCalls) recent_.pop_back();
  return recent_.emplace_front(
      BoundCall{sizes, {addresses.begin(), addresses.end()}, std::move(bound)});
}

void ForwardCaller::run(const Bindings& sizes, const CallAddresses& call) {
  std::vector<cuda::Address> addresses;
  addresses.reserve(call.inputs.size() + call.outputs.size());
  for (const auto* named : {&call.inputs, &call.outputs}) {
    for (const auto& [name, address] : *named) addresses.push_back(address);
  }
  find_or_bind(sizes, addresses, [&] { return call; }).program.launch(executor_.stream());
}

void ForwardCaller::enqueue_part(const BoundCall& bound, CudaGraph& graph, size_t first,
                                 size_t end) {
  if (bound.uses == kUsesBeforeGraph && !graph.executable && end > first + 1) {
    const Stream recorder(executor_.device());  // the default stream cannot be captured
    graph = recorder.capture([&] { bound.program.launch_range(recorder, first, end); });
  }
  const Stream& stream = executor_.stream();
  graph.executable ? stream.replay(graph) : bound.program.launch_range(stream, first, end);
}

// The launches after the last index check are queued before the wait, to keep the GPU busy.
void ForwardCaller::run_and_check(const Bindings& sizes, const CallNames& names,
                                  std::span<const cuda::Address> addresses) {
  BoundCall& bound = find_or_bind(sizes, addresses, [&] { return names.with(addresses); });
  bound.uses = std::min(bound.uses + 1, kUsesBeforeGraph);
  const size_t checking = bound.program.checking_launches();
  const size_t all = bound.program.launch_count();
  if (checking == 0) return enqueue_part(bound, bound.graphs[1], 0, all);
  if (!checked_) checked_.emplace(executor_.device());
  enqueue_part(bound, bound.graphs[0], 0, checking);
  checked_->record(executor_.stream());
  enqueue_part(bound, bound.graphs[1], checking, all);
  checked_->synchronize();
  if (executor_.has_faulted()) executor_.finish();
}

}  // namespace tinyfuse
