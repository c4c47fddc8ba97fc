// Generates and scores on an instance, with none of a loaded model around it.
#pragma once

#include <numeric>

#include "engine/generate/scheduler.h"
#include "engine/run/appender.h"
#include "support/error.h"

namespace tinyfuse::testing {

// The tokens of one request, which is cancelled after `wanted` of them. Throws its error.
inline std::vector<Token> run_alone(Scheduler& scheduler, Request request,
                                    size_t wanted = SIZE_MAX) {
  static int64_t id = int64_t{1} << 40;
  scheduler.add(++id, std::move(request));
  std::vector<Token> tokens;
  for (bool has_ended = false; !has_ended && tokens.size() < wanted;) {
    scheduler.advance();
    for (const Update& update : scheduler.take_updates()) {
      if (update.has_ended) scheduler.settle();
      if (update.failure) std::rethrow_exception(update.failure);
      if (!update.error.empty()) throw Error(update.error);
      tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
      has_ended = update.has_ended;
    }
  }
  scheduler.cancel(id);
  scheduler.settle();
  return tokens;
}

// From an empty cache.
inline std::vector<Token> generate(Instance& model, std::vector<int32_t> prompt, int64_t count,
                                   const Sampling& sampling = {}, size_t wanted = SIZE_MAX) {
  Scheduler scheduler(model, std::nullopt);
  return run_alone(scheduler, {std::move(prompt), count, sampling}, wanted);
}

inline std::vector<int32_t> ids_of(std::span<const Token> tokens) {
  std::vector<int32_t> ids;
  for (const Token& token : tokens) ids.push_back(token.id);
  return ids;
}

// One step's outputs, for any targets[batch, scored] after ids[batch, tokens].
inline Tensors score(Instance& model, const Tensor& given_ids, const Tensor& targets) {
  const Tensor ids = convert_ids(given_ids, DType::i32);
  const int64_t batch = ids.shape[0];
  const size_t tokens = ids.shape[1];
  const size_t scored = targets.shape[1];
  const size_t each = pages_for(ids.shape[1]);
  std::vector<int32_t> pages(batch * each);
  std::iota(pages.rbegin(), pages.rend(), 0);
  model.grow_cache({std::ssize(pages)});
  std::vector<StepRow> rows;
  rows.reserve(batch);
  for (int64_t row = 0; row < batch; ++row) {
    rows.push_back({.text = {ids.as<int32_t>() + row * tokens, tokens},
                    .pages = std::span(pages).subspan(row * each, each),
                    .targets = {targets.as<int32_t>() + row * scored, scored}});
  }
  model.begin_step({Role::score, rows});
  const Tensor logprobs = Tensor::zeros(DType::f32, targets.shape);
  const Tensor greedy = Tensor::zeros(DType::boolean, targets.shape);
  for (int64_t i = 0; const Token& token : model.next_tokens(true)) {
    logprobs.as<float>()[i] = token.logprob;
    greedy.as<uint8_t>()[i++] = token.id;
  }
  const Tensor best = Tensor::zeros(DType::i32, targets.shape);
  const Tensor best_logprobs = Tensor::zeros(DType::f32, targets.shape);
  for (int64_t i = 0; const Token& token : model.last_best()) {
    best_logprobs.as<float>()[i] = token.logprob;
    best.as<int32_t>()[i++] = token.id;
  }
  model.next_tokens(false);
  return {{step::kLogprob, logprobs},
          {step::kGreedy, greedy},
          {step::kBest, best},
          {step::kBestLogprob, best_logprobs}};
}

}  // namespace tinyfuse::testing
