// Binds what only the server needs: streams, and the answers that its API gives more of.
#include <algorithm>

#include "engine/encode/answers.h"
#include "python/core/bindings.h"
#include "python/core/interruptions.h"
#include "python/core/streams.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse::python {
namespace {

using Tokens = std::vector<int32_t>;

// The thread may be waiting for the GIL, on behalf of a grammar.
struct OwnedStreams : Streams {
  using Streams::Streams;
  OwnedStreams(const OwnedStreams&) = delete;
  OwnedStreams& operator=(const OwnedStreams&) = delete;
  ~OwnedStreams() {
    const nb::gil_scoped_release released;
    close();
  }
};

nb::list take_chunks(OwnedStreams& streams) {
  nb::list all;
  for (const auto& [number, chunk] : streams.take()) {
    const auto [ids, logprobs] = as_lists(chunk.tokens);
    const std::string reason = chunk.stop_reason     ? std::string(name_of(*chunk.stop_reason))
                               : chunk.error.empty() ? ""
                               : chunk.has_failed    ? "failure"
                                                     : "error";
    all.append(nb::make_tuple(number, decoded(chunk.error.empty() ? chunk.text : chunk.error), ids,
                              logprobs, as_pairs(chunk.likeliest), chunk.reused_tokens,
                              chunk.guessed_tokens, chunk.kept_guesses, reason));
  }
  return all;
}

size_t count_replicas(LoadedModel& model) {
  const auto callers = model.keep_context();
  return model.schedulers(true).size();
}

// From a prompt's second token on: its log-probability, and the likeliest tokens there.
using PromptScores = std::pair<std::vector<float>, Alternatives>;

PromptScores score_by_logits(LoadedModel& model, const Tokens& prompt, int64_t count) {
  const LanguageModel& language = model.language_model();
  if (prompt.size() < 2) return {};
  const int64_t read = std::ssize(prompt) - 1;
  const Tensors outputs =
      model.run({{language.input, make_ids(std::span(prompt).first(read), {1, read})}});
  const Tensor all = convert(outputs.at(step::kLogits), DType::f32);
  std::vector<float> logprobs(read);
  std::vector<std::vector<Token>> likeliest(read);
  parallel_for(read, [&](size_t i) {
    const std::span logits(all.as<float>() + i * language.vocabulary, language.vocabulary);
    const auto best = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
    const float log_total = logits[best] - log_probability(logits, best);
    check_logprob(log_total, language);
    logprobs[i] = logits[prompt[i + 1]] - log_total;
    likeliest[i] = likeliest_tokens(logits, count, log_total);
  });
  return {logprobs, as_pairs(likeliest)};
}

// A score step keeps no logits, and knows only the likeliest token. More need a forward call.
std::vector<PromptScores> score_prompts(LoadedModel& model, const std::vector<Tokens>& prompts,
                                        int32_t count, int64_t tenant, size_t replica) {
  std::vector<PromptScores> all(prompts.size());
  for (const Tokens& prompt : prompts) check_ids(prompt, model.language_model());
  if (count > 1) {
    for (size_t i = 0; i < all.size(); ++i) all[i] = score_by_logits(model, prompts[i], count);
    return all;
  }
  const auto callers = model.keep_context();
  SharedScheduler& scheduler = *model.schedulers(true).at(replica);
  try {
    for (const Tokens& prompt : prompts) scheduler.require_room(std::ssize(prompt));
  } catch (const Error& error) {
    throw nb::value_error(error.what());
  }
  SharedScheduler::Caller caller(scheduler);
  std::map<int64_t, PromptScores*> running;
  for (size_t i = 0; i < all.size(); ++i) {
    if (prompts[i].size() < 2) continue;
    running[caller.add({.text = prompts[i],
                        .scored = std::ssize(prompts[i]) - 1,
                        .steering = {.top_logprobs = count},
                        .tenant = tenant})] = &all[i];
  }
  while (!running.empty()) {
    for (const Update& update : caller.wait()) {
      if (update.failure) std::rethrow_exception(update.failure);
      if (!update.error.empty()) throw nb::value_error(update.error.c_str());
      auto& [logprobs, likeliest] = *running.at(update.request);
      for (const Token& token : update.tokens) logprobs.push_back(token.logprob);
      for (const Token& best : update.likeliest) likeliest.push_back({{best.id, best.logprob}});
      likeliest.resize(logprobs.size());
      if (update.has_ended) running.erase(update.request);
    }
  }
  return all;
}

using Report = std::pair<int64_t, LoadedModel::TextErrors>;  // the tokens that were read

Report embed_counted(const LoadedModel& model, const std::vector<LoadedModel::Prompt>& texts,
                     uintptr_t rows) {
  const auto callers = model.keep_context();
  TaskRunner& encoder = model.encoder("embed");
  std::vector<TextItem> items;
  for (const LoadedModel::Prompt& text : texts) items.push_back({text});
  const std::span to(reinterpret_cast<float*>(rows), items.size() * encoder.settings().width);
  const TextReport report = embed_texts(encoder, {items, items.size() == 1}, to);
  return {report.tokens, report.errors};
}

std::pair<std::vector<float>, Report> rerank_counted(const LoadedModel& model,
                                                     const std::string& query,
                                                     const std::vector<std::string>& texts) {
  const auto callers = model.keep_context();
  std::vector<TextItem> pairs;
  for (const std::string& text : texts) pairs.push_back({query, text});
  std::vector<float> scores;
  const TextReport report = score_pairs(model.encoder("rerank"), {pairs}, scores);
  return {scores, {report.tokens, report.errors}};
}

// By each one's number. It throws after a fault, as every call in that GPU's context does.
std::map<int, size_t> free_gpu_bytes(const LoadedModel& model) {
  std::map<int, size_t> free;
  if (!model.on_gpu()) return free;
  const auto callers = model.keep_context();
  for (const int ordinal : ordinals_of(model.options()))
    free[ordinal] = Device(find_gpu(ordinal)).free_bytes();
  return free;
}

}  // namespace

void bind_server(nb::module_& module) {
  nb::class_<OwnedStreams>(module, "Streams")
      .def(
          "__init__",
          [](OwnedStreams* place, LoadedModel& model, size_t replica) {
            new (place) OwnedStreams(model, *model.schedulers(true).at(replica));
          },
          nb::keep_alive<1, 2>())
      .def("close", &Streams::close, WithoutGil())
      .def("add", &Streams::add)
      .def("cancel", &Streams::cancel)
      .def_prop_ro("alarm", &Streams::alarm)
      .def("take", take_chunks)
      .def("load", [](OwnedStreams& self) {
        const Streams::Load load = self.load();
        return std::tuple(load.waiting, load.pages, load.free_pages);
      });
  module.def("count_replicas", interruptible(count_replicas));
  module.def("score_prompts", interruptible(score_prompts));
  module.def("embed_counted", interruptible(embed_counted));
  module.def("rerank_counted", interruptible(rerank_counted));
  module.def("free_gpu_bytes", free_gpu_bytes, WithoutGil());
}

}  // namespace tinyfuse::python
