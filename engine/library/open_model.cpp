// Checking a call, and running it on the host's memory or the GPU's.
#include "engine/library/open_model.h"

#include <cstring>

#include "support/error.h"

namespace tinyfuse {
namespace {

Workload workload_for(const Graph& graph, const std::optional<Tensors>& first_call) {
  if (!first_call) return {.compiles_ahead = false};
  return {.run_sizes = bind_sizes(inputs_of(graph), graph.requirements, *first_call)};
}

void check_count(const CheckedCall& call, const std::vector<uintptr_t>& addresses) {
  if (addresses.size() != call.inputs.size() + call.outputs.size())
    internal_error("a call needs one address for each tensor");
}

}  // namespace

OpenModel::OpenModel(Source source, Options options, const std::optional<Tensors>& first_call,
                     const Internals::State* earlier)
    : source_(std::move(source)),
      options_(std::move(options)),
      asked_(options_),
      model_(
          Internals::open(source_, options_, workload_for(source_.graph(), first_call), earlier)) {
  if (!state().on_gpu) return;
  callers_ = std::make_unique<StreamCallers>(state().on_gpu);
  source_.origins.in_memory.clear();  // which Python may now free
}

OpenModel::OpenModel(Source source, Options enlarged, Options asked,
                     const Internals::State* earlier)
    : OpenModel(std::move(source), std::move(enlarged), std::nullopt, earlier) {
  asked_ = std::move(asked);
  asked_context_ = limits_of(source_, asked_).capacity;
}

// Room only grows, in steps. A limit that the user set stays, and the call says what it lacks.
Options OpenModel::grown_for(int64_t batch, int64_t tokens) const {
  const LanguageModel& room = state().language_model();
  return with_context_for(with_batch_up_to(asked_, source_, std::max(batch, room.max_batch)),
                          source_, std::max(tokens, room.capacity));
}

std::unique_ptr<OpenModel> OpenModel::with_capacity(int64_t batch, int64_t tokens) const {
  const LanguageModel& room = state().language_model();
  if (batch <= room.max_batch && tokens <= room.capacity) return nullptr;
  const Options larger = grown_for(batch, tokens);
  const LanguageModel most = limits_of(source_, larger);
  if (batch > most.max_batch || tokens > most.capacity) return nullptr;
  return std::make_unique<OpenModel>(source_, larger, asked_, &state());
}

std::unique_ptr<OpenModel> OpenModel::with_room_to_generate(const Prompt& prompt,
                                                            const GenerateOptions& options) const {
  const int64_t capacity = state().language_model().capacity;
  if (source_.plan || asked_.max_context) return nullptr;
  const auto* ids = std::get_if<std::vector<int32_t>>(&prompt);
  const int64_t length =
      std::ssize(ids ? *ids : state().tokenizer().encode(std::get<std::string>(prompt)));
  BatchNeeds needs{.tokens = capacity};
  needs.add(source_, std::max<int64_t>(length, 1), options);
  if (needs.tokens == capacity) return nullptr;
  return with_capacity(1, limits_of(source_, grown_for(1, needs.tokens)).capacity);
}

Score OpenModel::score(std::string_view context, std::string_view continuation) const {
  return state().score(context, continuation, asked_context_.value_or(model_.max_context()));
}

CheckedCall OpenModel::check(const Tensors& inputs) const {
  CheckedCall call{bind_sizes(state().inputs, state().requirements, inputs)};
  for (const Declared& input : state().inputs) call.inputs.push_back(inputs.at(input.name));
  for (const auto& [name, type] : state().outputs)
    call.outputs.push_back({type.dtype, evaluate(type.shape, call.sizes)});
  return call;
}

void OpenModel::run_on_host(const CheckedCall& call, const std::vector<uintptr_t>& addresses) {
  check_count(call, addresses);
  auto address = addresses.begin();
  Tensors inputs;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    inputs[state().inputs[i].name] = tensor_of(
        {reinterpret_cast<void*>(*address++), call.inputs[i].dtype, call.inputs[i].shape});
  }
  const auto callers = state().keep_context();
  const Tensors outputs = instances_.lend([&] { return state().instance->another(); },
                                          [&](auto& instance) { return instance->run(inputs); });
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const std::string& name = state().outputs[i].name;
    const Tensor& tensor = outputs.at(name);
    if (tensor.bytes() != call.outputs[i].bytes())
      internal_error("the plan and its graph disagree on the size of \"{}\"", name);
    void* to = reinterpret_cast<void*>(*address++);
    if (tensor.bytes() > 0) std::memcpy(to, tensor.data.get(), tensor.bytes());
  }
}

void OpenModel::run_on_gpu(const CheckedCall& call, const std::vector<uintptr_t>& addresses,
                           uintptr_t stream) {
  check_count(call, addresses);
  if (!callers_) internal_error("the model is not on a GPU");
  auto address = addresses.begin();
  CallAddresses named;
  for (const Declared& input : state().inputs) named.inputs[input.name] = *address++;
  for (const Declared& output : state().outputs) named.outputs[output.name] = *address++;
  const CallersContext callers;
  callers_->run(reinterpret_cast<cuda::Handle>(stream), call.sizes, named);
}

Completion OpenModel::generate(const Prompt& prompt, const GenerateOptions& options,
                               const PieceCallback& on_piece) {
  return sequences_.lend([&] { return Sequence(model_); },
                         [&](Sequence& sequence) {
                           const auto* ids = std::get_if<std::vector<int32_t>>(&prompt);
                           return ids ? sequence.generate(*ids, options, on_piece)
                                      : sequence.generate(std::get<std::string>(prompt), options,
                                                          on_piece);
                         });
}

}  // namespace tinyfuse
