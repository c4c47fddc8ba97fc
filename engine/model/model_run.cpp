// Checks a call of a loaded model, and runs it on the host's memory or the GPU's.
#include <cstring>

#include "engine/model/loaded_model.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

void check_count(const CheckedCall& call, const std::vector<uintptr_t>& addresses) {
  if (addresses.size() != call.inputs.size() + call.outputs.size())
    internal_error("a call needs one address for each tensor");
}

}  // namespace

CheckedCall LoadedModel::check(const Tensors& inputs) const {
  CheckedCall call{bind_sizes(inputs_, source_.graph().requirements, inputs)};
  for (const Declared& input : inputs_) call.inputs.push_back(inputs.at(input.name));
  for (const auto& [name, type] : outputs_)
    call.outputs.push_back({type.dtype, evaluate(type.shape, call.sizes)});
  return call;
}

Tensors LoadedModel::run(const Tensors& inputs) {
  const auto callers = keep_context();
  return instances_.lend([&] { return first_->another(); },
                         [&](auto& instance) { return instance->run(inputs); });
}

void LoadedModel::run_on_host(const CheckedCall& call, const std::vector<uintptr_t>& addresses) {
  check_count(call, addresses);
  auto address = addresses.begin();
  Tensors inputs;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    Tensor& input = inputs[inputs_[i].name] = call.inputs[i];
    input.data = {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(*address++)};
  }
  const Tensors outputs = run(inputs);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const std::string& name = outputs_[i].name;
    const Tensor& tensor = outputs.at(name);
    if (tensor.bytes() != call.outputs[i].bytes())
      internal_error("the plan and its graph disagree on the size of \"{}\"", name);
    void* to = reinterpret_cast<void*>(*address++);
    if (tensor.bytes() > 0) std::memmove(to, tensor.data.get(), tensor.bytes());
  }
}

void LoadedModel::run_on_gpu(const CheckedCall& call, const std::vector<uintptr_t>& addresses,
                             uintptr_t stream) {
  check_count(call, addresses);
  if (!callers_) internal_error("the model is not on a GPU");
  const std::vector<cuda::Address> on_device(addresses.begin(), addresses.end());
  const CallersContext callers;
  callers_->run(reinterpret_cast<cuda::Handle>(stream), call.sizes, on_device);
}

}  // namespace tinyfuse
