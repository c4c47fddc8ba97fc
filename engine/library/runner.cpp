// Implements the public Runner, which runs on the caller's tensors, on a GPU or on the CPU.
#include <cstring>

#include "engine/library/state.h"
#include "runtime/forward_caller.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// Gives the address of each tensor that the graph declares, and refuses any other.
std::map<std::string, cuda::Address> addresses_of(const char* kind, const TensorViews& given,
                                                  const std::vector<Declared>& declared,
                                                  const Bindings& sizes) {
  std::map<std::string, cuda::Address> addresses;
  for (const auto& [name, type] : declared) {
    const Tensor wanted{type.dtype, evaluate(type.shape, sizes)};
    const auto found = given.find(name);
    if (found == given.end())
      fail("{} \"{}\" ({}) is missing", kind, name, to_string(wanted.type()));
    const TensorView& view = found->second;
    if (view.dtype != wanted.dtype || view.shape != wanted.shape) {
      fail("{} \"{}\" is {}, but must be {}", kind, name,
           to_string(Tensor{view.dtype, view.shape}.type()), to_string(wanted.type()));
    }
    addresses[name] = reinterpret_cast<cuda::Address>(view.data);
    if (view.data == nullptr && wanted.count() > 0) fail("{} \"{}\" has no memory", kind, name);
    if (addresses[name] % size_of(view.dtype) != 0)
      fail("{} \"{}\" is not aligned to its type", kind, name);
  }
  for (const auto& view : given) {
    if (!addresses.contains(view.first)) fail("the graph has no {} \"{}\"", kind, view.first);
  }
  return addresses;
}

}  // namespace

struct Runner::State {
  std::shared_ptr<Model::State> model;
  std::optional<ForwardCaller> on_gpu;
};

Runner::Runner(const Model& model, void* stream) : state_(std::make_unique<State>()) {
  state_->model = model.state_;
  const auto callers = model.state_->keep_context();
  if (model.state_->on_gpu()) state_->on_gpu.emplace(model.state_->on_gpu(), stream);
}

Runner::Runner(Runner&&) noexcept = default;
Runner& Runner::operator=(Runner&&) noexcept = default;
Runner::~Runner() = default;

void Runner::run(const TensorViews& inputs, const TensorViews& outputs) {
  Model::State& model = *state_->model;
  const Tensors given = tensors_of(inputs);
  const Bindings sizes = model.check(given).sizes;
  const CallAddresses call{addresses_of("input", inputs, model.inputs(), sizes),
                           addresses_of("output", outputs, model.outputs(), sizes)};
  const auto callers = model.keep_context();
  if (state_->on_gpu) return state_->on_gpu->run(sizes, call);
  for (const auto& [name, tensor] : model.run(given)) {
    if (tensor.bytes() > 0) std::memmove(outputs.at(name).data, tensor.data.get(), tensor.bytes());
  }
}

void Runner::finish() {
  const auto callers = state_->model->keep_context();
  if (state_->on_gpu) state_->on_gpu->finish();
}

}  // namespace tinyfuse
