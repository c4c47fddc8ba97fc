// Allocates a program's buffers, and binds it to their addresses.
#include "runtime/executor.h"

#include <algorithm>
#include <set>

#include "support/error.h"

namespace tinyfuse {
namespace {

cuda::Address given(const std::map<std::string, cuda::Address>& addresses, const Buffer& buffer) {
  const auto found = addresses.find(buffer.name);
  if (found == addresses.end()) internal_error("no memory was given for \"{}\"", buffer.name);
  if (found->second % kBufferAlignment != 0) {
    fail("\"{}\" must start on a multiple of {} bytes", buffer.name, kBufferAlignment);
  }
  return found->second;
}

// Names the gathers and scatters that may have had a bad index, if there are few. A saved plan
// has no nodes.
std::string name_gathers(const Plan& plan) {
  std::set<std::string> gathers;
  std::set<std::string> ops;
  for (const Program& program : plan.programs) {
    for (const Launch& launch : program.launches) {
      if (!checks_positions(plan, program, launch)) continue;
      for (const ComputedNode& node : launch.nodes) {
        for (const std::string& op : node.ops) {
          if (op != "gather" && op != "scatter") continue;
          gathers.insert(node.name);
          ops.insert(op);
        }
      }
    }
  }
  if (gathers.empty() || gathers.size() > 8) return "";
  std::string names;
  for (const std::string& name : gathers) names += (names.empty() ? "\"" : " or \"") + name + "\"";
  return "node " + names + " (" + (ops.size() > 1 ? "gather or scatter" : *ops.begin()) + "): ";
}

}  // namespace

Executor::Executor(std::shared_ptr<LoadedPlan> loaded, std::optional<cuda::Handle> callers_stream)
    : loaded_(std::move(loaded)),
      stream_(callers_stream ? Stream(device(), *callers_stream) : Stream(device())),
      fault_(device(), 2) {}

Bindings Executor::complete(Bindings sizes) const {
  sizes[kMultiprocessors] = device().gpu().multiprocessors;
  return sizes;
}

// Comes before any memory that calls may be bound to is freed.
void Executor::end_epoch() {
  stream_.synchronize();
  recurring_.clear();
  ++epoch_;
}

// Says whether the memory is new. The old goes first, so that both need not fit at once.
bool Executor::grow(DeviceMemory& memory, size_t bytes, std::string_view purpose) {
  if (memory.address() != 0) {
    if (memory.bytes() >= bytes) return false;
    end_epoch();
    memory = {};
  }
  memory = DeviceMemory(device(), bytes, purpose);
  return true;
}

// A KV cache is many tensors. They grow in turn, so only one is ever held twice.
cuda::Address Executor::state(const Buffer& buffer, const Bindings& sizes) {
  DeviceMemory& memory = named_[{buffer.storage, buffer.name}];
  const size_t bytes = evaluate(byte_count(buffer.type), sizes);
  if (memory.address() != 0 && memory.bytes() >= bytes) return memory.address();
  DeviceMemory larger(device(), bytes, buffer.name);
  stream_.zero(larger.address() + memory.bytes(), bytes - memory.bytes());
  if (memory.address() != 0) {
    stream_.copy(larger.address(), memory.address(), memory.bytes());
    end_epoch();
  }
  memory = std::move(larger);
  return memory.address();
}

cuda::Address Executor::scratch(Storage storage, const std::string& name, size_t bytes) {
  DeviceMemory& memory = named_[{storage, name}];
  if (memory.address() == 0 || memory.bytes() < bytes)
    grow(memory, bytes, fmt::format("the {} \"{}\"", name_of(storage), name));
  return memory.address();
}

BoundProgram Executor::bind(const Program& program, const Bindings& sizes,
                            const CallAddresses& call) {
  const std::vector<cuda::Handle> functions = loaded_->functions_for(program);
  grow(arena_, evaluate(program.arena_bytes, sizes), "intermediate results");
  if (program.schedule == DecodeMode::persistent &&
      grow(exchange_, evaluate(program.exchange_bytes, sizes), "values between stages")) {
    stream_.zero(exchange_.address(), exchange_.bytes());
  }
  const auto address_of = [&](const Buffer& buffer) -> cuda::Address {
    switch (buffer.storage) {
      case Storage::input:
        return given(call.inputs, buffer);
      case Storage::output:
        return given(call.outputs, buffer);
      case Storage::weight:
        return loaded_->weight(buffer.name);
      case Storage::state:
      case Storage::tickets:
        return state(buffer, sizes);
      case Storage::arena:
        if (buffer.donor >= 0) return given(call.inputs, program.buffers[buffer.donor]);
        return arena_.address() + evaluate(buffer.offset, sizes);
      case Storage::exchange:
        return exchange_.address() + evaluate(buffer.offset, sizes);
      case Storage::fault:
        return fault_.address();
    }
    internal_error("\"{}\" has no storage", buffer.name);
  };
  std::vector<cuda::Address> addresses;
  addresses.reserve(program.buffers.size());
  for (const Buffer& buffer : program.buffers) addresses.push_back(address_of(buffer));
  device().enter();  // for the tensor maps
  return {plan(), program, sizes, std::move(addresses), exchange_.address(), functions, stream_};
}

// A server meets hundreds of row counts, and each CUDA graph holds memory on the host and the card.
// So only the calls that were used last are kept.
RecurringCall& Executor::bind_once(const Program& program, const Bindings& sizes,
                                   const CallAddresses& call) {
  constexpr size_t kMostCalls = 64;
  auto found = recurring_.find({&program, sizes});
  if (found == recurring_.end()) {
    BoundProgram bound = bind(program, sizes, call);
    const auto used_at = [](const auto& each) { return each.second.used_at; };
    if (recurring_.size() == kMostCalls)
      recurring_.erase(std::ranges::min_element(recurring_, {}, used_at));
    found = recurring_.emplace(std::pair(&program, sizes), RecurringCall{std::move(bound)}).first;
  }
  found->second.used_at = ++uses_;
  return found->second;
}

// A batch passes through many sizes as it drains, and only one that lasts repays a CUDA graph.
void RecurringCall::launch(const Stream& stream) {
  constexpr int64_t kRunsBeforeCapture = 8;
  if (runs++ == kRunsBeforeCapture) graph = stream.capture([&] { program.launch(stream); });
  graph.executable ? stream.replay(graph) : program.launch(stream);
}

void Executor::finish_after(const std::function<void()>& enqueue) {
  try {
    enqueue();
  } catch (...) {
    finish();
    throw;
  }
  finish();
}

void Executor::finish() {
  stream_.synchronize();
  if (!has_faulted()) return;
  const bool is_stuck = fault_.load(1) != 0;
  fault_.store(0, 0);
  fault_.store(1, 0);
  if (is_stuck) {
    stream_.zero(exchange_.address(), exchange_.bytes());
    fail(
        "a stage of the persistent kernel gave up waiting for its input, so the step was thrown "
        "away. Try again, or give [[schedule=launches]].");
  }
  fail(
      "{}an index is out of range for its table, as a token id outside the vocabulary would be. "
      "Run with [[device=cpu]] to learn which.",
      name_gathers(plan()));
}

}  // namespace tinyfuse
