// Binds a loaded model's embedding, classifying and reranking to Python.
#include "engine/encode/answers.h"
#include "engine/model/loaded_model.h"
#include "python/core/bindings.h"
#include "python/core/interruptions.h"

namespace tinyfuse::python {
namespace {

using Given = std::variant<std::string, std::vector<int32_t>, std::pair<std::string, std::string>>;
using Errors = LoadedModel::TextErrors;
using PlainSpan = std::tuple<std::string, float, int64_t, int64_t>;  // in characters
using PlainClass = std::tuple<std::string, std::vector<float>, std::vector<PlainSpan>>;

std::vector<TextItem> items_of(std::vector<Given>& given) {
  std::vector<TextItem> items(given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (auto* text = std::get_if<0>(&given[i])) items[i] = {std::move(*text)};
    if (auto* ids = std::get_if<1>(&given[i])) items[i] = {std::move(*ids)};
    if (auto* pair = std::get_if<2>(&given[i]))
      items[i] = {std::move(pair->first), std::move(pair->second)};
  }
  return items;
}

Errors embed(const LoadedModel& model, std::vector<Given>& given, bool is_alone, uintptr_t rows) {
  const size_t count = given.size() * model.encoder("embed").settings().width;
  Errors errors;
  model.embed({items_of(given), is_alone}, {reinterpret_cast<float*>(rows), count}, &errors);
  return errors;
}

std::pair<std::vector<PlainClass>, Errors> classify(const LoadedModel& model,
                                                    std::vector<Given>& given, bool is_alone) {
  const std::vector<TextItem> items = items_of(given);
  std::pair<std::vector<PlainClass>, Errors> all;
  for (Classification& each : model.classify({items, is_alone}, &all.second)) {
    std::vector<PlainSpan> spans;
    for (const Span& bytes : each.spans) {
      const Span span = in_characters(bytes, std::get<std::string>(items[all.first.size()].text));
      spans.emplace_back(span.label, span.score, span.start, span.end);
    }
    all.first.emplace_back(std::move(each.label), std::move(each.scores), std::move(spans));
  }
  return all;
}

std::pair<std::vector<float>, Errors> relevance(const LoadedModel& model,
                                                std::vector<Given>& pairs) {
  std::pair<std::vector<float>, Errors> all;
  all.first = model.relevance({items_of(pairs)}, &all.second);
  return all;
}

std::vector<std::pair<int64_t, float>> rerank(const LoadedModel& model, const std::string& query,
                                              const std::vector<std::string>& texts) {
  std::vector<std::pair<int64_t, float>> ranks;
  for (const auto& [index, score] : model.rerank(query, texts)) ranks.emplace_back(index, score);
  return ranks;
}

}  // namespace

void bind_texts(nb::class_<LoadedModel>& model) {
  model
      .def("width_for",
           [](const LoadedModel& self, const std::string& command) {
             return self.encoder(command).settings().width;
           })
      .def_prop_ro(
          "labels",
          [](const LoadedModel& self) { return self.encoder("classify").settings().labels; })
      .def("embed", interruptible(embed))
      .def("classify", interruptible(classify))
      .def("relevance", interruptible(relevance))
      .def("rerank", interruptible(rerank));
}

}  // namespace tinyfuse::python
