// A kernel that is given a host pointer ends the whole CUDA context, so memory is checked first.
#include "runtime/forward_caller.h"

#include "ir/select_program.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

struct Extent {
  const Buffer* buffer;
  cuda::Address begin;
  cuda::Address end;
};

void check_memory(const Device& device, const Program& program, const Bindings& sizes,
                  const CallAddresses& call) {
  std::vector<Extent> extents;
  for (const Buffer& buffer : program.buffers) {
    const bool is_input = buffer.storage == Storage::input;
    if (!is_input && buffer.storage != Storage::output) continue;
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

void ForwardCaller::run(const Bindings& sizes, const CallAddresses& call) {
  if (!latest_ || latest_->sizes != sizes || latest_->addresses != call) {
    latest_.reset();
    const Selection selection = select_forward(executor_.plan(), executor_.complete(sizes));
    const Program& program = executor_.plan().programs[selection.program];
    check_memory(executor_.device(), program, selection.sizes, call);
    latest_.emplace(BoundCall{sizes, call, executor_.bind(program, selection.sizes, call)});
  }
  latest_->program.launch(executor_.stream());
}

}  // namespace tinyfuse
