// Makes the calls of through_library.py, with the public C++ library alone.
#include <atomic>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>

#include "tinyfuse/tinyfuse.h"

namespace tinyfuse {
namespace {

using Json = nlohmann::json;
using Call = std::function<void()>;

Model load(const Json& request) {
  return Model::load(request.at("model"), {.device = request.at("device"), .dtype = DType::f16});
}

// The library takes one text in a call, so its users give it many from threads.
Call on_threads(const Json& request, const std::function<void(const std::string&)>& work) {
  const std::vector<std::string> texts = request.at("texts");
  const size_t count = std::min<size_t>(texts.size(), request.at("threads"));
  return [=] {
    std::atomic<size_t> next = 0;
    const auto take_texts = [&] {
      for (size_t i = next++; i < texts.size(); i = next++) work(texts[i]);
    };
    std::vector<std::jthread> threads;
    while (threads.size() + 1 < count) threads.emplace_back(take_texts);
    take_texts();
  };
}

Call run(const Json& request, const Model& model) {
  static auto* const runner = new Runner(model);  // which lasts as long as the process
  auto address = request.at("buffers").begin();
  const auto next_buffer = [&] { return reinterpret_cast<void*>((address++)->get<uintptr_t>()); };
  TensorViews inputs;
  for (const char* name : {"input_ids", "attention_mask", "token_type_ids"})
    inputs[name] = {next_buffer(), DType::i64, request.at("shape")};
  TensorViews outputs = model.outputs_for(inputs);
  outputs.at("last_hidden_state").data = next_buffer();
  return [=] {
    runner->run(inputs, outputs);
    runner->finish();
  };
}

Call prepare(const Json& request) {
  const std::string feature = request.at("feature");
  const std::string query = request.at("query");
  const GenerateOptions options{.max_tokens = request.at("new"), .temperature = 1};
  if (feature == "load") return [=] { Sequence(load(request)).generate(query, options); };
  static auto* const models = new std::map<std::string, Model>;
  if (!models->contains(request.at("model"))) models->emplace(request.at("model"), load(request));
  const Model model = models->at(request.at("model"));
  const std::vector<std::string> texts = request.at("texts");
  if (feature == "generate")
    return on_threads(request, [=](const auto& text) { Sequence(model).generate(text, options); });
  if (feature == "score")
    return on_threads(request, [=](const auto& text) { model.score("", text); });
  if (feature == "embed") return [=] { model.embed(texts); };
  if (feature == "classify") return [=] { model.classify(texts); };
  if (feature == "rerank") return [=] { model.rerank(query, texts); };
  return run(request, model);
}

}  // namespace
}  // namespace tinyfuse

// A failure ends the process, with its message.
extern "C" __attribute__((visibility("default"))) double seconds_of(const char* request) {
  const tinyfuse::Call call = tinyfuse::prepare(nlohmann::json::parse(request));
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}
