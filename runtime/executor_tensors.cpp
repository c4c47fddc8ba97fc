// Runs an executor's programs on tensors in host memory.
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/executor.h"
#include "support/error.h"

namespace tinyfuse {

CallAddresses Executor::stage(const Program& program, const Bindings& sizes,
                              const Tensors& inputs) {
  CallAddresses call;
  for (const Buffer& buffer : program.buffers) {
    const bool is_input = buffer.storage == Storage::input;
    if (!is_input && buffer.storage != Storage::output) continue;
    const size_t bytes = evaluate(byte_count(buffer.type), sizes);
    const cuda::Address address = scratch(buffer.storage, buffer.name, bytes);
    (is_input ? call.inputs : call.outputs)[buffer.name] = address;
    if (!is_input) continue;
    const auto found = inputs.find(buffer.name);
    if (found == inputs.end() || found->second.bytes() != bytes) {
      internal_error("the input \"{}\" is not {}", buffer.name, to_string(buffer.type));
    }
    stream_.upload(address, found->second.data.get(), bytes);
  }
  return call;
}

Tensor Executor::read(cuda::Address address, const TensorType& type, const Bindings& sizes) const {
  constexpr size_t kLarge = 4 << 20;
  Tensor tensor = Tensor::zeros(type.dtype, evaluate(type.shape, sizes));
  if (tensor.bytes() < kLarge) stream_.download(tensor.data.get(), address, tensor.bytes());
  stream_.synchronize();
  if (tensor.bytes() < kLarge) return tensor;
  // Taking new memory a small page at a time would cost several times as much as the copy.
  std::byte* const data = tensor.data.get();
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(data + skipped, tensor.bytes() - skipped, MADV_HUGEPAGE);
  if (!copier_) copier_ = std::make_unique<StagedCopier>(device(), tensor.bytes());
  copier_->download({data, tensor.bytes()}, address);
  return tensor;
}

Tensors Executor::run(const Program& program, const Bindings& sizes, const Tensors& inputs,
                      bool recurs) {
  Tensors outputs;
  std::optional<BoundProgram> bound;
  finish_after([&] {
    const CallAddresses call = stage(program, sizes, inputs);
    recurs ? bind_once(program, sizes, call).launch(stream_)
           : bound.emplace(bind(program, sizes, call)).launch(stream_);
    for (const Buffer& buffer : program.buffers) {
      if (buffer.storage == Storage::output)
        outputs[buffer.name] = read(call.outputs.at(buffer.name), buffer.type, sizes);
    }
  });
  return outputs;
}

}  // namespace tinyfuse
