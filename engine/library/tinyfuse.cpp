// Implements the public Model, Sequence and Runner over the loaded model that all three share.
#include <cstdio>
#include <cstring>
#include <system_error>

#include "engine/model/loaded_model.h"
#include "support/error.h"
#include "support/phrases.h"
#include "tinyfuse/tinyfuse.h"

namespace tinyfuse {
namespace {

constexpr int64_t kSequencesInAStep = 32;  // unless max_batch says otherwise

Options options_of(const LoadOptions& given) {
  Options options{.weights = given.weights,
                  .tokenizer = given.tokenizer,
                  .revision = given.revision,
                  .adapter = given.adapter,
                  .dtype = given.dtype,
                  .max_batch = given.max_batch,
                  .max_context = given.max_context,
                  .cache_memory = given.cache_memory,
                  .has_fp8_cache = given.cache_dtype.has_value(),
                  .speculates = given.speculate == "auto",
                  .note = given.note};
  with_error_context("device", [&] { set_device(options, given.device); });
  if (!options.speculates && given.speculate != "off")
    fail("speculate is {}, but must be auto or off", in_quotes(given.speculate));
  if (given.dtype && given.dtype != DType::f32 && !is_half(*given.dtype))
    fail("dtype must be f32, f16 or bf16");
  if (given.cache_dtype.value_or(DType::f8) != DType::f8) fail("cache_dtype must be f8, or unset");
  for (const auto& [name, value] :
       {std::pair("max_batch", given.max_batch), std::pair("max_context", given.max_context)}) {
    if (value && (*value < 1 || *value > INT32_MAX))
      fail("{} is {}, but must be from 1 to {}", name, *value, INT32_MAX);
  }
  if (given.cache_memory && *given.cache_memory < 1)
    fail("cache_memory is {}, but must be 1 or more", *given.cache_memory);
  if (!options.note) {
    options.note = [](const std::string& note) {
      std::fprintf(stderr, "tinyfuse: %s\n", note.c_str());
    };
  }
  return options;
}

std::vector<TextItem> items_of(const std::vector<std::string>& texts) {
  std::vector<TextItem> items;
  items.reserve(texts.size());
  for (const std::string& text : texts) items.push_back({text});
  return items;
}

// They share the caller's memory.
Tensors tensors_of(const TensorViews& views) {
  Tensors tensors;
  for (const auto& [name, view] : views) {
    tensors[name] = {
        view.dtype, view.shape, {std::shared_ptr<void>(), static_cast<std::byte*>(view.data)}};
  }
  return tensors;
}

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

struct Model::State : LoadedModel {
  using LoadedModel::LoadedModel;
};

Model::Model(std::shared_ptr<State> state) : state_(std::move(state)) {}

Model Model::load(const std::string& model, const LoadOptions& given) try {
  const Options options = options_of(given);
  auto state = std::make_shared<State>(resolve_source(model, options), options,
                                       Workload{.score = true, .encode = true}, std::nullopt,
                                       kSequencesInAStep);
  const auto callers = state->keep_context();
  if (state->on_gpu()) state->on_gpu()->load_every_program();
  return Model(std::move(state));
} catch (const std::system_error& error) {
  fail("{}: {}", model, error.what());
}

std::string Model::device() const { return state_->device(); }

TensorViews Model::outputs_for(const TensorViews& inputs) const {
  const CheckedCall call = state_->check(tensors_of(inputs));
  TensorViews outputs;
  for (size_t i = 0; i < call.outputs.size(); ++i)
    outputs[state_->outputs()[i].name] = {nullptr, call.outputs[i].dtype, call.outputs[i].shape};
  return outputs;
}

std::vector<std::vector<float>> Model::embed(const std::vector<std::string>& texts) const {
  const int64_t width = state_->encoder("embed").settings().width;
  std::vector<float> values(texts.size() * width);
  state_->embed({items_of(texts), texts.size() == 1}, values);
  std::vector<std::vector<float>> rows;
  for (auto row = values.begin(); row != values.end(); row += width)
    rows.emplace_back(row, row + width);
  return rows;
}

std::vector<Classification> Model::classify(const std::vector<std::string>& texts) const {
  return state_->classify({items_of(texts), texts.size() == 1});
}

std::vector<std::string> Model::labels() const {
  return state_->encoder("classify").settings().labels;
}

std::vector<RankedText> Model::rerank(std::string_view query,
                                      const std::vector<std::string>& texts) const {
  return state_->rerank(query, texts);
}

int64_t Model::max_context() const { return state_->language_model().capacity; }

std::vector<int32_t> Model::tokenize(std::string_view text) const {
  return state_->tokenizer().encode(text);
}

std::string Model::detokenize(std::span<const int32_t> ids) const {
  return state_->tokenizer().decode(ids);
}

Score Model::score(std::string_view context, std::string_view continuation) const {
  const LoadedModel::ScoreItem item(std::string{context}, std::string{continuation});
  return state_->score({&item, 1}).front();
}

// A sequence keeps its pages of the KV cache, and handles one request at a time.
struct Sequence::State {
  explicit State(std::shared_ptr<Model::State> of)
      : model(std::move(of)), cache(model->new_sequence()) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    try {
      if (has_generated) model->forget(cache, false);
    } catch (...) {  // the pool takes the pages back when it needs them
    }
  }

  std::shared_ptr<Model::State> model;
  SequenceCache cache;
  bool is_generating = false;
  bool has_generated = false;

  void require_idle() const {
    if (is_generating)
      fail("the sequence is generating, so its callback, or another thread, must use another");
  }

  Completion generate(const LoadedModel::Prompt& prompt, const GenerateOptions& options,
                      const PieceCallback& on_piece) {
    require_idle();
    const std::unique_ptr<State, void (*)(State*)> until_done(
        this, [](State* state) { state->is_generating = false; });
    is_generating = has_generated = true;
    return model->generate(cache, prompt, options, on_piece);
  }
};

Sequence::Sequence(const Model& model) : state_(std::make_unique<State>(model.state_)) {}

Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

Completion Sequence::generate(std::string_view prompt, const GenerateOptions& options,
                              const PieceCallback& on_piece) {
  return state_->generate(std::string(prompt), options, on_piece);
}

Completion Sequence::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                              const PieceCallback& on_piece) {
  return state_->generate(std::vector(prompt.begin(), prompt.end()), options, on_piece);
}

void Sequence::clear() {
  state_->require_idle();
  state_->model->forget(state_->cache, true);
}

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
